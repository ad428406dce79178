"""Fits, exports and scores one model of any family."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import format_recipe_yaml
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.errors import TrainingError
from digitlab.evaluation.metrics import get_metric
from digitlab.evaluation.validation_predictions import NO_OFFSETS, ValidationPredictions
from digitlab.experiments.resume_checkpoints import open_resume_checkpoint
from digitlab.experiments.run_cache import compute_fingerprint
from digitlab.experiments.task import Task
from digitlab.experiments.trained_model import TrainedModel, predict_finite
from digitlab.models.family import FitRequest, FitResult
from digitlab.reports.training import Curves
from digitlab.tracking.models import TrainingHashes

if TYPE_CHECKING:
    from digitlab.training.trainer import StepProgress

_MIN_HOLDOUT_ROWS = 1000  # with fewer, out-of-fold probabilities of all rows are used where a family has them

# Called with (step, step_count, metrics). The metrics are None unless the step ends an epoch.
StepCallback = Callable[[int, int, dict[str, float] | None], None]


def fit_task(
    dataset: Dataset,
    task: Task,
    hardware: Hardware,
    callback: StepCallback,
    checkpoint_scope: contextlib.ExitStack | None = None,
) -> tuple[TrainedModel, FitResult]:
    """Logs nothing. The probabilities are those of the exported model.

    The resume checkpoint is kept until `checkpoint_scope` exits or, without one, until this function returns.
    """
    family = task.family
    is_val = dataset.get_fold_mask(task.fold, task.folds)
    is_train = np.ones_like(is_val) if task.on_all_rows else ~is_val & ~dataset.is_shipped_val
    has_shipped_val = dataset.is_shipped_val.any()
    validates_out_of_fold = bool(
        family.is_cross_validated and not (task.on_all_rows or has_shipped_val) and is_val.sum() < _MIN_HOLDOUT_ROWS
    )
    if validates_out_of_fold:
        is_train, is_val = np.ones_like(is_val), np.zeros_like(is_val)
    epoch_metrics = []

    def score_validation(probabilities: np.ndarray) -> dict[str, float]:
        val = ValidationPredictions(
            probabilities, dataset.labels[is_val], metric=get_metric(dataset), offsets=NO_OFFSETS
        )
        return {f"val_{val.metric.name}": float(val.score), "val_log_loss": float(val.log_loss)}

    def on_step(progress: "StepProgress") -> None:
        if progress.scores:
            epoch_metrics.append(progress.scores)
        callback(progress.step, progress.steps, progress.scores)

    initial_weights = task.warm_start.get_checkpoint(dataset.classes) if task.warm_start else None
    weights_digest = initial_weights and compute_digest(np.frombuffer(initial_weights.tensors, np.uint8))
    teacher_probabilities = task.teacher.probabilities if task.teacher else None
    key = compute_fingerprint(
        dataset,
        task.get_settings(),
        vars(hardware),
        is_train,
        is_val,
        weights_digest,
        family.get_weights_key(),
        dataset.metric_name,
        teacher_probabilities is not None and compute_digest(teacher_probabilities),
    )
    with convert_memory_errors(), contextlib.ExitStack() as local_scope:
        resume_checkpoint = (checkpoint_scope or local_scope).enter_context(open_resume_checkpoint(key))
        request = FitRequest(
            *(dataset, is_train, is_val, hardware, task.seed, initial_weights, on_step),
            deadline=task.deadline,
            resume_checkpoint=resume_checkpoint,
            score_validation=score_validation,
            teacher_probabilities=teacher_probabilities,
        )
        result = family.fit(request)
        exported = family.export(result.model, dataset, hardware, task.seed)
        images = dataset.get_images_to_score(is_val, task.splits)
        probabilities = predict_finite(exported.predict, {name: rows for name, rows in images.items() if len(rows)})

    out_of_fold = None
    if result.out_of_fold is not None:
        out_of_fold = np.empty((len(is_val), len(dataset.classes)), np.float32)
        out_of_fold[is_val] = probabilities.get("val", 0)
        out_of_fold[is_train] = result.out_of_fold
        if validates_out_of_fold:
            is_val, probabilities["val"] = is_train, out_of_fold
    saw_holdout = task.on_all_rows or validates_out_of_fold or (task.folds > 1 and not has_shipped_val)
    component = replace(exported.component, recipe=format_recipe_yaml(family.recipe), saw_holdout=saw_holdout)
    training_hashes = TrainingHashes(dataset.extra_hashes).merge(
        *(source.training_hashes for source in (task.warm_start, task.teacher) if source),
        TrainingHashes(unlabeled=dataset.unlabeled_hashes) if family.uses_unlabeled_images else TrainingHashes(),
    )
    curves = Curves(pd.DataFrame(epoch_metrics), pd.DataFrame(result.step_metrics)) if epoch_metrics else None
    val_probabilities, seconds = probabilities.pop("val"), result.metrics["train_seconds"]
    model = TrainedModel(family.name, [component], is_val, val_probabilities, probabilities, seconds, curves)
    return replace(model, training_hashes=training_hashes, out_of_fold=out_of_fold), result


@contextlib.contextmanager
def convert_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
            raise TrainingError("training ran out of memory; lower size, width or batch_size") from None
        raise
