"""Warnings about misleading scores: chance-level accuracy, class imbalance, unknown labels and leakage."""

from collections.abc import Sequence

import numpy as np

from digitlab.evaluation.duplicates import is_leak
from digitlab.evaluation.metrics import RocAuc
from digitlab.evaluation.scores import is_above_chance, is_ranking_above_chance

_MAX_LISTED_NAMES = 5
_RARE_RATIO, _VERY_RARE_RATIO = 1 / 4, 1 / 20  # relative to the size of the largest class
_MAX_ACCURACY_GAP = 0.05


def diagnose_predictions(
    probabilities: np.ndarray, labels: np.ndarray, classes: Sequence[object], metric_name: str
) -> list[str]:
    present_labels = np.unique(labels[labels >= 0])
    if len(present_labels) > 1 and not (
        is_above_chance(probabilities, labels)
        or (metric_name == RocAuc.name and is_ranking_above_chance(probabilities, labels))
    ):
        return ["the model is not significantly better than chance on these rows"]
    if unpredicted := [classes[label] for label in np.setdiff1d(present_labels, probabilities.argmax(1))]:
        return [f"the model never predicts {_format_names(unpredicted)}"]
    return []


def diagnose_rare_classes(
    probabilities: np.ndarray, labels: np.ndarray, classes: Sequence[object], class_counts: np.ndarray
) -> list[str]:
    """A very rare class always gets the warning, because it has too few validation rows to measure a gap."""
    ratios = class_counts / class_counts.max()
    is_correct, is_rare = probabilities.argmax(1) == labels, ratios[labels] < _RARE_RATIO
    has_accuracy_gap = is_rare.any() and is_correct[is_rare].mean() < is_correct.mean() - _MAX_ACCURACY_GAP
    if not (has_accuracy_gap or ratios.min() < _VERY_RARE_RATIO):
        return []
    rare_classes = _format_names([classes[label] for label in np.flatnonzero(ratios < _RARE_RATIO).tolist()])
    return [
        f"the rare classes ({rare_classes}) get {is_correct[is_rare].sum():,} of {is_rare.sum():,} correct, "
        "which overall accuracy does not show; if they matter as much as the others, add --balance"
    ]


def diagnose_unknown_labels(labels: np.ndarray, classes: Sequence[object]) -> list[str]:
    """`labels` are strings, as spelled in the split's file."""
    known = [str(name) for name in classes]
    is_unknown = ~np.isin(labels, known)
    if not is_unknown.any():
        return []
    unknown = np.unique(labels[is_unknown]).tolist()
    count = is_unknown.sum()
    line = f"{count:,} images have a label that the model lacks ({_format_names(unknown)}), and count as errors"
    spellings = {_normalize_spelling(name): name for name in known}
    if similar_label := next((name for name in unknown if _normalize_spelling(name) in spellings), None):
        line += f"; {similar_label!r} is spelled {spellings[_normalize_spelling(similar_label)]!r} in the training data"
    return [line]


def diagnose_overlap(row_count: int, duplicate_count: int, near_duplicate_count: int = 0) -> list[str]:
    lines = []
    if duplicate_count:
        lines.append(
            f"{duplicate_count:,} of the {row_count:,} images are also training images, "
            "so scores are optimistically biased"
        )
    if is_leak(near_duplicate_count, row_count):
        lines.append(
            f"{near_duplicate_count:,} of the {row_count:,} images are near-duplicates of training images, "
            "so scores are optimistically biased"
        )
    return lines


def _normalize_spelling(label: str) -> str:
    return label.casefold().replace("_", " ").lstrip("+0")


def _format_names(names: Sequence[object]) -> str:
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"{listed} and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else listed
