"""Backward compatibility: reads data stored in formats 1 and 2, and converts it to the current format."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from digitlab.data.dataset import Dataset, compute_dataset_hash
from digitlab.data.folds import assign_folds
from digitlab.data.shape import Shape
from digitlab.errors import DamagedError, MissingError
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking import tags
from digitlab.tracking.artifacts import read_recipe
from digitlab.tracking.formats import FORMAT_VERSION
from digitlab.tracking.records import RunRecord, find_runs, read_run
from digitlab.tracking.store import STORE_ERRORS, Store

UNKNOWN_LABEL = ""


def is_legacy_format(version: int) -> bool:
    return version < 3


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest with every key of the current format. `format` keeps its stored value."""
    if not is_legacy_format(manifest["format"]):
        return manifest
    shape = manifest.get("shape") or [1, manifest["side"], manifest["side"]]
    source_size = manifest["framing"].get("resized_from")
    return {
        "rows": None,
        "is_balanced": False,
        "most_strangeness": None,
        **manifest,
        "shape": shape,
        "hash_shape": shape,
        "other_inputs": [],
        "parts": [{"saw_holdout": False, **component, "shape": shape} for component in manifest["parts"]],
        "framing": manifest["framing"]
        | ({"source_sizes": [source_size], "has_mixed_sizes": True} if source_size else {}),
    }


def upgrade_settings(run: RunRecord) -> dict[str, str]:
    """Format 1 read every image in grayscale and never transposed one, and logged neither."""
    return {"colour": "false", "transpose": "false", **run.settings}


def parse_member_tags(lineage_tags: Mapping[str, str]) -> list[list[str]]:
    """Formats 1 and 2 list an ensemble's included and trained members in the tags of its run or version."""
    return [list(filter(None, lineage_tags.get(key, "").split(","))) for key in (tags.MEMBERS, tags.TRAINED)]


def restore_training_labels(
    classes: np.ndarray, row_count: int, read_val_predictions: Callable[[], dict[str, np.ndarray]]
) -> np.ndarray:
    """Formats 1 and 2 stored labels for the validation rows only. The other rows get `UNKNOWN_LABEL`."""
    labels = np.full(row_count, UNKNOWN_LABEL, classes.dtype)
    with contextlib.suppress(MissingError):
        val = read_val_predictions()
        labels[val["positions"]] = classes[val["labels"]]
    return labels


@contextlib.contextmanager
def ignore_missing_file() -> Iterator[None]:
    """For a model file that format 1 did not store. A corrupt file still raises `DamagedError`."""
    try:
        yield
    except DamagedError:
        raise
    except MissingError:
        pass


def has_legacy_manifest(location: str, run_id: str | None) -> bool:
    """Identifies a model that digitlab logged in format 1 or 2, which may lack `tags.MANAGED`.

    `MLmodel` must contain `run_id` and no `model_id`, which `log_model` would add to a user's copy.
    """
    try:
        with create_temporary_directory() as directory:
            repository = get_artifact_repository(location)
            metadata = yaml.safe_load(Path(repository.download_artifacts("MLmodel", str(directory))).read_bytes())
            if metadata["run_id"] != run_id or metadata.get("model_id"):
                return False
            path = repository.download_artifacts("artifacts/parts/manifest.json", str(directory))
            manifest = json.loads(Path(path).read_bytes())
            return manifest["format"] in (1, 2) and "identity" in manifest
    except (*STORE_ERRORS, yaml.YAMLError, ValueError, KeyError, TypeError):
        return False  # `clean` keeps a model that it cannot identify


def restore_recipes(store: Store, components: list[ModelComponent], run_id: str | None) -> list[ModelComponent]:
    """Format 1 stored a component's recipe only in its training run. If that run is purged, `recipe` stays None."""
    if run_id and not all(component.recipe for component in components):
        with contextlib.suppress(MissingError):
            source_runs = _list_source_runs(store, read_run(store, run_id))
            return [_attach_recipe(component, run) for component, run in zip(components, source_runs, strict=True)]
    return components


def compute_format_1_holdout(
    version_tags: Mapping[str, str], component_count: int, dataset: Dataset
) -> np.ndarray | None:
    """Recomputes the holdout mask, which format 1 stored only in the run. Returns None if the data has changed."""
    expected_tags = {
        tags.FORMAT: "1",
        tags.EVIDENCE: "measured",
        tags.IDENTITY: dataset.identity,
        tags.GROUPING: dataset.grouping,
    }
    if any(version_tags.get(key) != value for key, value in expected_tags.items()):
        return None
    # More components than members means cross-validation, whose folds together trained on every row.
    if component_count != len(version_tags.get(tags.MEMBERS, "").split(",")):
        return None
    return np.asarray(assign_folds(dataset.hashes, dataset.labels, dataset.groups, 10) == 0)


def find_legacy_runs(store: Store, dataset: Dataset) -> list[RunRecord]:
    """Finds runs on `dataset` whose identity differs because of their size, color mode or validation split."""
    excluded = {tags.IDENTITY: dataset.identity, tags.FORMAT: str(FORMAT_VERSION)}
    runs = find_runs(store, "FINISHED", {tags.DATASET: dataset.name}, all_experiments=True, excluded=excluded)
    one_run_by_identity = {run.tags[tags.IDENTITY]: run for run in runs if run.model_uri}
    identities = {identity for identity, run in one_run_by_identity.items() if is_trained_on(run, dataset)}
    return [run for run in runs if run.tags[tags.IDENTITY] in identities]


def is_trained_on(run: RunRecord, dataset: Dataset) -> bool:
    identity = run.tags[tags.IDENTITY]
    if identity == dataset.identity or not is_legacy_format(int(run.tags[tags.FORMAT])):
        return identity == dataset.identity
    return identity == compute_format_2_identity(dataset, _get_input_shape(run) or dataset.hash_shape)


def compute_format_2_identity(dataset: Dataset, shape: Shape) -> str:
    """Formats 1 and 2 hashed the training split alone, at the model's own input shape."""
    is_train = ~dataset.is_shipped_val
    hashes, labels = dataset.load_hashes(dataset.preprocessor.with_shape(shape))[is_train], dataset.labels[is_train]
    order = np.lexsort((labels, hashes))
    return compute_dataset_hash(hashes[order], labels[order], dataset.classes, shape)


def _get_input_shape(run: RunRecord) -> Shape | None:
    """Returns None for format 1, which logged no `size` setting."""
    if "size" not in run.settings:
        return None
    sides = [int(side) for side in re.findall(r"\d+", run.settings["size"])]
    return Shape(3 if run.settings["colour"] == "true" else 1, sides[0], sides[-1])


def _list_source_runs(store: Store, run: RunRecord) -> list[RunRecord]:
    """Returns the training run of each component, in component order."""
    if run.job == "ensemble":
        members = [read_run(store, run_id) for run_id in run.tags.get(tags.MEMBERS, "").split(",")]
        return [source_run for member in members for source_run in _list_source_runs(store, member)]
    return [run] * (1 if run.job == "fold" else int(run.settings["folds"]))


def _attach_recipe(component: ModelComponent, run: RunRecord) -> ModelComponent:
    return replace(component, recipe=read_recipe(run), saw_holdout=run.is_refit or int(run.settings["folds"]) > 1)
