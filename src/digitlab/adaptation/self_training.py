"""Self-training: computes ensemble pseudo-labels for a split, then fine-tunes each network on them."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.image_view import Images, select_images
from digitlab.training.device_images import create_device_images
from digitlab.training.process_state import set_seed_and_threads
from digitlab.training.pseudo_labels import MAX_IMAGES, predict_with_embeddings, refine_pseudo_labels
from digitlab.training.train_step import TrainStep
from digitlab.training.trainer import LoopOptions, StepProgress, TrainingResult, run_epochs

STUDENT_WEIGHT = 0.5  # of a student's own predictions in its pseudo-labels; the teachers' part prevents drift
MIN_LABELED_ROWS = 2000  # fewer rows would be overfitted, and the others forgotten
EPOCHS = 6  # pseudo-labels are recomputed before each epoch
PASSES = 7.0  # over the unlabeled images; twice as many correct no more errors
MIN_STEPS = 48  # enough to warm up the optimizers' moving averages
LR_MULTIPLIER = 0.15  # of the recipe's peak learning rates, which would cause catastrophic forgetting
FADE = 0.5  # augmentation fades out, because the same images are predicted afterward without it
WARMUP = 0.05  # the optimizer state starts at zero
RECALIBRATION_STEPS = 16  # batches oversample uncertain images, which biases batch norm's statistics


@dataclass(frozen=True)
class Teacher:
    network: nn.Module
    recipe: NetworkRecipe
    weight: float = 1.0


@dataclass(frozen=True)
class PseudoLabels:
    """The teacher ensemble's predictions for a split."""

    rows: np.ndarray  # the indices in the split of the images to train on
    probabilities: np.ndarray  # one row for each of `rows`
    class_prior: np.ndarray  # without this constraint, self-training drifts
    is_shifted: bool  # if false, label propagation is skipped: in distribution, the network is more accurate


def compute_pseudo_labels(
    teachers: Sequence[Teacher],
    images: np.ndarray,
    is_shifted: bool,
    class_prior: np.ndarray | None,
    hardware: Hardware,
    seed: int,
) -> PseudoLabels:
    """`class_prior` is the split's known prior. If it is None, the predicted class frequencies are used."""
    with set_seed_and_threads(hardware, seed):
        rows = torch.randperm(len(images))[:MAX_IMAGES].sort().values.numpy()
        pixels = create_device_images(select_images([images], rows), hardware.device)
        weighted, embeddings = [], []
        for teacher in teachers:
            network = copy.deepcopy(teacher.network).to(hardware.device)
            teacher_probabilities, embedding = predict_with_embeddings(network, teacher.recipe, pixels, hardware)
            weighted.append(teacher_probabilities * teacher.weight)
            embeddings.append(embedding * math.sqrt(teacher.weight))
        blended = functional.normalize(torch.stack(weighted).sum(0), p=1)
        if is_shifted:
            known_prior = None if class_prior is None else torch.tensor(class_prior).to(blended)
            blended = refine_pseudo_labels(blended, torch.cat(embeddings, 1), known_prior)
    probabilities = blended.cpu().numpy()
    if class_prior is None:
        class_prior = np.bincount(probabilities.argmax(1), minlength=blended.shape[1]) / len(rows)
    return PseudoLabels(rows, probabilities, class_prior, is_shifted)


def adapt_network(
    network: nn.Module,
    recipe: NetworkRecipe,
    train: tuple[Images, np.ndarray],
    validation: tuple[Images, np.ndarray],
    images: np.ndarray,
    pseudo_labels: PseudoLabels,
    hardware: Hardware,
    seed: int,
    on_step: Callable[[StepProgress], None] = lambda progress: None,
    passes: float = PASSES,
    balance: bool = False,
    loop_options: LoopOptions | None = None,
) -> TrainingResult:
    """Fine-tunes a copy of `network` for about `passes` passes over `images`. `validation` is only scored."""
    with set_seed_and_threads(hardware, seed):
        # At least as many labeled rows as unlabeled ones, with repetition if necessary.
        labeled_count = max(len(pseudo_labels.rows), min(MIN_LABELED_ROWS, len(train[1])))
        rows = np.resize(torch.randperm(len(train[1])).numpy(), labeled_count)
        labeled = select_images([train[0]], rows), train[1][rows]
        fine_tuning_recipe = _build_fine_tuning_recipe(recipe, len(pseudo_labels.rows), passes)
        train_step = SelfTrainingStep(
            copy.deepcopy(network).train(),
            fine_tuning_recipe,
            labeled,
            select_images([images], pseudo_labels.rows),
            pseudo_labels,
            hardware,
            balance,
        )
        return run_epochs(train_step, validation, on_step, options=loop_options)


class SelfTrainingStep(TrainStep):
    """A `TrainStep` whose first rows are unlabeled, and get new pseudo-labels before each epoch."""

    def __init__(
        self,
        network: nn.Module,
        recipe: NetworkRecipe,
        labeled: tuple[Images, np.ndarray],
        unlabeled: Images,
        pseudo_labels: PseudoLabels,
        hardware: Hardware,
        balance: bool = False,
    ) -> None:
        images = select_images([unlabeled, labeled[0]])
        labels = np.concatenate([pseudo_labels.probabilities.argmax(1), labeled[1]])
        super().__init__(network, recipe, images, labels, hardware, balance)
        self.probabilities = torch.tensor(pseudo_labels.probabilities, device=hardware.device)
        self.class_prior = torch.tensor(pseudo_labels.class_prior).to(self.probabilities)
        self.is_shifted = pseudo_labels.is_shifted

    def sample_batches(self, step_count: int, full_epoch_steps: int) -> torch.Tensor:
        """Samples labeled rows uniformly, and unlabeled rows in proportion to their uncertainty."""
        uncertainty = self._update_pseudo_labels()
        weights = torch.ones(len(self.labels), device=uncertainty.device)
        weights[: len(uncertainty)] = uncertainty / uncertainty.mean()
        if self.sampling_weights is not None:
            weights *= self.sampling_weights
        return weights.multinomial(step_count * self.batch_size, replacement=True).view(step_count, -1)

    def _update_pseudo_labels(self) -> torch.Tensor:
        """Updates the pseudo-labels. Returns 1 minus the network's probability of each."""
        unlabeled_count = len(self.probabilities)
        rows = torch.arange(unlabeled_count, device=self.labels.device)
        probabilities, embeddings = predict_with_embeddings(self.network, self.recipe, self.images, self.hardware, rows)
        self.network.train()
        refined = (
            refine_pseudo_labels(probabilities, embeddings, self.class_prior) if self.is_shifted else probabilities
        )
        labels = self.probabilities.lerp(refined, STUDENT_WEIGHT).argmax(1)
        self.labels[:unlabeled_count] = labels
        return 1 - probabilities.gather(1, labels[:, None]).squeeze(1)


def _build_fine_tuning_recipe(recipe: NetworkRecipe, image_count: int, passes: float) -> NetworkRecipe:
    """Disables early stopping, because the validation set does not measure the gain on the target split."""
    return replace(
        recipe,
        epochs=EPOCHS,
        min_steps=max(MIN_STEPS, round(2 * passes * image_count / recipe.batch_size)),
        focus=0,
        low_resolution=0,
        learning_rate=recipe.learning_rate * LR_MULTIPLIER,
        muon_rate=recipe.muon_rate * LR_MULTIPLIER,
        schedule="linear",
        warmup=WARMUP,
        patience=0,
        keep_best=False,
        fade=FADE,
        settle_steps=RECALIBRATION_STEPS,
    )
