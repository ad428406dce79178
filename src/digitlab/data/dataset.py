"""Dataset: the training and validation rows in hash order, with their dataset hash, groups, holdout and folds."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from digitlab.config.fields import InMemory
from digitlab.config.image_profile import ImageProfile
from digitlab.data.folds import assign_folds, select_fold_keys, validate_class_sizes, validate_group_folds
from digitlab.data.groups import read_groups
from digitlab.data.hashing import compute_digest, hash_images
from digitlab.data.holdout import MIN_CONSTANT_CLASS_ROW_COUNT, PreviousSplit, choose_holdout, mark_constant_classes
from digitlab.data.image_view import Images, select_images
from digitlab.data.labels import encode_labels
from digitlab.data.near_duplicates.clustering import merge_groups_by_duplicates
from digitlab.data.near_duplicates.detection import compute_cluster_keys
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.profiling import infer_image_profile, infer_polarity
from digitlab.data.raw_data import VALIDATION_SPLIT
from digitlab.data.read_options import ReadOptions
from digitlab.data.shape import Shape
from digitlab.data.source import Source, Split
from digitlab.data.validation_split import select_validation_rows
from digitlab.errors import DigitlabError

MAX_CLASSES = 1000
Classes = list[int] | list[str]


@dataclass(frozen=True)
class ExtraRows:
    """Rows that are only used for training, and are excluded from the dataset hash."""

    images: Images
    labels: np.ndarray
    hashes: np.ndarray


@dataclass(frozen=True)
class UnlabeledRows:
    """Images for semi-supervised training, which are excluded from the dataset hash."""

    images: Images
    hashes: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """The rows of the training split, and of a shipped validation split, sorted by hash.

    Only the images depend on the input shape: models of any size and color share the identity and the holdout.
    """

    name: str
    location: str
    identity: str
    classes: Classes
    images: Images  # a view if they are large
    labels: np.ndarray  # indices into `classes`
    hashes: np.ndarray
    file_rows: np.ndarray  # each row's index in its file; a shipped validation split's follow the training split's
    names: np.ndarray | None  # each row's id or file name
    groups: np.ndarray | None
    is_shipped_val: np.ndarray
    evaluation_splits: dict[str, Split]
    preprocessor: Preprocessor
    hash_shape: Shape
    read_options: ReadOptions
    source: Source = field(repr=False)  # this and `get_cluster_keys` are not pickled for workers
    get_cluster_keys: Callable[[], np.ndarray] = field(repr=False)
    notes: tuple[str, ...] = ()
    previous_split: PreviousSplit | None = None
    registered_name: str | None = None  # the registered model for this dataset
    requested_kind: str = "auto"
    is_balanced: bool = False  # classes have equal weight in training and in every comparison
    metric_name: str = "log_loss"  # what every comparison optimizes
    extra: ExtraRows | None = None
    unlabeled: UnlabeledRows | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "cluster_keys": self.cluster_keys, "input_hashes": self.input_hashes}
        return {name: value for name, value in state.items() if name not in ("source", "get_cluster_keys")}

    @property
    def shape(self) -> Shape:
        return self.preprocessor.shape

    def with_shape(self, shape: Shape) -> "Dataset":
        """The same rows at another input shape. Drops `extra` and `unlabeled`, which exist at one shape only."""
        if shape == self.shape:
            return self
        source = self.source.with_shape(shape)
        splits = {name: source.splits[name] for name in self.evaluation_splits}
        images = self.load_images(source.preprocessor)
        dataset = replace(
            self, images=images, evaluation_splits=splits, preprocessor=source.preprocessor, source=source
        )
        return replace(dataset, extra=None, unlabeled=None)

    def load_images(self, preprocessor: Preprocessor) -> Images:
        if preprocessor == self.preprocessor:
            return self.images
        splits = [self.source.raw.loader.load(name, preprocessor) for name in self._get_split_names()]
        return select_images(splits, self.file_rows)

    def load_hashes(self, preprocessor: Preprocessor) -> np.ndarray:
        splits = [self.source.raw.loader.load_hashes(name, preprocessor) for name in self._get_split_names()]
        return _concatenate(splits)[self.file_rows]

    def _get_split_names(self) -> list[str]:
        return [name for name in _get_row_splits(self.source) if name not in self.evaluation_splits]

    def get_file_rows(self, is_selected: np.ndarray) -> np.ndarray:
        """Row indices for reports. If all selected rows are in a shipped validation split, they index that file."""
        offset = np.count_nonzero(~self.is_shipped_val) if self.is_shipped_val[is_selected].all() else 0
        return self.file_rows[is_selected] - offset

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """The sorted hashes of every split's images at this input shape."""
        splits = [
            (self.images, self.hashes),
            *((split.images, split.hashes) for split in self.evaluation_splits.values()),
        ]
        is_hash_shape = self.shape == self.hash_shape
        return np.sort(np.concatenate([hashes if is_hash_shape else hash_images(images) for images, hashes in splits]))

    @cached_property
    def cluster_keys(self) -> np.ndarray:
        """Equal for the rows that are copies or near-duplicates of each other."""
        return self.get_cluster_keys()

    @cached_property
    def profile(self) -> ImageProfile:
        return infer_image_profile(self.images, self.labels, self.requested_kind)

    @cached_property
    def polarity(self) -> str | None:
        return infer_polarity(self.images, self.profile, self.labels)

    @cached_property
    def training_fingerprint(self) -> list[object]:
        """The inputs that determine a model, other than the dataset hash and the recipe."""
        extra = self.extra and compute_digest(self.extra.hashes, self.extra.labels)
        kind = self.requested_kind != "auto" and self.requested_kind
        inputs = self.shape != self.hash_shape and compute_digest(self.shape, self.input_hashes)
        unlabeled = self.unlabeled and compute_digest(self.unlabeled.hashes)
        return [term for term in (extra, self.is_balanced, kind, inputs, unlabeled) if term]

    @property
    def extra_hashes(self) -> np.ndarray:
        return self.extra.hashes if self.extra else self.hashes[:0]

    @property
    def unlabeled_hashes(self) -> np.ndarray:
        return self.unlabeled.hashes if self.unlabeled else self.hashes[:0]

    def get_training_rows(self, is_train: np.ndarray) -> tuple[Images, np.ndarray]:
        images, labels = self.images[is_train], self.labels[is_train]
        if self.extra is None:
            return images, labels
        return select_images([images, self.extra.images]), np.concatenate([labels, self.extra.labels])

    @cached_property
    def grouping(self) -> str:
        return "none" if self.groups is None else compute_digest(self.groups)

    @cached_property
    def merged_groups(self) -> np.ndarray | None:
        return None if self.groups is None else merge_groups_by_duplicates(self.groups, self.hashes, self.cluster_keys)

    @cached_property
    def is_val(self) -> np.ndarray:
        """The holdout mask: the rows on which all models of this dataset and grouping are compared."""
        if self.is_shipped_val.any():
            return self.is_shipped_val
        is_val = choose_holdout(self.hashes, self.labels, self.merged_groups, self.previous_split, self.cluster_keys)
        if self.groups is None:
            is_constant = mark_constant_classes(self.hashes, self.labels)
            is_val[is_constant] = np.arange(is_constant.sum()) % MIN_CONSTANT_CLASS_ROW_COUNT == 0
            validate_class_sizes(
                np.where(is_constant, np.arange(len(is_val), dtype=np.uint64), self.hashes),
                self.labels,
                self.classes,
                fold_count=1,
            )
        elif not is_val.any():
            raise DigitlabError(
                "groups: every group holds all the images of some class, so holding one out leaves that class without "
                "training rows; each class must occur in at least 2 groups"
            )
        return is_val

    @cached_property
    def holdout_digest(self) -> str:
        return compute_digest(self.hashes[self.is_val])

    def get_fold_mask(self, fold: int, fold_count: int) -> np.ndarray:
        """A mask of one fold's validation rows. If `fold_count` is 1, this is the holdout."""
        if fold_count == 1:
            return self.is_val
        is_train = ~self.is_shipped_val
        row_folds = np.full(len(is_train), -1)
        row_folds[is_train] = self.assign_folds(is_train, fold_count)
        if self.groups is None:
            validate_class_sizes(self.hashes[is_train], self.labels[is_train], self.classes, fold_count)
        else:
            validate_group_folds(row_folds[is_train], self.labels[is_train], self.classes, fold_count)
        return row_folds == fold

    def assign_folds(self, is_selected: np.ndarray, fold_count: int) -> np.ndarray:
        """The fold of each selected row. Near-duplicates and groups stay together."""
        groups = None if self.merged_groups is None else self.merged_groups[is_selected]
        hashes, labels = self.hashes[is_selected], self.labels[is_selected]
        keys = select_fold_keys(self.cluster_keys[is_selected], hashes, labels, fold_count)
        return assign_folds(keys, labels, groups, fold_count)

    def get_images_to_score(self, is_val: np.ndarray, split_names: Sequence[str] | None = None) -> dict[str, Images]:
        split_images = {
            name: split.images
            for name, split in self.evaluation_splits.items()
            if split_names is None or name in split_names
        }
        return {"val": self.images[is_val]} | split_images

    def validate_objective_split(self, aim: str) -> None:
        labeled_names = [name for name, split in self.evaluation_splits.items() if split.labels is not None]
        if aim not in ("val", *labeled_names):
            choices = ", ".join(["val", *(name for name in labeled_names if name not in ("test", "dig"))])
            raise DigitlabError(f"aim: {self.location} has no labeled split {aim!r}; choose from {choices}")

    def validate_folds(self, fold_count: int) -> None:
        """Raises if a class is too small for `fold_count`, so that no run needs to start first."""
        self.get_fold_mask(0, fold_count)


def build_dataset(source: Source, groups_file: str | InMemory | None = None) -> Dataset:
    raw = source.raw
    if raw.training_split is None:
        origins = ", ".join(split.origin for split in source.splits.values())
        raise DigitlabError(f"{raw.location}: none of {origins} has 'train' in its name")
    train = source.splits[raw.training_split]
    if train.labels is None:
        raise DigitlabError(f"{train.origin}: has no labels to train on; {_format_label_hint(source)}")
    classes = _infer_classes(train.origin, train.labels)
    train_count = len(train.labels)

    validation_rows, notes = select_validation_rows(source, classes)
    split_names = _get_row_splits(source) if len(validation_rows) else [raw.training_split]
    splits = [source.splits[name] for name in split_names]
    hashes = _concatenate([split.hashes for split in splits])
    labels = _concatenate([encode_labels(np.asarray(split.labels), classes) for split in splits])
    groups = None
    if groups_file is not None:
        groups = read_groups(groups_file, train)
        groups = np.append(groups, np.full(len(hashes) - train_count, groups.max() + 1))

    rows = np.append(np.arange(train_count), train_count + validation_rows)
    rows = rows[np.lexsort([key[rows] for key in (groups, labels, hashes) if key is not None])]
    hashes, labels, is_shipped_val = hashes[rows], labels[rows], rows >= train_count
    images = select_images([split.images for split in splits], rows)
    names = [split.names for split in splits if split.names is not None]

    hash_shape = source.hash_preprocessor.shape

    @functools.cache
    def get_cluster_keys() -> np.ndarray:
        """Uses the images at `hash_shape`, so that every input shape gets the same clusters."""
        if source.shape == hash_shape:
            return compute_cluster_keys(images, hashes, labels)
        at_hash_shape = [raw.loader.load(name, source.hash_preprocessor) for name in split_names]
        return compute_cluster_keys(select_images(at_hash_shape, rows), hashes, labels)

    return Dataset(
        name=raw.name,
        location=raw.location,
        identity=compute_dataset_hash(hashes, labels, classes, hash_shape, is_shipped_val),
        classes=classes,
        images=images,
        labels=labels,
        hashes=hashes,
        file_rows=rows,
        names=_concatenate(names)[rows] if len(names) == len(splits) else None,
        groups=None if groups is None else groups[rows],
        is_shipped_val=is_shipped_val,
        evaluation_splits={name: split for name, split in source.splits.items() if name not in split_names},
        preprocessor=source.preprocessor,
        hash_shape=hash_shape,
        read_options=raw.read_options,
        source=source,
        get_cluster_keys=get_cluster_keys,
        notes=tuple(notes),
    )


def compute_dataset_hash(
    hashes: np.ndarray, labels: np.ndarray, classes: Classes, shape: Shape, is_shipped_val: np.ndarray | None = None
) -> str:
    """The dataset hash. Rows must be sorted by hash and label."""
    # The pixel bytes determine the shape only for square grayscale images, so any other shape is hashed too.
    optional_terms: list[object] = [] if shape.channels == 1 and shape.height == shape.width else [shape]
    if is_shipped_val is not None and is_shipped_val.any():
        optional_terms.append(is_shipped_val)
    return compute_digest(hashes, labels, classes, *optional_terms)


def _get_row_splits(source: Source) -> list[str]:
    """The splits that can contribute rows to a Dataset, in the order that `file_rows` counts them."""
    names = dict.fromkeys([str(source.raw.training_split), VALIDATION_SPLIT])
    return [name for name in names if name in source.raw.splits]


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _format_label_hint(source: Source) -> str:
    train = next(iter(source.raw.splits.values()))
    if train.unused_columns:
        return f"choose among the columns {', '.join(train.unused_columns[:10])} with --label-column"
    if train.is_files:
        return (
            "labels are read from one directory per class, from a CSV or JSON file next to the images that lists "
            "each file name and label, or from the file names with --label-pattern, such as '^([a-z]+)'"
        )
    return "name their column with --label-column, or put them in a file such as train_labels.csv"


def _infer_classes(origin: str, labels: np.ndarray) -> Classes:
    distinct_labels: list[str] = np.unique(labels).tolist()
    if not 2 <= len(distinct_labels) <= MAX_CLASSES:
        raise DigitlabError(
            f"{origin}: has {len(distinct_labels):,} distinct labels, but training needs 2 to {MAX_CLASSES:,}"
        )
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in distinct_labels):
        return sorted(map(int, distinct_labels))
    return distinct_labels
