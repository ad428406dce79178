"""Deterministic cross-validation folds. No random numbers are used, so no seed or library version changes them."""

import heapq
from collections.abc import Sequence

import numpy as np

from digitlab.errors import DigitlabError


def assign_folds(keys: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, fold_count: int) -> np.ndarray:
    """Each row's fold. Rows are in hash order, which is equivalent to a shuffle. Equal `keys` share a fold."""
    if groups is not None:
        sizes = np.bincount(groups)
        fold_of_group = np.empty(len(sizes), int)
        fold_sizes = np.zeros(fold_count, int)
        for group in np.argsort(-sizes, kind="stable"):
            fold_of_group[group] = fold_sizes.argmin()
            fold_sizes[fold_of_group[group]] += sizes[group]
        return fold_of_group[groups]
    # Copies of an image share the fold of its first row; otherwise a model would be scored on rows that it trained on.
    _, first_rows, image_of_row = np.unique(keys, return_index=True, return_inverse=True)
    if (keys[1:] < keys[:-1]).any():  # keys are sorted like the hashes, unless some cluster has distinct images
        return _assign_clusters(image_of_row, labels[first_rows], fold_count)
    fold_of_image = np.empty(len(first_rows), int)
    for label in np.unique(labels):
        image_indices = np.flatnonzero(labels[first_rows] == label)
        fold_of_image[image_indices] = np.arange(len(image_indices)) % fold_count
    return fold_of_image[image_of_row]


def _assign_clusters(clusters: np.ndarray, cluster_labels: np.ndarray, fold_count: int) -> np.ndarray:
    """Largest first, each cluster goes to the fold with the fewest rows of its class, then the fewest in total."""
    sizes = np.bincount(clusters)
    fold_of_cluster = np.empty(len(sizes), int)
    total_counts = np.zeros(fold_count, int)
    for label in np.unique(cluster_labels):
        members = np.flatnonzero(cluster_labels == label)
        members = members[np.argsort(-sizes[members], kind="stable")]
        heap = sorted((0, total_count, fold) for fold, total_count in enumerate(total_counts.tolist()))
        for cluster, size in zip(members.tolist(), sizes[members].tolist(), strict=True):
            class_count, total_count, fold = heap[0]
            heapq.heapreplace(heap, (class_count + size, total_count + size, fold))
            fold_of_cluster[cluster] = fold
        for _, total_count, fold in heap:
            total_counts[fold] = total_count
    return fold_of_cluster[clusters]


def select_fold_keys(keys: np.ndarray, hashes: np.ndarray, labels: np.ndarray, fold_count: int) -> np.ndarray:
    """`keys`, with the largest clusters halved until there is one for each fold; `hashes` if folds cannot use them."""
    keys = keys.copy()
    while len(distinct_keys := np.unique(keys)) < fold_count and (keys != hashes).any():
        largest = max(distinct_keys, key=lambda key: len(np.unique(hashes[keys == key])))
        member_hashes = np.unique(hashes[keys == largest])
        middle = member_hashes[len(member_hashes) // 2]
        keys[(keys == largest) & (hashes >= middle)] = middle
    if (keys == hashes).all():
        return keys
    # Clusters that span classes can put all of a small class into one fold, which leaves none of it to train on.
    cells = np.unique(labels * fold_count + assign_folds(keys, labels, None, fold_count))
    return hashes if (np.bincount(cells // fold_count) == 1).any() else keys


def validate_class_sizes(hashes: np.ndarray, labels: np.ndarray, classes: Sequence[object], fold_count: int) -> None:
    """Every class needs one distinct image per fold, and at least 2 for a holdout."""
    _, first_rows = np.unique(hashes, return_index=True)
    min_count = max(fold_count, 2)
    for name, image_count in zip(classes, np.bincount(labels[first_rows], minlength=len(classes)), strict=True):
        if image_count < min_count:
            purpose = "a holdout" if fold_count == 1 else f"{fold_count} folds"
            raise DigitlabError(
                f"class {name!r} has {image_count} distinct images, too few for {purpose}; "
                "it needs at least {min_count}"
            )


def validate_group_folds(row_folds: np.ndarray, labels: np.ndarray, classes: Sequence[object], fold_count: int) -> None:
    """Every class must have training rows, whichever fold is held out."""
    if row_folds.max() + 1 < fold_count:
        raise DigitlabError(
            f"{fold_count} folds need at least {fold_count} groups, but there are {row_folds.max() + 1}"
        )
    for label, name in enumerate(classes):
        if len(np.unique(row_folds[labels == label])) == 1:
            raise DigitlabError(
                f"all images of class {name!r} are in the groups of one fold, so that fold has no training rows "
                "of the class; each class must occur in groups of at least 2 folds"
            )
