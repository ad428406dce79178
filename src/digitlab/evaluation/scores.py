"""Split metrics, confidence intervals and report tables. Labels are class indices; -1 is an unknown label.

Tests compare them with scikit-learn and SciPy, whose import takes longer than a short training.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd

from digitlab.evaluation.metrics import METRICS, LogLoss, RocAuc, compute_class_scores

RELIABILITY_EDGES = np.array([0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0])
_COVERAGES = np.array([1, 0.999, 0.995, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25])
_Z = NormalDist().inv_cdf(0.975)
_CHANCE_Z_SCORE = 2.33  # one-sided p = 0.01
_STRICT_CHANCE_Z_SCORE = 3.09  # one-sided p = 0.001, because a job selects the best of many models


def compute_wilson_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which remains valid for a small `total` and for a proportion of 1."""
    if not total:
        return 0.0, 1.0
    center = count + _Z**2 / 2
    radius = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = (float(bound / (total + _Z**2)) for bound in (center - radius, center + radius))
    return low if count else 0.0, high if count < total else 1.0


def summarize_proportion(name: str, count: int, total: int) -> dict[str, float]:
    low, high = compute_wilson_interval(count, total)
    return {name: count / total, f"{name}_low": low, f"{name}_high": high}


def summarize_accuracy(name: str, probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return summarize_proportion(name, int(np.sum(probabilities.argmax(1) == labels)), len(labels))


def compute_split_metrics(
    split: str, calibrated: np.ndarray, labels: np.ndarray, log_loss: LogLoss
) -> dict[str, float]:
    """Every metric that is defined for one split, by its logged name, so that a run serves any `--metric`."""
    metrics = [
        metric_class(log_loss.is_balanced)
        for metric_class in METRICS.values()
        if calibrated.shape[1] >= metric_class.min_class_count
        and (metric_class is not RocAuc or len(np.unique(labels)) > 1)
    ]
    scores = summarize_accuracy("accuracy", calibrated, labels) | {"rows": len(labels)}
    scores |= {metric.name: metric.score(calibrated, labels) for metric in metrics}
    return {f"{split}_{name}": float(value) for name, value in scores.items()}


def get_scored_splits(names: Iterable[str]) -> list[str]:
    """The splits that have a log loss among the metric `names`. `val` is first, because it selects models."""
    splits = [name.removesuffix("_log_loss") for name in names if name.endswith("_log_loss") and "/" not in name]
    return sorted(splits, key=lambda split: (split != "val", split))


def is_ranking_above_chance(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    """For AUC, under which a model may rank the rows of a rare class well and never predict it."""
    return is_above_chance(probabilities / probabilities.mean(0).clip(min=1e-12), labels)


def is_above_chance(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the mean recall is significantly above that of the same predictions in random order.

    Accuracy is unsuitable: always predicting the majority class can score 99%.
    """
    predictions = probabilities.argmax(1)
    present_labels, class_counts = np.unique(labels, return_counts=True)
    recalls = np.array([np.mean(predictions[labels == label] == label) for label in present_labels])
    chance_recalls = np.array([np.mean(predictions == label) for label in present_labels])
    standard_error = np.sqrt(np.sum(chance_recalls * (1 - chance_recalls) / class_counts))
    gain = np.sum(recalls - chance_recalls)
    # With fewer than ten rows, even perfect predictions cannot reach the strict threshold.
    is_large_gain = gain > np.sum(1 - chance_recalls) / 2
    return bool(gain > (_CHANCE_Z_SCORE if is_large_gain else _STRICT_CHANCE_Z_SCORE) * standard_error)


def compute_accuracy_by_coverage(probabilities: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """Selective classification: accuracy and coverage when abstaining below each confidence threshold."""
    confidence = probabilities.max(1)
    thresholds = np.unique(np.quantile(confidence, 1 - _COVERAGES, method="lower"))
    rows = []
    for threshold in thresholds:
        is_covered = confidence >= threshold
        rows.append(
            {
                "share_answered": is_covered.mean(),
                "least_confidence": repr(float(threshold)),  # full precision: thresholds cluster just below 1
                "answered": is_covered.sum(),
                "passed_on": len(labels) - is_covered.sum(),
                "mistakes": np.count_nonzero(probabilities[is_covered].argmax(1) != labels[is_covered]),
                **summarize_accuracy("accuracy", probabilities[is_covered], labels[is_covered]),
            }
        )
    return pd.DataFrame(rows)


def compute_confusion_matrix(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Counts, with a row for each true class and a column for each predicted one."""
    class_count = probabilities.shape[1]
    cells = (labels.astype(int) * class_count + probabilities.argmax(1))[labels >= 0]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_classification_report(
    probabilities: np.ndarray, labels: np.ndarray, classes: Sequence[object]
) -> pd.DataFrame:
    precision, recall, f1, support = compute_class_scores(probabilities.argmax(1), labels, np.arange(len(classes)))
    correct = np.rint(recall * support).astype(int)
    low, high = np.transpose([compute_wilson_interval(*counts) for counts in zip(correct, support, strict=True)])
    scores = {"precision": precision, "recall": recall, "f1": f1, "images": support}
    return pd.DataFrame({"class": classes, **scores, "right": correct, "recall_low": low, "recall_high": high})


def compute_reliability_bins(probabilities: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """Mean confidence, accuracy and row count in each confidence bin."""
    rows = pd.DataFrame({"confidence": probabilities.max(1), "accuracy": probabilities.argmax(1) == labels})
    bins = rows.groupby(np.digitize(rows["confidence"], RELIABILITY_EDGES[1:-1]))
    return bins.mean().assign(rows=bins.size())


def compute_calibration_error(bins: pd.DataFrame) -> float:
    return float(np.average((bins["confidence"] - bins["accuracy"]).abs(), weights=bins["rows"]))
