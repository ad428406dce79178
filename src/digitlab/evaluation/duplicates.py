"""Finds identical and nearly identical images, within a split and between splits."""

import numpy as np
import pandas as pd

from digitlab.data.hashing import hash_images
from digitlab.data.near_duplicates.detection import NearDuplicateIndex

_MAX_OVERLAP_FRACTION = 0.01


def find_duplicate_images(hashes: np.ndarray, labels: np.ndarray | None, names: np.ndarray | None) -> pd.DataFrame:
    """A table of the rows whose image occurs more than once."""
    rows = pd.DataFrame({"row": np.arange(len(hashes)), "image": hashes, "label": labels})
    if names is not None:
        rows.insert(1, "id", names)
    rows = rows[rows.duplicated("image", keep=False)]
    duplicates = rows.groupby("image")
    return rows.assign(
        first_row=duplicates["row"].transform("min"), conflicting=duplicates["label"].transform("nunique") > 1
    ).drop(columns="image")


def count_overlap(hashes: np.ndarray, training_hashes: np.ndarray) -> int:
    """The number of `hashes` that are in `training_hashes`."""
    return int(np.isin(hashes, training_hashes).sum())


def is_leak(overlap_count: int, row_count: int) -> bool:
    """Tolerates a small overlap, because independent splits can share an image, such as a blank one."""
    return overlap_count > _MAX_OVERLAP_FRACTION * row_count


class NearDuplicateFinder:
    """Finds near-duplicates of the reference `images`."""

    def __init__(self, images: np.ndarray, hashes: np.ndarray) -> None:
        self._index = NearDuplicateIndex(images, hashes)

    def mark_matches(self, images: np.ndarray) -> np.ndarray:
        """A mask of the `images` that have a near-duplicate. Exact duplicates do not count."""
        return self._index.mark_matches(images, hash_images(images))
