"""`RawSplit` and `DatasetContents`, the result types of all readers; size limits; and validated file opening."""

import contextlib
import csv
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from digitlab.data.readers.filename_patterns import infer_split_name
from digitlab.errors import DigitlabError

MAX_PIXELS = 2**32  # per split: 5.4 million images of 28x28
MAX_BYTES = 2**34  # per file, or per archive after extraction
_PER_ROW_FIELDS = "pixels", "labels", "ids", "paths", "splits", "groups"


@dataclass(frozen=True)
class RawSplit:
    """Images before preprocessing, with their per-row metadata."""

    origin: str
    pixels: np.ndarray  # unscaled values, or an object array of images that are not decoded yet
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    paths: np.ndarray | None = None  # of image files, relative to the dataset directory
    splits: np.ndarray | None = None  # the values of the split column
    label_aliases: tuple[str, ...] = ()  # the values of --label-column that select the label column
    unused_columns: tuple[str, ...] = ()
    is_planar: bool = False  # the source layout was channels-first
    groups: np.ndarray | None = None  # the values of `ReadOptions.group_column`
    has_row_order: bool = True  # False if the row order comes from a directory scan
    label_source: str = ""  # describes where the labels came from
    class_codes: Mapping[str, str] = field(default_factory=dict)  # each class name's stored label, if they differ

    @property
    def is_files(self) -> bool:
        return self.pixels.dtype == object

    def select_rows(self, rows: np.ndarray) -> "RawSplit":
        selected = {name: values[rows] for name in _PER_ROW_FIELDS if (values := getattr(self, name)) is not None}
        return replace(self, **selected)


Splits = list[tuple[str, RawSplit]]


@dataclass(frozen=True)
class DatasetContents:
    splits: dict[str, RawSplit]
    sample_submission: Path | None = None
    unread_files: Sequence[str] = ()
    files: Collection[str] = ()  # the paths that were read


def to_object_array(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def strip_leading_zeros(label: str) -> str:
    return label.lstrip("0") or "0" if label.isdecimal() else label


def concatenate_shards(shards: Sequence[RawSplit]) -> RawSplit:
    first, *remaining = shards
    if not remaining:
        return first
    for shard in remaining:
        mismatches = [(getattr(shard, name) is None) != (getattr(first, name) is None) for name in _PER_ROW_FIELDS]
        if any(mismatches) or shard.pixels.shape[1:] != first.pixels.shape[1:]:
            raise DigitlabError(f"{shard.origin}: differs from {first.origin} in its columns or image size")
    field_names = [name for name in _PER_ROW_FIELDS if getattr(first, name) is not None]
    concatenated: dict[str, Any] = {
        name: np.concatenate([getattr(shard, name) for shard in shards]) for name in field_names
    }
    return replace(first, origin=f"{first.origin} and {len(remaining)} more", **concatenated)


def partition_by_split(split: RawSplit, name: str) -> Splits:
    """Partitions `split` by its split column. Without that column, returns it as the single split `name`."""
    if split.splits is None:
        return [(name, split)]
    values, inverse = np.unique(split.splits, return_inverse=True)
    row_splits = np.array([infer_split_name(value) for value in values])[inverse]
    return [(split_name, split.select_rows(row_splits == split_name)) for split_name in np.unique(row_splits).tolist()]


def validate_unique_splits(origins: Iterable[tuple[str, str]]) -> None:
    first_origins: dict[str, str] = {}
    for split, origin in origins:
        if split in first_origins:
            raise DigitlabError(f"{first_origins[split]} and {origin} both match the {split} split; move or rename one")
        first_origins[split] = origin


def read_rows(path: Path) -> list[list[str]]:
    """Reads a small CSV file as text. A blank line gives an empty row, so that row indices match line numbers."""
    with open_data_file(path) as file:
        lines = io.TextIOWrapper(file, "utf-8-sig").readlines()
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in lines[:200]))
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise DigitlabError(f"{path.name}: is not a table ({error})") from None
    # Spreadsheets write trailing empty cells on every line.
    column_count = max((index + 1 for row in rows for index, cell in enumerate(row) if cell.strip()), default=0)
    return [row[:column_count] if "".join(row).strip(" \t\x1a") else [] for row in rows]


def validate_pixel_count(origin: str, count: int) -> None:
    if count > MAX_PIXELS:
        raise DigitlabError(f"{origin}: contains at least {count:,} pixels, over the limit of {MAX_PIXELS:,}")


def validate_byte_count(origin: str, count: int) -> None:
    if count > MAX_BYTES:
        raise DigitlabError(f"{origin}: contains {count:,} bytes, over the limit of {MAX_BYTES:,}")


@contextlib.contextmanager
def open_data_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path` in binary mode. Detects gzip by its magic number, because browsers decompress and keep `.gz`."""
    validate_byte_count(path.name, path.stat().st_size)
    with path.open("rb") as file:
        header = file.peek(64)[:64].lstrip().lower()
        if not file.peek(1):
            raise DigitlabError(f"{path.name}: the file is empty")
        if header.startswith(b"version https://git-lfs"):
            raise DigitlabError(f"{path.name}: is a git-LFS pointer, not the data; run 'git lfs pull'")
        if header.startswith((b"<!doctype html", b"<html")):
            raise DigitlabError(f"{path.name}: is a web page, not the data; download the raw file")
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if header.startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError) as error:
            raise DigitlabError(f"{path.name}: is truncated or damaged ({error})") from None
        except UnicodeDecodeError:
            raise DigitlabError(f"{path.name}: is not UTF-8 text; save it as 'CSV UTF-8'") from None


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with open_data_file(path) as file, zipfile.ZipFile(file) as archive:
        # zipfile stops reading a member at its declared size, so the declared sizes can be trusted.
        validate_byte_count(path.name, sum(member.file_size for member in archive.infolist()))
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise DigitlabError(f"{path.name}: is password-protected; extract it first")
        yield archive
