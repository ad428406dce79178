"""Detects image files and decodes them in parallel."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from joblib.externals import loky
from PIL import Image

from digitlab.console import print_line, show_progress
from digitlab.data.image_ops import decode_image, get_image_formats, open_image, read_orientation
from digitlab.data.preprocessor import MAX_FULLY_DECODED_PIXELS
from digitlab.data.readers.filename_patterns import ARCHIVE, IDX, JSON, NUMPY, TABLE
from digitlab.data.readers.files import open_data_file
from digitlab.errors import DigitlabError

# Decoding small images holds the GIL, so it needs processes. This many images amortize their start-up time.
_MIN_IMAGES_FOR_PROCESSES = 10_000
_MIN_IMAGES_FOR_MESSAGE = 100
_TRANSPOSED_ORIENTATIONS = 5, 6, 7, 8  # EXIF orientations that swap height and width
_MAX_MESSAGE_LENGTH = 600
Size = tuple[int, int]


class UnreadableImagesError(DigitlabError):
    """`failures` has the name of every unreadable image, and the reason."""

    def __init__(self, failures: list[tuple[str, str]]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        lines = [f"{name}: {reason}" for name, reason in self.failures]
        lengths = itertools.accumulate(len(line) + 2 for line in lines)
        count = max(1, sum(length <= _MAX_MESSAGE_LENGTH for length in lengths))
        remainder = [f"and {len(lines) - count:,} more"] if count < len(lines) else []
        advice = f"repair or remove the {len(lines):,} unreadable image(s), or add --skip-unreadable true"
        return "; ".join([*lines[:count], *remainder, advice])


@functools.cache
def _get_image_suffixes() -> set[str]:
    formats = {*get_image_formats(), "MPO"}
    return {suffix[1:] for suffix, name in Image.registered_extensions().items() if name in formats}


def has_image_suffix(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].strip().lower() in _get_image_suffixes()


def is_image_file(path: str) -> bool:
    """Checks the file extension, or the content if the extension is unknown."""
    if has_image_suffix(path):
        return True
    if any(pattern.search(path) for pattern in (TABLE, JSON, IDX, NUMPY, ARCHIVE)) or not Path(path).is_file():
        return False
    try:
        with Image.open(path, formats=get_image_formats()):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow plugins raise many exception types on a file with only a matching prefix
        return False


def open_image_source(source: Any) -> Image.Image:
    """Opens a file path, encoded bytes, an array or a PIL image."""
    if isinstance(source, Image.Image):
        return source.copy()
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    if isinstance(source, bytes):
        return open_image(source)
    try:
        with open(source, "rb", buffering=0) as file:  # noqa: PTH123 - Path is too slow for millions of files
            return open_image(file.read())
    except OSError as error:
        raise DigitlabError(f"cannot be opened ({error.strerror})") from None
    except DigitlabError:
        try:
            with open_data_file(Path(source)):  # detects empty files, git-LFS pointers and HTML
                pass
        except DigitlabError as error:
            raise DigitlabError(str(error).rpartition(f"{Path(source).name}: ")[2]) from None
        raise


def decode_small_images(sources: np.ndarray, names: Sequence[str]) -> list[np.ndarray | Size]:
    """Returns the pixels of each small image, and the size of each large one, whose decoding needs the target size."""
    return _decode_all(_decode_if_small, sources, names)


def find_unreadable_images(sources: np.ndarray, names: Sequence[str]) -> list[tuple[str, str]]:
    """Decodes every image, and returns the name of each one that fails, and the reason."""
    try:
        _decode_all(_validate_image, sources, names)
    except UnreadableImagesError as error:
        return error.failures
    return []


def _decode_all[Value](
    function: Callable[[Image.Image], Value], sources: np.ndarray, names: Sequence[str]
) -> list[Value]:
    if len(sources) >= _MIN_IMAGES_FOR_PROCESSES:
        print_line(f"  Reading {len(sources):,} images")
    worker_count = min(joblib.cpu_count(), math.ceil(4 * len(sources) / _MIN_IMAGES_FOR_PROCESSES))
    uses_processes = len(sources) >= _MIN_IMAGES_FOR_PROCESSES and worker_count > 1
    executor = loky.ProcessPoolExecutor(worker_count) if uses_processes else ThreadPoolExecutor(1)
    return list(_map_in_batches(executor, function, list(zip(sources, names, strict=True)), 500))


def map_image_files(
    function: Callable[[Image.Image], np.ndarray], sources: np.ndarray, names: Sequence[str], action: str
) -> list[np.ndarray]:
    """Opens each image and applies `function` in a thread pool. `action` is the verb of the progress message."""
    if len(sources) >= _MIN_IMAGES_FOR_MESSAGE:
        print_line(f"  {action} {len(sources):,} images")
    executor = ThreadPoolExecutor(min(joblib.cpu_count(), 16))  # limits memory: one full-size image per thread
    return list(_map_in_batches(executor, function, list(zip(sources, names, strict=True)), 8))


def _map_in_batches[Value](
    executor: Executor, function: Callable[[Image.Image], Value], named_sources: list[tuple[Any, str]], batch_size: int
) -> Iterator[Value]:
    futures = [
        executor.submit(_map_batch, function, named_sources[start : start + batch_size])
        for start in range(0, len(named_sources), batch_size)
    ]
    failures = []
    try:
        with show_progress("images") as advance:
            for completed_count, future in enumerate(futures, 1):
                results, batch_failures = future.result()
                failures += batch_failures
                yield from results
                advance(completed_count, len(futures))
    finally:
        for future in futures:
            future.cancel()
        executor.shutdown()
    if failures:
        raise UnreadableImagesError(failures)


def _map_batch[Value](
    function: Callable[[Image.Image], Value], named_sources: list[tuple[Any, str]]
) -> tuple[list[Value], list[tuple[str, str]]]:
    results, failures = [], []
    for source, name in named_sources:
        try:
            results.append(function(open_image_source(source)))
        except DigitlabError as error:
            failures.append((name, str(error)))
    return results, failures


def _validate_image(image: Image.Image) -> None:
    if not isinstance(_decode_if_small(image), np.ndarray):
        decode_image(image, min_side_length=1)


def _decode_if_small(image: Image.Image) -> np.ndarray | Size:
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise DigitlabError("is a multi-page TIFF; save each page as a separate image file")
    if image.width * image.height <= MAX_FULLY_DECODED_PIXELS:
        return decode_image(image)
    return image.size if _is_transposed(image) else image.size[::-1]


def _is_transposed(image: Image.Image) -> bool:
    """Checks `image.info` first, because `getexif` decodes a PNG that has no EXIF data in its header."""
    return "exif" in image.info and read_orientation(image) in _TRANSPOSED_ORIENTATIONS
