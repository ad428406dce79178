"""Resume checkpoints: cached files from which an interrupted training continues. Unrelated to `--init` weights."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

from digitlab.cache import evict_least_recently_used, get_cache_directory
from digitlab.console import print_line
from digitlab.errors import TrainingError
from digitlab.output_files import write_atomically

INTERVAL_SECONDS = 30.0
_MAX_AGE_SECONDS = 7 * 24 * 3600
_MAX_TOTAL_BYTES = 8 * 2**30
_CHECKSUM_LENGTH = 32


class CheckpointFile:
    """Holds a SHA-256 checksum and the content. Identical concurrent trainings share it: each write is complete."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._save_time = time.monotonic()
        self._has_failed = False

    def is_due(self) -> bool:
        return time.monotonic() - self._save_time >= INTERVAL_SECONDS

    def save(self, content: bytes) -> None:
        try:
            write_atomically(self._get_path(), hashlib.sha256(content).digest() + content)
        except OSError as error:
            if not self._has_failed:
                print_line(f"  Training continues, but its checkpoint could not be written: {error}")
            self._has_failed = True
        self._save_time = time.monotonic()

    def load(self) -> bytes | None:
        """Returns None if the file is missing or damaged."""
        with contextlib.suppress(OSError), self._get_path().open("rb") as file:
            checksum, content = file.read(_CHECKSUM_LENGTH), file.read()
            if hashlib.sha256(content).digest() == checksum:
                return content
        return None

    def report_resume(self, step: int, step_count: int) -> None:
        print_line(f"  Resuming from a checkpoint at step {step:,} of {step_count:,}")

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._get_path().unlink()

    def _get_path(self) -> Path:
        return get_cache_directory("checkpoints") / f"{self._key}.checkpoint"


@contextlib.contextmanager
def open_resume_checkpoint(key: str) -> Iterator[CheckpointFile]:
    """Deletes the checkpoint on success and on a `TrainingError`, which would recur. An interruption keeps it."""
    checkpoint = CheckpointFile(key)
    try:
        yield checkpoint
    except TrainingError:
        checkpoint.delete()
        raise
    else:
        checkpoint.delete()
    finally:
        with contextlib.suppress(OSError):
            evict_least_recently_used(get_cache_directory("checkpoints"), _MAX_TOTAL_BYTES, _MAX_AGE_SECONDS)
