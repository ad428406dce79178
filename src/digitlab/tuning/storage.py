"""Optuna's storage, with retries while its database is locked or unreachable."""

import inspect
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import sqlalchemy
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import TrialState

from digitlab.errors import DigitlabError
from digitlab.tracking.local_store import create_database_atomically
from digitlab.tracking.store import get_sqlite_path

RETRY_TIMEOUT_SECONDS = 240  # as long as MLflow's client retries its server
_MAX_RETRY_DELAY_SECONDS = 5
_BUSY_TIMEOUT_SECONDS = 5
_DATABASE_ERRORS = StorageInternalError, sqlalchemy.exc.SQLAlchemyError, sqlite3.Error
_IN_FAILED_TRANSACTION = "25P02"  # PostgreSQL's SQLSTATE
_is_in_storage_call = ContextVar("is_in_storage_call", default=False)


def open_storage(url: str) -> RDBStorage:
    if database := get_sqlite_path(url):
        call_with_retries(url, lambda: create_database_atomically(database, RDBStorage))
    engine_arguments = {"pool_pre_ping": True, "connect_args": get_connect_arguments(url)}
    storage = call_with_retries(url, lambda: RDBStorage(url, engine_kwargs=engine_arguments))
    if is_postgresql(url):
        sqlalchemy.event.listen(storage.engine, "begin", _set_lock_timeout)
    for name, method in inspect.getmembers(storage, inspect.ismethod):
        if not name.startswith("__"):  # Optuna's cache also calls private methods
            setattr(storage, name, _add_retries(url, method))
    storage.set_trial_state_values = _make_idempotent(storage)  # type: ignore[method-assign]
    return storage


def call_with_retries[Value](url: str, operation: Callable[[], Value]) -> Value:
    """Raises `DigitlabError` on a permanent database error, or on a transient one after `RETRY_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    delay = 0.1
    while True:
        try:
            return operation()
        except _DATABASE_ERRORS as error:
            cause = (error.__cause__ or error) if isinstance(error, StorageInternalError) else error
            if not _is_transient(cause) or time.monotonic() >= deadline:
                reason = str(getattr(cause, "orig", cause)).partition("\n")[0]
                raise DigitlabError(
                    f"cannot use the study database at {url}: {reason}; a rerun reuses the finished trials"
                ) from error
        time.sleep(delay)
        delay = min(2 * delay, _MAX_RETRY_DELAY_SECONDS)


def is_postgresql(url: str) -> bool:
    return url.startswith("postgresql")


def get_connect_arguments(url: str) -> dict[str, int]:
    """Without these timeouts, a call to a host that drops packets would block instead of failing."""
    if is_postgresql(url):
        return {"connect_timeout": 5, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
    return {"timeout": _BUSY_TIMEOUT_SECONDS} if get_sqlite_path(url) else {}


def _add_retries(url: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Only the outermost call is retried, because a nested one shares its caller's transaction."""

    def call_method(*arguments: Any, **keywords: Any) -> Any:
        if _is_in_storage_call.get():
            return method(*arguments, **keywords)
        token = _is_in_storage_call.set(True)
        try:
            return call_with_retries(url, lambda: method(*arguments, **keywords))
        finally:
            _is_in_storage_call.reset(token)

    return call_method


def _make_idempotent(storage: RDBStorage) -> Callable[..., bool]:
    """If only the commit's acknowledgement was lost, the retry finds the trial already in the requested state."""
    set_state_values = storage.set_trial_state_values

    def set_state_once(trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        try:
            return set_state_values(trial_id, state, values)
        except UpdateFinishedTrialError:
            if storage.get_trial(trial_id).state != state:
                raise
            return True

    return set_state_once


def _set_lock_timeout(connection: sqlalchemy.Connection) -> None:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_BUSY_TIMEOUT_SECONDS}s'")


def _is_transient(error: BaseException) -> bool:
    driver_error = getattr(error, "orig", error)
    if isinstance(driver_error, sqlite3.Error):  # its OperationalError also covers a read-only or full database
        return "locked" in str(driver_error)
    if getattr(driver_error, "sqlstate", None) == _IN_FAILED_TRANSACTION:
        return True  # after a lock timeout, Optuna tries a fallback query in the aborted transaction
    return isinstance(error, sqlalchemy.exc.OperationalError | sqlalchemy.exc.InterfaceError)
