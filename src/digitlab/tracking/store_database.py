"""All raw SQL on MLflow's SQLite schema, for operations that the public API lacks or performs too slowly.

The schema is private to MLflow, so each query first checks the columns that it uses and raises `SchemaError`.
"""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from digitlab.errors import DigitlabError
from digitlab.tracking import tags
from digitlab.tracking.records import RunRecord, build_run_record

_BUSY_TIMEOUT_SECONDS = 30
_MIGRATION_TABLES = {"alembic_version", "version_info", "workspaces"}  # filled by MLflow's or Optuna's migrations
_LOCATION_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}
_KEY_VALUE_TABLES = "tags", "params", "latest_metrics"
_RUN_SEARCH_COLUMNS = {
    "experiments": ["experiment_id", "lifecycle_stage"],
    "runs": ["run_uuid", "name", "experiment_id", "status", "start_time", "lifecycle_stage"],
    "logged_models": ["model_id", "artifact_location", "lifecycle_stage"],
    **{table: ["run_uuid", "key", "value"] for table in _KEY_VALUE_TABLES},
}
_RUN_TABLES = "runs JOIN experiments USING (experiment_id) JOIN tags AS identity USING (run_uuid)"
_RUN_FILTER = """
    identity.key = ? AND identity.value = ? AND status = 'FINISHED'
    AND runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active'
"""


class SchemaError(DigitlabError):
    """The database lacks a table or column that a query in this module uses."""


def query_runs_and_models(database: Path, identity: str) -> tuple[list[RunRecord], dict[str, str]]:
    """The fast path of `list_runs_and_models`. `MlflowClient.search_runs` takes about 10 ms per run."""
    parameters = [tags.IDENTITY, identity]
    with _open_database(database, "search runs", _RUN_SEARCH_COLUMNS) as connection:
        rows = connection.execute(
            f"SELECT run_uuid, runs.name, experiment_id FROM {_RUN_TABLES} WHERE {_RUN_FILTER} "
            "ORDER BY start_time DESC, run_uuid",
            parameters,
        ).fetchall()
        run_tags, params, metrics = (_read_key_values(connection, table, parameters) for table in _KEY_VALUE_TABLES)
        models = connection.execute(
            "SELECT 'models:/' || model_id, artifact_location FROM logged_models WHERE lifecycle_stage = 'active'"
        )
        runs = [
            build_run_record(
                run_id, name, "FINISHED", str(experiment_id), False, run_tags[run_id], params[run_id], metrics[run_id]
            )
            for run_id, name, experiment_id in rows
        ]
        return runs, dict(models)


def read_experiment_locations(database: Path) -> list[str]:
    with _open_database(database, "read artifact paths", {"experiments": ["artifact_location"]}) as connection:
        return [location for (location,) in connection.execute("SELECT artifact_location FROM experiments") if location]


def read_run_and_model_locations(database: Path) -> list[str]:
    """Returns the artifact locations of finished runs and of logged models."""
    columns = {"runs": ["artifact_uri", "status"], "logged_models": ["artifact_location"]}
    query = "SELECT artifact_uri FROM runs WHERE status = 'FINISHED' UNION SELECT artifact_location FROM logged_models"
    with _open_database(database, "read artifact paths", columns) as connection:
        return [location for (location,) in connection.execute(query) if location]


def replace_artifact_roots(database: Path, old_roots: Sequence[str], new_root: str) -> None:
    """Rewrites the absolute artifact paths in one transaction. MLflow has no API to change them."""
    with _open_database(database, "update artifact paths", _LOCATION_COLUMNS) as connection, connection:
        for table, columns in _LOCATION_COLUMNS.items():
            for column in columns:
                suffix = f"replace(substr({column}, :length + 1), '\\', '/')"
                connection.executemany(
                    f"UPDATE {table} SET {column} = :new || {suffix} "
                    f"WHERE substr({column}, 1, :length) = :old AND {suffix} LIKE '/%'",
                    [{"old": old_root, "new": new_root, "length": len(old_root)} for old_root in old_roots],
                )


def read_model_ids(database: Path) -> set[str]:
    """Opens any SQLite file read-only, which `MlflowClient` cannot. Returns no IDs if it is not an MLflow 3 store."""
    connection = sqlite3.connect(f"{database.as_uri()}?mode=ro", timeout=_BUSY_TIMEOUT_SECONDS, uri=True)
    with contextlib.closing(connection):
        if not _list_columns(connection, "logged_models"):
            return set()
        _validate_schema(connection, database, "list logged models", {"logged_models": ["model_id"]})
        return {model_id for (model_id,) in connection.execute("SELECT model_id FROM logged_models")}


def has_data(database: Path) -> bool:
    """False for a partially created store: MLflow inserts the default experiment last. Works on any schema."""
    with contextlib.closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        escaped_names = [name.replace('"', '""') for name in tables if name not in _MIGRATION_TABLES]
        return any(connection.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone() for name in escaped_names)


@contextlib.contextmanager
def _open_database(
    database: Path, operation: str, required_columns: Mapping[str, Sequence[str]]
) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
        _validate_schema(connection, database, operation, required_columns)
        yield connection


def _validate_schema(
    connection: sqlite3.Connection, database: Path, operation: str, required_columns: Mapping[str, Sequence[str]]
) -> None:
    for table, columns in required_columns.items():
        if missing_columns := set(columns) - _list_columns(connection, table):
            raise SchemaError(
                f"{database}: cannot {operation}, because its schema has no column {table}.{min(missing_columns)}; "
                f"upgrade digitlab to a release that supports mlflow {version('mlflow')}"
            )


def _list_columns(connection: sqlite3.Connection, table: str) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _read_key_values(connection: sqlite3.Connection, table: str, parameters: list[str]) -> dict[str, dict[str, Any]]:
    query = (
        f"SELECT run_uuid, entry.key, entry.value FROM {_RUN_TABLES} "
        f"JOIN {table} AS entry USING (run_uuid) WHERE {_RUN_FILTER}"
    )
    values_by_run: dict[str, dict[str, Any]] = defaultdict(dict)
    for run_id, key, value in connection.execute(query, parameters):
        values_by_run[run_id][key] = value
    return values_by_run
