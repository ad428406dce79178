"""The cost of a recipe: forward FLOPs per image, steps per epoch, and training images."""

import math

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.planning.architecture import ResolvedLayer, choose_low_resolution_shape, resolve_layers

TRAINING_TO_FORWARD_RATIO = 3  # the backward pass computes two gradients, each at the cost of a forward pass

# Hard-example sampling overfits label noise if an epoch has few rows besides the misclassified ones. So an epoch keeps
# at least `_ROWS_KEPT_PER_ERROR` times the error rate, up to `_MAX_REQUIRED_FRACTION` of the rows.
_ROWS_KEPT_PER_ERROR = 2
_MAX_REQUIRED_FRACTION = 0.4


def plan_epochs(recipe: NetworkRecipe, row_count: int, error_rate: float = 0.0) -> list[int]:
    """The number of steps in each epoch. Drops the last incomplete batch, because batch norm needs more than one row.

    `error_rate` is the training error of the first epoch, once it is known.
    """

    def compute_epoch_fractions(kept_fraction: float) -> list[float]:
        return [
            min(1, recipe.epochs - epoch) * (kept_fraction if epoch else 1) for epoch in range(math.ceil(recipe.epochs))
        ]

    # `min_steps` lengthens the epochs and does not add any, because each epoch ends with a validation pass.
    full_epoch_steps = max(
        1, row_count // recipe.batch_size, recipe.min_steps / sum(compute_epoch_fractions(1 - recipe.focus))
    )
    required_fraction = min(_ROWS_KEPT_PER_ERROR * error_rate, _MAX_REQUIRED_FRACTION)
    return [
        math.ceil(fraction * full_epoch_steps)
        for fraction in compute_epoch_fractions(max(1 - recipe.focus, required_fraction))
    ]


def count_training_images(recipe: NetworkRecipe, row_count: int) -> int:
    """Exact, unless training stops early, or `focus` is over 0.6 and the data is hard."""
    return sum(plan_epochs(recipe, row_count)) * min(recipe.batch_size, row_count)


def count_forward_flops(recipe: NetworkRecipe, shape: Shape, class_count: int) -> float:
    """For one view of one image through `recipe.layers`. Counts two FLOPs per multiply-add, as PyTorch does."""
    return 2.0 * sum(map(_count_multiply_adds, resolve_layers(recipe, shape, class_count)))


def compute_resizing_factor(recipe: NetworkRecipe, shape: Shape, class_count: int) -> float:
    """The FLOPs of a training with its progressive resizing, as a fraction of those without it."""
    if not recipe.low_resolution:
        return 1.0
    low_flops = count_forward_flops(recipe, choose_low_resolution_shape(recipe, shape), class_count)
    return 1 - recipe.low_resolution * (1 - low_flops / count_forward_flops(recipe, shape, class_count))


def count_tta_views(recipe: NetworkRecipe) -> int:
    """The forward passes that the exported model runs for each image."""
    transform_count = max(1, recipe.tta + (3 if recipe.tta_shift else 0))
    return transform_count * (2 if recipe.flip and recipe.augment else 1)


def count_image_flops(recipe: NetworkRecipe, shape: Shape, class_count: int) -> float:
    """The mean for one training image. Excludes augmentation, normalization, the optimizer and validation."""
    forward_flops = count_forward_flops(recipe, shape, class_count)
    return TRAINING_TO_FORWARD_RATIO * forward_flops * compute_resizing_factor(recipe, shape, class_count)


def count_training_flops(recipe: NetworkRecipe, shape: Shape, row_count: int, class_count: int) -> float:
    return count_image_flops(recipe, shape, class_count) * count_training_images(recipe, row_count)


def _count_multiply_adds(resolved: ResolvedLayer) -> int:
    layer, input_shape, output_count = resolved.layer, resolved.input_shape, math.prod(resolved.output_shape)
    match layer.kind:
        case "convolution":
            return output_count * input_shape.channels * layer.kernel**2
        case "whitening":
            return output_count * input_shape.channels * 2**2
        case "residual":
            return output_count * input_shape.channels * 3**2 * layer.depth
        case "dense":
            return output_count * math.prod(input_shape)
    return 0
