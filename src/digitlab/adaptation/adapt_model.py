"""Adapts a model's networks to one split's unlabeled images by self-training, in parallel workers."""

import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from digitlab.adaptation.distribution_shift import DistributionShift
from digitlab.config.hardware import Hardware
from digitlab.console import print_line, show_progress
from digitlab.cpu_resources import get_default_thread_count
from digitlab.data.dataset import Dataset
from digitlab.evaluation.metrics import Accuracy
from digitlab.execution.executor import map_unordered
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import MAX_INLINE_COST, resolve_worker_hardware
from digitlab.experiments.fitting import convert_memory_errors
from digitlab.experiments.resume_checkpoints import open_resume_checkpoint
from digitlab.experiments.run_cache import compute_fingerprint
from digitlab.experiments.trained_model import TrainedModel, predict_finite, predict_splits
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.models.network_families import load_component
from digitlab.tracking.models import TrainingHashes
from digitlab.tracking.runs import Run

if TYPE_CHECKING:
    from digitlab.adaptation.self_training import PseudoLabels
    from digitlab.models.model_factory import ModelFactory

_MAX_ACCURACY_LOSS = 0.01  # members selected for shifted images score slightly lower on the validation set
_MIN_STUDENTS = 4
_STUDENT_IMAGE_BUDGET = 40_000


@dataclass(frozen=True)
class _AdaptedComponent:
    component: ModelComponent
    probabilities: dict[str, np.ndarray]  # weighted probabilities, by split
    seconds: float


def adapt_model(
    session: Session,
    run: Run,
    model: TrainedModel,
    split_name: str,
    shift: DistributionShift,
    seed: int,
    deadline: float | None = None,
) -> TrainedModel:
    """Adapts the networks of the dataset's input shape and keeps other components. The split's labels are not read."""
    from digitlab.adaptation.self_training import PASSES, Teacher, compute_pseudo_labels
    from digitlab.training.pseudo_labels import MAX_IMAGES

    dataset, model_factory = session.dataset, session.model_factory
    images = dataset.evaluation_splits[split_name].images
    components = [
        component for component in model.components if component.is_network and component.shape == dataset.shape
    ]
    students = _select_students(components, min(len(images), MAX_IMAGES)) if shift.is_shifted else components
    families, networks = zip(
        *(load_component(component, len(dataset.classes), model_factory) for component in components), strict=True
    )
    teachers = [
        Teacher(network, family.recipe, component.weight)
        for family, network, component in zip(families, networks, components, strict=True)
    ]
    # A time limit's plan assumes the workers, which are then running already.
    runs_inline = deadline is None and 2 * PASSES * len(images) * len(students) < MAX_INLINE_COST
    workers = session.executors.get_workers(len(students), runs_inline, families)
    run.log_settings(workers.get_settings())
    print_line(f"Adapting {len(students)} network(s) to {len(images):,} images on {workers}")

    thread_count = session.executors.options.threads or get_default_thread_count()
    local_hardware = replace(session.executors.network_hardware, threads=thread_count)
    pseudo_labels = compute_pseudo_labels(teachers, images, shift.is_shifted, shift.class_prior, local_hardware, seed)
    deadlines = _divide_time(deadline, len(students), workers.count)
    task_arguments = [
        (
            component,
            model_factory,
            model.is_val,
            split_name,
            pseudo_labels,
            workers.hardware,
            seed + index,
            deadlines[index],
        )
        for index, component in enumerate(students)
    ]
    results_by_index: dict[int, _AdaptedComponent] = {}
    with show_progress("networks", workers.count, deadline - time.time() if deadline else 0) as advance:
        for index, adapted in map_unordered(workers.executor, workers.count, _adapt_component, task_arguments):
            results_by_index[index] = adapted
            advance(len(results_by_index), len(students))
    results = [results_by_index[index] for index in range(len(students))]
    for component in model.components:
        if not component.is_network or component.shape != dataset.shape:
            unchanged = predict_splits([component], dataset, ["val", *dataset.evaluation_splits], model.is_val)
            results.append(_AdaptedComponent(component, unchanged, 0))

    probabilities = {
        split: np.sum([result.probabilities[split] for result in results], 0) for split in results[0].probabilities
    }
    val = probabilities.pop("val")
    # Components trained on the validation rows cannot be scored on them, so the original predictions are kept.
    is_refit = any(component.saw_holdout for component in model.components)
    return replace(
        model,
        components=[result.component for result in results],
        val=model.val if is_refit else val,
        is_refit=is_refit,
        evaluation_splits=probabilities,
        seconds=sum(result.seconds for result in results),
        training_hashes=model.training_hashes.merge(
            TrainingHashes(dataset.extra_hashes, dataset.evaluation_splits[split_name].hashes)
        ),
    )


def find_regression(before: TrainedModel, after: TrainedModel, dataset: Dataset) -> str | None:
    """Describes a significant drop in validation accuracy, which indicates harmful pseudo-labels."""
    labels = dataset.labels[before.is_val]
    val = predict_splits(after.components, dataset, ["val"], before.is_val)["val"] if after.is_refit else after.val
    accuracy = Accuracy()
    difference = accuracy.compare(before.val, val, labels)
    if difference.mean <= max(difference.margin, _MAX_ACCURACY_LOSS):
        return None
    accuracies = accuracy.score(before.val, labels), accuracy.score(val, labels)
    return "adaptation lowered val_accuracy from {:.4f} to {:.4f}".format(*accuracies)


def _divide_time(deadline: float | None, task_count: int, worker_count: int) -> list[float | None]:
    """A deadline for each task, so that those that wait for a worker get as much time as the first ones."""
    if deadline is None:
        return [None] * task_count
    now, round_count = time.time(), math.ceil(task_count / worker_count)
    return [now + (deadline - now) * (index // worker_count + 1) / round_count for index in range(task_count)]


def _select_students(teachers: list[ModelComponent], image_count: int) -> list[ModelComponent]:
    """The highest-weighted networks, rescaled to the total weight. Students share pseudo-labels, so more add little."""
    student_count = max(_MIN_STUDENTS, _STUDENT_IMAGE_BUDGET // image_count)
    students = sorted(teachers, key=lambda component: -component.weight)[:student_count]
    weight_scale = sum(component.weight for component in teachers) / sum(component.weight for component in students)
    return [replace(component, weight=component.weight * weight_scale) for component in students]


def _adapt_component(
    dataset: Dataset,
    component: ModelComponent,
    model_factory: "ModelFactory | None",
    is_val: np.ndarray,
    split_name: str,
    pseudo_labels: "PseudoLabels",
    hardware: Hardware,
    seed: int,
    deadline: float | None,
) -> _AdaptedComponent:
    """Runs in a worker."""
    from digitlab.adaptation.self_training import adapt_network
    from digitlab.training.trainer import LoopOptions

    hardware = resolve_worker_hardware(hardware, is_network=True)
    family, network = load_component(component, len(dataset.classes), model_factory)
    train = dataset.get_training_rows(~dataset.is_val)
    val = dataset.images[is_val], dataset.labels[is_val]
    inputs = np.frombuffer(component.torch_weights or b"", np.uint8), pseudo_labels.rows, pseudo_labels.probabilities
    settings = component.recipe, split_name, pseudo_labels.is_shifted, vars(hardware), seed
    key = compute_fingerprint(dataset, "adapt", settings, is_val, pseudo_labels.class_prior, *inputs)
    with convert_memory_errors(), open_resume_checkpoint(key) as resume_checkpoint:
        images = dataset.evaluation_splits[split_name].images
        result = adapt_network(
            *(network, family.recipe, train, val, images, pseudo_labels, hardware, seed),
            balance=dataset.is_balanced,
            loop_options=LoopOptions(deadline, resume_checkpoint),
        )
        exported = family.export(result.network, dataset, hardware, seed)
        probabilities = predict_finite(
            lambda batch: component.weight * exported.predict(batch), dataset.get_images_to_score(is_val)
        )
    return _AdaptedComponent(
        replace(component, graph=exported.component.graph, torch_weights=exported.component.torch_weights),
        probabilities,
        result.seconds,
    )
