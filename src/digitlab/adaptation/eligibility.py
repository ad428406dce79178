"""Decides whether a logged model can be adapted to a split, and finds its existing adaptations."""

from dataclasses import dataclass, replace

import numpy as np

from digitlab.adaptation.distribution_shift import DistributionShift, measure_shift
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.experiments.run_cache import has_intact_model
from digitlab.experiments.trained_model import TrainedModel, read_or_predict_splits
from digitlab.inference.onnx_graph import ModelComponent, get_input_shapes
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows
from digitlab.tracking import tags
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.models import (
    TrainingHashes,
    get_model_uri,
    read_components,
    read_components_with_recipes,
    read_members,
)
from digitlab.tracking.records import RunRecord, find_newest_run, find_run
from digitlab.tracking.registry import find_source_run_id, resolve_version
from digitlab.tracking.store import Store


class UnadaptableError(DigitlabError):
    """The model cannot be adapted to this dataset. The pipeline then submits it unchanged."""


@dataclass(frozen=True)
class AdaptationPlan:
    model: TrainedModel  # its `evaluation_splits` has only the target split
    shift: DistributionShift
    skip_reason: str | None  # why the model should not be adapted
    components: list[ModelComponent]  # the components to adapt

    @property
    def input_shape(self) -> Shape:
        """The input shape with the largest total network weight. Pseudo-labels are computed for one shape only."""
        return max(
            get_input_shapes(self.components),
            key=lambda shape: sum(
                component.weight for component in self.components if component.is_network and component.shape == shape
            ),
        )

    @property
    def shift_description(self) -> str:
        shift = self.shift
        finding = "show a" if shift.is_shifted else "show no"
        return (
            f"{finding} distribution shift: {shift.low_confidence_fraction:.1%} have low confidence, "
            f"against {shift.expected_low_confidence_fraction:.1%} of the validation set"
        )


def plan_adaptation(store: Store, model: LoadedModel, dataset: Dataset, split_name: str) -> AdaptationPlan:
    """Compares the model's predictions on the split with those on the validation rows that it was not trained on."""
    _validate_split_name(dataset, split_name)
    if len(model.adapted_hashes):
        raise UnadaptableError(
            f"{model.uri} is already adapted; pass its source model, and adapt to one split at a time"
        )
    if model.classes != dataset.classes:
        raise UnadaptableError(
            f"{model.uri} has different classes from {dataset.location}; adaptation needs labeled rows of its classes"
        )
    run_id = find_source_run_id(store, model.uri)
    candidate = CandidateModel(model.uri, run_id, is_refit=False)
    rows = LabeledRows.from_dataset(dataset)
    is_val = dataset.is_val & candidate.get_unseen_mask(rows)
    if not is_val.any():
        raise UnadaptableError(
            f"{model.uri} was trained on every validation row of this dataset, so it cannot be evaluated"
        )
    val = candidate.predict_rows(rows.select_rows(is_val))
    components = read_components_with_recipes(store, model.uri, run_id)
    probabilities = read_or_predict_splits(find_run(store, run_id), components, dataset, [split_name])[split_name]
    shift = measure_shift(
        val.probabilities, val.labels, probabilities, np.bincount(dataset.labels) / len(dataset.labels)
    )
    networks = [component for component in components if component.is_network]
    skip_reason = shift.skip_reason
    if not networks:
        skip_reason = "the model contains no neural network"
    elif not all(component.recipe for component in networks):
        skip_reason = "the model is from digitlab 0.1.0, and the runs that stored its recipes were purged"
    is_refit = any(component.saw_holdout for component in components)
    training_hashes = TrainingHashes(model.training_hashes, unlabeled=model.unlabeled_hashes)
    trained = TrainedModel(
        "adapted",
        components,
        is_val,
        val.probabilities,
        {split_name: probabilities},
        0.0,
        None,
        is_refit,
        training_hashes,
    )
    members = _load_trained_members(store, model.uri, run_id) if shift.is_shifted and not skip_reason else []
    if not members:
        return AdaptationPlan(trained, shift, skip_reason, components)
    member_weight = sum(component.weight for component in networks) / len(members)
    baselines = [component for component in components if not component.is_network]
    return AdaptationPlan(
        trained, shift, skip_reason, [*(replace(component, weight=member_weight) for component in members), *baselines]
    )


def _load_trained_members(store: Store, model_uri: str, run_id: str | None) -> list[ModelComponent]:
    """All members that an ensemble trained, or an empty list if any is no longer stored.

    The ensemble's weights were selected on the validation set, which favors the members that generalize worst to
    new writers.
    """
    ensemble = find_run(store, run_id)
    run_ids = read_members(model_uri, ensemble.tags if ensemble else {}).trained
    members = [run for member_id in run_ids if (run := find_run(store, member_id)) and has_intact_model(run)]
    if len(members) < len(run_ids):
        return []
    return [component for run in members for component in read_components(get_model_uri(run))]


def compute_adaptation_key(store: Store, model_uri: str, hashes: np.ndarray) -> str:
    """A hash that is independent of the URI that names the model and of the order of the images."""
    version = resolve_version(store, model_uri)
    return compute_digest(version.source if version else model_uri, np.sort(hashes))


def find_adapted_run(store: Store, model_uri: str, hashes: np.ndarray) -> RunRecord | None:
    """The newest intact run that adapted the model to the images with these `hashes`."""
    run = find_newest_run(store, {tags.ADAPTATION: compute_adaptation_key(store, model_uri, hashes)})
    return run if run and has_intact_model(run) else None


def _validate_split_name(dataset: Dataset, name: str) -> None:
    if name not in dataset.evaluation_splits:
        split_names = ", ".join(dataset.evaluation_splits) or "none"
        raise DigitlabError(
            f"to: {dataset.location} has no split {name!r} to adapt to; available splits: {split_names}"
        )
