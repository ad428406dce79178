"""Connects to the tracking store that MLflow's environment variables select, and fails fast if it is unusable."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

import mlflow
import sqlalchemy
from mlflow import MlflowClient, MlflowException
from mlflow.utils.autologging_utils import disable_autologging

from digitlab.config.environment import override_environment
from digitlab.console import print_line
from digitlab.errors import DigitlabError
from digitlab.tracking.client import get_or_create_experiment
from digitlab.tracking.local_store import create_database_atomically, relocate_artifact_paths
from digitlab.tracking.records import validate_store_format
from digitlab.tracking.store import Store, get_sqlite_path, lock_database_creation

_PROBE_TIMEOUT_SECONDS = 4
_AUTOLOGGING_LOCK = threading.Lock()


def connect() -> Store:
    uri = get_tracking_uri()
    _validate_backend(uri)
    database = get_sqlite_path(uri)
    with lock_database_creation(uri):
        if database:
            create_database_atomically(database, MlflowClient)
        client = MlflowClient(uri)
        if database and relocate_artifact_paths(database):
            print_line(f"The store was moved or copied; its artifact paths now point to {database.parent}")
    store = Store(uri, _resolve_experiment_id(client))
    if store.is_server:
        _validate_server_version(client, store)
    validate_store_format(store)
    return store


@contextlib.contextmanager
def silence_mlflow() -> Iterator[None]:
    """Suppresses MLflow's log output and `mlflow.autolog()`, which would log and slow down every internal fit."""
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with _suspend_autologging():
            yield
    finally:
        logger.setLevel(level)


def get_tracking_uri() -> str:
    """Moves any credentials from the URI to MLflow's environment variables, so that no message prints them."""
    uri = mlflow.get_tracking_uri()
    url = urlsplit(uri)
    if url.scheme in ("http", "https") and url.password:
        os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(url.username or "")
        os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(url.password)
        mlflow.set_tracking_uri(uri := url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())
    return uri


def validate_reachable(uri: str) -> None:
    """Fails within `_PROBE_TIMEOUT_SECONDS`, whereas MLflow retries for four minutes."""
    if uri.startswith("postgresql"):
        _probe_database(uri)
    elif uri.startswith(("http://", "https://")):
        _probe_server(uri)


def _validate_backend(uri: str) -> None:
    if uri.startswith("azureml:"):
        raise DigitlabError("Azure ML does not support logged models or aliases; use an MLflow 3 server")
    if mlflow.get_registry_uri().startswith(("databricks-uc", "uc:")):
        raise DigitlabError("Unity Catalog requires a model input signature; use an MLflow 3 server")


def _validate_server_version(client: MlflowClient, store: Store) -> None:
    """An MLflow 2 server accepts the run, and would reject the model only after training."""
    try:
        client.search_logged_models([store.experiment_id], max_results=1)
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            raise DigitlabError(f"the server at {store.uri} has no logged model API; upgrade it to MLflow 3") from None
        raise


def _probe_database(uri: str) -> None:
    try:
        arguments = {"connect_timeout": _PROBE_TIMEOUT_SECONDS}
        sqlalchemy.create_engine(uri, connect_args=arguments, poolclass=sqlalchemy.NullPool).connect().close()
    except sqlalchemy.exc.DBAPIError as error:
        raise DigitlabError(f"cannot use the database at {uri}: {str(error.orig).splitlines()[0]}") from None
    except ModuleNotFoundError:
        raise DigitlabError("PostgreSQL needs digitlab's postgres extra: pip install '.[postgres]'") from None


def _probe_server(uri: str) -> None:
    try:
        with override_environment(
            MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT=str(_PROBE_TIMEOUT_SECONDS)
        ):
            MlflowClient(uri).search_experiments(max_results=1)
    except MlflowException as error:
        if error.get_http_status_code() == 401:
            problem = "rejected the credentials; check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        elif isinstance(error.__context__, OSError):
            problem = "does not respond; check MLFLOW_TRACKING_URI"
        else:
            problem = f"returned an error: {error.message[:300]}"
        raise DigitlabError(f"the tracking server at {uri} {problem}") from None


@contextlib.contextmanager
def _suspend_autologging() -> Iterator[None]:
    """A reentrant `disable_autologging`: exiting a nested one would re-enable autologging."""
    is_outermost = _AUTOLOGGING_LOCK.acquire(blocking=False)
    with contextlib.ExitStack() as stack:
        if is_outermost:
            stack.callback(_AUTOLOGGING_LOCK.release)
            stack.enter_context(disable_autologging())
        yield


def _resolve_experiment_id(client: MlflowClient) -> str:
    if run_id := os.environ.get("MLFLOW_RUN_ID"):
        return str(client.get_run(run_id).info.experiment_id)
    if active_run := mlflow.active_run():
        return str(active_run.info.experiment_id)
    # `mlflow.set_experiment` sets MLFLOW_EXPERIMENT_ID, which takes precedence over MLFLOW_EXPERIMENT_NAME.
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID") or (None if name else "0"):
        experiment = client.get_experiment(experiment_id)
        if experiment.lifecycle_stage == "active":
            return experiment_id
        name = experiment.name
    experiment = get_or_create_experiment(client, str(name))
    if experiment.name != name:
        print_line(f"The experiment {name!r} was deleted, so runs go to {experiment.name!r}")
    return str(experiment.experiment_id)
