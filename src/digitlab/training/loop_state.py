"""`LoopState`: the training loop's position in its schedule, and its early-stopping counters."""

import bisect
import itertools
import math
from dataclasses import dataclass, field

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.training.schedule import compute_augmentation_scale, compute_lr_multiplier


@dataclass
class LoopState:
    """Every field is a JSON value, so that a resume checkpoint can store it."""

    steps_per_epoch: list[int]
    step_limit: int | None = None  # set once a deadline has shortened the schedule
    step: int = 0
    epoch_step: int = 0
    # Progress rises linearly from the anchor to 1 at `step_count`, so it stays continuous when `step_count` changes.
    anchor_step: int = 0
    anchor_progress: float = 0.0
    progress_per_step: float = 0.0
    learning_rate: float = 0.0  # of the last step
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: float = -math.inf
    best_epoch: int = 0
    plateau_count: int = 0
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def step_count(self) -> int:
        planned_count = sum(self.steps_per_epoch)
        return planned_count if self.step_limit is None else min(planned_count, self.step_limit)

    def get_remaining_epoch_steps(self) -> list[int]:
        """The planned steps that remain in the current epoch and in each later one, regardless of `step_limit`."""
        return [self.steps_per_epoch[self.epoch] - self.epoch_step, *self.steps_per_epoch[self.epoch + 1 :]]

    def get_progress(self, step: int) -> float:
        """The fraction of the schedule that is done in the middle of `step`."""
        return self.anchor_progress + (step - self.anchor_step + 0.5) * self.progress_per_step

    def move_anchor(self) -> None:
        """Spreads the remaining progress over the remaining steps."""
        self.anchor_progress += (self.step - self.anchor_step) * self.progress_per_step
        self.anchor_step = self.step
        self.progress_per_step = (1 - self.anchor_progress) / (self.step_count - self.step)

    def compute_multipliers(self, recipe: NetworkRecipe) -> tuple[list[float], list[float]]:
        """The LR multiplier and the augmentation scale of each remaining step of the current epoch."""
        end_step = min(self.step + self.get_remaining_epoch_steps()[0], self.step_count)
        progress_values = [self.get_progress(step) for step in range(self.step, end_step)]
        epochs = [self.epoch] * len(progress_values)
        if self.step_limit is not None:  # a step schedule still passes through all of its decays
            epoch_ends = list(itertools.accumulate(self.steps_per_epoch))
            epochs = [bisect.bisect(epoch_ends, progress * epoch_ends[-1]) for progress in progress_values]
        lr_multipliers = [
            compute_lr_multiplier(recipe, progress, epoch, self.plateau_count)
            for progress, epoch in zip(progress_values, epochs, strict=True)
        ]
        return lr_multipliers, [compute_augmentation_scale(recipe, progress) for progress in progress_values]
