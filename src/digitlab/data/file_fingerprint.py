"""Keys of the image store, from the content of a split's image files and the code that decodes them."""

import functools
import hashlib
import os
from pathlib import Path

import numpy as np
import PIL

from digitlab.data.hashing import compute_digest

_READ_BYTES = 2**20


class FileFingerprint:
    """Hashes content, because names and times do not identify an archive's members or reveal every edit."""

    def __init__(self, sources: np.ndarray) -> None:
        """`sources` holds paths or encoded images. Pixels, other objects and unreadable files have no key."""
        self._paths = [source for source in sources if not isinstance(source, bytes)]
        self._content_digest = self._status_digest = None
        if all(isinstance(path, str | Path) for path in self._paths):
            self._status_digest = _hash_statuses(self._paths)
        if self._status_digest:
            self._content_digest = _hash_contents(sources)

    def get_key(self, *settings: object) -> str | None:
        return self._content_digest and compute_digest(self._content_digest, _hash_decoding_code(), *settings)

    def get_verified_key(self, *settings: object) -> str | None:
        """None if a file has changed since it was hashed, because its new pixels do not belong to the key."""
        key = self.get_key(*settings)
        return key if key and _hash_statuses(self._paths) == self._status_digest else None


def _hash_statuses(paths: list[str]) -> str | None:
    try:
        statuses = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, paths)]
    except OSError:  # decoding reports it
        return None
    return compute_digest(statuses)


def _hash_contents(sources: np.ndarray) -> str | None:
    digests = hashlib.sha256()
    for source in sources:
        hasher = hashlib.sha256(source if isinstance(source, bytes) else b"")
        if not isinstance(source, bytes):
            try:
                with open(source, "rb", buffering=0) as file:  # noqa: PTH123 - Path is too slow for millions of files
                    while block := file.read(_READ_BYTES):
                        hasher.update(block)
            except OSError:
                return None
        digests.update(hasher.digest())
    return digests.hexdigest()


@functools.cache
def _hash_decoding_code() -> str:
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return compute_digest(sources, PIL.__version__, np.__version__)
