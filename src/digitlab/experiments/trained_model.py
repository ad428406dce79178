"""`TrainedModel`: a model with its uncalibrated probabilities, and functions to score, load and combine it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError, TrainingError
from digitlab.inference.component_prediction import predict_components
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows
from digitlab.registry.previous_split import has_matching_groups
from digitlab.reports.training import Curves
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import is_trained_on
from digitlab.tracking.models import (
    MemberIds,
    TrainingHashes,
    get_model_uri,
    read_adapted_hashes,
    read_components_with_recipes,
    read_manifest,
    read_training_hashes,
    read_unlabeled_hashes,
)
from digitlab.tracking.predictions import read_split_probabilities, read_val_predictions
from digitlab.tracking.records import RunRecord
from digitlab.tracking.store import Store


@dataclass(frozen=True)
class TrainedModel:
    family: str
    components: list[ModelComponent]
    is_val: np.ndarray  # mask of the dataset rows that `val` covers
    val: np.ndarray
    evaluation_splits: dict[str, np.ndarray]  # probabilities by split name
    seconds: float
    curves: Curves | None = None
    is_refit: bool = False  # trained on all rows; `val` is from before the refit
    training_hashes: TrainingHashes = field(default_factory=TrainingHashes)
    members: MemberIds = field(default_factory=MemberIds)
    out_of_fold: np.ndarray | None = None  # held-out probabilities of every row, even if `val` covers fewer


def predict_splits(
    components: Sequence[ModelComponent], dataset: Dataset, names: Iterable[str], is_val: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Runs each component at its own input shape. The name `val` selects the rows in the mask `is_val`."""
    get_view = functools.cache(dataset.with_shape)

    def predict_split(name: str) -> np.ndarray:
        def get_images(shape: Shape) -> np.ndarray:
            return get_view(shape).images[is_val] if name == "val" else get_view(shape).evaluation_splits[name].images

        return predict_components(components, get_images, get_default_thread_count())

    return predict_finite(predict_split, {name: name for name in names})


def read_or_predict_splits(
    run: RunRecord | None, components: Sequence[ModelComponent], dataset: Dataset, names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Prefers the probabilities that `run`, whose model `components` are, has stored."""
    stored = {name: read_split_probabilities(run, name, dataset.evaluation_splits[name].digest) for name in names}
    missing_names = [name for name, probabilities in stored.items() if probabilities is None]
    return stored | predict_splits(components, dataset, missing_names)


def predict_finite[Images](
    predict: Callable[[Images], np.ndarray], images: Mapping[str, Images]
) -> dict[str, np.ndarray]:
    probabilities = {split: predict(values) for split, values in images.items()}
    if not all(np.isfinite(values).all() for values in probabilities.values()):
        raise TrainingError("the model's probabilities are NaN: lower learning_rate or muon_rate")
    return probabilities


def combine_models(
    family: str, members: Sequence[TrainedModel], weights: np.ndarray, is_val: np.ndarray, val: np.ndarray
) -> TrainedModel:
    """The weighted mean of `members`. The caller supplies `val`, which must be out-of-sample."""
    selected = [(member, float(weight)) for member, weight in zip(members, weights, strict=True) if weight > 0]
    components = [
        replace(component, weight=component.weight * weight)
        for member, weight in selected
        for component in member.components
    ]
    split_probabilities = {
        split: np.sum([weight * member.evaluation_splits[split] for member, weight in selected], 0)
        for split in members[0].evaluation_splits
    }
    seconds = sum(member.seconds for member in members)
    is_refit = any(member.is_refit for member, _ in selected)
    training_hashes = TrainingHashes().merge(*(member.training_hashes for member, _ in selected))
    return TrainedModel(family, components, is_val, val, split_probabilities, seconds, None, is_refit, training_hashes)


def read_trained_model(store: Store, run: RunRecord, dataset: Dataset) -> TrainedModel:
    model_uri = get_model_uri(run)
    if not is_trained_on(run, dataset):
        raise DigitlabError(f"run {run.id} was trained with other data, so its validation set differs")
    if not has_matching_groups(run.tags, dataset):
        raise DigitlabError(f"run {run.id} was trained with other --groups, so its validation set differs")

    components = read_components_with_recipes(store, model_uri, run.id)
    if run.tags[tags.IDENTITY] == dataset.identity:
        stored = read_val_predictions(model_uri, run.id)
        is_val, val = np.isin(np.arange(len(dataset.labels)), stored["positions"]), stored["probabilities"]
    else:  # an earlier format ordered the same rows by other hashes
        candidate, rows = CandidateModel.from_run(run), LabeledRows.from_dataset(dataset)
        is_val = dataset.is_val & candidate.get_unseen_mask(rows)
        val = candidate.predict_rows(rows.select_rows(is_val)).probabilities
    split_probabilities = read_or_predict_splits(run, components, dataset, dataset.evaluation_splits)
    seconds = run.metrics["train_seconds"]
    row_count = read_manifest(model_uri).row_count or len(dataset.hashes)
    training_hashes = TrainingHashes(
        read_training_hashes(model_uri)[row_count:], read_adapted_hashes(model_uri), read_unlabeled_hashes(model_uri)
    )
    family = run.tags[tags.FAMILY]
    return TrainedModel(
        family, components, is_val, val, split_probabilities, seconds, None, run.is_refit, training_hashes
    )


def read_comparable_models(store: Store, runs: Sequence[RunRecord], dataset: Dataset) -> list[TrainedModel]:
    """Restricts `val` to the rows that every run held out: at least the holdout, and all rows if all have folds."""
    models = [read_trained_model(store, run, dataset) for run in runs]
    for run, model in zip(runs, models, strict=True):
        if not model.is_val[dataset.is_val].all():
            if run.job == "fold":
                raise DigitlabError(
                    f"run {run.id} is one fold, and was trained on validation rows; pass its parent run"
                )
            raise DigitlabError(f"run {run.id} was trained on rows of the champion's validation set; retrain it")
    is_shared = np.logical_and.reduce([model.is_val for model in models])
    return [replace(model, is_val=is_shared, val=model.val[is_shared[model.is_val]]) for model in models]
