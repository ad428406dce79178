"""The MLflow UI: starts a local server, and builds URLs of the runs table and of artifacts."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator

import psutil
from mlflow import MlflowException

from digitlab.errors import DigitlabError
from digitlab.tracking.client import create_client
from digitlab.tracking.store import Store

HOST = "127.0.0.1"
MAX_RUN_NAME_LENGTH = 80  # fits in the saved view's column
_DEFAULT_PORT = 5000
_VIEW_KEY = "digitlab"
_METRIC_COLUMNS = "val_accuracy", "val_log_loss", "test_accuracy", "test_adapted", "train_seconds"
_RUN_NAME_COLUMN = "attributes.`Run Name`"
_COLUMN_WIDTHS = {_RUN_NAME_COLUMN: 500, "attributes.`Models`": 180}  # in pixels


def get_runs_page_url(store: Store, server_url: str) -> str:
    """Links to a saved view with metric columns, because MLflow's default table shows none and truncates names."""
    page_url = f"{server_url.rstrip('/')}/#/experiments/{store.experiment_id}/runs?workflowType=machine_learning"
    key = f"mlflow.sharedViewState.{_VIEW_KEY}"
    columns = [*(f"metrics.`{name}`" for name in _METRIC_COLUMNS), "attributes.`Models`", "attributes.`Dataset`"]
    state: dict[str, object] = {"selectedColumns": columns, "columnOrder": columns}
    stored_view = create_client(store).get_experiment(store.experiment_id).tags.get(key)
    # A view that a user has overridden is kept. Release 0.2.0 saved `state` without widths.
    if stored_view is None or json.loads(stored_view).get("state") == json.dumps(state):
        state |= {"columnOrder": [_RUN_NAME_COLUMN, *columns], "columnWidths": _COLUMN_WIDTHS}
        view = {"name": "Scores", "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
        try:
            create_client(store).set_experiment_tag(store.experiment_id, key, json.dumps(view))
        except MlflowException:  # a read-only user gets the default table
            return page_url
    return f"{page_url}&viewStateShareKey={_VIEW_KEY}"


def get_artifact_location(store: Store, run_id: str, artifact: str) -> str:
    """Returns the artifact's page on a tracking server, or else its local path."""
    if store.is_server:
        return f"{store.uri.rstrip('/')}/#/experiments/{store.experiment_id}/runs/{run_id}/artifacts/{artifact}"
    return f"{create_client(store).get_run(run_id).info.artifact_uri}/{artifact}"


def choose_port() -> int:
    """Returns MLflow's default port or, if that is in use (by AirPlay on macOS, for example), a free one."""
    if not _is_listening(_DEFAULT_PORT):
        return _DEFAULT_PORT
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def start_local_server(store: Store, port: int) -> Iterator[subprocess.Popen[str]]:
    """Yields once the server accepts connections."""
    if _is_listening(port):
        raise DigitlabError(f"port {port} is in use; choose another with --port")
    # One worker and no job runner take 0.5 GB where the defaults take 3.3 GB. Serving artifacts would
    # give new experiments a proxied location, which jobs that open the database directly cannot use.
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--uvicorn-opts", "--log-level warning"]
    environment = {**os.environ, "MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment["PYTHONWARNINGS"] = "ignore"  # MLflow's deprecation warnings, which a user cannot act on
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    threading.Thread(target=_forward_stderr, args=[server.stderr], daemon=True).start()
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise DigitlabError(f"the MLflow server stopped with status {server.returncode}")
            time.sleep(0.2)
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(server.pid).children(recursive=True):
                process.terminate()
        server.terminate()
        server.wait()


def _forward_stderr(lines: Iterable[str]) -> None:
    """Filters out harmless lines: the UI requests a presigned URL for each preview, which logs an error."""
    for line in lines:
        if "Presigned download is not supported" not in line and not line.startswith("[MLflow] Security middleware"):
            sys.stderr.write(line)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
