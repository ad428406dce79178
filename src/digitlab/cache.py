"""The user's cache directory. Every file in it can be recomputed or downloaded again."""

import contextlib
import math
import os
import sys
import time
import uuid
from pathlib import Path
from typing import IO

import platformdirs

if sys.platform != "win32":
    import fcntl


def get_cache_directory(name: str = "") -> Path:
    """Creates the subdirectory `name`, readable only by its owner, because it can hold the user's images."""
    directory = Path(os.environ.get("DIGITLAB_CACHE") or platformdirs.user_cache_dir("digitlab"), name)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def write_cache_file(path: Path, content: bytes) -> None:
    """Atomic. A full disk only costs recomputation, so it is not an error."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with contextlib.suppress(OSError):
        try:
            temporary_path.write_bytes(content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def evict_least_recently_used(
    directory: Path, max_bytes: float, max_age_seconds: float = math.inf, keeps_newest: bool = True
) -> None:
    """Deletes the unlocked files with the oldest modification times. Readers touch the files they use.

    With `keeps_newest`, the newest file is kept even if it exceeds `max_bytes`.
    """
    statuses = {}
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # evicted by another process
            statuses[path] = path.stat()
    total_bytes = 0
    for rank, path in enumerate(sorted(statuses, key=lambda path: -statuses[path].st_mtime)):
        total_bytes += statuses[path].st_size
        is_over_limit = total_bytes > max_bytes and (rank or not keeps_newest)
        if is_over_limit or time.time() - statuses[path].st_mtime > max_age_seconds:
            delete_unless_locked(path)


def lock_against_eviction(file: IO[bytes]) -> None:
    """Takes a shared lock, until `file` and its duplicates are closed. Windows never deletes an open file."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_SH)


def delete_unless_locked(path: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            try:
                fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:  # locks are not supported
                pass
        path.unlink()
