"""Loads `--extra` and `--unlabeled`: further training images, deduplicated against the dataset to prevent leakage."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from digitlab.config.fields import InMemory
from digitlab.console import print_line
from digitlab.data.dataset import Dataset, ExtraRows, UnlabeledRows
from digitlab.data.hashing import hash_images
from digitlab.data.image_view import Images, select_images
from digitlab.data.labels import encode_labels, respell_labels
from digitlab.data.profiling import infer_image_profile, infer_polarity
from digitlab.data.raw_data import RawData, open_raw_data, resolve_location
from digitlab.data.read_options import ReadOptions
from digitlab.data.source import Source
from digitlab.errors import DigitlabError
from digitlab.evaluation.duplicates import NearDuplicateFinder, count_overlap, is_leak


@dataclass(frozen=True)
class _LoadedImages:
    images: Images
    hashed_images: Images  # at the dataset's hash shape
    hashes: np.ndarray
    notes: list[str]


def read_extra_rows(extra: str | InMemory, dataset: Dataset) -> ExtraRows:
    """Drops exact and near-duplicates of `dataset`'s training, validation and evaluation images."""
    with _open_labeled_data(extra, dataset) as raw:
        assert raw.training_split
        labels = _encode_extra_labels(raw, dataset)
        loaded = _load_images(raw, [raw.training_split], dataset, labels)
    is_kept, dropped = _mark_new_images(loaded, dataset)
    _print_summary(f"Extra: {is_kept.sum():,} rows of {raw.location}", dropped, loaded.notes)
    indices = np.flatnonzero(is_kept)
    indices = indices[np.lexsort((labels[indices], loaded.hashes[indices]))]
    return ExtraRows(select_images([loaded.images], indices), labels[indices], loaded.hashes[indices])


def read_unlabeled_rows(unlabeled: str | InMemory, dataset: Dataset) -> UnlabeledRows:
    """Reads every split, and ignores any labels. Drops the same duplicates as `read_extra_rows`.

    The exception is a substantial part of an evaluation split, which is kept and marks the model as adapted to it.
    """
    with open_raw_data(resolve_location(unlabeled), _get_read_options(dataset)) as raw:
        loaded = _load_images(raw, list(raw.splits), dataset, None)
    adapted_names = [
        name
        for name, split in dataset.evaluation_splits.items()
        if is_leak(count_overlap(split.hashes, loaded.hashes), len(split.hashes))
    ]
    is_kept, dropped = _mark_new_images(loaded, dataset, adapted_names)
    is_kept &= ~np.isin(loaded.hashes, dataset.extra_hashes)
    hashes, first_indices = np.unique(loaded.hashes[is_kept], return_index=True)
    if not len(hashes):
        raise DigitlabError(f"unlabeled: would have no effect, because every image of {raw.location} is in the data")
    notes = ["Their labels are ignored"] * any(split.labels is not None for split in raw.splits.values())
    notes += [
        f"They include images of the {name} split, so the model is marked as adapted to it and cannot be promoted"
        for name in adapted_names
    ]
    _print_summary(f"Unlabeled: {len(hashes):,} images of {raw.location}", dropped, loaded.notes + notes)
    return UnlabeledRows(select_images([loaded.images], np.flatnonzero(is_kept)[first_indices]), hashes)


def _encode_extra_labels(raw: RawData, dataset: Dataset) -> np.ndarray:
    split = raw.splits[str(raw.training_split)]
    assert split.labels is not None
    class_codes = dataset.source.raw.class_codes or raw.class_codes
    labels = encode_labels(respell_labels(split.labels, dataset.classes, class_codes), dataset.classes)
    if (labels < 0).any():
        unknown_label = str(split.labels[labels < 0][0])
        raise DigitlabError(
            f"extra: {split.origin} has the label {unknown_label!r}, which is not a class of the training data"
        )
    return labels


def _load_images(raw: RawData, names: Sequence[str], dataset: Dataset, labels: np.ndarray | None) -> _LoadedImages:
    """At the dataset's input shape and polarity."""
    preprocessor = Source.from_raw_data(raw).preprocessor
    source = Source(raw, preprocessor.with_shape(dataset.shape), preprocessor.with_shape(dataset.hash_shape))
    splits = [source.load_split(name) for name in names]
    images = select_images([split.images for split in splits])
    hashes = np.concatenate([split.hashes for split in splits])
    hashed_images = select_images([raw.loader.load(name, source.hash_preprocessor) for name in names])
    notes = [*raw.notes, *source.describe_transforms()]
    profile_labels = np.zeros(len(hashes), int) if labels is None else labels
    polarity = dataset.polarity and infer_polarity(images, infer_image_profile(images, profile_labels), labels)
    if {dataset.polarity, polarity} != {"dark", "light"}:
        return _LoadedImages(images, hashed_images, hashes, notes)
    images, hashed_images = 255 - np.asarray(images), 255 - np.asarray(hashed_images)
    notes.append("They have the opposite polarity, and were inverted")
    return _LoadedImages(images, hashed_images, hash_images(hashed_images), notes)


def _mark_new_images(
    loaded: _LoadedImages, dataset: Dataset, allowed_splits: Collection[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Returns a mask and what it drops. Compares at the hash shape, so that every input shape keeps the same rows."""
    view = dataset.with_shape(dataset.hash_shape)
    references = {
        "validation set": (view.images[dataset.is_val], dataset.hashes[dataset.is_val]),
        "training rows": (view.images[~dataset.is_val], dataset.hashes[~dataset.is_val]),
        **{
            f"{name} split": (split.images, split.hashes)
            for name, split in view.evaluation_splits.items()
            if name not in allowed_splits
        },
    }
    is_kept, dropped = np.ones(len(loaded.hashes), bool), []
    for name, (images, hashes) in references.items():
        is_near_duplicate = NearDuplicateFinder(images, hashes).mark_matches(loaded.hashed_images)
        is_duplicate = is_kept & (np.isin(loaded.hashes, hashes) | is_near_duplicate)
        dropped += [f"{is_duplicate.sum():,} that are in the {name}"] if is_duplicate.any() else []
        is_kept &= ~is_duplicate
    return is_kept, dropped


def _print_summary(headline: str, dropped: list[str], notes: list[str]) -> None:
    print_line(headline + (f"; dropped {', '.join(dropped)}" if dropped else ""))
    for note in notes:
        print_line(f"  {note}")


def _get_read_options(dataset: Dataset) -> ReadOptions:
    image_size = dataset.preprocessor.get_array_sizes()[0]
    return ReadOptions(image_size=image_size, skip_unreadable=dataset.read_options.skip_unreadable)


@contextlib.contextmanager
def _open_labeled_data(extra: str | InMemory, dataset: Dataset) -> Iterator[RawData]:
    """Applies `dataset`'s label options only if `extra` has no labels without them: it may have another layout."""
    inherited, plain = dataset.read_options, replace(_get_read_options(dataset), is_extra=True)
    labeled = replace(plain, label_column=inherited.label_column, label_pattern=inherited.label_pattern)
    errors = []
    for read_options in dict.fromkeys([plain, labeled]):
        with contextlib.ExitStack() as stack:
            try:
                raw = stack.enter_context(open_raw_data(resolve_location(extra), read_options))
            except DigitlabError as error:
                errors.append(error)
                continue
            if raw.training_split and raw.splits[raw.training_split].labels is not None:
                yield raw
                return
            errors.append(DigitlabError(f"extra: {raw.location} has no labeled training split"))
    raise errors[0]
