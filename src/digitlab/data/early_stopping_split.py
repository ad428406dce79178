"""The inner split of the training rows that early stopping monitors."""

import numpy as np

from digitlab.data.dataset import Dataset

_EARLY_STOPPING_FOLD_COUNT = 10


def select_early_stopping_rows(dataset: Dataset, is_train: np.ndarray) -> np.ndarray:
    """A mask of about a tenth of the training rows, which select the epoch in place of the validation rows.

    Copies and groups stay on one side, and every class stays in training. The mask is empty if that leaves no split.
    """
    labels, folds = dataset.labels[is_train], dataset.assign_folds(is_train, _EARLY_STOPPING_FOLD_COUNT)
    group_ids = (dataset.cluster_keys if dataset.merged_groups is None else dataset.merged_groups)[is_train]
    candidates = []
    for fold in np.unique(folds):
        is_in_fold = folds == fold
        is_class_only_in_fold = ~np.isin(labels, labels[~is_in_fold])
        is_selected = is_in_fold & ~np.isin(group_ids, group_ids[is_class_only_in_fold])
        if 0 < is_selected.mean() <= 0.5:
            candidates.append(is_selected)

    def rank_candidate(is_selected: np.ndarray) -> tuple[float, int]:
        """Large groups and tiny classes unbalance folds. Up to twice the usual size, prefers the most classes."""
        return max(is_selected.mean(), 2 / _EARLY_STOPPING_FOLD_COUNT), -len(np.unique(labels[is_selected]))

    is_monitored = np.zeros_like(is_train)
    if candidates:
        is_monitored[is_train] = min(candidates, key=rank_candidate)
    return is_monitored
