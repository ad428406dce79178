"""Computes and reports heat maps for a model's worst errors, within a time budget that its splits share."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.shape import Shape
from digitlab.evaluation.occlusion import Misclassification, iterate_heat_maps
from digitlab.experiments.trained_model import TrainedModel
from digitlab.inference.predictor import Predictor
from digitlab.reports.heat_maps import report_heat_maps
from digitlab.reports.model import SplitPredictions
from digitlab.tracking.models import COMPONENTS_PATH
from digitlab.tracking.runs import Run

MAX_MAPS_PER_SPLIT = 6
_TRAINING_TIME_FRACTION = 0.01
_BUDGET_RANGE_SECONDS = 0.3, 3.0  # bounded, because a model that trained on a GPU predicts here on the CPU

type GetImage = Callable[[str, int, Shape], np.ndarray]  # from a split's name, a row index and an input shape


def log_training_heat_maps(run: Run, dataset: Dataset, model: TrainedModel, splits: Sequence[SplitPredictions]) -> None:
    """Requires the model's files in `run`."""
    if not _list_worst_errors(splits):
        return
    directory = run.model_directory / COMPONENTS_PATH
    predictor = Predictor(directory, json.loads((directory / "manifest.json").read_text("utf-8")))
    views = {preprocessor.shape: dataset.with_shape(preprocessor.shape) for preprocessor in predictor.preprocessors}

    def get_image(split_name: str, index: int, shape: Shape) -> np.ndarray:
        if split_name == "val":
            return views[shape].images[np.flatnonzero(model.is_val)[index]]
        return views[shape].evaluation_splits[split_name].images[index]

    budget_seconds = float(np.clip(_TRAINING_TIME_FRACTION * model.seconds, *_BUDGET_RANGE_SECONDS))
    log_heat_maps(run.artifacts / "reports", predictor, splits, get_image, budget_seconds)


def log_heat_maps(
    output_directory: Path,
    predictor: Predictor,
    splits: Sequence[SplitPredictions],
    get_image: GetImage,
    budget_seconds: float,
) -> None:
    shapes = [preprocessor.shape for preprocessor in predictor.preprocessors]
    rows = _list_worst_errors(splits)
    errors = (
        Misclassification(
            {shape: get_image(predictions.split, index, shape) for shape in shapes},
            predictions.labels[index],
            predictions.probabilities[index].argmax(),
        )
        for predictions, index in rows
    )

    def predict(inputs: Mapping[Shape, np.ndarray]) -> np.ndarray:
        return predictor.calibrate(predictor.predict_blend(inputs))

    results = list(zip(rows, iterate_heat_maps(predict, errors, budget_seconds), strict=False))
    for predictions in splits:
        if heat_maps := {index: heat_map for (owner, index), heat_map in results if owner is predictions}:
            images = [get_image(predictions.split, index, shapes[0]) for index in heat_maps]
            report_heat_maps(output_directory, predictions, heat_maps, images)


def _list_worst_errors(splits: Sequence[SplitPredictions]) -> list[tuple[SplitPredictions, int]]:
    """Each split's worst error comes first, then each one's second, so that a short budget covers every split."""
    ranked_rows = []
    for predictions in splits:
        errors = predictions.find_errors()
        errors = errors[predictions.labels[errors] >= 0][:MAX_MAPS_PER_SPLIT]
        ranked_rows += [(rank, predictions, index) for rank, index in enumerate(errors.tolist())]
    return [(predictions, index) for _, predictions, index in sorted(ranked_rows, key=lambda row: row[0])]
