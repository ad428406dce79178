"""`ImageView`: rows of large image arrays, selected by an index array instead of being copied."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MAX_IN_MEMORY_BYTES = 2**28  # a larger split is memory-mapped, and a larger selection of rows is an `ImageView`
_BATCH_BYTES = 2**24


class ImageView:
    """The rows `rows` of the concatenation of the uint8 `arrays`.

    Indexing works as for an array. It returns an array, or another view for over `MAX_IN_MEMORY_BYTES` of whole rows.
    `np.asarray` copies all rows into memory.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> None:
        self.arrays, self.rows = list(arrays), rows
        self.shape = len(rows), *arrays[0].shape[1:]
        self.ndim = len(self.shape)
        self.size = self.nbytes = math.prod(self.shape)
        self._starts = np.cumsum([0, *map(len, arrays)])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        row_key, *pixel_keys = key if isinstance(key, tuple) else (key,)
        if row_key is Ellipsis or row_key is None:
            raise IndexError("the first index of an ImageView must select rows")
        rows = self.rows[row_key]
        if rows.ndim == 0:
            return self._read_rows(rows[None], *pixel_keys)[0]
        if pixel_keys or len(rows) * math.prod(self.shape[1:]) <= MAX_IN_MEMORY_BYTES:
            return self._read_rows(rows, *pixel_keys)
        return ImageView(self.arrays, rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read_rows(self.rows), dtype)

    def take(self, indices: np.ndarray, axis: int) -> np.ndarray:
        """Always returns an array."""
        assert axis == 0
        return self._read_rows(self.rows[indices])

    def _read_rows(self, rows: np.ndarray, *pixel_keys: Any) -> np.ndarray:
        if len(self.arrays) == 1:
            return self.arrays[0][rows, *pixel_keys]
        images = np.empty((len(rows), *self.arrays[0][:0, *pixel_keys].shape[1:]), np.uint8)
        for array, start in zip(self.arrays, self._starts, strict=False):
            is_in_array = (rows >= start) & (rows < start + len(array))
            images[is_in_array] = array[rows[is_in_array] - start, *pixel_keys]
        return images


type Images = np.ndarray | ImageView


def select_images(parts: Sequence[Images], rows: np.ndarray | slice = slice(None)) -> Images:
    """`np.concatenate(parts)[rows]`, but a view if that is large."""
    arrays: list[np.ndarray] = []
    part_rows = []
    for part in parts:
        view = part if isinstance(part, ImageView) else ImageView([part], np.arange(len(part)))
        part_rows.append(view.rows + sum(map(len, arrays)))
        arrays += view.arrays
    return ImageView(arrays, np.concatenate(part_rows))[rows]


def iterate_batches(images: Images) -> Iterator[np.ndarray]:
    """Consecutive rows, as arrays of a few megabytes."""
    batch_size = max(1, _BATCH_BYTES // math.prod(images.shape[1:]))
    for start in range(0, len(images), batch_size):
        yield np.asarray(images[start : start + batch_size])
