"""Measures how fast this machine trains a recipe or runs a backbone, by doing so for a fraction of a second."""

import contextlib
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from digitlab.config.hardware import Hardware
from digitlab.data.dataset import Dataset
from digitlab.experiments.fitting import convert_memory_errors
from digitlab.inference.predictor import BACKBONE_BATCH_SIZE
from digitlab.models.backbone import Backbone
from digitlab.models.family import FitRequest, ModelFamily

if TYPE_CHECKING:
    from digitlab.training.trainer import StepProgress

_MEASURED_SECONDS = 0.4
_MAX_STEP_COUNT = 1000
_WARMUP_STEP_COUNTS = {"cpu": 2}  # on a GPU, kernel selection and CUDA graph capture take more
_GPU_WARMUP_STEP_COUNT = 8


class _MeasurementFinished(BaseException):
    """Ends the training. It is no `Exception`, which would be reported as an error in a custom network."""


def measure_training(family: ModelFamily, dataset: Dataset, hardware: Hardware) -> float:
    """Returns the seconds for one training image."""
    import torch

    warmup_count = _WARMUP_STEP_COUNTS.get(hardware.device, _GPU_WARMUP_STEP_COUNT)
    times: dict[int, float] = {}

    def record_time(progress: "StepProgress") -> None:
        step_count = progress.step - warmup_count
        if step_count >= 0 and step_count & (step_count - 1) == 0:  # a power of two, since synchronizing slows a GPU
            torch.get_device_module(hardware.device).synchronize()
            times[step_count] = time.perf_counter()
            if step_count > 1 and (
                times[step_count] - times[0] > _MEASURED_SECONDS or 2 * step_count > _MAX_STEP_COUNT
            ):
                raise _MeasurementFinished

    recipe = replace(family.recipe, epochs=1, min_steps=_MAX_STEP_COUNT, low_resolution=0, patience=0, keep_best=False)
    request = FitRequest(dataset, ~dataset.is_val, dataset.is_val, hardware, 0, on_step=record_time)
    with convert_memory_errors(), contextlib.suppress(_MeasurementFinished):
        replace(family, recipe=recipe).fit(request)
    step_count, batch_size = max(times), min(recipe.batch_size, int(request.is_train.sum()))
    return float((times[step_count] - times[0]) / (step_count * batch_size))


def measure_embedding(backbone: Backbone, dataset: Dataset, hardware: Hardware) -> float:
    """Returns the seconds for one image."""
    embed, images = backbone.get_embedder(hardware), np.asarray(dataset.images[:BACKBONE_BATCH_SIZE])
    embed(images)
    start_time, image_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < _MEASURED_SECONDS:
        image_count += len(embed(images))
    return (time.perf_counter() - start_time) / image_count
