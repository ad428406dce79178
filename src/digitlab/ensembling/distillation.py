"""Prepares a logged model as a teacher: its probabilities for the training images, without validation leakage."""

from dataclasses import replace

import numpy as np

from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.console import print_line
from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.data.image_view import select_images
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.execution.session import Session
from digitlab.execution.trained_rows import hold_out_untrained_rows, read_inherited_hashes
from digitlab.experiments.fitting import convert_memory_errors
from digitlab.experiments.task import Teacher
from digitlab.inference.component_prediction import predict_components
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.inference.temperature import apply_temperature
from digitlab.models.family import FitRequest, ModelFamily
from digitlab.models.network_families import load_component
from digitlab.models.probe_family import ProbeFamily
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.models import TrainingHashes, read_components_with_recipes
from digitlab.tracking.registry import find_source_run_id


def prepare_teacher(session: Session, model: LoadedModel, seed: int, deadline: float | None) -> tuple[Session, Teacher]:
    """Also returns a session whose validation rows the teacher was not trained on.

    `deadline` limits the retraining of a teacher that was trained on all rows.
    """
    if model.classes != session.dataset.classes:
        raise DigitlabError(
            f"{model.uri} has different classes from {session.dataset.location}; pass its own data with --data"
        )
    run_id = find_source_run_id(session.store, model.uri)
    components = read_components_with_recipes(session.store, model.uri, run_id)
    hashes = read_inherited_hashes(model, run_id)
    dataset, leaked_count = hold_out_untrained_rows(session.dataset, model.manifest, hashes.labeled)
    if leaked_count:
        components = [_retrain_largest_component(session, model, components, seed, deadline)]
        hashes = TrainingHashes()
    else:
        session = session.with_dataset(dataset)

    def get_images(shape: Shape) -> np.ndarray:
        return _select_training_images(_get_dataset(session, shape))

    print_line(f"Predicting the training images with {model.uri}")
    probabilities = predict_components(components, get_images, get_default_thread_count())
    labels = session.dataset.get_training_rows(~session.dataset.is_val)[1]
    if ValidationPredictions(probabilities[: len(labels)], labels).is_at_chance:
        raise DigitlabError(
            f"{model.uri} is no better than chance on {session.dataset.location}; pass its own data with --data"
        )
    probabilities = apply_temperature(probabilities, model.manifest.temperature)
    return session, Teacher(model.uri, probabilities, hashes, bool(leaked_count))


def _get_dataset(session: Session, shape: Shape) -> Dataset:
    return session.with_training_data(shape, unlabeled=session.resolved_options.unlabeled).dataset


def _select_training_images(dataset: Dataset) -> np.ndarray:
    """The training rows, then any extra and unlabeled ones."""
    images, _ = dataset.get_training_rows(~dataset.is_val)
    return select_images([images, dataset.unlabeled.images]) if dataset.unlabeled else images


def _retrain_largest_component(
    session: Session, model: LoadedModel, components: list[ModelComponent], seed: int, deadline: float | None
) -> ModelComponent:
    """The network or probe with the highest weight, trained again without the validation rows."""
    trainable = [component for component in components if component.is_network or component.feature_graphs]
    if not trainable:
        raise DigitlabError(
            f"{model.uri} was trained on the validation rows, which would bias its student's score; "
            "pass a model that was trained without --refit and --folds"
        )
    component = max(trainable, key=lambda component: component.weight)
    family: ModelFamily
    if component.feature_graphs:
        family = ProbeFamily("probe", parse_recipe_yaml(ProbeRecipe, str(component.recipe)))
    else:
        family, _ = load_component(component, len(model.classes), session.model_factory)
    print_line(f"{model.uri} was trained on the validation rows, so its main component is retrained without them")
    dataset, hardware = _get_dataset(session, component.shape), session.executors.get_local_hardware()
    hardware = replace(hardware, cuda_graph=hardware.cuda_graph and family.supports_cuda_graph)
    with convert_memory_errors():
        result = family.fit(FitRequest(dataset, ~dataset.is_val, dataset.is_val, hardware, seed, deadline=deadline))
        return family.export(result.model, dataset, hardware, seed).component
