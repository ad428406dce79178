"""Decodes image files a chunk at a time, so that the memory use does not depend on their number."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from digitlab.data.image_file_format import DecodedImage
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.readers.image_decoding import decode_small_images, map_image_files

_CHUNK_BYTES = 2**28
_SAMPLE_COUNT = 100  # images that are decoded first, to choose the chunk size
_MIN_SMALL_IMAGE_COUNT = 10_000  # in a chunk; fewer are decoded by only one process


def iterate_stored_images(sources: np.ndarray, names: Sequence[str]) -> Iterator[DecodedImage]:
    """The pixels of each small image, and the size of each large one."""
    count = _MIN_SMALL_IMAGE_COUNT
    if len(sources) > count:
        stride = len(sources) // _SAMPLE_COUNT
        sample = decode_small_images(sources[::stride], names[::stride])
        count = max(count, _CHUNK_BYTES // max(getattr(image, "nbytes", 1) for image in sample))
    for start in range(0, len(sources), count):
        yield from decode_small_images(sources[start : start + count], names[start : start + count])


def iterate_resized_images(
    sources: np.ndarray, names: Sequence[str], preprocessor: Preprocessor
) -> Iterator[np.ndarray]:
    count = max(1, _CHUNK_BYTES // (3 * math.prod(preprocessor.shape.image_size)))
    starts = range(0, len(sources), count)
    for number, start in enumerate(starts, 1):
        action = f"Part {number} of {len(starts)}: resizing" if len(starts) > 1 else "Resizing"
        chunk = slice(start, start + count)
        yield from map_image_files(preprocessor.decode_file, sources[chunk], names[chunk], action)
