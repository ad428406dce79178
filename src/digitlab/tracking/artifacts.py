"""Artifact downloads, with distinct errors for deleted, corrupt and temporarily unreadable files."""

import contextlib
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import mlflow
from mlflow import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from digitlab.errors import DamagedError, DigitlabError, MissingError
from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking.client import is_not_found
from digitlab.tracking.records import RunRecord
from digitlab.tracking.store import STORE_ERRORS

_CORRUPTION_ERRORS = ValueError, KeyError, EOFError, zipfile.BadZipFile


@contextlib.contextmanager
def download_artifact(uri: str, path: str, description: str) -> Iterator[Path]:
    """Yields the local path of a model's or run's file or directory. `description` names it in error messages.

    Raises `MissingError` only if the artifact is not found or corrupt, so that an outage or a permission error is never
    treated as a deletion.
    """
    with contextlib.ExitStack() as stack:
        try:
            location = "/".join(filter(None, [_resolve_location(uri), path]))
            if is_local_uri(location, is_tracking_or_registry_uri=False):
                yield Path(local_file_uri_to_path(location) if location.startswith("file:") else location)
            else:
                yield _download_remote_artifact(location, stack.enter_context(create_temporary_directory()))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise MissingError(f"{description} is deleted ({_summarize_error(error)})") from None
        except (*STORE_ERRORS, MemoryError) as error:
            if "No space left" in str(error):
                raise
            raise DigitlabError(f"{description} cannot be read ({_summarize_error(error)})") from None
        except _CORRUPTION_ERRORS as error:
            raise DamagedError(f"{description} is damaged ({_summarize_error(error)})") from None


def _download_remote_artifact(location: str, output_directory: Path) -> Path:
    """MLflow raises the same error for every failed download, so only a listing can show that the file is absent."""
    try:
        return Path(mlflow.artifacts.download_artifacts(location, dst_path=str(output_directory)))
    except MlflowException:
        parent, _, name = location.rpartition("/")
        if name not in [entry.path.rpartition("/")[2] for entry in mlflow.artifacts.list_artifacts(parent)]:
            raise FileNotFoundError(location) from None
        raise


def _summarize_error(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _resolve_location(uri: str) -> str:
    """Resolves a `runs:/` or `models:/` URI to its storage location, to which a relative path can be appended."""
    try:
        if match := re.fullmatch(r"runs:/(\w+)", uri):
            return str(mlflow.MlflowClient().get_run(match[1]).info.artifact_uri)
        if match := re.fullmatch(r"models:/(m-\w+)", uri):
            return str(mlflow.MlflowClient().get_logged_model(match[1]).artifact_location)
        if match := re.fullmatch(r"models:/([^/@]+)/(\d+)", uri):
            return str(mlflow.MlflowClient().get_model_version_download_uri(match[1], match[2]))
    except MlflowException as error:
        if is_not_found(error):
            raise FileNotFoundError(error.message) from None
        raise
    return uri


def read_recipe(run: RunRecord) -> str:
    with download_artifact(f"runs:/{run.id}", "recipe.yaml", f"the recipe of run {run.id}") as path:
        return path.read_text("utf-8")
