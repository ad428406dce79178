"""Hash-based holdout split. Adding, removing or relabeling rows moves almost no other row across the split."""

from dataclasses import dataclass

import numpy as np

HOLDOUT_FRACTION = 0.1
MIN_CONSTANT_CLASS_ROW_COUNT = 10  # of which one is held out
_MIN_CLASS_FRACTION = 0.05  # held out of each class; sampling by hash alone could hold out no rows
_HASH_BUCKET_COUNT = 10_000
_MAX_EXCESS = 0.05  # fraction of a class
_SIZE_TOLERANCE = 0.01  # fraction of a class by which clusters may resize its holdout before other rows move


@dataclass(frozen=True)
class PreviousSplit:
    """The image hashes of an earlier model's dataset, and those of its holdout."""

    hashes: np.ndarray
    val_hashes: np.ndarray
    is_binding: bool = True  # known rows keep their side even where that splits a cluster of near-duplicates


def choose_holdout(
    hashes: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
    previous_split: PreviousSplit | None,
    keys: np.ndarray | None = None,
) -> np.ndarray:
    """The holdout mask for rows in hash order. Rows in `previous_split` stay on their side.

    Rows with equal cluster `keys` share a side. With `groups`, pass the keys to `merge_groups_by_duplicates` too.
    """
    hash_fractions = (hashes % _HASH_BUCKET_COUNT) / _HASH_BUCKET_COUNT  # uniform from 0 to 1, and fixed for each image
    previous_sides = np.zeros(len(hashes))  # -1: previously held out; 1: previously trained on; 0: new
    if previous_split:
        previous_sides[np.isin(hashes, previous_split.hashes)] = 1
        previous_sides[np.isin(hashes, previous_split.val_hashes)] = -1
    keys = hashes if keys is None else keys
    is_clustered = np.isin(keys, keys[keys != hashes])
    is_binding = previous_split is not None and previous_split.is_binding
    if groups is not None:
        if not is_binding:  # a group that a cluster joins across the previous split goes to the training side
            previous_sides[np.isin(groups, np.intersect1d(groups[is_clustered], groups[previous_sides > 0]))] = 1
        elif is_clustered.any():
            groups = _detach_validation_rows(groups, previous_sides, np.isin(groups, groups[is_clustered]))
        return _choose_groups(groups, labels, hash_fractions, previous_sides)
    is_val = _choose_images(hashes, labels, hash_fractions + previous_sides)
    if not is_clustered.any():
        return is_val
    if is_binding:
        units = _detach_validation_rows(np.unique(keys, return_inverse=True)[1], previous_sides, is_clustered)
        _, first_rows, units = np.unique(units, return_index=True, return_inverse=True)
        keys = hashes[first_rows][units]
    is_cluster_val = _choose_clusters(keys, labels, previous_sides, is_val, np.unique(labels[is_clustered]), is_binding)
    # A class with no cluster that may be held out keeps its holdout of single images.
    is_missing = ~np.isin(labels, labels[is_cluster_val])
    return is_cluster_val | np.isin(hashes, hashes[is_val & is_missing])


def mark_constant_classes(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask of the classes that consist of many copies of one image, such as an empty cell.

    New data will hold the same image, so these copies may be on both sides.
    """
    first_hashes = hashes[np.unique(labels, return_index=True)[1]]
    is_constant = np.bincount(labels, hashes != first_hashes[labels]) == 0
    return np.asarray((is_constant & (np.bincount(labels) >= MIN_CONSTANT_CLASS_ROW_COUNT))[labels])


def _detach_validation_rows(units: np.ndarray, previous_sides: np.ndarray, is_clustered: np.ndarray) -> np.ndarray:
    """Splits each clustered unit that straddles the previous split. Its new rows stay with its training rows."""
    return 2 * units + (is_clustered & (previous_sides < 0) & np.isin(units, units[previous_sides > 0]))


def _choose_clusters(
    keys: np.ndarray,
    labels: np.ndarray,
    previous_sides: np.ndarray,
    is_image_val: np.ndarray,
    clustered_labels: np.ndarray,
    is_binding: bool,
) -> np.ndarray:
    """Revises `is_image_val`, the holdout of single images, so that `clustered_labels` hold out whole clusters.

    Clusters are taken in the order of their keys' hash fractions while that brings the row count nearer to its target.
    """
    distinct_keys, first_rows, clusters, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    was_trained = np.bincount(clusters, previous_sides > 0) > 0
    was_held_out = (np.bincount(clusters, previous_sides < 0) > 0) & ~was_trained
    priorities = (distinct_keys % _HASH_BUCKET_COUNT) / _HASH_BUCKET_COUNT + was_trained
    is_revised = np.isin(labels[first_rows], clustered_labels)
    is_chosen = np.where(is_revised, was_held_out, is_image_val[first_rows])
    class_sizes = np.bincount(labels)
    val_counts = np.bincount(labels, is_chosen[clusters]).astype(int)
    labels_by_cluster, ends = labels[np.argsort(clusters, kind="stable")], np.cumsum(sizes)

    def move_cluster(cluster: int, to_val: bool) -> None:
        """Does nothing if the move would leave some class without training rows."""
        cluster_labels = labels_by_cluster[ends[cluster] - sizes[cluster] : ends[cluster]]
        counts = np.bincount(cluster_labels, minlength=len(class_sizes))
        if not to_val or (val_counts + counts < class_sizes)[cluster_labels].all():
            val_counts[:] += counts if to_val else -counts
            is_chosen[cluster] = to_val

    def is_improvement(label: int, row_count: int, target_count: float) -> bool:
        """Whether `row_count` more rows come nearer to `target_count` without exceeding it by much."""
        excess = val_counts[label] + row_count - target_count
        return bool(excess < min(row_count / 2, max(1, _MAX_EXCESS * class_sizes[label])))

    for label in clustered_labels:
        is_in_class = labels == label
        class_size = int(class_sizes[label])
        members, row_counts = np.unique(clusters[is_in_class], return_counts=True)
        order = np.argsort(priorities[members], kind="stable")
        members, row_counts = members[order], row_counts[order]
        lower = upper = HOLDOUT_FRACTION * class_size
        if len(members) > class_size / 2:  # mostly single images: accepting their row count moves fewest rows
            lower, upper = sorted((lower, int(np.count_nonzero(is_image_val[is_in_class]))))
        min_count, max_count = _MIN_CLASS_FRACTION * class_size, upper + _SIZE_TOLERANCE * class_size
        target_count = max(min_count, lower - _SIZE_TOLERANCE * class_size)

        for index in np.flatnonzero(is_chosen[members])[::-1]:
            if val_counts[label] > class_size / 2 and row_counts[index] < val_counts[label]:
                move_cluster(members[index], to_val=False)
        is_eligible = ~is_chosen[members] & ~was_trained[members]
        is_new_class = not previous_sides[is_in_class].any()
        for cluster, row_count in zip(members[is_eligible].tolist(), row_counts[is_eligible].tolist(), strict=True):
            limit = max_count if priorities[cluster] < HOLDOUT_FRACTION else target_count if is_new_class else min_count
            if is_improvement(label, row_count, limit):
                move_cluster(cluster, to_val=True)
        if val_counts[label] < int(min_count) and not is_binding:
            for cluster, row_count in zip(members.tolist(), row_counts.tolist(), strict=True):
                if not is_chosen[cluster] and is_improvement(label, row_count, target_count):
                    move_cluster(cluster, to_val=True)
        # Every remaining cluster is too large for the target, so the smallest is taken.
        for index in np.argsort(row_counts, kind="stable"):
            if val_counts[label] and (val_counts[label] >= min_count / 2 or row_counts[index] > class_size / 3):
                break
            if not is_chosen[members[index]] and not (is_binding and was_trained[members[index]]):
                move_cluster(members[index], to_val=True)
    return is_chosen[clusters]


def _choose_images(hashes: np.ndarray, labels: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    # Copies of an image share the side of its first row; otherwise a model would be scored on rows that it trained on.
    _, first_rows, image_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    labels, priorities = labels[first_rows], priorities[first_rows]
    is_chosen = np.zeros(len(first_rows), bool)
    for label in np.unique(labels):
        image_indices = np.flatnonzero(labels == label)
        sampled_count = np.count_nonzero(priorities[image_indices] < HOLDOUT_FRACTION)
        untrained_count = np.count_nonzero(priorities[image_indices] < 1)
        min_count = max(1, min(int(_MIN_CLASS_FRACTION * len(image_indices)), untrained_count))
        val_count = min(max(sampled_count, min_count), len(image_indices) // 2)
        is_chosen[image_indices[np.argsort(priorities[image_indices], kind="stable")[:val_count]]] = True
    return is_chosen[image_of_row]


def _choose_groups(
    groups: np.ndarray, labels: np.ndarray, hash_fractions: np.ndarray, previous_sides: np.ndarray
) -> np.ndarray:
    """Holds out groups in order of hash fraction, wherever that brings the row count closer to its target."""
    _, first_rows, groups, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    previous_sides = np.sign(np.bincount(groups, previous_sides))
    labels_of_group = np.split(labels[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    train_counts = np.bincount(labels)
    is_chosen = np.zeros(len(sizes), bool)
    target_count = HOLDOUT_FRACTION * len(labels)

    def hold_out_group(group: int) -> int:
        """Returns the number of rows held out: 0 if that would leave a class without training rows."""
        counts = np.bincount(labels_of_group[group], minlength=len(train_counts))
        if (counts == train_counts).any():
            return 0
        train_counts[:] -= counts
        is_chosen[group] = True
        return int(sizes[group])

    val_count = 0
    for group in np.lexsort((hash_fractions[first_rows], previous_sides)):
        is_closer_to_target = val_count + sizes[group] / 2 < target_count
        is_movable = previous_sides[group] == 0 or val_count < target_count / 2
        if previous_sides[group] < 0 or (is_closer_to_target and is_movable):
            val_count += hold_out_group(group)
    for group in np.argsort(sizes, kind="stable"):
        val_count = val_count or hold_out_group(int(group))
    return is_chosen[groups]
