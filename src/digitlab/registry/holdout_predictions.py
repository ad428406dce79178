"""A stored model's out-of-sample predictions, scored against the labels of the current dataset revision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.data.labels import encode_labels, respell_labels
from digitlab.errors import MissingError
from digitlab.evaluation.metrics import METRICS, LogLoss, Metric, get_metric
from digitlab.evaluation.validation_predictions import NO_OFFSETS, ValidationPredictions
from digitlab.inference.component_prediction import predict_components
from digitlab.registry.alignment import Alignment, align_dataset
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import compute_format_1_holdout
from digitlab.tracking.models import get_model_uri, read_components, read_manifest, read_training_hashes
from digitlab.tracking.predictions import read_val_predictions, select_offsets
from digitlab.tracking.records import RunRecord
from digitlab.tracking.registry import Version


@dataclass(frozen=True)
class LabeledRows:
    """Labeled rows in hash order. If `dataset` is None, only stored predictions are available for them."""

    hashes: np.ndarray
    labels: np.ndarray  # as text, since two models need not have the same classes
    metric: Metric = LogLoss()
    dataset: Dataset | None = None
    indices: np.ndarray | None = None  # in `dataset`

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        labels = np.array(dataset.classes, str)[dataset.labels]
        return cls(dataset.hashes, labels, get_metric(dataset), dataset, np.arange(len(labels)))

    def select_rows(self, mask: np.ndarray) -> "LabeledRows":
        indices = None if self.indices is None else self.indices[mask]
        return LabeledRows(self.hashes[mask], self.labels[mask], self.metric, self.dataset, indices)


class CandidateModel:
    """A logged model with its stored holdout predictions. Raises `MissingError` if the model is deleted."""

    def __init__(self, uri: str, run_id: str | None, is_refit: bool) -> None:
        self.uri, self.is_refit = uri, is_refit
        self.manifest = read_manifest(uri)
        self.hashes = read_training_hashes(uri)
        self._alignment: Alignment | None = None
        self._val_offsets = NO_OFFSETS
        try:
            val = read_val_predictions(uri, run_id)
        except MissingError:
            self.val = LabeledRows(self.hashes[:0], np.array([], str))
            self.val_probabilities = np.empty((0, len(self.manifest.classes)), np.float32)
        else:
            is_val = val["holdout"]
            labels = np.array(self.manifest.classes, str)[val["labels"][is_val]]
            metric = METRICS[self.manifest.metric_name](self.manifest.is_balanced)
            self.val = LabeledRows(self.hashes[val["positions"][is_val]], labels, metric)
            self.val_probabilities = val["probabilities"][is_val]
            self._val_offsets = select_offsets(val, is_val)

    @classmethod
    def from_run(cls, run: RunRecord) -> Self:
        return cls(get_model_uri(run), run.id, run.is_refit)

    @classmethod
    def from_version(cls, version: Version, dataset: Dataset | None) -> Self:
        model = cls(version.uri, version.run_id, version.is_refit)
        if dataset is None:
            metric_name = version.tags.get(tags.METRIC, model.manifest.metric_name)
            model.val = replace(model.val, metric=METRICS[metric_name](model.manifest.is_balanced))
            return model
        model.val = replace(model.val, metric=get_metric(dataset))
        is_val = compute_format_1_holdout(version.tags, len(model.manifest.components), dataset)
        if not len(model.val.hashes) and is_val is not None:
            model.val = LabeledRows.from_dataset(dataset).select_rows(is_val)
            model.val_probabilities = model._run_inference(model.val)
        return model

    @cached_property
    def holdout_predictions(self) -> ValidationPredictions:
        """Predictions on the model's own holdout, with the labels at training time."""
        return self.predict_rows(self.val)

    @property
    def is_at_chance(self) -> bool:
        """False if the holdout predictions are deleted."""
        return len(self.val.hashes) > 0 and self.holdout_predictions.is_at_chance

    def has_same_predictions(self, other: "CandidateModel") -> bool:
        """True for a model and its refit, and for a model retrained with the same seed."""
        has_same_rows = np.array_equal(self.val.hashes, other.val.hashes)
        return (
            len(self.val.hashes) > 0
            and has_same_rows
            and np.array_equal(self.val_probabilities, other.val_probabilities)
            and np.array_equal(self._val_offsets, other._val_offsets)
        )

    def get_unseen_mask(self, rows: LabeledRows) -> np.ndarray:
        """Selects the rows in the model's holdout, and those added to the dataset after training."""
        hashes = self._get_hashes(rows)
        return np.isin(hashes, self.val.hashes) | ((rows.dataset is not None) & ~np.isin(hashes, self.hashes))

    def predict_rows(self, rows: LabeledRows) -> ValidationPredictions:
        """`rows` must be unseen. Prefers stored predictions, because a refit model was trained on its holdout."""
        hashes = self._get_hashes(rows)
        is_stored = np.isin(hashes, self.val.hashes)
        probabilities = np.empty((len(is_stored), len(self.manifest.classes)), np.float32)
        stored_indices = np.searchsorted(self.val.hashes, hashes[is_stored])
        probabilities[is_stored] = self.val_probabilities[stored_indices]
        if not is_stored.all():
            probabilities[~is_stored] = self._run_inference(rows.select_rows(~is_stored))
        offsets = NO_OFFSETS
        if self.manifest.offsets:  # fitted on the stored rows, which therefore use their cross-fitted values
            offsets = np.tile(self.manifest.offsets, (len(hashes), 1))
            if is_stored.any():
                offsets[is_stored] = self._val_offsets[stored_indices]
        class_codes = rows.dataset.source.raw.class_codes if rows.dataset else None
        labels = encode_labels(respell_labels(rows.labels, self.manifest.classes, class_codes), self.manifest.classes)
        return ValidationPredictions(probabilities, labels, self.is_refit, rows.metric, offsets, rows.labels)

    def align(self, dataset: Dataset) -> Alignment:
        if self._alignment is None or self._alignment.dataset is not dataset:
            self._alignment = align_dataset(dataset, self.manifest, self.hashes)
        return self._alignment

    def _get_hashes(self, rows: LabeledRows) -> np.ndarray:
        """Hashes `rows` with this model's preprocessing."""
        return self.align(rows.dataset).hashes[rows.indices] if rows.dataset else rows.hashes

    def _run_inference(self, rows: LabeledRows) -> np.ndarray:
        assert rows.dataset
        alignment, components = self.align(rows.dataset), read_components(self.uri)
        return predict_components(
            components, lambda shape: alignment.load_images(shape)[rows.indices], get_default_thread_count()
        )


def select_unseen_rows(models: Sequence[CandidateModel], rows: LabeledRows) -> LabeledRows:
    return rows.select_rows(np.logical_and.reduce([model.get_unseen_mask(rows) for model in models]))
