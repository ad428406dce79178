"""Corrects the status that `mlflow run` sets after any nonzero exit code."""

import time

from mlflow import MlflowClient

_TIMEOUT_SECONDS = 3


def restore_run_status(run_id: str, status: str) -> None:
    """Waits for `mlflow run` to set FAILED, then overwrites it with `status`."""
    client = MlflowClient()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while client.get_run(run_id).info.status != "FAILED" and time.monotonic() < deadline:
        time.sleep(0.1)
    client.update_run(run_id, status)
