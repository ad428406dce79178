"""Finds the holdout split that a dataset revision inherits, so that its models stay comparable."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.holdout import PreviousSplit
from digitlab.errors import MissingError
from digitlab.registry.alignment import align_dataset
from digitlab.registry.lineage import find_candidate_models
from digitlab.registry.task_match import LabeledHashes
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import compute_format_1_holdout
from digitlab.tracking.models import get_model_uri, read_manifest, read_training_hashes
from digitlab.tracking.predictions import read_val_predictions
from digitlab.tracking.records import find_newest_run
from digitlab.tracking.registry import RegisteredModel, list_versions
from digitlab.tracking.store import Store

_PARTIAL_HOLDOUT_JOBS = "fold", "adapt"  # jobs that may predict only part of the holdout


def attach_lineage(store: Store, dataset: Dataset, requested_name: str | None) -> Dataset:
    """Returns `dataset` with `registered_name` and `previous_split` set."""
    models, is_certain = find_candidate_models(store, LabeledHashes.from_dataset(dataset), requested_name)
    previous_split = _find_previous_split(store, dataset, next(iter(models), None))
    return replace(
        dataset,
        previous_split=previous_split,
        registered_name=models[0].name if len(models) == 1 and is_certain else None,
    )


def _find_previous_split(store: Store, dataset: Dataset, model: RegisteredModel | None) -> PreviousSplit | None:
    """Prefers the champion's split, so that the gate can use its whole holdout; otherwise the newest run's."""
    for version in list_versions(store, model.name) if model else ():
        if model and version.number == model.champion_number and has_matching_groups(version.tags, dataset):
            with contextlib.suppress(MissingError):
                return _read_previous_split(dataset, version.uri, version.run_id, is_binding=True)
            with contextlib.suppress(MissingError):
                component_count = len(read_manifest(version.uri).components)
                if (is_val := compute_format_1_holdout(version.tags, component_count, dataset)) is not None:
                    return PreviousSplit(dataset.hashes, dataset.hashes[is_val])
    dataset_tags = {tags.IDENTITY: dataset.identity, tags.GROUPING: dataset.grouping}
    run = find_newest_run(store, dataset_tags, _PARTIAL_HOLDOUT_JOBS) or find_newest_run(
        store, {tags.DATASET: dataset.name}, _PARTIAL_HOLDOUT_JOBS
    )
    if run and has_matching_groups(run.tags, dataset):
        with contextlib.suppress(MissingError):
            return _read_previous_split(dataset, get_model_uri(run), run.id, is_binding=False)
    return None


def has_matching_groups(stored_tags: Mapping[str, str], dataset: Dataset) -> bool:
    return have_compatible_groups(stored_tags, {tags.IDENTITY: dataset.identity, tags.GROUPING: dataset.grouping})


def have_compatible_groups(first_tags: Mapping[str, str], second_tags: Mapping[str, str]) -> bool:
    """Grouping hashes depend on the data, so different revisions need only agree on whether they are grouped."""
    if first_tags.get(tags.IDENTITY) == second_tags.get(tags.IDENTITY):
        return first_tags.get(tags.GROUPING) == second_tags.get(tags.GROUPING)
    return (first_tags.get(tags.GROUPING) == "none") == (second_tags.get(tags.GROUPING) == "none")


def read_fitted_hashes(model_uri: str, run_id: str | None) -> np.ndarray:
    """Returns the hashes of the images that any component of the model was trained on."""
    training_hashes = read_training_hashes(model_uri)
    if not any(component["saw_holdout"] for component in read_manifest(model_uri).components):
        with contextlib.suppress(MissingError):
            return np.setdiff1d(training_hashes, read_val_hashes(model_uri, run_id, training_hashes))
    return training_hashes


def read_val_hashes(model_uri: str, run_id: str | None, training_hashes: np.ndarray) -> np.ndarray:
    val = read_val_predictions(model_uri, run_id)
    indices = val["positions"][val["holdout"]]
    return training_hashes.take(indices)


def _read_previous_split(
    dataset: Dataset, model_uri: str, run_id: str | None, is_binding: bool
) -> PreviousSplit | None:
    training_hashes = read_training_hashes(model_uri)
    val_hashes = read_val_hashes(model_uri, run_id, training_hashes)
    alignment = align_dataset(dataset, read_manifest(model_uri), training_hashes)
    if not alignment.may_overlap:
        return None
    known_hashes, holdout_hashes = (
        dataset.hashes[np.isin(alignment.hashes, hashes)] for hashes in (training_hashes, val_hashes)
    )
    return PreviousSplit(known_hashes, holdout_hashes, is_binding)
