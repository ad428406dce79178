"""Temporary directories that a later command removes if their process is killed."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "digitlab-scratch-"


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Locks the directory before creating it. The operating system releases the lock when the process exits."""
    directory = Path(tempfile.gettempdir(), _PREFIX + uuid.uuid4().hex)
    with _lock_and_remove(directory):
        directory.mkdir(0o700)
        yield directory


def remove_abandoned_directories() -> None:
    for directory in Path(tempfile.gettempdir()).glob(_PREFIX + "?" * 32):
        with contextlib.suppress(OSError), _lock_and_remove(directory):  # in use, or owned by another user
            pass


@contextlib.contextmanager
def _lock_and_remove(directory: Path) -> Iterator[None]:
    lock_path = directory.with_suffix(".lock")
    with contextlib.ExitStack() as stack, FileLock(lock_path, timeout=0, thread_local=False):
        stack.callback(lock_path.unlink, missing_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
