"""Compares a dataset's image hashes and labels with those that a stored model was trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from digitlab.data.dataset import Dataset
from digitlab.data.labels import respell_labels
from digitlab.registry.alignment import align_dataset
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import UNKNOWN_LABEL, restore_training_labels
from digitlab.tracking.models import (
    Manifest,
    get_model_uri,
    read_manifest,
    read_training_hashes,
    read_training_labels,
)
from digitlab.tracking.predictions import read_val_predictions
from digitlab.tracking.records import RunRecord

_MIN_RELABELED_ROW_COUNT = 2  # one row is a correction, however small its class
_MAX_LISTED_CLASSES = 5


@dataclass(frozen=True)
class LabeledHashes:
    """Identifies a classification task by its image hashes and their labels as strings."""

    name: str
    identity: str
    classes: list[str]
    hashes: np.ndarray
    labels: np.ndarray
    dataset: Dataset | None = None  # allows rehashing the images with any model's preprocessing
    manifest: Manifest | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        classes = np.array(dataset.classes, str)
        return cls(dataset.name, dataset.identity, classes.tolist(), dataset.hashes, classes[dataset.labels], dataset)

    @classmethod
    def from_run(cls, run: RunRecord) -> Self:
        return cls.from_model(get_model_uri(run), run.id, run.tags[tags.DATASET], run.tags[tags.IDENTITY])

    @classmethod
    def from_model(cls, uri: str, run_id: str | None, name: str = "", identity: str = "") -> Self:
        manifest = read_manifest(uri)
        hashes = read_training_hashes(uri)[: manifest.row_count]
        classes = np.array(manifest.classes, str)
        if manifest.is_legacy:
            labels = restore_training_labels(classes, len(hashes), lambda: read_val_predictions(uri, run_id))
        else:
            labels = classes[read_training_labels(uri)]
        return cls(name, identity, classes.tolist(), hashes, labels, manifest=manifest)


@dataclass(frozen=True)
class TaskMatch:
    shared_count: int  # of distinct images, as are the next two
    data_count: int
    model_count: int
    added_classes: list[str]  # in the data, and not in the model
    removed_classes: list[str]
    label_pairs: pd.DataFrame  # `before` and `after`, for each shared image whose label the model stored

    @property
    def label_agreement(self) -> float:
        """Cohen's kappa, since two rare-class tasks on the same images agree on most labels by chance."""
        before, after = self.label_pairs["before"], self.label_pairs["after"]
        observed_agreement = float((before == after).mean()) if len(before) else 1.0
        if observed_agreement == 1:
            return 1.0
        chance_agreement = float(before.value_counts(normalize=True).mul(after.value_counts(normalize=True)).sum())
        return (observed_agreement - chance_agreement) / (1 - chance_agreement)

    @property
    def is_other_task(self) -> bool:
        return self.label_agreement <= 0.5

    def describe_staleness(self) -> str | None:
        """Describes any added or relabeled classes that make the model's predictions invalid for the data."""
        if self.added_classes:
            class_list = ", ".join(map(repr, self.added_classes[:_MAX_LISTED_CLASSES]))
            return f"the data has {len(self.added_classes)} class(es) that it lacks ({class_list})"
        is_changed = self.label_pairs["before"] != self.label_pairs["after"]
        for column in ("before", "after"):
            counts = is_changed.groupby(self.label_pairs[column]).agg(["sum", "size"])
            relabeled = counts[(counts["sum"] > counts["size"] / 2) & (counts["sum"] >= _MIN_RELABELED_ROW_COUNT)]
            if len(relabeled):
                return f"most images of class {relabeled.index[0]!r} have been relabeled since it was trained"
        return None


def match_tasks(data: LabeledHashes, model: LabeledHashes) -> TaskMatch:
    hashes = data.hashes
    if data.dataset and model.manifest:
        alignment = align_dataset(data.dataset, model.manifest, model.hashes)
        hashes = alignment.hashes if alignment.may_overlap or data.name == model.name else hashes
    data_hashes, data_rows = np.unique(hashes, return_index=True)
    model_hashes, model_rows = np.unique(model.hashes, return_index=True)
    _, data_shared, model_shared = np.intersect1d(data_hashes, model_hashes, assume_unique=True, return_indices=True)
    # The model may know a class by its code, or with other leading zeros.
    class_codes = data.dataset.source.raw.class_codes if data.dataset else None
    model_classes = respell_labels(model.classes, data.classes, class_codes).tolist()
    model_labels = pd.Series(model.labels).map(dict(zip(model.classes, model_classes, strict=True)))
    before, after = (
        model_labels.fillna(UNKNOWN_LABEL).to_numpy(str)[model_rows[model_shared]],
        data.labels[data_rows[data_shared]],
    )
    is_labeled = (before != UNKNOWN_LABEL) & (after != UNKNOWN_LABEL)
    return TaskMatch(
        len(data_shared),
        len(data_hashes),
        len(model_hashes),
        [name for name in data.classes if name not in model_classes],
        [name for name in model_classes if name not in data.classes],
        pd.DataFrame({"before": before[is_labeled], "after": after[is_labeled]}),
    )
