"""Builds splits of image files from annotation files, or else from file names or the directory structure."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from digitlab.data.read_options import DIRECTORY_LABELS, ReadOptions
from digitlab.data.readers.annotation_file import AnnotationTable, could_have_labels, read_annotation_table
from digitlab.data.readers.annotation_labels import Annotations, are_equivalent, interpret_table
from digitlab.data.readers.file_classification import LabelFile, is_prediction_table
from digitlab.data.readers.filename_patterns import SPLITS, UNNAMED_SPLIT, infer_split_name
from digitlab.data.readers.files import RawSplit, Splits, concatenate_shards, partition_by_split
from digitlab.data.readers.image_folder import (
    DirectoryClasses,
    ImageEntry,
    build_file_split,
    label_by_directories,
    match_label_pattern,
)
from digitlab.data.readers.image_index import ImageIndex
from digitlab.errors import DigitlabError

FILE_NAME_SOURCE = "the file names"
_DIRECTORY_SOURCE = "the directory names"


@dataclass(frozen=True)
class _Part:
    """The rows of one annotation table that belong to one split."""

    name: str
    split: RawSplit
    source: Annotations
    is_assigned: bool  # the table's name or split column gives the split


def find_image_splits(
    dataset_name: str,
    images: list[ImageEntry],
    label_files: list[LabelFile],
    sample_submission: Path | None,
    options: ReadOptions,
) -> tuple[Splits, set[str]]:
    """Returns the splits and the paths of the files that were read."""
    index = ImageIndex(images)
    parts = _merge_parts(_read_parts(_read_tables(label_files, index, options), images, options))
    listed = {image.path: image for part in parts for image in part.source.images}
    used_paths = {str(file.path) for part in parts for file in part.source.table.files}
    splits: dict[str, RawSplit] = {}
    for name in dict.fromkeys(part.name for part in parts):
        splits[name] = concatenate_shards([part.split for part in parts if part.name == name])
    members = {name: [listed[path] for path in split.pixels] for name, split in splits.items()}

    if not any(file.is_explicit for file in label_files):
        unlisted = [image for image in images if image.path not in listed and image.split not in splits]
        for name, split_images in _group_unlisted(dataset_name, unlisted, splits, sample_submission).items():
            splits[name], members[name] = build_file_split(f"{name}/", split_images), split_images

    ambiguous_names = {part.name for part in parts if part.source.is_ambiguous}
    for name in sorted(splits, key=lambda name: name != "train"):
        if name not in ambiguous_names:
            splits[name] = _label_by_paths(splits[name], members[name], name, splits.get("train"), options)
        used_paths.update(splits[name].pixels)
    return list(splits.items()), used_paths


def _read_tables(label_files: list[LabelFile], index: ImageIndex, options: ReadOptions) -> list[AnnotationTable]:
    """Concatenates the tables that are alike in every directory of a split, such as one for each class."""
    tables: dict[object, AnnotationTable] = {}
    for file in sorted(label_files, key=lambda file: file.path.stem != "images"):
        if file.read_array or (file.path.name == Path(options.group_column or "").name and not file.is_explicit):
            continue
        try:
            table = read_annotation_table(file, index, options)
        except DigitlabError:
            if could_have_labels(file):
                raise
            continue
        if not table or is_prediction_table(file, table.header):
            continue
        if file.path.stem == "images" and len(table.header) == 2 and table.filename_column == 1:
            index.add_aliases(
                file.path.parent, [row[0] for row in table.rows], table.images
            )  # other tables use its ids
        name_pattern = file.path.name.replace(file.path.parent.name, "")
        key = file.path.parent.parent, name_pattern, table.split in SPLITS and table.split, tuple(table.header)
        tables[key] = tables[key].concatenate(table) if key in tables else table
    return sorted(tables.values(), key=lambda table: table.split != "train")


def _read_parts(tables: list[AnnotationTable], images: list[ImageEntry], options: ReadOptions) -> list[_Part]:
    parts: list[_Part] = []
    directories = DirectoryClasses(images if tables else [])
    classes: Collection[str] = set(directories.labels.values())
    for table in tables:
        if not (annotations := interpret_table(table, directories, classes, options)):
            continue
        split, name = annotations.split, table.split
        if name == "train" and split.labels is not None:
            classes = set(split.labels.tolist())
        is_assigned = split.splits is not None or name in SPLITS
        if not is_assigned:
            name = "train" if name == UNNAMED_SPLIT or table.files[1:] else name
            split = replace(split, splits=np.array([image.split or name for image in annotations.images]))
        parts += [_Part(*pair, annotations, is_assigned) for pair in partition_by_split(split, name)]
    return parts


def _merge_parts(parts: list[_Part]) -> list[_Part]:
    """Resolves the tables that list the same images. The resulting parts of one split are disjoint."""
    is_union = [bool(re.search(r"(?i)train.?val", part.split.origin)) and part.name == "train" for part in parts]
    if {"train", "valid"} <= {part.name for part, flag in zip(parts, is_union, strict=True) if not flag}:
        parts = [part for part, flag in zip(parts, is_union, strict=True) if not flag]
    merged: list[_Part] = []
    for part in sorted(parts, key=lambda part: (part.is_assigned, part.source.rank), reverse=True):
        rows = {path: row for row, path in enumerate(part.split.pixels)}
        is_new = [True] * len(rows)
        for index, other in enumerate(merged):
            if part.is_assigned and part.name != other.name:
                continue
            shared_rows = [rows.get(path, -1) for path in other.split.pixels]
            if max(shared_rows) >= 0:
                merged[index] = _reconcile(other, part, np.array(shared_rows))
                for row in filter((-1).__ne__, shared_rows):
                    is_new[row] = False
        if all(is_new):
            merged.append(part)
        elif any(is_new) and not any(other.name in ("train", part.name) for other in merged):
            name = part.name if part.name in SPLITS else "train"
            merged.append(replace(part, name=name, split=part.split.select_rows(np.array(is_new))))
    return merged


def _reconcile(kept: _Part, other: _Part, rows: np.ndarray) -> _Part:
    """`rows` has the index in `other` of each image of `kept`, or -1. A list of images gets the labels of `other`."""
    first, second, is_shared = kept.split, other.split, rows >= 0
    if first.labels is None and second.labels is not None:
        labels = np.where(is_shared, second.labels[rows], "")
        split = replace(first, labels=labels, label_aliases=second.label_aliases, label_source=second.label_source)
        table = replace(kept.source.table, files=kept.source.table.files + other.source.table.files)
        return replace(kept, split=split, source=replace(kept.source, table=table, rank=other.source.rank))
    if first.labels is None and other.source.is_ambiguous and not kept.source.is_ambiguous:
        split = replace(first, origin=second.origin, unused_columns=second.unused_columns)
        return replace(kept, split=split, source=replace(kept.source, is_ambiguous=True))
    if other.source.rank < kept.source.rank:
        return kept
    if (
        first.labels is not None
        and second.labels is not None
        and not are_equivalent(first.labels[is_shared].tolist(), second.labels[rows[is_shared]].tolist())
    ):
        raise DigitlabError(
            f"{first.origin} and {second.origin} give the same images different labels; "
            "move one out of the data directory, or set --label-column"
        )
    if kept.is_assigned == other.is_assigned and not is_shared.sum() == len(rows) == len(second.pixels):
        raise DigitlabError(f"{first.origin} and {second.origin} both match the {kept.name} split; move one")
    return kept


def _group_unlisted(
    dataset_name: str, images: list[ImageEntry], splits: dict[str, RawSplit], sample_submission: Path | None
) -> dict[str, list[ImageEntry]]:
    """Assigns splits to the images that no annotation file lists. Those that it omits are not read."""
    groups: dict[str, list[ImageEntry]] = defaultdict(list)
    for image in images:
        groups[image.split or ""].append(image)
    if not (unassigned := groups.pop("", [])):
        return groups
    if splits.keys() <= {"test", "valid"} and "train" not in groups:
        if not splits or len({image.directory for image in unassigned}) > 1:
            groups["train" if groups or splits else infer_split_name(dataset_name)] = unassigned
    elif splits and sample_submission and "test" not in (*splits, *groups):
        table = read_annotation_table(LabelFile(sample_submission, "test"), ImageIndex(unassigned), ReadOptions())
        if table and table.error:
            raise DigitlabError(table.error)
        groups |= {"test": table.images} if table else {}
    return groups


def _label_by_paths(
    split: RawSplit, images: list[ImageEntry], name: str, train: RawSplit | None, options: ReadOptions
) -> RawSplit:
    """Applies `options.label_pattern`, or else the class directories, unless a table gave the labels."""
    train = None if name == "train" else train
    classes = set() if train is None or train.labels is None else set(train.labels.tolist())
    labels = match_label_pattern(images, options.label_pattern)
    # A test file's name may match the pattern by chance.
    if labels and (train is None or (not classes.isdisjoint(labels) and (name != "test" or all(labels)))):
        if "" in labels:
            raise DigitlabError(
                f"{images[labels.index('')].relative_path}: its stem does not match label_pattern "
                f"{options.label_pattern!r} ({labels.count(''):,} of {len(labels):,} files do not)"
            )
        return replace(split, labels=np.array(labels), label_source=FILE_NAME_SOURCE)
    if split.labels is not None:
        return split
    # If a table has the training labels, other subdirectories may be shards and not classes.
    if train is not None and classes and train.label_source != _DIRECTORY_SOURCE:
        known_names = {label.lstrip("0") for label in classes}
        directories = {image.directory for image in images}
        if any(known_names.isdisjoint(word.lstrip("0") for word in directory) for directory in directories):
            return split
    if (directory_labels := label_by_directories(images, classes)) is None:
        return split
    aliases = (DIRECTORY_LABELS,) if options.label_column == DIRECTORY_LABELS else ()
    return replace(split, labels=directory_labels, label_source=_DIRECTORY_SOURCE, label_aliases=aliases)
