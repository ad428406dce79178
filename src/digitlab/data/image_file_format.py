"""The file format of the image store: raw pixels, a table of each image's layout, the image count and a CRC-32."""

import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from digitlab.cache import lock_against_eviction
from digitlab.data.readers.image_decoding import Size

type DecodedImage = np.ndarray | Size  # an image that is too large to keep unresized is represented by its size
type DecodedImages = np.ndarray | list[DecodedImage]  # an array if all have the same shape and dtype

_FOOTER = struct.Struct("<QI")
_COLUMN_COUNT = 5  # byte offset, bytes per value (0 for a size), height, width, and channels (0 for no such axis)
_DTYPES = {1: np.uint8, 4: np.float32}


class MappedFile(np.memmap):
    """The bytes of an immutable file of the store, which is not evicted while an array refers to it."""


def map_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        lock_against_eviction(file)  # the mapping duplicates the file descriptor, and so keeps the lock
        return np.asarray(MappedFile(file, mode="r"))


def find_mapped_range(array: np.ndarray) -> tuple[Path, int] | None:
    """The file and the byte offset of a contiguous `array`, if it is a view of the result of `map_file`."""
    base = array
    while isinstance(base, np.ndarray) and not isinstance(base, MappedFile):
        base = base.base
    return (Path(base.filename), array.ctypes.data - base.ctypes.data) if isinstance(base, MappedFile) else None


def write_images(file: IO[bytes], images: Iterable[DecodedImage]) -> None:
    layouts, offset, checksum = [], 0, 0
    for image in images:
        if not isinstance(image, np.ndarray):
            layouts.append((offset, 0, *image, 0))
            continue
        padding = bytes(-offset % image.itemsize)
        layouts.append((offset + len(padding), image.itemsize, *(*image.shape, 0)[:3]))
        content = padding + image.tobytes()
        offset += file.write(content)
        checksum = zlib.crc32(content, checksum)
    table = np.array(layouts, "<i8").tobytes()
    file.write(table + _FOOTER.pack(len(layouts), zlib.crc32(table, checksum)))


def is_intact(content: np.ndarray, image_count: int) -> bool:
    footer, body = content[-_FOOTER.size :], content[: -_FOOTER.size]
    return len(body) > 0 and _FOOTER.unpack(footer) == (image_count, zlib.crc32(body))


def read_images(content: np.ndarray) -> DecodedImages:
    """Returns views of `content`, which is a file's bytes."""
    image_count, _ = _FOOTER.unpack(content[-_FOOTER.size :])
    table = content[: -_FOOTER.size][-image_count * _COLUMN_COUNT * 8 :]
    layouts = np.frombuffer(table, "<i8").reshape(image_count, _COLUMN_COUNT)

    def read_array(leading_shape: list[int], offset: int, item_size: int, *image_shape: int) -> np.ndarray:
        return np.ndarray((*leading_shape, *filter(None, image_shape)), _DTYPES[item_size], content, offset)

    if layouts[0, 1] and (layouts[:, 1:] == layouts[0, 1:]).all():
        return read_array([image_count], *layouts[0].tolist())
    return [read_array([], *layout) if layout[1] else (layout[2], layout[3]) for layout in layouts.tolist()]
