"""`MlflowClient` creation, pagination and error classification. Only `tracking` may import this module."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment

from digitlab.tracking.store import Store


def create_client(store: Store) -> MlflowClient:
    return MlflowClient(store.uri)


def iterate_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, **options, page_token=token)
        yield from page
        if not (token := page.token):
            return


def get_or_create_experiment(client: MlflowClient, name: str) -> Experiment:
    """Appends a numeric suffix if `name` belongs to a deleted experiment, which reserves it until `mlflow gc`."""
    candidate_name = name
    suffix = 1
    while True:
        experiment = client.get_experiment_by_name(candidate_name)
        if experiment is None:
            with ignore_already_exists():
                client.create_experiment(candidate_name)
        elif experiment.lifecycle_stage == "active":
            return experiment
        else:
            suffix += 1
            candidate_name = f"{name} {suffix}"


def is_not_found(error: MlflowException) -> bool:
    """True only for a definite "not found". MLflow reports a missing alias or a malformed id as an invalid value."""
    if error.error_code == "INVALID_PARAMETER_VALUE":
        return bool(re.search(r"alias .* not found|Invalid alias name|for parameter 'run_id'", error.message))
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


@contextlib.contextmanager
def ignore_already_exists() -> Iterator[None]:
    """Suppresses `RESOURCE_ALREADY_EXISTS`, which a concurrent process can cause."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
