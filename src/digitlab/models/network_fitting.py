"""`fit_network`: initializes a network, optionally from warm-start weights, and trains it."""

from collections.abc import Callable

import numpy as np

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.image_view import Images
from digitlab.models.checkpoint import Checkpoint, NetworkBuilder, initialize_network, load_checkpoint
from digitlab.training.introspection import find_head
from digitlab.training.process_state import set_seed_and_threads
from digitlab.training.tensors import to_tensor
from digitlab.training.train_step import TrainStep
from digitlab.training.trainer import LoopOptions, StepProgress, TrainingResult, run_epochs


def fit_network(
    recipe: NetworkRecipe,
    train: tuple[Images, np.ndarray],
    validation: tuple[Images, np.ndarray],
    class_count: int,
    hardware: Hardware,
    seed: int,
    on_step: Callable[[StepProgress], None] = lambda progress: None,
    balance: bool = False,
    builder: NetworkBuilder | None = None,
    checkpoint: Checkpoint | None = None,
    loop_options: LoopOptions | None = None,
    early_stopping: tuple[Images, np.ndarray] | None = None,
    create_step: Callable[..., TrainStep] = TrainStep,
) -> TrainingResult:
    """Trains on (uint8 images, class indices). `validation` is only scored, so it remains valid for model selection.

    `patience`, `keep_best` and the plateau schedule monitor `early_stopping` or, without it, the training loss.
    """
    with set_seed_and_threads(hardware, seed):
        network = initialize_network(recipe, train[0], class_count, builder)
        if checkpoint:
            load_checkpoint(network, checkpoint, find_head(network, to_tensor(train[0][:2])))
        train_step = create_step(network, recipe, *train, hardware, balance)
        return run_epochs(train_step, validation, on_step, early_stopping, loop_options)
