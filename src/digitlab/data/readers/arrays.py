"""Reads IDX, npy, npz and CIFAR-10 binary files, and converts numeric arrays to images."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from digitlab.data.image_ops import unflatten_rows
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.files import RawSplit, open_archive, open_data_file, to_object_array, validate_pixel_count
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MIN_SIDE_LENGTH = 4
_CIFAR_RECORD_SIZE = 3073


def read_idx(path: Path) -> np.ndarray:
    with open_data_file(path) as file:
        magic_prefix, type_code, rank = struct.unpack(">HBB", _read_exactly(file, 4, path))
        if magic_prefix or type_code not in _IDX_DTYPES or not 1 <= rank <= 4:
            raise DigitlabError(f"{path.name}: does not start with an IDX header")
        shape = struct.unpack(f">{rank}I", _read_exactly(file, 4 * rank, path))
        validate_pixel_count(path.name, math.prod(size or 1 for size in shape))
        dtype = np.dtype(_IDX_DTYPES[type_code])
        values = np.frombuffer(_read_exactly(file, math.prod(shape) * dtype.itemsize, path), dtype)
        if file.read(1):
            raise DigitlabError(f"{path.name}: contains more than the {shape[0]:,} rows that its header declares")
    return values.reshape(shape)


def _read_exactly(file: IO[bytes], byte_count: int, path: Path) -> bytearray:
    # Reads in chunks, so that memory use is bounded by the file size and not by the size in the header.
    content = bytearray()
    while len(content) < byte_count:
        if not (chunk := file.read(min(byte_count - len(content), 1 << 24))):
            raise DigitlabError(f"{path.name}: is truncated: {byte_count - len(content):,} bytes are missing")
        content += chunk
    return content


def read_cifar_batch(path: Path) -> RawSplit:
    """Each record is a label byte and a planar RGB image of 32x32."""
    with open_data_file(path) as file:
        values = np.frombuffer(file.read(), np.uint8)
    if len(values) % _CIFAR_RECORD_SIZE:
        raise DigitlabError(f"{path.name}: is truncated, or is not CIFAR-10 records of {_CIFAR_RECORD_SIZE:,} bytes")
    records = values.reshape(-1, _CIFAR_RECORD_SIZE)
    pixels = unflatten_rows(records[:, 1:], Shape(3, 32, 32), True)
    return RawSplit(path.name, pixels, records[:, 0], is_planar=True, label_source="each record's first byte")


def list_npz_keys(path: Path) -> list[str]:
    with open_archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_numpy(origin: str, path: Path, key: str | None = None) -> np.ndarray:
    """Reads an npy file, or the array `key` of an npz file, with `allow_pickle=False`."""
    if key is None:
        with open_data_file(path) as file:
            return _read_npy(origin, file)
    with open_archive(path) as archive, archive.open(f"{key}.npy") as member:
        return _read_npy(origin, member)


def _read_npy(origin: str, file: IO[bytes]) -> np.ndarray:
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        validate_pixel_count(origin, math.prod(read_header(file)[0]))
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise DigitlabError(f"{origin}: {error}") from None


def infer_row_shape(value_count: int, image_size: tuple[int, int] | None) -> Shape | None:
    """Returns the shape of an image with `value_count` values: `image_size` if it fits, else a square, else None."""
    square_shapes = [Shape(channels, *(math.isqrt(value_count // channels),) * 2) for channels in (1, 3)]
    requested_shapes = [Shape(channels, *image_size) for channels in (1, 3)] if image_size else []
    return next(
        (shape for shape in requested_shapes + square_shapes if math.prod(shape) == value_count and shape.height > 1),
        None,
    )


def build_raw_split(origin: str, pixels: np.ndarray, read_options: ReadOptions) -> RawSplit:
    """Accepts flat rows, and images in NHW, NCHW or NHWC layout."""
    if pixels.dtype.kind not in "biuf" or not 2 <= pixels.ndim <= 4 or not pixels.size:
        raise DigitlabError(
            f"{origin}: contains no images (dtype {pixels.dtype}, shape {pixels.shape}); "
            "expected a non-empty numeric array with 2 to 4 dimensions"
        )
    original_shape = pixels.shape
    pixels = pixels.reshape(len(pixels), *(length for length in original_shape[1:] if length > 1))
    if pixels.ndim <= 2:
        return _build_split_from_rows(origin, pixels.reshape(len(pixels), -1), read_options)
    is_planar = pixels.ndim == 4 and pixels.shape[1] in (3, 4) and pixels.shape[3] not in (3, 4)
    if is_planar:
        pixels = np.moveaxis(pixels, 1, -1)
    if pixels.shape[3:] not in ((), (3,), (4,)) or min(pixels.shape[1:3]) < min(
        _MIN_SIDE_LENGTH, max(pixels.shape[1:3])
    ):
        raise DigitlabError(
            f"{origin}: has shape {original_shape}, but expected a batch of grayscale, RGB or RGBA images"
        )
    if pixels.shape[3:] == (4,) and pixels.dtype == np.uint8 and np.ptp(pixels[..., 3]):
        return RawSplit(origin, to_object_array(list(pixels)))  # decoding composites the alpha channel
    return RawSplit(origin, pixels[..., :3] if pixels.ndim == 4 else pixels, is_planar=is_planar)


def _build_split_from_rows(origin: str, rows: np.ndarray, read_options: ReadOptions) -> RawSplit:
    shape = infer_row_shape(rows.shape[1], read_options.image_size)
    if shape is None:
        raise DigitlabError(
            f"{origin}: rows of {rows.shape[1]} pixels do not form a square image; set the height and width with --size"
        )
    is_planar = read_options.is_planar
    if is_planar is None:  # the correct channel order has the lower total variation
        planar, interleaved = (
            _compute_total_variation(unflatten_rows(rows[:200], shape, is_channels_first))
            for is_channels_first in (True, False)
        )
        is_planar = planar < interleaved
    return RawSplit(origin, unflatten_rows(rows, shape, is_planar), is_planar=is_planar)


def _compute_total_variation(images: np.ndarray) -> float:
    return float(sum(np.abs(np.diff(images.astype(np.float32), axis=axis)).mean() for axis in (1, 2)))


def attach_labels(split: RawSplit, labels: np.ndarray, origin: str = "") -> RawSplit:
    """Joins `labels` to the rows of `split` by index."""
    if labels.ndim == 2 and labels.shape[1] > 1 and is_binary_matrix(labels):
        labels = decode_one_hot(origin or split.origin, labels, list(map(str, range(labels.shape[1]))))
    if labels.ndim == 0 or labels.size != len(labels):
        raise DigitlabError(f"{origin or split.origin}: labels have shape {labels.shape}; expected one label per image")
    if len(labels) != len(split.pixels):
        origin_suffix = f" in {origin}" if origin else ""
        raise DigitlabError(
            f"{split.origin}: has {len(split.pixels):,} images but {len(labels):,} labels{origin_suffix}"
        )
    return replace(split, labels=labels.reshape(-1), label_source=origin or split.origin)


def is_binary_matrix(columns: np.ndarray) -> bool:
    return columns.dtype.kind in "biuf" and bool(np.isin(columns, (0, 1)).all())


def is_one_hot(columns: np.ndarray) -> bool:
    return is_binary_matrix(columns) and bool((columns.sum(1) == 1).all())


def decode_one_hot(origin: str, columns: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Returns the name of the column that has each row's 1, or "" for a row of zeros."""
    if len(rows := np.flatnonzero(columns.sum(1) > 1)):
        labels = " and ".join(repr(names[index]) for index in np.flatnonzero(columns[rows[0]])[:3])
        raise DigitlabError(
            f"{origin}: is multi-label, which is not supported: image {rows[0] + 1} has the labels {labels}; "
            "keep one label for each image, or select one column with --label-column"
        )
    return np.where(columns.any(1), np.array(names)[columns.argmax(1)], "")
