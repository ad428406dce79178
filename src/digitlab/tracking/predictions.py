"""Stores a run's uncalibrated probabilities, one npz file for each split."""

import contextlib
from typing import Any

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.errors import MissingError
from digitlab.evaluation.metrics import LogLoss
from digitlab.evaluation.validation_predictions import NO_OFFSETS, ValidationPredictions
from digitlab.tracking import tags
from digitlab.tracking.artifacts import download_artifact
from digitlab.tracking.models import COMPONENTS_PATH
from digitlab.tracking.records import RunRecord
from digitlab.tracking.runs import Run


def save_predictions(
    run: Run,
    dataset: Dataset,
    is_val: np.ndarray,
    val_probabilities: np.ndarray,
    evaluation_splits: dict[str, np.ndarray],
    val_offsets: np.ndarray | None = None,
) -> None:
    """`val_offsets` are the cross-fitted decision offsets of each validation row."""
    output_directory = run.artifacts / "predictions"
    output_directory.mkdir()
    classes = np.array(dataset.classes)
    val_probabilities = val_probabilities.astype(np.float32)
    is_held_out = dataset.is_val[is_val]
    optional_arrays: dict[str, Any] = {} if val_offsets is None else {"offsets": val_offsets.astype(np.float32)}
    if is_val[dataset.is_val].all():
        optional_arrays[_build_metrics_key(dataset)] = ValidationPredictions(
            val_probabilities[is_held_out],
            dataset.labels[is_val][is_held_out],
            metric=LogLoss(dataset.is_balanced),
            offsets=select_offsets(optional_arrays, is_held_out),
        ).per_sample_metrics()
    np.savez(
        output_directory / "val.npz",
        probabilities=val_probabilities,
        classes=classes,
        rows=dataset.get_file_rows(is_val),
        positions=np.flatnonzero(is_val),
        labels=dataset.labels[is_val],
        holdout=is_held_out,
        **optional_arrays,
    )
    for split, split_probabilities in evaluation_splits.items():
        np.savez(
            output_directory / f"{split}.npz",
            probabilities=split_probabilities.astype(np.float32),
            classes=classes,
            rows=np.arange(len(split_probabilities)),
        )


def select_offsets(val: dict[str, np.ndarray], is_selected: np.ndarray) -> np.ndarray:
    """The cross-fitted decision offsets of the selected rows of `val.npz`."""
    return val["offsets"][is_selected] if "offsets" in val else NO_OFFSETS


def read_predictions(run_id: str, split: str) -> dict[str, np.ndarray]:
    return _read_npz(f"runs:/{run_id}", f"predictions/{split}.npz", f"the {split} prediction file of run {run_id}")


def read_split_probabilities(run: RunRecord | None, split: str, digest: str) -> np.ndarray | None:
    """The run's stored probabilities, if it scored a split of this name and `digest`."""
    if run and run.tags.get(tags.SPLIT + split) == digest:
        with contextlib.suppress(MissingError):
            return read_predictions(run.id, split)["probabilities"]
    return None


def read_val_predictions(model_uri: str, run_id: str | None) -> dict[str, np.ndarray]:
    """Reads the model's copy, and falls back to the run's if that is missing or corrupt."""
    try:
        return _read_npz(model_uri, f"{COMPONENTS_PATH}/val.npz", f"the holdout prediction file of {model_uri}")
    except MissingError:
        if run_id is None:
            raise
    return read_predictions(run_id, "val")


def read_per_sample_metrics(model_location: str, dataset: Dataset) -> np.ndarray | None:
    """Returns the metrics stored for `dataset`'s holdout, if any, so that ranking can skip calibration."""
    with (
        contextlib.suppress(MissingError),
        download_artifact(model_location, f"{COMPONENTS_PATH}/val.npz", "it") as path,
        np.load(path) as file,
    ):
        return file.get(_build_metrics_key(dataset))
    return None


def _build_metrics_key(dataset: Dataset) -> str:
    return f"{'balanced_marks' if dataset.is_balanced else 'marks'}_{dataset.holdout_digest}"


def _read_npz(uri: str, path: str, description: str) -> dict[str, np.ndarray]:
    with download_artifact(uri, path, description) as local_path, np.load(local_path) as file:
        return dict(file)
