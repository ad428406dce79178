"""Keeps the rows that a logged model was trained on out of validation, when another model derives from it."""

import contextlib
from dataclasses import replace

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.holdout import PreviousSplit
from digitlab.errors import MissingError
from digitlab.registry.alignment import align_dataset
from digitlab.registry.previous_split import read_val_hashes
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.models import Manifest, TrainingHashes


def read_inherited_hashes(model: LoadedModel, run_id: str | None) -> TrainingHashes:
    """Everything that `model` was trained on, which excludes its holdout unless a component saw that."""
    labeled = model.training_hashes
    if not any(entry["saw_holdout"] for entry in model.manifest.components):
        with contextlib.suppress(MissingError):  # the holdout is then unknown, so all rows count as trained on
            labeled = np.setdiff1d(labeled, read_val_hashes(model.uri, run_id, labeled))
    return TrainingHashes(np.unique(labeled), model.adapted_hashes, model.unlabeled_hashes)


def hold_out_untrained_rows(
    dataset: Dataset, manifest: Manifest, trained_hashes: np.ndarray, fold_count: int = 1
) -> tuple[Dataset, int]:
    """Moves the holdout away from `trained_hashes`. Also returns the count of validation rows still among them."""
    is_trained = np.isin(align_dataset(dataset, manifest, trained_hashes).hashes, trained_hashes)
    if is_trained[dataset.is_val].any() and fold_count == 1:
        untrained_hashes = dataset.hashes[dataset.is_val & ~is_trained]
        dataset = replace(
            dataset,
            previous_split=PreviousSplit(np.append(dataset.hashes[is_trained], untrained_hashes), untrained_hashes),
        )
    return dataset, int(is_trained[dataset.is_val if fold_count == 1 else slice(None)].sum())
