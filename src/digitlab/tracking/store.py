"""The `Store` handle for a tracking URI and experiment, its error types, and SQLite URI conversion."""

import contextlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowException

try:  # MLflow propagates these when a client accesses S3 directly
    from botocore.exceptions import BotoCoreError, ClientError
except ModuleNotFoundError:
    BotoCoreError = ClientError = OSError

STORE_ERRORS = (MlflowException, sqlalchemy.exc.SQLAlchemyError, sqlite3.Error, OSError, BotoCoreError, ClientError)


@dataclass(frozen=True)
class Store:
    uri: str
    experiment_id: str

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def root_directory(self) -> Path:
        """Holds studies and failed uploads: the SQLite database's directory, or else the working directory."""
        database = get_sqlite_path(self.uri)
        return database.parent if database else Path.cwd()


def is_forbidden(error: BaseException) -> bool:
    """HTTP 403. MLflow's REST client raises its own exception, and its artifact client that of `requests`."""
    if isinstance(error, MlflowException):
        return bool(error.get_http_status_code() == 403)
    return getattr(getattr(error, "response", None), "status_code", None) == 403


def lock_database_creation(uri: str) -> contextlib.AbstractContextManager[Any]:
    """Processes that create one SQLite database at the same time corrupt each other's migrations."""
    database = get_sqlite_path(uri)
    return FileLock(database.with_name(f".{database.name}.lock")) if database else contextlib.nullcontext()


def get_sqlite_path(uri: str) -> Path | None:
    return Path(sqlalchemy.make_url(uri).database or "").resolve() if uri.startswith("sqlite:") else None


def build_sqlite_uri(database: Path) -> str:
    """Escapes the path, which may contain '?' or '%'."""
    return sqlalchemy.URL.create("sqlite", database=database.as_posix()).render_as_string()
