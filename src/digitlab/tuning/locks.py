"""Locks that are shared by every client of a study database, and released when their process dies."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import sqlalchemy
from filelock import FileLock, Timeout

from digitlab.tracking.store import get_sqlite_path
from digitlab.tuning.storage import call_with_retries, get_connect_arguments, is_postgresql

LOCK_POLL_SECONDS = 0.1


class Lock(Protocol):
    def try_acquire(self) -> bool:
        """Does not block. True also if this object already holds the lock."""

    def release(self) -> None: ...


def create_lock(url: str, name: str) -> Lock:
    key = int.from_bytes(hashlib.sha256(f"digitlab {name}".encode()).digest()[:7])
    if database := get_sqlite_path(url):
        return _FileLock(database.with_name(f".{database.name}.{key:x}.lock"))
    return _AdvisoryLock(url, key) if is_postgresql(url) else _NullLock()


@contextlib.contextmanager
def hold_setup_lock(url: str) -> Iterator[None]:
    """Prevents concurrent clients from racing to create Optuna's tables or to write a new study's `terms`."""
    lock = create_lock(url, "setup")
    try:
        while not lock.try_acquire():
            time.sleep(LOCK_POLL_SECONDS)
        yield
    finally:
        lock.release()


class _FileLock:
    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path)

    def try_acquire(self) -> bool:
        with contextlib.suppress(Timeout):
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release(force=True)


class _AdvisoryLock:
    """A PostgreSQL session lock, which lasts as long as its connection."""

    def __init__(self, url: str, key: int) -> None:
        self._url, self._key = url, key
        self._engine = sqlalchemy.create_engine(
            url, connect_args=get_connect_arguments(url), poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT"
        )
        self._connection: sqlalchemy.Connection | None = None

    def try_acquire(self) -> bool:
        return call_with_retries(self._url, self._request_lock)

    def release(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()  # closes it without a rollback, which fails if the server is unreachable

    def _request_lock(self) -> bool:
        try:
            if self._connection is None:
                self._connection = self._engine.connect()
                # Frees the lock of a client host that lost power within minutes; the default takes two hours.
                self._connection.exec_driver_sql("SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10")
            return bool(self._connection.exec_driver_sql(f"SELECT pg_try_advisory_lock({self._key})").scalar())
        except sqlalchemy.exc.DBAPIError:
            self.release()
            raise


class _NullLock:
    """For other databases, where only the owning run's status excludes a second search."""

    def try_acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass
