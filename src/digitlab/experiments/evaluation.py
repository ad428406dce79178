"""Calibrates a trained model, scores it on every labeled split, and formats the scores and warnings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.console import format_interval
from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.data.labels import encode_labels
from digitlab.data.near_duplicates.embedding_matches import find_embedding_matches
from digitlab.data.source import Split
from digitlab.evaluation.calibration import cross_calibrate, fit_temperature
from digitlab.evaluation.decision_offsets import DecisionOffsets, choose_offsets
from digitlab.evaluation.diagnostics import (
    diagnose_overlap,
    diagnose_predictions,
    diagnose_rare_classes,
    diagnose_unknown_labels,
)
from digitlab.evaluation.duplicates import NearDuplicateFinder, count_overlap, is_leak
from digitlab.evaluation.metrics import METRICS, LogLoss, get_metric
from digitlab.evaluation.scores import compute_split_metrics, get_scored_splits
from digitlab.experiments.trained_model import TrainedModel
from digitlab.inference.component_prediction import embed_with_component
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.inference.temperature import apply_offsets, apply_temperature
from digitlab.reports.model import SplitPredictions

ADAPTED_WARNING = "the model was adapted to these images, without their labels, and may score lower on others"


@dataclass(frozen=True)
class EvaluationResult:
    temperature: float
    splits: list[SplitPredictions]
    log_loss: LogLoss
    offsets: DecisionOffsets | None = None

    def compute_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for predictions in self.splits:
            metrics |= compute_split_metrics(
                predictions.split, predictions.probabilities, predictions.labels, self.log_loss
            )
        return metrics


def evaluate_model(model: TrainedModel, dataset: Dataset) -> EvaluationResult:
    """`val` is the first split. The temperature and decision offsets are fitted on it, so it is cross-fitted."""
    is_val = model.is_val
    labels = dataset.labels[is_val]
    temperature = fit_temperature(model.val, labels, dataset.is_balanced)
    calibrated = cross_calibrate(model.val, labels, dataset.is_balanced)
    split_probabilities = {
        name: apply_temperature(probabilities, temperature) for name, probabilities in model.evaluation_splits.items()
    }
    if offsets := choose_offsets(calibrated, labels, get_metric(dataset)):
        calibrated = apply_offsets(calibrated, offsets.cross_fitted)
        split_probabilities = {
            name: apply_offsets(values, offsets.values) for name, values in split_probabilities.items()
        }
    names = None if dataset.names is None else dataset.names[is_val]
    val = SplitPredictions(
        "val", dataset.classes, dataset.images[is_val], labels, dataset.get_file_rows(is_val), names, calibrated
    )
    other_splits = [
        build_split_predictions(name, split, dataset.classes, split_probabilities[name])
        for name, split in dataset.evaluation_splits.items()
        if split.labels is not None and name in model.evaluation_splits
    ]
    return EvaluationResult(temperature, [val, *other_splits], LogLoss(dataset.is_balanced), offsets)


def validate_objective(dataset: Dataset, aim: str) -> None:
    """Raises if the split `aim` cannot select models by the dataset's metric."""
    dataset.validate_objective_split(aim)
    if (split := dataset.evaluation_splits.get(aim)) and split.labels is not None:
        get_metric(dataset).validate_labels(encode_labels(split.labels, dataset.classes), aim)


def build_split_predictions(
    name: str, split: Split, classes: Sequence[object], probabilities: np.ndarray
) -> SplitPredictions:
    assert split.labels is not None
    labels = encode_labels(split.labels, classes)
    return SplitPredictions(name, classes, split.images, labels, np.arange(len(labels)), split.names, probabilities)


def build_held_out_predictions(model: TrainedModel, dataset: Dataset, evaluation: EvaluationResult) -> SplitPredictions:
    """All rows, if the model has out-of-fold probabilities beyond its validation rows."""
    if model.out_of_fold is None or model.is_val.all():
        return evaluation.splits[0]
    probabilities = apply_temperature(model.out_of_fold, evaluation.temperature)
    if evaluation.offsets:
        probabilities = apply_offsets(probabilities, evaluation.offsets.values)
    probabilities[model.is_val] = evaluation.splits[0].probabilities
    return SplitPredictions(
        "val", dataset.classes, dataset.images, dataset.labels, dataset.file_rows, dataset.names, probabilities
    )


def find_warnings(
    evaluation: EvaluationResult, dataset: Dataset, components: Sequence[ModelComponent] = ()
) -> list[str]:
    """One warning for each reason that a split's score may be misleading."""
    probes = (component for component in components if component.feature_graphs and component.shape == dataset.shape)
    probe = next((probe for probe in probes if not parse_recipe_yaml(ProbeRecipe, str(probe.recipe)).epochs), None)
    # A backbone's input is large, and the pixel comparison needs only the small images that were hashed.
    view, is_train = dataset.with_shape(dataset.hash_shape) if probe else dataset, ~dataset.is_val
    near_duplicates = NearDuplicateFinder(view.images[is_train], dataset.hashes[is_train])
    lines = []
    for predictions in evaluation.splits:
        warnings = diagnose_predictions(
            predictions.probabilities, predictions.labels, predictions.classes, dataset.metric_name
        )
        split = dataset.evaluation_splits.get(predictions.split)
        if split is None:
            images = view.images[dataset.is_val]
            duplicate_count = 0
            if not (dataset.is_balanced or evaluation.offsets):
                class_counts = np.bincount(dataset.labels)
                warnings += diagnose_rare_classes(
                    predictions.probabilities, predictions.labels, predictions.classes, class_counts
                )
        else:
            assert split.labels is not None
            images = view.evaluation_splits[predictions.split].images
            duplicate_count = count_overlap(split.hashes, dataset.hashes)
            warnings += diagnose_unknown_labels(split.labels, dataset.classes)
        is_near_duplicate = near_duplicates.mark_matches(images)
        if split and probe:
            is_near_duplicate |= _mark_embedding_matches(probe, dataset, split.images) & ~np.isin(
                split.hashes, dataset.hashes
            )
        warnings += diagnose_overlap(len(images), duplicate_count, int(is_near_duplicate.sum()))
        lines += [f"{predictions.split}: {warning}" for warning in warnings]
    return lines


def _mark_embedding_matches(probe: ModelComponent, dataset: Dataset, images: np.ndarray) -> np.ndarray:
    """A frozen probe has cached all these embeddings."""
    references, queries = (
        embed_with_component(probe, rows, get_default_thread_count()) for rows in (dataset.images, images)
    )
    return find_embedding_matches(references, dataset.labels, queries).is_query_matched


def get_adaptation_metrics(name: str, split: Split, *unlabeled_hashes: np.ndarray) -> dict[str, float]:
    """Flags a split that the model was adapted to. It is a metric, so that it is copied with the split's scores."""
    overlap_count = count_overlap(split.hashes, np.concatenate(unlabeled_hashes))
    return {f"{name}_adapted": 1.0} if is_leak(overlap_count, len(split.hashes)) else {}


def format_scores(metrics: Mapping[str, float], metric_name: str = LogLoss.name) -> str:
    """Each accuracy is followed by its 95% confidence interval."""
    scores = [f"{split}_accuracy {_format_accuracy(metrics, split)}" for split in get_scored_splits(metrics)]
    for name in dict.fromkeys([f"val_{metric_name}", "val_log_loss"]):
        if name in metrics and name != "val_accuracy":
            scores.append(f"{name} {metrics[name]:.4f}")
    if "train_seconds" in metrics:
        scores.append(f"train_seconds {metrics['train_seconds']:.1f}")
    return ", ".join(scores)


def format_split_scores(metrics: Mapping[str, float], split: str, metric_name: str = LogLoss.name) -> str:
    row_count = metrics[f"{split}_rows"]
    scores = [f"{metrics[f'{split}_accuracy'] * row_count:,.0f} of {row_count:,.0f} correct"]
    for name in dict.fromkeys(["balanced_accuracy", "macro_f1", "auc", metric_name]):
        if f"{split}_{name}" in metrics and name not in ("accuracy", LogLoss.name):
            scores.append(f"{METRICS[name].title} {metrics[f'{split}_{name}']:.4f}")
    return f"{split}: {', '.join(scores)}"


def select_model_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics that describe a run's model, which a parent run copies. Job-specific metrics contain a slash."""
    return {name: value for name, value in metrics.items() if "/" not in name}


def _format_accuracy(metrics: Mapping[str, float], split: str) -> str:
    text = format_interval(*(metrics.get(f"{split}_accuracy{suffix}", math.nan) for suffix in ("", "_low", "_high")))
    return f"{text} adapted" if f"{split}_adapted" in metrics else text
