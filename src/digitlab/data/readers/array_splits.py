"""Builds splits from pixel tables and arrays: concatenates their shards and joins separate label files."""

import contextlib
import re
from collections import defaultdict

from digitlab.data.column_names import get_column_role
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.file_classification import ArrayFile, DiscoveredFiles, LabelFile
from digitlab.data.readers.files import RawSplit, Splits, concatenate_shards, partition_by_split, validate_unique_splits
from digitlab.data.readers.label_files import find_id_column, join_label_file, read_lines
from digitlab.errors import DigitlabError


def build_array_splits(discovered: DiscoveredFiles, read_options: ReadOptions) -> tuple[Splits, set[str]]:
    """Returns the splits and the paths of the files that were read."""
    splits: Splits = []
    used_paths = {str(file.path) for file in discovered.images}
    files_by_stem = _group_shards(discovered.images)
    for stem, files in files_by_stem.items():
        raw_shards = [file.read() for file in files]
        name = patterns.infer_split_name(stem)
        label_files = (
            _select_label_files(name, discovered.label_files, is_only_split=len(files_by_stem) == 1)
            if raw_shards[0].labels is None
            else []
        )
        if len(label_files) == len(raw_shards):
            raw_shards = [join_label_file(*pair, read_options) for pair in zip(raw_shards, label_files, strict=True)]
        split = concatenate_shards(raw_shards)
        if not label_files and split.labels is None and split.ids is not None:
            label_files = [
                file for file in discovered.label_files if _has_labels_by_id(file, name, split, read_options)
            ]
        if label_files and split.labels is None:
            if len(label_files) > 1:
                file_names = " and ".join(label_file.path.name for label_file in label_files[:2])
                raise DigitlabError(f"{file_names} are both label files for the {name} split; move or rename one")
            split = join_label_file(split, label_files[0], read_options)
        used_paths |= {str(label_file.path) for label_file in label_files}
        splits += partition_by_split(split, name)
    return splits, used_paths


def _group_shards(files: list[ArrayFile]) -> dict[str, list[ArrayFile]]:
    files_by_stem: dict[str, list[ArrayFile]] = defaultdict(list)
    sibling_names = [file.name for file in files]
    for file in files:
        files_by_stem[patterns.get_shard_stem(file.name, sibling_names)].append(file)
    validate_unique_splits(
        (patterns.infer_split_name(stem), shards[0].path.name) for stem, shards in files_by_stem.items()
    )
    for shards in files_by_stem.values():
        if len({file.name for file in shards}) < len(shards):
            validate_unique_splits((patterns.infer_split_name(file.name), file.path.name) for file in shards)
    return files_by_stem


def _select_label_files(split: str, label_files: list[LabelFile], is_only_split: bool) -> list[LabelFile]:
    """Returns the label files of `split`. A label file without a split name belongs to the training split."""
    label_files = [
        label_file
        for label_file in label_files
        if patterns.mentions_labels(label_file.name) and not re.search(r"(?i)map|name", label_file.name)
    ]
    sibling_names = [label_file.name for label_file in label_files]
    split_by_file = {
        label_file: patterns.infer_split_name(patterns.get_shard_stem(label_file.name, sibling_names))
        for label_file in label_files
    }
    matches = [label_file for label_file in label_files if split_by_file[label_file] == split]
    accepts_unnamed = split == "train" or (is_only_split and split != "test")
    return matches or [
        label_file
        for label_file in label_files
        if accepts_unnamed and split_by_file[label_file] == patterns.UNNAMED_SPLIT
    ]


def _has_labels_by_id(label_file: LabelFile, name: str, split: RawSplit, read_options: ReadOptions) -> bool:
    """Whether a table of any name lists the ids of `split`. Outside the training split, it must name its labels."""
    file_split = patterns.infer_split_name(label_file.name)
    is_training = name not in ("test", "valid")
    is_same_split = file_split == name or (is_training and file_split not in patterns.SPLITS)
    if is_same_split and not label_file.read_array and not patterns.mentions_groups(label_file.name):
        with contextlib.suppress(DigitlabError):
            rows = list(read_lines(label_file).values())
            if find_id_column(split, rows) is not None and len(rows[0]) > 1 and "confidence" not in rows[0]:
                is_named = read_options.label_column in rows[0] or "label" in map(get_column_role, rows[0])
                return is_named or (is_training and file_split == name)
    return False
