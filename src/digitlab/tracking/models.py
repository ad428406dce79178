"""Reads and writes logged models: ONNX components and a manifest, wrapped by `inference/pyfunc.py`."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema

from digitlab.data.dataset import Classes
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.inference.bundle import bundle_model_code
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.tracking.artifacts import download_artifact
from digitlab.tracking.formats import validate_format
from digitlab.tracking.input_example import build_input_example
from digitlab.tracking.legacy_formats import (
    ignore_missing_file,
    is_legacy_format,
    parse_member_tags,
    restore_recipes,
    upgrade_manifest,
)
from digitlab.tracking.records import RunRecord
from digitlab.tracking.store import Store

COMPONENTS_PATH = "artifacts/parts"
_PINNED_PACKAGES = "mlflow", "onnxruntime"
_UNPINNED_PACKAGES = "numpy", "pandas", "joblib", "pillow", "scipy"  # a notebook must keep its loaded versions


@dataclass(frozen=True)
class Manifest:
    format: int
    preprocessor: Preprocessor  # of the primary input shape
    hash_shape: Shape  # at which its stored hashes were computed
    classes: Classes
    temperature: float
    components: list[dict[str, Any]]  # the graph file, ensemble weight and input shape of each component
    row_count: int | None  # the dataset's row count, if the model was also trained on other images
    is_balanced: bool
    entries: dict[str, Any] = field(repr=False)  # the whole file, in the current format

    @property
    def shape(self) -> Shape:
        return self.preprocessor.shape

    @property
    def offsets(self) -> list[float]:
        """The decision offset of each class; empty if the model has none."""
        return list(self.entries.get("decision_offsets", ()))

    @property
    def metric_name(self) -> str:
        return str(self.entries.get("metric", "log_loss"))

    @property
    def is_legacy(self) -> bool:
        return is_legacy_format(self.format)


@dataclass(frozen=True)
class MemberIds:
    """The run IDs of an ensemble's members."""

    included: Sequence[str] = ()  # members whose components are included in the model
    trained: Sequence[str] = ()  # members that the ensemble trained, or their refits, even with weight 0


def _create_empty_hashes() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class TrainingHashes:
    """Hashes of the images that a model was trained on in addition to its dataset."""

    labeled: np.ndarray = field(default_factory=_create_empty_hashes)  # from extra rows, a warm start or a teacher
    adapted: np.ndarray = field(default_factory=_create_empty_hashes)  # the split of an adaptation
    unlabeled: np.ndarray = field(default_factory=_create_empty_hashes)  # from `--unlabeled`

    def merge(self, *others: "TrainingHashes") -> "TrainingHashes":
        arrays_by_field = zip(*(vars(hashes).values() for hashes in (self, *others)), strict=True)
        return TrainingHashes(*(np.unique(np.concatenate(arrays)) for arrays in arrays_by_field))


def read_manifest(uri: str) -> Manifest:
    with download_artifact(uri, f"{COMPONENTS_PATH}/manifest.json", f"the model {uri}") as path:
        return parse_manifest(uri, path)


def parse_manifest(uri: str, path: Path) -> Manifest:
    stored_entries: dict[str, Any] = json.loads(path.read_text("utf-8"))
    validate_format(uri, stored_entries["format"])
    entries = upgrade_manifest(stored_entries)
    return Manifest(
        entries["format"],
        Preprocessor.from_manifest(entries, np.empty(0, np.uint64)),
        Shape(*entries["hash_shape"]),
        entries["classes"],
        entries["temperature"],
        entries["parts"],
        entries["rows"],
        entries["is_balanced"],
        entries,
    )


def read_components(uri: str) -> list[ModelComponent]:
    components = []
    with download_artifact(uri, "", f"the model {uri}") as directory:
        read_shared_graph = functools.cache(lambda name: (directory / COMPONENTS_PATH / name).read_bytes())
        for entry in parse_manifest(uri, directory / COMPONENTS_PATH / "manifest.json").components:
            graph_path = directory / COMPONENTS_PATH / entry["graph"]
            weights_path, recipe_path = graph_path.with_suffix(".safetensors"), graph_path.with_suffix(".yaml")
            components.append(
                ModelComponent(
                    graph_path.read_bytes(),
                    weights_path.read_bytes() if weights_path.exists() else None,
                    entry["weight"],
                    recipe_path.read_text("utf-8") if recipe_path.exists() else None,
                    entry["saw_holdout"],
                    shape=Shape(*entry["shape"]),
                    feature_graphs=tuple(map(read_shared_graph, entry.get("features", ()))),
                    pretrained=entry.get("pretrained"),
                )
            )
    return components


def read_components_with_recipes(store: Store, model_uri: str, run_id: str | None) -> list[ModelComponent]:
    """Also restores the recipes of a format 1 model, which further training requires."""
    return restore_recipes(store, read_components(model_uri), run_id)


def read_training_hashes(uri: str) -> np.ndarray:
    """Returns the dataset's image hashes in row order, holdout included, then those of any other training data."""
    return _read_array(uri, "training_hashes.npy")


def read_training_labels(uri: str) -> np.ndarray:
    """Returns the class indices of the dataset's rows, in the order of `read_training_hashes`."""
    return _read_array(uri, "training_labels.npy")


def read_adapted_hashes(uri: str) -> np.ndarray:
    """Returns the hashes of the images that the model was adapted to."""
    return _read_optional_hashes(uri, "adapted_hashes.npy")


def read_unlabeled_hashes(uri: str) -> np.ndarray:
    """Returns the hashes of the images that the model was trained on through `--unlabeled`."""
    return _read_optional_hashes(uri, "unlabeled_hashes.npy")


def _read_optional_hashes(uri: str, filename: str) -> np.ndarray:
    with ignore_missing_file():
        return _read_array(uri, filename)
    return _create_empty_hashes()


def _read_array(uri: str, filename: str) -> np.ndarray:
    with download_artifact(uri, f"{COMPONENTS_PATH}/{filename}", f"the model {uri}") as path:
        return np.asarray(np.load(path))


def read_members(uri: str, lineage_tags: Mapping[str, str]) -> MemberIds:
    """`lineage_tags` are those of the model's run or version."""
    manifest = read_manifest(uri)
    if manifest.is_legacy:
        return MemberIds(*parse_member_tags(lineage_tags))
    return MemberIds(manifest.entries["members"], manifest.entries["trained"])


def get_model_uri(run: RunRecord) -> str:
    if run.model_uri is None:
        raise DigitlabError(f"run {run.id} ({run.name}, {run.status}) has no model")
    return run.model_uri


def save_pyfunc(output_directory: Path, components_directory: Path, classes: Classes, run_id: str) -> None:
    label_column = ColSpec("long" if isinstance(classes[0], int) else "string", "label")
    probability_columns = [ColSpec("double", name) for name in ("confidence", *(f"p_{name}" for name in classes))]
    code_path = output_directory.with_name("digitlab_model.py")
    code_path.write_text(bundle_model_code(), "utf-8")
    manifest = parse_manifest(f"the model of run {run_id}", components_directory / "manifest.json")
    mlflow.pyfunc.save_model(
        str(output_directory),
        python_model=str(code_path),
        artifacts={"parts": str(components_directory)},
        # No input signature covers all supported input formats, so the wrapper validates them.
        signature=ModelSignature(outputs=Schema([label_column, *probability_columns, ColSpec("boolean", "familiar")])),
        input_example=build_input_example(manifest.preprocessor),
        pip_requirements=[*(f"{name}=={version(name)}" for name in _PINNED_PACKAGES), *_UNPINNED_PACKAGES],
        mlflow_model=Model(run_id=run_id),
        # Has no uv project. By default MLflow copies the working directory's, including index passwords.
        uv_project_path=components_directory,
    )
    code_path.unlink()
