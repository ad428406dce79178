"""Runs a stored model's ONNX graphs on preprocessed images. Bundled into logged models."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.inference.temperature import apply_offsets, apply_temperature

PREDICTION_BATCH_SIZE = 128
BACKBONE_BATCH_SIZE = 16  # a transformer's activations then fit in a CPU's cache

type ModelInputs = Mapping[Shape, np.ndarray]  # the same images, at each input shape of the model's components


def read_preprocessors(directory: Path, manifest: Mapping[str, Any]) -> list[Preprocessor]:
    """One Preprocessor for each input shape, the model's primary shape first."""
    paths = [directory / "training_hashes.npy", *directory.glob("input_hashes.npy")]
    known_hashes = np.sort(np.concatenate([np.load(path) for path in paths]))
    return [Preprocessor.from_manifest(entry, known_hashes) for entry in (manifest, *manifest["other_inputs"])]


class Predictor:
    def __init__(self, directory: Path, manifest: Mapping[str, Any]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        def load_session(name: str, thread_count: int) -> Any:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = thread_count
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle members must not use CPU
            return onnxruntime.InferenceSession((directory / name).read_bytes(), options, ["CPUExecutionProvider"])

        self.preprocessors = read_preprocessors(directory, manifest)
        self._temperature, self._classes = manifest["temperature"], np.array(manifest["classes"])
        self._offsets = np.array(manifest.get("decision_offsets", 0.0))
        thread_count = min(joblib.cpu_count(), 8)  # joblib's count respects a container's quota
        self._components = [
            (component["weight"], Shape(*component["shape"]), (*component.get("features", ()), component["graph"]))
            for component in manifest["parts"]
        ]
        graph_names = {name for *_, names in self._components for name in names}
        self._sessions = {name: load_session(name, thread_count) for name in graph_names}
        self._input_names = {name: session.get_inputs()[0].name for name, session in self._sessions.items()}
        has_backbone = any(len(names) > 1 for *_, names in self._components)
        self._batch_size = BACKBONE_BATCH_SIZE if has_backbone else PREDICTION_BATCH_SIZE
        columns = ["label", "confidence", *(f"p_{name}" for name in manifest["classes"])]
        self._max_ood_score = manifest["most_strangeness"]
        if self._max_ood_score is not None:
            self._ood_session = load_session("strangeness.onnx", 1)  # faster than waking a thread pool
            columns.append("familiar")
        self._columns = pd.Index(columns)

    def predict(self, inputs: ModelInputs, stored_blend: np.ndarray | None = None) -> pd.DataFrame:
        """`stored_blend` holds these inputs' uncalibrated probabilities, if they were computed before."""
        probabilities = self.calibrate(self.predict_blend(inputs) if stored_blend is None else stored_blend)

        columns = [self._classes[probabilities.argmax(1)], probabilities.max(1), *probabilities.T]
        if self._max_ood_score is not None:
            columns.append(self.compute_ood_scores(inputs[self.preprocessors[0].shape]) <= self._max_ood_score)
        predictions = pd.DataFrame(dict(enumerate(columns)), copy=False)
        predictions.columns = self._columns  # building these names takes as long as scoring an image
        return predictions

    def predict_blend(self, inputs: ModelInputs) -> np.ndarray:
        """The uncalibrated probabilities."""
        blend = np.zeros((len(inputs[self.preprocessors[0].shape]), len(self._classes)), np.float32)
        for start in range(0, len(blend), self._batch_size):
            rows = slice(start, start + self._batch_size)
            blend[rows] = self._blend_components(inputs, rows)
        return blend

    def calibrate(self, blend: np.ndarray) -> np.ndarray:
        return apply_offsets(apply_temperature(blend, self._temperature), self._offsets)

    def compute_ood_scores(self, primary_images: np.ndarray) -> np.ndarray:
        """Requires an OOD detector, which format 1 lacks."""
        scores = np.empty(len(primary_images))
        for start in range(0, len(scores), self._batch_size):
            rows = slice(start, start + self._batch_size)
            scores[rows] = self._ood_session.run(None, {"pixels": np.asarray(primary_images[rows])})[0][:, 0]
        return scores

    def _blend_components(self, inputs: ModelInputs, rows: slice) -> Any:
        """Components that begin with the same graphs, such as heads on one backbone, run those once."""
        outputs: dict[tuple[str, ...], np.ndarray] = {}
        blend = 0
        for weight, shape, names in self._components:
            values = inputs[shape][rows]
            for length, name in enumerate(names, 1):
                if names[:length] not in outputs:
                    outputs[names[:length]] = self._sessions[name].run(None, {self._input_names[name]: values})[0]
                values = outputs[names[:length]]
            blend += weight * values
        return blend
