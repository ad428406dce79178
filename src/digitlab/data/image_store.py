"""The image store: decoded images in the cache directory, memory-mapped if they are large."""

import contextlib
import errno
import itertools
import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from digitlab.cache import delete_unless_locked, evict_least_recently_used, get_cache_directory, lock_against_eviction
from digitlab.console import print_line
from digitlab.data import image_view
from digitlab.data.image_file_format import DecodedImage, DecodedImages, is_intact, map_file, read_images, write_images
from digitlab.errors import DigitlabError

MAX_STORE_BYTES = 32 * 2**30  # or half of the disk space that it could use, if that is less
_MAX_AGE_SECONDS = 30 * 24 * 3600
_MIN_ABANDONED_SECONDS = 60  # a new temporary file may not be locked yet


class ImageStore:
    """The files that an instance has used are not evicted while it exists, even if they exceed the size limit."""

    def __init__(self) -> None:
        self._mappings: list[np.ndarray] = []

    def find(self, key: str | None, image_count: int) -> DecodedImages | None:
        """Returns None if there is no intact file for `key`."""
        if key is None:
            return None
        try:
            content = self._map(path := get_cache_directory("images") / f"{key}.images")
        except (OSError, ValueError):  # an empty file cannot be mapped
            return None
        if not is_intact(content, image_count):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return read_images(content if len(content) > image_view.MAX_IN_MEMORY_BYTES else content.copy())

    def add(self, images: Iterable[DecodedImage], image_count: int, get_key: Callable[[], str | None]) -> DecodedImages:
        """Collects `images` in bounded memory. `get_key` is called afterward; None means that they are not reusable."""
        remaining = iter(images)
        buffered, byte_count = _read_until_limit(remaining)
        if len(buffered) == image_count:
            if key := get_key():
                with contextlib.suppress(OSError):  # small images do not depend on the store
                    self._write(_reserve_space(byte_count), buffered, lambda: key)
            return _stack_if_uniform(buffered)

        byte_count = byte_count * image_count // len(buffered)
        remaining = itertools.chain(_pop_all(buffered), remaining)
        try:
            directory = _reserve_space(byte_count)
        except OSError as error:
            if 3 * byte_count > psutil.virtual_memory().available:
                raise _build_storage_error(byte_count, error) from None
            print_line(f"  The decoded images stay in memory, because they cannot be cached: {error}")
            return _stack_if_uniform(list(remaining))
        try:
            return read_images(self._write(directory, remaining, get_key))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _build_storage_error(byte_count, error) from None
            raise

    def _write(self, directory: Path, images: Iterable[DecodedImage], get_key: Callable[[], str | None]) -> np.ndarray:
        """Only a complete file gets the name of its key."""
        path = temporary_path = directory / f"{uuid.uuid4().hex}.part"
        try:
            with path.open("wb") as file:
                lock_against_eviction(file)
                write_images(file, images)
            if key := get_key():
                with contextlib.suppress(PermissionError):  # on Windows, a concurrent command has mapped the same file
                    path = path.replace(directory / f"{key}.images")
            content = self._map(path)
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise
        weakref.finalize(content.base, _delete_file, temporary_path)
        return content

    def _map(self, path: Path) -> np.ndarray:
        self._mappings.append(content := map_file(path))
        return content


def _read_until_limit(images: Iterator[DecodedImage]) -> tuple[list[DecodedImage], int]:
    buffered, byte_count = [], 0
    for image in images:
        buffered.append(image)
        byte_count += getattr(image, "nbytes", 0)
        if byte_count > image_view.MAX_IN_MEMORY_BYTES:
            break
    return buffered, byte_count


def _pop_all(images: list[DecodedImage]) -> Iterator[DecodedImage]:
    """Frees each image once it is consumed."""
    images.reverse()
    while images:
        yield images.pop()


def _reserve_space(byte_count: int) -> Path:
    """Evicts files to make room for `byte_count`, and returns the store's directory. Raises OSError if it cannot."""
    directory, stored_bytes = get_cache_directory("images"), 0
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # evicted by another process
            if path.suffix == ".part" and time.time() - path.stat().st_mtime > _MIN_ABANDONED_SECONDS:
                delete_unless_locked(path)
            stored_bytes += path.stat().st_size
    usable_bytes = shutil.disk_usage(directory).free + stored_bytes
    if byte_count <= usable_bytes:
        max_bytes = min(MAX_STORE_BYTES, usable_bytes / 2) - byte_count
        evict_least_recently_used(directory, max_bytes, _MAX_AGE_SECONDS, keeps_newest=False)
    if byte_count > shutil.disk_usage(directory).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))
    return directory


def _delete_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _build_storage_error(byte_count: int, error: OSError) -> DigitlabError:
    return DigitlabError(
        f"the decoded images need about {byte_count / 1e9:,.1f} GB in the cache directory ({error}); "
        "set DIGITLAB_CACHE to a directory with that much free space, or lower --size"
    )


def _stack_if_uniform(images: list[DecodedImage]) -> DecodedImages:
    layouts = {(image.shape, image.dtype) if isinstance(image, np.ndarray) else None for image in images}
    return np.array(images) if len(layouts) == 1 and None not in layouts else images
