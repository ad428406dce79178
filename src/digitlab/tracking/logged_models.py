"""Lists, measures and deletes MLflow logged models."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import mlflow
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from digitlab.tracking import tags
from digitlab.tracking.client import create_client, iterate_pages
from digitlab.tracking.legacy_formats import has_legacy_manifest
from digitlab.tracking.local_store import is_under_artifact_root, read_shared_model_ids
from digitlab.tracking.records import RunRecord, find_runs, list_experiment_ids
from digitlab.tracking.store import Store, get_sqlite_path
from digitlab.tracking.store_database import SchemaError, query_runs_and_models


@dataclass(frozen=True)
class LoggedModel:
    id: str
    name: str
    run_id: str | None
    location: str
    is_tagged: bool  # with `tags.MANAGED`
    has_settings: bool  # not conclusive: MLflow copies a run's params to any model that is logged in it

    @property
    def uri(self) -> str:
        return f"models:/{self.id}"


def list_logged_models(store: Store) -> list[LoggedModel]:
    models = iterate_pages(create_client(store).search_logged_models, list_experiment_ids(store, with_deleted=True))
    return [
        LoggedModel(
            model.model_id,
            model.name,
            model.source_run_id,
            model.artifact_location,
            is_tagged=tags.MANAGED in model.tags,
            has_settings="settings.data" in model.params,
        )
        for model in models
    ]


def list_runs_and_models(store: Store, identity: str) -> tuple[list[RunRecord], dict[str, str]]:
    """Returns the finished runs on one dataset, newest first, and the location of each active model by URI."""
    if database := get_sqlite_path(store.uri):
        with contextlib.suppress(SchemaError):  # the public API below is slower, but gives the same result
            return query_runs_and_models(database, identity)
    runs = find_runs(store, "FINISHED", {tags.IDENTITY: identity}, all_experiments=True)
    return runs, {model.uri: model.location for model in list_logged_models(store)}


def is_managed(model: LoggedModel, run: RunRecord | None) -> bool:
    """True only if a tag or the manifest shows that digitlab logged `model`."""
    if model.is_tagged or (run is not None and run.model_uri == model.uri):
        return True
    return model.has_settings and has_legacy_manifest(model.location, model.run_id)


def select_models_in_store(store: Store, models: Sequence[LoggedModel]) -> list[LoggedModel]:
    """Returns the models whose files are under `store`. Others may belong to the original of a copied database."""
    shared_ids = read_shared_model_ids(store.root_directory, get_sqlite_path(store.uri))
    return [
        model
        for model in models
        if _is_proxied(store, model.location)
        or (is_under_artifact_root(store.root_directory, model.location) and model.id not in shared_ids)
    ]


def get_artifact_size(location: str) -> int:
    entries = mlflow.artifacts.list_artifacts(location)
    directory_sizes = [
        get_artifact_size(f"{location}/{entry.path.rpartition('/')[2]}") for entry in entries if entry.is_dir
    ]
    return sum(directory_sizes) + sum(entry.file_size or 0 for entry in entries if not entry.is_dir)


def delete_model(store: Store, model_id: str) -> None:
    """Deletes the files before the record, because a database write fails on a full disk.

    `delete_logged_model` is only a soft delete, so the files are removed with the call that `mlflow gc` uses.
    """
    client = create_client(store)
    location = client.get_logged_model(model_id).artifact_location
    get_artifact_repository(location).delete_artifacts()
    if get_artifact_size(location):  # MLflow ignores S3's per-object errors, such as AccessDenied
        raise OSError(f"the artifact store did not delete {location}; check its permissions, such as s3:DeleteObject")
    client.delete_logged_model(model_id)


def remove_model_tag(store: Store, run: RunRecord) -> None:
    if not run.is_deleted:
        create_client(store).delete_tag(run.id, tags.MODEL)


def _is_proxied(store: Store, location: str) -> bool:
    """True if the tracking server proxies `location`, from its disk or its bucket."""
    url = urlsplit(location)
    return store.is_server and url.scheme == "mlflow-artifacts" and url.netloc in ("", urlsplit(store.uri).netloc)
