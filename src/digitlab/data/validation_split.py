"""Selects the rows of a shipped validation split that can serve as the validation set."""

from collections.abc import Sequence

import numpy as np

from digitlab.data.labels import encode_labels
from digitlab.data.raw_data import VALIDATION_SPLIT
from digitlab.data.source import Source


def select_validation_rows(source: Source, classes: Sequence[object]) -> tuple[np.ndarray, list[str]]:
    """Returns the row indices, which are empty if a holdout must be used instead, and messages for the user.

    A copy of a training image would inflate the score, and a copy of a test image would leak test labels.
    """
    training_split, split = source.raw.training_split, source.splits.get(VALIDATION_SPLIT)
    if split is None or split.labels is None or training_split == VALIDATION_SPLIT:
        return np.empty(0, int), []
    labels = encode_labels(split.labels, classes)
    exclusions = {"have a label that the training split lacks": labels < 0}
    for name in (training_split, "test"):
        if name in source.splits:
            exclusions[f"are also in {source.splits[name].origin}"] = np.isin(split.hashes, source.splits[name].hashes)

    is_usable = ~np.logical_or.reduce(list(exclusions.values()))
    reasons = ", ".join(f"{mask.sum():,} {reason}" for reason, mask in exclusions.items() if mask.any())
    if is_usable.mean() < 0.5 or len(np.unique(labels[is_usable])) < 2:
        reasons = f"of its {len(labels):,} images, {reasons}" if reasons else "it has only one class"
        return np.empty(0, int), [f"{split.origin} is only scored, and is not the validation set: {reasons}"]
    note = f"{split.origin} is the validation set" + (f", without the images of which {reasons}" if reasons else "")
    return np.flatnonzero(is_usable), [note]
