"""Test support: temporary workspaces, digitlab subprocesses, loopback ports and queries of the MLflow store."""

import contextlib
import io
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import psutil
from click.testing import CliRunner
from mlflow import MlflowClient
from mlflow.cli import gc

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
COMMAND = [sys.executable, "-m", "digitlab"]
# A network that learns the 8x8 digits in a fraction of a second.
TINY_NETWORK = {
    "layers": "c16 bn relu pool d32 bn relu",
    "epochs": 3,
    "batch_size": 64,
    "augment_strength": 0.3,
    "threads": 1,
}


def format_flags(values):
    return [str(argument) for name, value in values.items() for argument in (f"--{name}", value)]


@contextlib.contextmanager
def use_workspace(directory, empty_store):
    shutil.copy(empty_store, directory / "mlflow.db")
    with contextlib.closing(sqlite3.connect(directory / "mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [str(directory / "mlruns" / "0")])
    with contextlib.chdir(directory), mock.patch.dict(os.environ, PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}"):
        yield


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


@contextlib.contextmanager
def start_process(command, **options):
    """Starts `command` in a new session, and kills it and its descendants when the block ends."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after timeout={timeout} s"
        time.sleep(0.1)
    return result


def read_until(process, text):
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    raise AssertionError(f"the process exited before it printed {text!r}:\n{''.join(lines)}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def list_runs(job=None, status=None, experiment="0"):
    """Oldest first."""
    runs = MlflowClient().search_runs([experiment], order_by=["start_time"])
    return [
        run for run in runs if job in (None, run.data.tags.get("digitlab.job")) and status in (None, run.info.status)
    ]


def download_artifact(run_id, path):
    return Path(MlflowClient().download_artifacts(run_id, path))


def read_predictions(run_id, split="val"):
    with np.load(download_artifact(run_id, f"predictions/{split}.npz")) as file:
        return dict(file)


def collect_garbage():
    """`mlflow gc`, as an administrator runs it."""
    uri = mlflow.get_tracking_uri()
    result = CliRunner().invoke(gc, ["--backend-store-uri", uri], env={"MLFLOW_TRACKING_URI": uri})
    assert result.exit_code == 0, result.output


def get_model_directory(model_uri):
    location = MlflowClient().get_logged_model(model_uri.removeprefix("models:/")).artifact_location
    return Path(location)


@contextlib.contextmanager
def fail_reads(directory, error):
    """Opening any file under `directory` raises `error`. Permissions would not stop a test that runs as root."""
    real_open = io.open

    def open_or_fail(file, *arguments, **options):
        if isinstance(file, str | os.PathLike) and Path(file).is_relative_to(directory):
            raise error
        return real_open(file, *arguments, **options)

    with mock.patch("io.open", open_or_fail), mock.patch("builtins.open", open_or_fail):
        yield


def get_champion_run_id(name):
    return MlflowClient().get_model_version_by_alias(name, "champion").run_id


def get_description(run_id):
    return MlflowClient().get_run(run_id).data.tags["mlflow.note.content"]


def get_settings(run):
    return {name: value for name, value in run.data.params.items() if name.startswith("settings.")}
