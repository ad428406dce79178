"""A local store survives being moved, copied or zipped, a full disk, and interrupted creation."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from harness import (
    COMMAND,
    TINY_NETWORK,
    format_flags,
    list_runs,
    run_command,
    start_process,
    use_workspace,
    wait_until,
)
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
CHAMPION = "models:/digitlab-data@champion"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def predict_with_champion():
    """Loads a copy, because MLflow cannot load a model from a path that contains '%25'."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        return mlflow.pyfunc.load_model(CHAMPION, dst_path=temporary_directory).predict(IMAGES[:50])


@pytest.fixture
def source_directory(tmp_path, empty_store):
    """A directory with a champion and a study in it."""
    (directory := tmp_path / "first").mkdir()
    with use_workspace(directory, empty_store):
        write_competition(directory / "data", slice(0, 500))
        digitlab.search(study="kept", trials=1, **TINY_NETWORK)
        digitlab.promote(model=digitlab.cnn(**TINY_NETWORK | {"epochs": 1}).run_id)
        predict_with_champion().to_pickle(directory / "predictions")
    return directory


def move_via_zip(source, target):
    shutil.unpack_archive(shutil.make_archive(target, "zip", source), target)
    shutil.rmtree(source)


@pytest.mark.parametrize(
    ("relocate", "name"), [(shutil.move, "what?"), (move_via_zip, "a%25b #1"), (shutil.copytree, "copy")]
)
def test_a_relocated_store_works_and_does_not_modify_the_original(relocate, name, source_directory):
    relocate(source_directory, target_directory := source_directory.with_name(name))
    original_files = read_files(source_directory)
    with contextlib.chdir(target_directory):
        digitlab.submit()
        assert predict_with_champion().equals(pd.read_pickle("predictions"))
        assert len(digitlab.search(study="kept", trials=2, **TINY_NETWORK).table) == 2
        assert digitlab.promote(model=digitlab.cnn(**TINY_NETWORK | {"epochs": 8}).run_id).promoted
        assert read_files(source_directory) == original_files
        shutil.rmtree(source_directory, ignore_errors=True)
        assert not predict_with_champion().equals(pd.read_pickle("predictions"))
        main(["rollback"])
        assert predict_with_champion().equals(pd.read_pickle("predictions"))
    assert {path.name for path in source_directory.parent.iterdir()} <= {name, f"{name}.zip"}


@pytest.mark.parametrize("name", ["what?", "a%25b"])
def test_a_new_store_keeps_everything_inside_its_directory(name, tmp_path):
    write_competition((directory := tmp_path / name) / "data", slice(0, 300))
    with contextlib.chdir(directory):
        assert len(digitlab.search(study="s", trials=1, **TINY_NETWORK).model.predict(IMAGES[:3])) == 3
    assert (directory / "studies" / "optuna.db").exists()
    assert list((directory / "mlruns").rglob("0.onnx"))
    assert list(tmp_path.iterdir()) == [directory]


def test_an_explicit_artifact_location_is_not_relocated(workspace, tmp_path_factory, monkeypatch):
    artifact_directory = tmp_path_factory.mktemp("volume") / "mlruns" / "1"
    MlflowClient().create_experiment("big", str(artifact_directory))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "big")
    for _ in range(2):
        digitlab.baseline(write_competition(workspace / "data", slice(0, 300)), model="knn")
    assert len(list(artifact_directory.glob("models/*"))) == 2


@pytest.mark.slow
def test_a_partially_created_store_is_recreated(workspace):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript(
            "DELETE FROM experiments; DROP TABLE logged_models; CREATE TABLE _alembic_tmp_runs (id);"
            "UPDATE alembic_version SET version_num = '451aebb31d03'"
        )
    result = run_command("baseline", "--model", "knn", "--data", write_competition(workspace / "data", slice(0, 300)))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.faults
def test_a_kill_during_store_creation_leaves_no_database(tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    with start_process([*COMMAND, "clean"], cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary_directory)}) as job:
        wait_until(lambda: any(path.stat().st_size for path in temporary_directory.rglob("mlflow.db")))
        job.kill()
    assert not (tmp_path / "mlflow.db").exists()
    assert run_command("clean", cwd=tmp_path).stdout == "Nothing to clean\n"


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk, free_bytes):
    with (disk / "filler").open("ab") as file:
        file.write(bytes(shutil.disk_usage(disk).free - free_bytes))


@pytest.mark.faults
def test_a_full_disk_during_store_creation_is_a_one_line_error(small_disk):
    fill_disk(small_disk, free_bytes=100_000)
    failed = run_command("clean", cwd=small_disk)
    assert (failed.returncode, failed.stderr.count("\n"), "No space left" in failed.stderr) == (1, 1, True)
    (small_disk / "filler").unlink()
    assert run_command("clean", cwd=small_disk).stdout == "Nothing to clean\n"


@pytest.mark.parametrize(
    "job", [["cnn"], ["ensemble", "--members", 2, "--workers", 2, "--recipe", "default"]], ids=["inline", "in a worker"]
)
@pytest.mark.faults
def test_a_disk_that_is_full_at_the_end_of_training_loses_no_model(job, small_disk, tmp_path, empty_store):
    data = write_competition(tmp_path / "data", slice(0, 500))
    (temporary_directory := tmp_path / "tmp").mkdir()
    with use_workspace(small_disk, empty_store):
        fill_disk(small_disk, free_bytes=400_000)
        large_network = TINY_NETWORK | {"layers": "c16 bn relu pool d1024 bn relu"}
        failed = run_command(
            *job, "--data", data, *format_flags(large_network), env=os.environ | {"TMPDIR": str(temporary_directory)}
        )
        assert (failed.returncode, failed.stderr.count("\n")) == (1, 1), failed.stderr
        upload_directory = Path(failed.stderr.split("digitlab recover ")[1].split("'")[0])
        assert (
            mlflow.pyfunc.load_model(upload_directory / "model").predict(IMAGES[1500:])["label"] == LABELS[1500:]
        ).mean() > 0.7

        failed_recovery = run_command("recover", upload_directory)
        assert (failed_recovery.returncode, failed_recovery.stderr.count("\n")) == (1, 1), failed_recovery.stderr
        (small_disk / "filler").unlink()
        main(["recover", str(upload_directory)])
        assert digitlab.promote(data).promoted
        assert not list_runs(status="RUNNING")
