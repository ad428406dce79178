"""Training schedules: steps per epoch, learning rate and augmentation scale."""

import math

from digitlab.config.network_recipe import NetworkRecipe


def compute_lr_multiplier(recipe: NetworkRecipe, progress: float, epoch: int, plateau_count: int) -> float:
    """The fraction of the peak learning rate at `progress`, which runs from 0 to 1 over the training."""
    if progress < recipe.warmup:
        return progress / recipe.warmup
    remaining = (1 - progress) / (1 - recipe.warmup)
    match recipe.schedule:
        case "linear":
            return remaining
        case "cosine":
            return (1 - math.cos(math.pi * remaining)) / 2
        case "step" | "plateau":
            decay_count = plateau_count if recipe.schedule == "plateau" else epoch // recipe.decay_epochs
            return max(recipe.decay_factor**decay_count, recipe.min_rate / recipe.learning_rate)
    return 1.0


def compute_augmentation_scale(recipe: NetworkRecipe, progress: float) -> float:
    return min(1, (1 - progress) / recipe.fade) if recipe.fade else 1
