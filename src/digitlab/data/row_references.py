"""Names the rows of data files as `predict` does, and reads a table of such names and their labels."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.annotation_file import list_search_roots
from digitlab.data.readers.discovery import open_contents
from digitlab.data.readers.file_classification import classify_files
from digitlab.data.readers.files import DatasetContents, RawSplit, concatenate_shards, to_object_array
from digitlab.data.readers.image_decoding import is_image_file
from digitlab.data.readers.label_files import read_lines
from digitlab.errors import DigitlabError

_ROW_REFERENCE = re.compile(r"(?i)(.+?(?:\.(?:csv|tsv|txt|parquet|np[yz]|gz|zip|tar|tgz|bin)|ubyte)):(.+)")


def get_row_suffixes(splits: Mapping[str, RawSplit], name: str) -> list[str]:
    """Returns what follows `PATH:` in the name of each row of the split `name`."""
    split = splits[name]
    ids = range(len(split.pixels)) if split.ids is None else split.ids
    return [f"{name}:{row_id}" if len(splits) > 1 else str(row_id) for row_id in ids]


@contextlib.contextmanager
def open_referenced_rows(path: Path, read_options: ReadOptions) -> Iterator[DatasetContents | None]:
    """Yields None unless `path` is a table with a `label` column, which names some rows as `PATH:ID`."""
    label_files = classify_files({path: path.name}, read_options, True).label_files if path.is_file() else []
    lines = read_lines(label_files[0]) if label_files and patterns.TABLE.search(path.name) else {}
    header, *rows = lines.values() or [[]]
    columns = dict(zip(header, zip(*rows, strict=True), strict=False))
    name_columns = [cells for cells in columns.values() if any(map(_ROW_REFERENCE.fullmatch, cells))]
    lists_image_files = "path" in columns and columns["path"] not in name_columns  # as review.csv does
    if not name_columns or lists_image_files or "label" not in columns:
        yield None
        return
    references: dict[str, dict[str, str]] = {}  # each file's labels, by row suffix
    for names, label in zip(zip(*name_columns, strict=True), columns["label"], strict=True):
        matches = [_ROW_REFERENCE.fullmatch(name) for name in names]
        files = tuple(match[1] if match else name for match, name in zip(matches, names, strict=True))
        references.setdefault("\0".join(files), {})[matches[0][2] if matches[0] else ""] = label
    with contextlib.ExitStack() as stack:
        shards = []
        for key, labels in references.items():
            file = _find_file(path, key.split("\0"))
            if is_image_file(str(file)):
                shards.append(RawSplit(file.name, to_object_array([str(file)]), np.array([*labels.values()])))
            else:
                contents = stack.enter_context(open_contents(file, replace(read_options, is_extra=False)))
                shards += _select_rows(path.name, contents.splits, labels)
        if any(shard.is_files for shard in shards):
            shards = [replace(shard, pixels=to_object_array(list(shard.pixels))) for shard in shards]
        split = replace(concatenate_shards(shards), label_source=f"column 'label' of {path.name}")
        yield DatasetContents({"train": split})


def _find_file(table_path: Path, names: list[str]) -> Path:
    """`names` are spellings of one file's path. An absolute one takes precedence."""
    roots = list_search_roots(table_path)
    paths = (root / name for name in sorted(names, key=os.path.isabs, reverse=True) for root in roots)
    if file := next(filter(Path.is_file, paths), None):
        return file
    raise DigitlabError(f"{table_path.name}: lists {names[0]!r}, which was not found; specify its absolute path")


def _select_rows(origin: str, splits: dict[str, RawSplit], labels: dict[str, str]) -> list[RawSplit]:
    shards, remaining = [], dict(labels)
    for name, split in splits.items():
        suffixes = get_row_suffixes(splits, name)
        if len(set(suffixes)) < len(suffixes):
            raise DigitlabError(f"{origin}: cannot name the rows of {split.origin}, which has duplicate ids")
        if rows := [row for row, suffix in enumerate(suffixes) if suffix in labels]:
            row_labels = np.array([remaining.pop(suffixes[row]) for row in rows])
            shards.append(RawSplit(split.origin, split.pixels[rows], row_labels, is_planar=split.is_planar))
    if remaining:
        raise DigitlabError(f"{origin}: lists the row {next(iter(remaining))!r}, which its data file does not have")
    return shards
