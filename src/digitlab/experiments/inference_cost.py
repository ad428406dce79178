"""Measures a packaged model's size and single-image latency, which the leaderboard shows."""

import json
import time
from pathlib import Path

import numpy as np

from digitlab.inference.predictor import Predictor
from digitlab.tracking.models import COMPONENTS_PATH

_TIME_BUDGET_SECONDS = 0.005
_MIN_CALL_COUNT = 2  # the first call allocates buffers


def measure_inference_cost(model_directory: Path) -> dict[str, float]:
    """The latency is the minimum over a few calls, because other processes only ever add to it."""
    directory = model_directory / COMPONENTS_PATH
    predictor = Predictor(directory, json.loads((directory / "manifest.json").read_text("utf-8")))
    shapes = [preprocessor.shape for preprocessor in predictor.preprocessors]
    inputs = {shape: np.zeros((1, *shape.axes), np.uint8) for shape in shapes}
    durations: list[float] = []
    while len(durations) < _MIN_CALL_COUNT or sum(durations[1:]) < _TIME_BUDGET_SECONDS:
        start = time.perf_counter()
        predictor.predict(inputs)
        durations.append(time.perf_counter() - start)
    byte_count = sum(path.stat().st_size for path in model_directory.rglob("*") if path.is_file())
    return {"size_MB": byte_count / 1e6, "latency_ms": 1000 * min(durations)}
