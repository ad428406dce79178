"""`clean` deletes a model only if digitlab logged it, it is unused, and its files are under the current store."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import mlflow
import pytest
from harness import TINY_NETWORK, collect_garbage, get_model_directory, list_runs
from mlflow import MlflowClient, MlflowException
from sample_data import write_competition

import digitlab
from digitlab.cli import main
from digitlab.tracking.client import is_not_found

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(scope="module")
def template_directory(shared_workspace):
    digitlab.search(
        write_competition(shared_workspace / "data", slice(0, 300)), trials=1, **TINY_NETWORK | {"epochs": 1}
    )
    return shared_workspace


@pytest.fixture
def trial(template_directory, tmp_path):
    """The run of the only model, which is unused, in a store in the working directory."""
    with contextlib.chdir(shutil.copytree(template_directory, tmp_path / "original")):
        main(["clean"])  # updates the copy's artifact locations
        yield list_runs("trial")[0]


def get_run_model_directory(run):
    return get_model_directory(run.data.tags["digitlab.model"])


def execute_sql(statement):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute(statement)


class UserModel(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input


@pytest.mark.parametrize("is_tagged", [True, False], ids=["tagged", "format 2"])
@pytest.mark.parametrize("run_state", ["active", "deleted", "purged"])
def test_user_model_in_a_digitlab_run_is_kept(run_state, is_tagged, trial):
    model_directory = get_run_model_directory(trial)
    with mlflow.start_run(trial.info.run_id):
        # It wraps digitlab's files, so it has a manifest at the same path.
        artifacts = {"parts": str(model_directory / "artifacts" / "parts")}
        user_model = mlflow.pyfunc.log_model(python_model=UserModel(), artifacts=artifacts, pip_requirements=[])
    if not is_tagged:
        execute_sql("DELETE FROM logged_model_tags")
        for manifest in Path("mlruns").rglob("manifest.json"):
            manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 2'))
    if run_state != "active":
        MlflowClient().delete_run(trial.info.run_id)
    if run_state == "purged":
        collect_garbage()
    main(["clean", "--yes"])
    assert not model_directory.exists()
    assert mlflow.pyfunc.load_model(user_model.model_uri).predict([1]) == [1]


@pytest.mark.parametrize(("status", "is_kept"), [("FAILED", False), ("RUNNING", True)])
def test_partial_upload_is_deleted_unless_in_progress(status, is_kept, trial):
    directory = get_run_model_directory(trial)
    shutil.rmtree(directory / "artifacts")
    execute_sql("DELETE FROM tags WHERE key IN ('digitlab.model', 'digitlab.identity', 'digitlab.owner')")
    MlflowClient().update_run(trial.info.run_id, status)
    main(["clean", "--yes"])
    assert directory.exists() == is_kept


@pytest.mark.parametrize(
    ("database", "symlink"),
    [
        ("copy/mlflow.db", None),
        ("mlflow.db", None),
        ("original/backup.db", None),
        ("copy/mlflow.db", "mlruns"),
        ("copy/mlflow.db", "mlruns/0"),
    ],
)
def test_copied_database_deletes_no_file_of_the_original(database, symlink, trial, tmp_path, monkeypatch, capsys):
    directory = get_run_model_directory(trial)
    (database_copy := tmp_path / database).parent.mkdir(exist_ok=True)
    shutil.copy("mlflow.db", database_copy)
    if symlink:
        (database_copy.parent / symlink).parent.mkdir(exist_ok=True)
        (database_copy.parent / symlink).symlink_to(Path(symlink).resolve())
    with contextlib.chdir(database_copy.parent), monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database_copy}")
        main(["clean", "--yes"])
    assert (directory / "MLmodel").exists()
    assert "Keeping 1 model(s) whose files are outside this store" in capsys.readouterr().out
    main(["clean", "--yes"])
    assert not directory.exists()


def test_copied_directory_deletes_only_its_own_files(trial, tmp_path):
    with contextlib.chdir(shutil.copytree(Path.cwd(), tmp_path / "copy")):
        main(["clean", "--yes"])
        assert not list(Path("mlruns").rglob("MLmodel"))
    assert (get_run_model_directory(trial) / "MLmodel").exists()


def test_symlinked_mlruns_is_cleaned_only_by_the_store_that_wrote_it(trial, tmp_path):
    directory = get_run_model_directory(trial)
    Path("mlruns").symlink_to(Path("mlruns").rename(tmp_path / "volume"))
    with contextlib.chdir(shutil.copytree(Path.cwd(), tmp_path / "copy", symlinks=True)):
        main(["clean", "--yes"])
    assert directory.exists()
    main(["clean", "--yes"])
    assert not directory.exists()


def test_experiment_with_an_external_artifact_location_is_kept(trial, tmp_path, monkeypatch):
    MlflowClient().create_experiment("external", str(tmp_path / "volume"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "external")
    model_uri = digitlab.search(trials=1, study="external", **TINY_NETWORK | {"epochs": 1}).model_uri
    main(["clean", "--yes"])
    assert (get_model_directory(model_uri) / "MLmodel").exists()
    assert not list(Path("mlruns").rglob("MLmodel"))


def test_unreadable_run_is_not_treated_as_deleted(trial):
    directory = get_run_model_directory(trial)
    execute_sql("DROP TABLE inputs")
    with pytest.raises(SystemExit, match="1"):
        main(["clean", "--yes"])
    assert directory.exists()


def test_is_not_found_matches_only_not_found_errors(trial):
    client = MlflowClient()
    client.create_registered_model("model")
    for request, expected in [
        (lambda: client.get_run("0" * 32), True),
        (lambda: client.get_model_version("model", "1"), True),
        (lambda: client.get_model_version_by_alias("model", "champion"), True),
        (lambda: client.search_runs(["0"], max_results=-1), False),
    ]:
        with pytest.raises(MlflowException) as error_info:
            request()
        assert is_not_found(error_info.value) == expected, error_info.value


def test_members_of_a_registered_ensemble_are_kept_even_with_zero_weight(trial):
    result = digitlab.ensemble(
        members=2, recipe="default", method="top-k", top_k=1, workers=1, **TINY_NETWORK | {"epochs": 1}
    )
    main(["clean", "--yes"])
    assert len(result.run.data.tags["digitlab.members"].split(",")) == 1
    assert ["digitlab.model" in member.data.tags for member in list_runs("member")] == [True, True]
    assert "digitlab.model" not in list_runs("trial")[0].data.tags
