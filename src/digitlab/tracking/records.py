"""Queries MLflow runs and their metric history, and returns typed `RunRecord` objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from mlflow import MlflowException
from mlflow.entities import Run as MlflowRun
from mlflow.entities import RunTag, ViewType

from digitlab.console import redact_secrets
from digitlab.errors import MissingError
from digitlab.tracking import tags
from digitlab.tracking.client import create_client, is_not_found, iterate_pages
from digitlab.tracking.formats import FORMAT_VERSION, validate_format
from digitlab.tracking.store import Store

SETTING_PREFIX = "settings."  # avoids a conflict with the raw `-P` values that `mlflow run` logs
EPOCH_PREFIX = "epoch/"
STEP_PREFIX = "step/"
_SERIES_PREFIXES = EPOCH_PREFIX, STEP_PREFIX, "system/"


@dataclass(frozen=True)
class RunRecord:
    id: str
    name: str
    status: str
    experiment_id: str
    is_deleted: bool
    tags: Mapping[str, str]
    settings: Mapping[str, str]
    metrics: dict[str, float]
    mlflow_run: Any = field(repr=False, compare=False)  # used only for `Result.run`

    @property
    def job(self) -> str | None:
        return self.tags.get(tags.JOB)

    @property
    def model_uri(self) -> str | None:
        return self.tags.get(tags.MODEL)

    @property
    def is_refit(self) -> bool:
        return self.tags.get(tags.EVIDENCE) == "inherited"


def read_run(store: Store, run_id: str) -> RunRecord:
    try:
        return _convert_run(create_client(store).get_run(run_id))
    except MlflowException as error:
        if is_not_found(error):
            raise MissingError(f"there is no run {run_id!r} in {store.uri}") from None
        raise


def find_run(store: Store, run_id: str | None) -> RunRecord | None:
    """Returns None if the run was purged."""
    try:
        return read_run(store, run_id) if run_id else None
    except MissingError:
        return None


def find_runs(
    store: Store,
    status: str,
    required_tags: Mapping[str, str],
    all_experiments: bool = False,
    excluded: Mapping[str, str] | None = None,
) -> list[RunRecord]:
    """Returns runs newest first. Tag values must not be user input: MLflow's filter syntax cannot escape quotes."""
    experiment_ids = list_experiment_ids(store) if all_experiments else [store.experiment_id]
    conditions = [
        _build_filter(status, required_tags),
        *(f"tags.`{key}` != '{value}'" for key, value in (excluded or {}).items()),
    ]
    return [
        _convert_run(run)
        for run in iterate_pages(create_client(store).search_runs, experiment_ids, " and ".join(conditions))
    ]


def find_newest_run(
    store: Store, required_tags: Mapping[str, str], excluded_jobs: Sequence[str] = ()
) -> RunRecord | None:
    """Returns the newest finished run that has `required_tags` and a model, from any experiment."""
    exclusions = [f"tags.`{tags.MODEL}` != ''", *(f"tags.`{tags.JOB}` != '{job}'" for job in excluded_jobs)]
    query = " and ".join([_build_filter("FINISHED", required_tags), *exclusions])
    runs = create_client(store).search_runs(list_experiment_ids(store), query, max_results=1)
    return _convert_run(runs[0]) if runs else None


def find_latest_tag(store: Store, required_tags: Mapping[str, str], key: str) -> str | None:
    """Returns the tag `key` of the newest run that has `required_tags`, finished or not."""
    query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in required_tags.items())
    runs = create_client(store).search_runs([store.experiment_id], query, max_results=1)
    return runs[0].data.tags.get(key) if runs else None


def list_experiment_ids(store: Store, with_deleted: bool = False) -> list[str]:
    view = ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY
    return [experiment.experiment_id for experiment in iterate_pages(create_client(store).search_experiments, view)]


def validate_store_format(store: Store) -> None:
    unknown_format_filter = " and ".join(
        f"tags.`{tags.FORMAT}` != '{version}'" for version in range(1, FORMAT_VERSION + 1)
    )
    for run in create_client(store).search_runs([store.experiment_id], unknown_format_filter, max_results=1):
        validate_format(f"the store {store.uri}", run.data.tags[tags.FORMAT])


def read_epoch_metrics(store: Store, run_id: str) -> pd.DataFrame:
    """Returns one row per epoch."""
    return _read_metric_history(store, run_id, EPOCH_PREFIX).rename_axis("epoch").reset_index()


def read_step_metrics(store: Store, run_id: str) -> pd.DataFrame:
    """Returns one row per logging interval of training steps."""
    return _read_metric_history(store, run_id, STEP_PREFIX)


def _read_metric_history(store: Store, run_id: str, prefix: str) -> pd.DataFrame:
    client = create_client(store)
    series = {
        name.removeprefix(prefix): {point.step: point.value for point in client.get_metric_history(run_id, name)}
        for name in client.get_run(run_id).data.metrics
        if name.startswith(prefix)
    }
    return pd.DataFrame(series).sort_index()


def tag_run(store: Store, run_id: str, values: Mapping[str, str]) -> None:
    create_client(store).log_batch(run_id, tags=[RunTag(key, redact_secrets(value)) for key, value in values.items()])


def _build_filter(status: str, required_tags: Mapping[str, str]) -> str:
    conditions = [
        f"attributes.status = '{status}'",
        *(f"tags.`{key}` = '{value}'" for key, value in required_tags.items()),
    ]
    return " and ".join(conditions)


def build_run_record(
    run_id: str,
    name: str,
    status: str,
    experiment_id: str,
    is_deleted: bool,
    run_tags: Mapping[str, str],
    params: Mapping[str, str],
    metrics: Mapping[str, float],
    mlflow_run: MlflowRun | None = None,
) -> RunRecord:
    validate_format(f"run {run_id}", run_tags.get(tags.FORMAT, FORMAT_VERSION))
    settings = {
        key.removeprefix(SETTING_PREFIX): value for key, value in params.items() if key.startswith(SETTING_PREFIX)
    }
    final_metrics = {key: value for key, value in metrics.items() if not key.startswith(_SERIES_PREFIXES)}
    return RunRecord(run_id, name, status, experiment_id, is_deleted, run_tags, settings, final_metrics, mlflow_run)


def _convert_run(run: MlflowRun) -> RunRecord:
    info, data = run.info, run.data
    attributes = info.run_id, info.run_name, info.status, info.experiment_id, info.lifecycle_stage == "deleted"
    return build_run_record(*attributes, data.tags, data.params, data.metrics, run)
