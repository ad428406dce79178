"""Knowledge distillation (Hinton et al., 2015) from a teacher's precomputed probabilities."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.image_view import Images
from digitlab.training.train_step import TrainStep

TEMPERATURE = 3.0
TEACHER_WEIGHT = 0.5  # the rest of the loss is the cross-entropy with the labels
_MIN_PROBABILITY = 1e-8  # a forest's or a KNN's probability can be 0


class DistillationStep(TrainStep):
    """`teacher_probabilities` has a row for each image. They are those of the unaugmented images."""

    def __init__(
        self,
        network: nn.Module,
        recipe: NetworkRecipe,
        images: Images,
        labels: np.ndarray,
        hardware: Hardware,
        balance: bool = False,
        *,
        teacher_probabilities: np.ndarray,
    ) -> None:
        super().__init__(network, recipe, images, labels, hardware, balance)
        teacher_logits = torch.tensor(teacher_probabilities, dtype=torch.float32).clamp(min=_MIN_PROBABILITY).log()
        self.teacher_log_probabilities = (teacher_logits / TEMPERATURE).log_softmax(1).to(hardware.device)

    def _compute_loss(self, logits: torch.Tensor, labels: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        student_logits = logits if self.logit_adjustment is None else logits - self.logit_adjustment
        divergence = functional.kl_div(
            (student_logits / TEMPERATURE).log_softmax(1),
            self.teacher_log_probabilities.index_select(0, rows),
            reduction="batchmean",
            log_target=True,
        )
        # The squared temperature keeps the two gradients on one scale.
        return super()._compute_loss(logits, labels, rows).lerp(TEMPERATURE**2 * divergence, TEACHER_WEIGHT)
