"""Loads a logged model, either with this release's `Predictor` or as an MLflow pyfunc."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph, InvalidProtobuf

from digitlab.data.kaggle_paths import resolve_kaggle_path
from digitlab.errors import DamagedError, DigitlabError, MissingError, NewerFormatError
from digitlab.inference.predictor import Predictor
from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking.artifacts import download_artifact
from digitlab.tracking.models import (
    COMPONENTS_PATH,
    get_model_uri,
    parse_manifest,
    read_adapted_hashes,
    read_unlabeled_hashes,
)
from digitlab.tracking.records import read_run
from digitlab.tracking.registry import list_versions, parse_run_id, resolve_version
from digitlab.tracking.store import Store


class LoadedModel:
    """Runs a model of any format with this release's code."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        with _download_model(uri) as directory:
            self.manifest = parse_manifest(uri, directory / COMPONENTS_PATH / "manifest.json")
            self.adapted_hashes = read_adapted_hashes(str(directory))
            self.unlabeled_hashes = read_unlabeled_hashes(str(directory))
            self.training_hashes: np.ndarray = np.load(directory / COMPONENTS_PATH / "training_hashes.npy")
            self.predictor = Predictor(directory / COMPONENTS_PATH, self.manifest.entries)
            self.val_ood_scores = _read_val_ood_scores(directory)
        self.shape, self.classes = self.manifest.shape, self.manifest.classes

    def get_probabilities(self, predictions: pd.DataFrame) -> np.ndarray:
        return predictions.iloc[:, 2 : 2 + len(self.classes)].to_numpy()


def _read_val_ood_scores(model_directory: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """The scores and the labels of their rows. The file is optional."""
    path = model_directory / COMPONENTS_PATH / "val_ood_scores.npz"
    with contextlib.suppress(FileNotFoundError), np.load(path) as file:
        return file["scores"], file["labels"]
    return None


def load_pyfunc(uri: str) -> Any:
    """Loads the model with its bundled code, as an application does."""
    with _download_model(uri) as directory, create_temporary_directory() as copy_directory:
        (directory / "MLmodel").stat()  # MLflow raises the same error for a missing and an unreadable file
        # Loads a copy, because MLflow would URL-decode the path again and write bytecode into the store.
        shutil.copytree(directory, copy_directory, dirs_exist_ok=True)
        return mlflow.pyfunc.load_model(str(copy_directory), suppress_warnings=True)


@contextlib.contextmanager
def _download_model(uri: str) -> Iterator[Path]:
    try:
        with download_artifact(uri, "", "it") as directory:
            yield directory
    except NewerFormatError:
        raise
    except DigitlabError as error:
        raise type(error)(f"{uri} does not load as a digitlab model: {error}") from None
    except Exception as error:  # errors from ONNX Runtime and from bundled code share no other base class
        error_type = DamagedError if isinstance(error, InvalidGraph | InvalidProtobuf) else DigitlabError
        message = str(error).partition("\n")[0][:200]
        raise error_type(f"{uri} does not load as a digitlab model: {type(error).__name__}: {message}") from None


def load_model(store: Store, model: str) -> LoadedModel:
    """Resolves an alias to a version first, so that the output names the exact model that was used."""
    if version := resolve_version(store, model):
        return LoadedModel(version.uri)
    if run_id := parse_run_id(model):
        try:
            return LoadedModel(get_model_uri(read_run(store, run_id)))
        except MissingError:  # a version keeps its model when the run is purged
            for version in list_versions(store, None):
                if version.run_id == run_id:
                    return LoadedModel(version.uri)
            raise
    path = resolve_kaggle_path(Path(model))
    return LoadedModel(str(path) if path.exists() else model)
