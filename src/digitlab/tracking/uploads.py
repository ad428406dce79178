"""Uploads a finished run's staging directory, and saves it for `digitlab recover` if the upload fails."""

import contextlib
import json
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput, Metric

from digitlab.errors import DigitlabError
from digitlab.tracking import tags
from digitlab.tracking.client import create_client
from digitlab.tracking.logged_models import delete_model
from digitlab.tracking.records import read_run, tag_run
from digitlab.tracking.store import STORE_ERRORS, Store, is_forbidden

FAILED_UPLOAD_DIRECTORY = "digitlab-unsent"
_MODEL_NAME = "model"  # MLflow resolves `runs:/RUN_ID/model` by this name
_RECORD_FILENAME = "record.json"
_METRIC_BATCH_SIZE = 500
_INHERITED_TAGS = tags.JOB, tags.DATASET, tags.USER, tags.SOURCE_NAME


def upload_run(store: Store, directory: Path, record: Mapping[str, Any]) -> str | None:
    """Sets `tags.MODEL` last, so that no reader finds a partially uploaded model."""
    client = create_client(store)
    run_id = record["run_id"]
    run_tags = dict(record["tags"])
    if any((directory / "artifacts").iterdir()):
        with _convert_boto3_errors():
            client.log_artifacts(run_id, str(directory / "artifacts"))
    model_fields = {}
    if (directory / "model").exists():
        # A record that release 0.2.0 saved has neither `model_tags` nor `dataset`.
        model_id = _upload_model(store, run_id, directory / "model", record.get("model_tags", {}))
        run_tags[tags.MODEL] = f"models:/{model_id}"
        model_fields = {
            "model_id": model_id,
            **record.get("dataset", {}),
        }  # the UI finds a model's dataset by its metrics
    metrics = [Metric(*point) for point in record["curves"]]
    metrics += [Metric(key, value, get_timestamp_ms(), 0, **model_fields) for key, value in record["metrics"].items()]
    for batch in batched(metrics, _METRIC_BATCH_SIZE):
        client.log_batch(run_id, list(batch))
    tag_run(store, run_id, run_tags)
    return run_tags.get(tags.MODEL)


def save_failed_upload(store: Store, directory: Path, record: Mapping[str, Any], cause: Exception) -> DigitlabError:
    """Copies `directory` next to the store, or renames it in place if that fails. Returns the error to raise."""
    recovery_directory = store.root_directory / FAILED_UPLOAD_DIRECTORY / record["run_id"]
    try:
        shutil.copytree(directory, recovery_directory)
        (recovery_directory / _RECORD_FILENAME).write_text(json.dumps(record))
    except OSError:
        shutil.rmtree(recovery_directory, ignore_errors=True)
        recovery_directory = directory.rename(directory.with_name(f"{FAILED_UPLOAD_DIRECTORY}-{record['run_id']}"))
        _write_record_in_place(recovery_directory, record)
    reason = getattr(cause, "strerror", None) or str(cause)[:120]
    return DigitlabError(
        f"the run could not be stored ({reason}). Its model is saved in {recovery_directory} on "
        f"{socket.gethostname()}; once the store is reachable and has free space, "
        f"'digitlab recover {recovery_directory}' uploads and registers it"
    )


def recover_run(store: Store, directory: Path) -> str:
    """Completes the run whose failed upload was saved in `directory`, and returns its ID."""
    try:
        record = json.loads((directory / _RECORD_FILENAME).read_text())
    except (OSError, ValueError):
        raise DigitlabError(
            f"{directory}: has no valid {_RECORD_FILENAME}; pass the directory that a failed upload saved"
        ) from None
    try:
        return _complete_run(store, directory, record)
    except STORE_ERRORS as error:
        if not is_forbidden(error):
            raise
        raise DigitlabError(
            f"this account may not recover run {record['run_id']}: it needs the EDIT permission on the experiment, "
            "or MANAGE if the run is deleted. An admin, or the account that created the experiment, can restore the "
            f"run or recover it; {directory} is unchanged"
        ) from None


def get_timestamp_ms() -> int:
    return int(time.time() * 1000)


def _complete_run(store: Store, directory: Path, record: Mapping[str, Any]) -> str:
    run = read_run(store, record["run_id"])
    if run.is_deleted:
        create_client(store).restore_run(run.id)
    if run.model_uri is None:
        upload_run(store, directory, record)
    else:  # the upload succeeded, and only setting the status failed
        tag_run(store, run.id, record["tags"])
    create_client(store).set_terminated(run.id, "FINISHED")
    if tags.ERROR in run.tags:
        create_client(store).delete_tag(run.id, tags.ERROR)
    return run.id


def _upload_model(store: Store, run_id: str, model_directory: Path, model_tags: Mapping[str, str]) -> str:
    client = create_client(store)
    run = client.get_run(run_id)
    inherited_tags = {key: run.data.tags[key] for key in _INHERITED_TAGS if key in run.data.tags}
    model_tags = {**inherited_tags, **model_tags, tags.MANAGED: "true"}
    model_id: str = client.create_logged_model(
        run.info.experiment_id, _MODEL_NAME, run_id, tags=model_tags, params=run.data.params
    ).model_id
    try:
        # First, because `mlflow.register_model` fails if a run's outputs lack one of its models, even a failed upload.
        client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
        with _convert_boto3_errors():
            client.log_model_artifacts(model_id, str(model_directory))
        client.finalize_logged_model(model_id, "READY")
    except OSError:  # on a full disk, frees the space that ending the run requires
        with contextlib.suppress(*STORE_ERRORS):
            delete_model(store, model_id)
        raise
    return model_id


@contextlib.contextmanager
def _convert_boto3_errors() -> Iterator[None]:
    """Raises `S3UploadFailedError` as `OSError`. Listing it in `STORE_ERRORS` would import boto3 in every job."""
    try:
        yield
    except Exception as error:
        if type(error).__module__ == "boto3.exceptions":
            raise OSError(str(error.__context__ or error)) from error
        raise


def _write_record_in_place(directory: Path, record: Mapping[str, Any]) -> None:
    """If this disk is also full, deletes the reports to free space: `evaluate` can regenerate them."""
    try:
        (directory / _RECORD_FILENAME).write_text(json.dumps(record))
    except OSError:
        shutil.rmtree(directory / "artifacts" / "reports", ignore_errors=True)
        with contextlib.suppress(OSError):
            (directory / _RECORD_FILENAME).write_text(json.dumps(record))
