"""Classifies the tables and arrays of a directory as image data or label files."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.arrays import build_raw_split, list_npz_keys, read_cifar_batch, read_idx, read_numpy
from digitlab.data.readers.columns import to_numbers
from digitlab.data.readers.files import RawSplit
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.parquet import MIN_PIXEL_COLUMNS, is_image_parquet, read_parquet
from digitlab.data.readers.text_tables import TextLayout, infer_text_layout, read_table
from digitlab.errors import DigitlabError

_MAX_LABELS_PER_ROW = 5  # more ones in a row of 0 and 1 are the pixels of a binary image


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    name: str  # file or array name, which determines the split and the shard
    read: Callable[[], RawSplit]


@dataclass(frozen=True)
class LabelFile:
    """A table or array without pixels. It may contain labels, file names or unrelated data."""

    path: Path
    name: str
    read_array: Callable[[], np.ndarray] | None = None  # None for a table, which is read as text
    is_explicit: bool = False  # the user passed its path
    root: Path | None = None  # the directory that its paths are relative to, if not its own


@dataclass
class DiscoveredFiles:
    images: list[ArrayFile] = field(default_factory=list)
    label_files: list[LabelFile] = field(default_factory=list)


def classify_files(files: dict[Path, str], read_options: ReadOptions, is_explicit: bool = False) -> DiscoveredFiles:
    """`files` maps each path to its split-prefixed name. `is_explicit` means that the user passed the path."""
    discovered = DiscoveredFiles()
    files = {path: name for path, name in files.items() if path.is_file()}
    for path, name in _deduplicate_files(files).items():
        if patterns.IDX.search(path.name):
            _add_array(discovered, path, name, path.name, partial(read_idx, path), read_options)
        elif patterns.CIFAR_BATCH.search(path.name):
            discovered.images.append(ArrayFile(path, name.replace("data_", "train_"), partial(read_cifar_batch, path)))
        elif patterns.PREDICTION_FILE.search(path.name) and not is_explicit:
            continue
        elif patterns.TABLE.search(path.name) or patterns.JSON.search(path.name):
            if patterns.TABLE.search(path.name) and _is_pixel_table(path):
                read = read_parquet if path.suffix.lower() == ".parquet" else read_table
                discovered.images.append(ArrayFile(path, name, partial(read, path, read_options)))
            else:
                discovered.label_files.append(LabelFile(path, name, is_explicit=is_explicit))
    # NumPy files next to pixel tables are outputs or duplicates, so only label arrays are read from them.
    has_tables = bool(discovered.images)
    for path, name in files.items():
        if patterns.NUMPY.search(path.name) and (not has_tables or patterns.mentions_labels(name)):
            _add_numpy_file(discovered, path, name, read_options, is_explicit)
    return discovered


def is_prediction_table(file: LabelFile, header: list[str]) -> bool:
    """Whether a table is a model's output. Annotators rate their confidence too, so its name also counts."""
    if file.is_explicit or not {"label", "confidence"} <= set(header):
        return False
    is_test = patterns.infer_split_name(file.name) == "test"
    has_output_columns = "image" in header or any(name.startswith("p_") for name in header)
    return is_test or (has_output_columns and not patterns.declares_labels(file.path.name))


def _deduplicate_files(files: dict[Path, str]) -> dict[Path, str]:
    """Keeps the first of the files whose names differ only in `.gz`, or in `.idx3` versus `-idx3`."""
    first_paths: dict[str, Path] = {}
    for path, name in files.items():
        first_paths.setdefault(patterns.IDX.sub(".idx", name).removesuffix(".gz"), path)
    return {path: files[path] for path in first_paths.values()}


def _is_pixel_table(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return is_image_parquet(path)
    try:
        layout = infer_text_layout(path)
    except DigitlabError:  # raised again if the file is read
        return patterns.mentions_split(path.name) and not patterns.mentions_labels(path.name)
    names_image = any(has_image_suffix(part) for cell in layout.first_row for part in cell.split(","))
    if not names_image and _has_pixels_in_one_cell(layout):
        raise DigitlabError(f"{path.name}: has all pixels of an image in one cell; expected one column per pixel")
    if layout.column_count < MIN_PIXEL_COLUMNS or {"image", "label", "confidence"} <= set(layout.names or ()):
        return False
    if not layout.first_row:
        return patterns.mentions_split(path.name)
    numbers = to_numbers(layout.first_row)
    numbers = numbers[~np.isnan(numbers)]
    if names_image and 1 <= numbers.sum() <= _MAX_LABELS_PER_ROW and np.isin(numbers, (0, 1)).all():
        return False  # one-hot labels
    is_prose = layout.names is not None and layout.delimiter == " "
    min_count = MIN_PIXEL_COLUMNS * (4 if is_prose or names_image or patterns.mentions_labels(path.name) else 1)
    return layout.column_count >= min_count and len(numbers) > layout.column_count / 2


def _has_pixels_in_one_cell(layout: TextLayout) -> bool:
    if layout.delimiter == " ":  # spaces in the cell outnumber the real delimiters, which remain at its ends
        first, *inner, last = layout.first_row if len(layout.first_row) >= MIN_PIXEL_COLUMNS else ("", "")
        return bool(re.search(r"[,;]", first + last)) and all(cell.isdecimal() for cell in inner)
    return layout.column_count < MIN_PIXEL_COLUMNS and any(
        len(re.findall(r"\d[ ,]+\d", cell)) > 8 for cell in layout.first_row
    )


def _add_numpy_file(
    discovered: DiscoveredFiles, path: Path, name: str, read_options: ReadOptions, is_explicit: bool
) -> None:
    arrays: dict[str | None, str] = {None: name}
    if path.suffix.lower() == ".npz":
        arrays = dict(_name_npz_arrays(list_npz_keys(path), name))
    for key, array_name in arrays.items():
        has_role = patterns.mentions_images(array_name) or patterns.mentions_labels(array_name)
        if is_explicit or has_role or patterns.mentions_split(array_name):
            origin = path.name if key is None else f"{path.name}, array {key}"
            _add_array(discovered, path, array_name, origin, partial(read_numpy, origin, path, key), read_options)


def _name_npz_arrays(keys: list[str], file_name: str) -> list[tuple[str, str]]:
    """Returns (key, name) for each image or label array. A name without a split is prefixed with `file_name`."""
    if len(keys) == 1 and not patterns.mentions_images(keys[0]) and not patterns.mentions_labels(keys[0]):
        return [(keys[0], file_name)]
    array_names = {key: {"arr_0": "x", "arr_1": "y"}.get(key, key) for key in keys}
    if not any(map(patterns.mentions_images, array_names.values())):
        split_keys = [
            key
            for key in keys
            if not patterns.mentions_labels(key) and patterns.infer_split_name(key) in (*patterns.SPLITS, "data")
        ]
        array_names |= {key: f"x_{key}" for key in split_keys}
    stem = " ".join(word for word in patterns.tokenize_name(file_name[:-4]) if not patterns.mentions_labels(word))
    return [
        (
            key,
            name if patterns.infer_split_name(name) != patterns.UNNAMED_SPLIT else f"{stem} {name.replace('data', '')}",
        )
        for key, name in array_names.items()
        if patterns.mentions_images(name) or patterns.mentions_labels(name)
    ]


def _add_array(
    discovered: DiscoveredFiles,
    path: Path,
    name: str,
    origin: str,
    read: Callable[[], np.ndarray],
    read_options: ReadOptions,
) -> None:
    if patterns.mentions_labels(name):
        discovered.label_files.append(LabelFile(path, name, read))
    else:
        discovered.images.append(ArrayFile(path, name, lambda: build_raw_split(origin, read(), read_options)))
