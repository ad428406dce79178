"""Reads in-memory data from the Python API: arrays, tensors, DataFrames and lists of images."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrays import attach_labels, build_raw_split
from digitlab.data.readers.columns import infer_column_roles
from digitlab.data.readers.filename_patterns import infer_split_name
from digitlab.data.readers.files import (
    DatasetContents,
    RawSplit,
    Splits,
    partition_by_split,
    to_object_array,
    validate_unique_splits,
)
from digitlab.data.readers.parquet import read_arrow
from digitlab.errors import DigitlabError

_ACCEPTED_INPUTS = '(X, y), a DataFrame, or {"train": (X, y), "test": X}'
_IMAGE_TYPES = Image.Image, bytes, os.PathLike


def read_in_memory_data(data: Any, read_options: ReadOptions) -> DatasetContents:
    splits: Splits = []
    for key, value in data.items() if isinstance(data, Mapping) else [("train", data)]:
        origin = f"data[{key!r}]" if isinstance(data, Mapping) else "data"
        try:
            splits += partition_by_split(_read_split(origin, value, read_options), infer_split_name(str(key)))
        except (TypeError, ValueError, pa.ArrowException) as error:
            raise DigitlabError(
                f"{origin}: cannot be read as images ({str(error)[:200]}); expected {_ACCEPTED_INPUTS}"
            ) from None
    if not splits:
        raise DigitlabError(f"data: is empty; expected {_ACCEPTED_INPUTS}")
    validate_unique_splits((name, split.origin) for name, split in splits)
    return DatasetContents(dict(splits))


def to_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor of any device and dtype
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _read_split(origin: str, value: Any, read_options: ReadOptions) -> RawSplit:
    value = getattr(value, "tensors", value)  # a TensorDataset
    if not _is_pair(value):
        return _read_images(origin, value, read_options)
    images, labels = value
    split = _read_images(origin, images, read_options)
    if labels is None:
        return split
    labels = to_array(labels)
    return attach_labels(split, np.where(pd.isna(labels), "", labels).astype(str) if labels.dtype == object else labels)


def _is_pair(value: Any) -> bool:
    if isinstance(value, tuple):
        return len(value) == 2
    return (
        isinstance(value, list) and len(value) == 2 and not isinstance(value[1], _IMAGE_TYPES) and np.ndim(value[1]) < 2
    )


def _read_images(origin: str, value: Any, read_options: ReadOptions) -> RawSplit:
    if isinstance(value, pd.DataFrame):
        return _read_dataframe(origin, value, read_options)
    if isinstance(value, pd.Series | list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        items = list(value)
        if items and all(isinstance(item, _IMAGE_TYPES) for item in items):
            return RawSplit(origin, to_object_array(items))
        arrays = [to_array(item) for item in items]
        if len({array.shape for array in arrays}) > 1:
            return RawSplit(origin, to_object_array([_to_image_array(origin, array) for array in arrays]))
        value = np.array([array.tolist() for array in arrays] if items and arrays[0].dtype == object else arrays)
    if not hasattr(value, "__array__"):
        raise DigitlabError(f"{origin}: has type {type(value).__name__}; expected {_ACCEPTED_INPUTS}")
    return build_raw_split(origin, to_array(value), read_options)


def _to_image_array(origin: str, array: np.ndarray) -> np.ndarray:
    """Converts one of several arrays of different sizes to a dtype that Pillow accepts."""
    if array.ndim < 2:
        raise DigitlabError(f"{origin}: rows have different lengths")
    (pixels,) = build_raw_split(origin, array[None], ReadOptions()).pixels
    if pixels.dtype != np.uint8 and pixels.ndim == 3:
        raise DigitlabError(f"{origin}: color images of different sizes must be uint8, not {pixels.dtype}")
    return np.asarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))


def _read_dataframe(origin: str, frame: pd.DataFrame, read_options: ReadOptions) -> RawSplit:
    """Reads `frame` like a Parquet table, except that a column may also contain arrays or PIL images."""
    names = [str(name) for name in frame.columns]
    first_row = frame.iloc[0].tolist() if len(frame) else []
    image_indices = [index for index, cell in enumerate(first_row) if isinstance(cell, _IMAGE_TYPES) or np.ndim(cell)]
    if len(image_indices) == 1:
        layout = infer_column_roles(origin, image_indices, names, len(names), read_options)
        text_columns = {
            column_index: frame.iloc[:, column_index].astype(object).fillna("").to_numpy(str)
            for column_index in layout.text_indices
        }
        return layout.attach_metadata(_read_images(origin, frame.iloc[:, image_indices[0]], read_options), text_columns)
    table = pa.Table.from_pandas(frame.set_axis(names, axis=1), preserve_index=frame.index.name is not None)
    return read_arrow(origin, table.schema, table.to_batches(8192), read_options)
