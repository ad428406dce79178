"""Raw SQL on MLflow's schema: it matches the public API, and a changed schema causes a fallback or a clear error."""

import contextlib
import shutil
import sqlite3
import tomllib
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from harness import ROOT, TINY_NETWORK
from mlflow import MlflowClient
from packaging.requirements import Requirement
from packaging.version import Version
from sample_data import write_competition

import digitlab
from digitlab.registry import leaderboard
from digitlab.tracking import logged_models, store_database
from digitlab.tracking.connection import connect
from digitlab.tracking.local_store import read_shared_model_ids, relocate_artifact_paths

pytestmark = pytest.mark.usefixtures("undrawn")


def rename_column(database, table, column):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute(f"ALTER TABLE {table} RENAME COLUMN {column} TO renamed")


@pytest.mark.slow
def test_sql_and_stored_metrics_match_the_public_api_fallback_and_recomputed_metrics(workspace, monkeypatch):
    data = write_competition(workspace / "digits", slice(0, 500))
    results = [
        digitlab.cnn(data, **TINY_NETWORK | overrides)
        for overrides in ({}, {"folds": 2}, {"balance": True}, {}, {"seed": 1})
    ]
    MlflowClient().delete_run(results[3].run_id)
    MlflowClient().delete_logged_model(results[4].model_uri.removeprefix("models:/"))
    digitlab.cnn(write_competition(workspace / "other", slice(500, 900)), **TINY_NETWORK)

    def read_store():
        tables = [digitlab.compare(data, balance=balance).table for balance in (False, True)]
        runs, locations = logged_models.list_runs_and_models(connect(), results[0].run.data.tags["digitlab.identity"])
        return [run for run in runs if run.model_uri], locations, pd.concat(tables)

    sql_runs, sql_locations, sql_table = read_store()
    monkeypatch.setitem(store_database._RUN_SEARCH_COLUMNS, "runs", ["column_that_mlflow_removed"])
    monkeypatch.setattr(leaderboard, "read_per_sample_metrics", lambda *_: None)
    api_runs, api_locations, api_table = read_store()
    assert all(run.mlflow_run is None for run in sql_runs), "the installed MLflow's schema failed the check"
    assert all(run.mlflow_run is not None for run in api_runs)
    assert (sql_runs, sql_locations) == (api_runs, api_locations)
    assert len(sql_table) == 6
    pd.testing.assert_frame_equal(sql_table, api_table)


@pytest.mark.parametrize(
    ("table", "column"),
    [("experiments", "artifact_location"), ("runs", "status"), ("model_versions", "storage_location")],
)
def test_relocation_with_an_unknown_schema_names_the_column_and_writes_nothing(table, column, workspace):
    (directory := workspace / "copy").mkdir()
    database = Path(shutil.copy("mlflow.db", directory))
    rename_column(database, table, column)
    original_bytes = database.read_bytes()
    with pytest.raises(digitlab.DigitlabError, match=rf"copy.mlflow\.db: .* no column {table}\.{column}; upgrade"):
        relocate_artifact_paths(database)
    assert database.read_bytes() == original_bytes


def test_store_that_has_not_moved_does_not_require_the_relocation_columns(workspace):
    database = Path(shutil.copy("mlflow.db", workspace / "changed.db"))
    rename_column(database, "model_versions", "storage_location")
    assert not relocate_artifact_paths(database)


def test_adjacent_database_with_an_unknown_schema_is_not_treated_as_empty(workspace):
    rename_column(shutil.copy("mlflow.db", workspace / "changed.db"), "logged_models", "model_id")
    with pytest.raises(digitlab.DigitlabError, match=r"changed\.db: .* no column logged_models\.model_id"):
        read_shared_model_ids(workspace, None)


def test_mlflow_requirement_excludes_the_next_major_version():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (specifier,) = [entry.specifier for entry in map(Requirement, dependencies) if entry.name == "mlflow"]
    installed_version = Version(version("mlflow"))
    assert installed_version in specifier
    assert f"{installed_version.major + 1}.0" not in specifier
