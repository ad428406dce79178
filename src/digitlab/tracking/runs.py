"""The MLflow run lifecycle: create or resume a run, stage its outputs on disk, upload them and set its status."""

import contextlib
import getpass
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow import MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.utils import name_utils
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH

from digitlab.config.fields import format_setting
from digitlab.console import print_line, redact_secrets
from digitlab.errors import DigitlabError
from digitlab.output_files import write_atomically
from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking import tags
from digitlab.tracking.client import create_client
from digitlab.tracking.connection import validate_reachable
from digitlab.tracking.formats import FORMAT_VERSION
from digitlab.tracking.liveness import close_children, get_owner_tags, send_heartbeats, terminate_with_error
from digitlab.tracking.markdown import escape_markdown, format_description, format_run_link
from digitlab.tracking.records import EPOCH_PREFIX, SETTING_PREFIX, STEP_PREFIX, tag_run
from digitlab.tracking.store import STORE_ERRORS, Store
from digitlab.tracking.system_metrics import log_system_metrics
from digitlab.tracking.uploads import get_timestamp_ms, save_failed_upload, upload_run


class Run:
    """Logs epoch metrics immediately, and buffers other outputs in memory and on disk until `upload`."""

    def __init__(self, store: Store, run_id: str, name: str, summary: str, staging_directory: Path) -> None:
        self.store, self.id, self.name, self.staging_directory = store, run_id, name, staging_directory
        self.experiment_id = store.experiment_id
        self.artifacts = staging_directory / "artifacts"
        self.model_directory = staging_directory / "model"
        self.metrics: dict[str, float] = {}
        self.tags: dict[str, str] = {}
        self.description_headline = ""  # Markdown, as are the paragraphs
        self.description_paragraphs: list[str] = []
        self.model_uri: str | None = None
        self.job: str | None = None
        self.exit_stack = contextlib.ExitStack()  # exits after the upload
        self.is_named_by_user = False
        self._summary = summary
        self._pending_metrics: list[tuple[str, float, int, int]] = []
        self._dataset_fields: dict[str, str] = {}  # of a `Metric`
        self._logged_settings: set[str] = set()
        self._is_uploaded = False
        self.artifacts.mkdir()

    def rename(self, name: str) -> None:
        """Takes effect at the upload. A name from `mlflow run --run-name` is kept."""
        if not self.is_named_by_user:
            self.tags[tags.RUN_NAME] = self.name = name

    def log_message(self, line: str) -> None:
        """Prints `line` and appends it to the run's description."""
        print_line(line)
        self.description_paragraphs.append(escape_markdown(line.strip()))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """MLflow params are immutable, so a setting keeps its first value. Skips values of None and `()`."""
        new_settings = {
            name: value
            for name, value in settings.items()
            if name not in self._logged_settings and value not in (None, ())
        }
        if new_settings:
            params = [
                Param(SETTING_PREFIX + name, redact_secrets(format_setting(value)))
                for name, value in new_settings.items()
            ]
            create_client(self.store).log_batch(self.id, params=params)
            self._logged_settings.update(new_settings)

    def log_dataset(self, name: str, identity: str, location: str, profile: Mapping[str, Any]) -> None:
        dataset = Dataset(name, identity, "local", json.dumps({"uri": location}), profile=json.dumps(profile))
        self._dataset_fields = {"dataset_name": name, "dataset_digest": identity}
        inputs = [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])]
        try:
            create_client(self.store).log_inputs(self.id, inputs)
        except MlflowException:  # concurrent runs race to insert a new dataset
            create_client(self.store).log_inputs(self.id, inputs)

    def log_table(self, path: str, table: pd.DataFrame) -> None:
        """Stages the file and tag that `mlflow.log_table` writes, which would need four requests and skip recovery."""
        write_atomically(self.artifacts / path, table.to_json(orient="split", index=False, double_precision=6))
        entries = json.dumps([*json.loads(self.tags.get(tags.TABLES, "[]")), {"path": path, "type": "table"}])
        if len(entries) <= MAX_TAG_VAL_LENGTH:
            self.tags[tags.TABLES] = entries

    def log_epoch_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """If the store fails after MLflow's retries, buffers the metrics until `upload` so that training continues."""
        points = [(EPOCH_PREFIX + key, value, get_timestamp_ms(), step) for key, value in values.items()]
        if not self._pending_metrics:
            with contextlib.suppress(*STORE_ERRORS):
                create_client(self.store).log_batch(self.id, [Metric(*point) for point in points])
                return
        self._pending_metrics += points

    def log_step_metrics(self, points: Iterable[Mapping[str, float]]) -> None:
        for point in points:
            self._pending_metrics += [
                (STEP_PREFIX + key, point[key], get_timestamp_ms(), int(point["step"]))
                for key in point
                if key != "step"
            ]

    def upload(self) -> None:
        if not self._is_uploaded:
            self.model_uri = upload_run(self.store, self.staging_directory, self.build_upload_record())
            self._is_uploaded = True

    def build_upload_record(self) -> dict[str, Any]:
        description = format_description([self.description_headline, *self.description_paragraphs, self._summary])
        model_headline = f"{format_run_link(self)}: {self.description_headline}"
        return {
            "run_id": self.id,
            "curves": self._pending_metrics,
            "metrics": self.metrics,
            "dataset": self._dataset_fields,
            "tags": self.tags | {tags.DESCRIPTION: description},
            "model_tags": {tags.DESCRIPTION: format_description([model_headline, *self.description_paragraphs])},
        }


@contextlib.contextmanager
def open_run(
    store: Store, name: str, summary: str, parent_run_id: str | None, run_tags: Mapping[str, str]
) -> Iterator[Run]:
    """`summary` describes the type of run, and is the last paragraph of its description."""
    summary = escape_markdown(summary)
    initial_tags = {**run_tags, **get_owner_tags(), tags.FORMAT: str(FORMAT_VERSION), tags.DESCRIPTION: summary}
    run_id, actual_name = _resume_or_create_run(store, name, parent_run_id, initial_tags)
    try:
        with (
            create_temporary_directory() as staging_directory,
            send_heartbeats(store, run_id),
            log_system_metrics(store, run_id),
        ):
            run = Run(store, run_id, actual_name, summary, staging_directory)
            run.is_named_by_user = actual_name != name
            run.job = run_tags.get(tags.JOB)
            with run.exit_stack, _save_model_on_store_error(run):
                yield run
                run.upload()
                close_children(store, run_id)
                create_client(store).set_terminated(run_id, "FINISHED")
    except BaseException as error:
        # If the store is unreachable, the next job that connects marks this run as an orphan.
        with contextlib.suppress(DigitlabError, *STORE_ERRORS):
            validate_reachable(store.uri)
            status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            terminate_with_error(store, run_id, status, redact_secrets(str(error) or type(error).__name__), summary)
            close_children(store, run_id)
        raise


@contextlib.contextmanager
def _save_model_on_store_error(run: Run) -> Iterator[None]:
    try:
        yield
    except STORE_ERRORS as error:
        if run.model_directory.exists():
            raise save_failed_upload(run.store, run.staging_directory, run.build_upload_record(), error) from None
        raise


def get_user_name() -> str:
    return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()


def _resume_or_create_run(
    store: Store, name: str, parent_run_id: str | None, run_tags: dict[str, str]
) -> tuple[str, str]:
    """Returns the run's ID and name."""
    client = create_client(store)
    if parent_run_id is None and (run_id := os.environ.pop("MLFLOW_RUN_ID", None)):
        launcher_run = client.get_run(run_id)
        # `mlflow run` records the git URL verbatim, including any access token.
        run_tags |= {
            key: redact_secrets(value)
            for key, value in launcher_run.data.tags.items()
            if redact_secrets(value) != value
        }
        if _is_random_name(launcher_run.info.run_name):
            run_tags[tags.RUN_NAME] = name
        tag_run(store, run_id, run_tags)
        return run_id, run_tags.get(tags.RUN_NAME, launcher_run.info.run_name)
    if parent_run_id is None and (active_run := mlflow.active_run()):
        parent_run_id = active_run.info.run_id
    run_tags |= {
        tags.USER: get_user_name(),
        tags.SOURCE_NAME: "digitlab",
        **({tags.PARENT: parent_run_id} if parent_run_id else {}),
    }
    return str(client.create_run(store.experiment_id, tags=run_tags, run_name=name).info.run_id), name


def _is_random_name(name: str) -> bool:
    """Tells a generated name from a `--run-name`, using MLflow's private word lists: there is no public API."""
    words = name.split("-")
    return len(words) == 3 and words[0] in name_utils._GENERATOR_PREDICATES and words[1] in name_utils._GENERATOR_NOUNS
