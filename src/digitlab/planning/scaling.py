"""Compute scaling: the architecture, training length and augmentation that a budget of FLOPs buys."""

import bisect
import functools
import math
from dataclasses import replace

from digitlab.config.image_profile import ImageProfile
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import apply_profile
from digitlab.data.shape import Shape
from digitlab.planning.cost import (
    TRAINING_TO_FORWARD_RATIO,
    compute_resizing_factor,
    count_forward_flops,
    count_training_images,
)
from digitlab.planning.scaling_tables import SCALING_TABLES

# Budgets are rounded down to this grid, whose spacing exceeds the error from whole steps. That keeps cost monotonic.
_BUDGETS_PER_DOUBLING = 16
_REFERENCE_ROW_COUNT = 50_000
# By ensemble member: moves the thresholds of the sizes, so that members differ in width and length at equal cost.
_THRESHOLD_MULTIPLIERS = 1, 0.7, 1.4, 1, 0.85

_MIN_IMAGE_COUNT = 8000
_MIN_IMAGES_PER_CLASS = 100
_MAX_PASSES = 100  # of the largest architecture

# The least number of training images for each batch size. A GPU step has a fixed cost, so it needs larger batches.
_CPU_BATCH_SIZES = {0: 32, 4000: 64, 8000: 128, 22_000: 256, 800_000: 512}
_GPU_BATCH_SIZES = _CPU_BATCH_SIZES | {100_000: 512, 400_000: 1024, 800_000: 1024}
_MAX_BATCH_PIXELS = 2**24

# Each epoch ends with a validation pass, so epochs beyond the first few are lengthened to keep these limits.
_MAX_SHORT_EPOCHS, _MIN_EPOCH_STEPS, _MAX_EPOCHS = 10, 40, 200
_EPOCH_VALUES = [float(f"{digits}e{exponent}") for exponent in range(-8, 1) for digits in range(100, 1000)]

_MAX_MEMBER_COUNT = 16
_MEMBER_COUNT_EXPONENT = 0.4
_MAX_SEQUENTIAL_COUNT = 6  # n members have 1 - 1/n of the gain from averaging, and n times the inference cost
_CORE_COUNT_EXPONENT = 0.4  # more cores favor more members, because one training uses many threads inefficiently
_MIN_MEMBER_BUDGET_RATIO = 10  # to the minimum budget; undertrained networks gain little from averaging


def scale_recipe(
    profile: ImageProfile,
    shape: Shape,
    row_count: int,
    class_count: int,
    flops: float,
    member_index: int = 0,
    is_gpu: bool = False,
) -> NetworkRecipe:
    """Returns the recipe for one network, adjusted to `profile`.

    From the minimum of `get_flops_range` upward, its `count_training_flops` is 92% to 100% of `flops`.
    """
    budget = 2 ** (math.floor(math.log2(max(1, flops)) * _BUDGETS_PER_DOUBLING) / _BUDGETS_PER_DOUBLING)
    recipe, image_count = _choose_architecture(profile, shape, row_count, class_count, budget, member_index)
    for min_passes, settings in SCALING_TABLES[profile.kind].settings_by_passes.items():
        if image_count >= min_passes * row_count:
            recipe = replace(recipe, **settings)
    image_count /= compute_resizing_factor(recipe, shape, class_count)
    # Objects that all face one way count as flip-sensitive, though a flip may keep their class. The blend decides.
    if profile.kind == "objects" and member_index % 4 >= 2:
        recipe = replace(recipe, flip=True)
    batch_size = _choose_batch_size(shape, row_count, image_count, is_gpu)
    step_count = max(1, image_count / batch_size)
    # Fits the tuned rates of `sprint`, `default`, `photo`, `deep-photo` and airbench94 within 20%.
    lr_multiplier = min(2.5, (batch_size / 256 * 1000 / step_count) ** 0.25)
    recipe = replace(
        recipe,
        batch_size=batch_size,
        learning_rate=float(f"{recipe.learning_rate * lr_multiplier:.2g}"),
        muon_rate=float(f"{recipe.muon_rate * lr_multiplier:.2g}"),
        settle_steps=min(recipe.settle_steps, int(step_count / 12)) if recipe.augment else 0,
        tta_shift=recipe.tta_shift * math.ceil(profile.side_length / 72),
    )
    return _set_training_length(recipe, row_count, image_count)


def get_flops_range(profile: ImageProfile, shape: Shape, row_count: int, class_count: int) -> tuple[float, float]:
    """Returns the least budget that gives a usable model, and the budget beyond which one network gains nothing."""
    smallest, *_, largest = (flops for _, flops in _build_architectures(profile, shape, class_count, 0))
    min_flops = smallest * max(_MIN_IMAGE_COUNT, _MIN_IMAGES_PER_CLASS * class_count)
    return min_flops, max(_MIN_MEMBER_BUDGET_RATIO * min_flops, largest * _MAX_PASSES * row_count)


def choose_member_count(
    profile: ImageProfile,
    shape: Shape,
    row_count: int,
    class_count: int,
    total_flops: float,
    parallel_count: int,
    is_gpu: bool = False,
) -> int:
    """Returns how many networks share `total_flops` equally: a divisor or a multiple of `parallel_count`.

    The count is bounded, so a member's budget may exceed the maximum of `get_flops_range`.
    """
    min_flops, max_flops = get_flops_range(profile, shape, row_count, class_count)
    break_even_flops = SCALING_TABLES[profile.kind].ensemble_fraction * max_flops
    # The maximum is proportional to the rows, but a network needs many steps to fit even a few rows.
    break_even_flops *= max(1, _REFERENCE_ROW_COUNT / row_count) ** (1 / 3)
    ideal_count = max(1, math.sqrt(2) * (total_flops / break_even_flops) ** _MEMBER_COUNT_EXPONENT)
    ideal_count = min(ideal_count, _MAX_SEQUENTIAL_COUNT)
    # A training can use several cores, but only one GPU.
    ideal_count = max(ideal_count, parallel_count) if is_gpu else ideal_count * parallel_count**_CORE_COUNT_EXPONENT
    ideal_count = max(ideal_count, total_flops / max_flops)
    max_count = min(max(_MAX_MEMBER_COUNT, parallel_count), total_flops / (_MIN_MEMBER_BUDGET_RATIO * min_flops))
    counts = [
        count for count in range(1, int(max_count) + 1) if parallel_count % count == 0 or count % parallel_count == 0
    ]
    return min(counts, key=lambda count: abs(math.log(count / ideal_count)), default=1)


@functools.cache
def _build_architectures(
    profile: ImageProfile, shape: Shape, class_count: int, member_index: int
) -> tuple[tuple[NetworkRecipe, float], ...]:
    """Returns the member's recipe at each size, with its training FLOPs per full-size image."""
    table = SCALING_TABLES[profile.kind]
    base = table.base_recipes[member_index % len(table.base_recipes)]
    architectures = []
    for size in table.sizes:
        layers = size.layer_variants[member_index % len(size.layer_variants)]
        recipe = apply_profile(replace(base, layers=layers, width=size.width, **size.settings), profile)
        architectures.append((recipe, TRAINING_TO_FORWARD_RATIO * count_forward_flops(recipe, shape, class_count)))
    return tuple(architectures)


def _choose_architecture(
    profile: ImageProfile, shape: Shape, row_count: int, class_count: int, budget: float, member_index: int
) -> tuple[NetworkRecipe, float]:
    """Returns the most expensive size for which `budget` buys enough training images, and their number."""
    # Repeated rows teach less than new ones, so a small dataset moves to a larger size after fewer images.
    multiplier = min(1.5, max(0.25, math.sqrt(row_count / _REFERENCE_ROW_COUNT)))
    multiplier *= _THRESHOLD_MULTIPLIERS[member_index % len(_THRESHOLD_MULTIPLIERS)]
    architectures = _build_architectures(profile, shape, class_count, member_index)
    candidates = [
        (recipe, budget / flops_per_image)
        for (recipe, flops_per_image), size in zip(architectures, SCALING_TABLES[profile.kind].sizes, strict=True)
        if budget / flops_per_image >= multiplier * size.min_image_count
    ]
    return min(candidates, key=lambda candidate: candidate[1])


def _choose_batch_size(shape: Shape, row_count: int, image_count: float, is_gpu: bool) -> int:
    batch_sizes = _GPU_BATCH_SIZES if is_gpu else _CPU_BATCH_SIZES
    batch_size = max(size for min_image_count, size in batch_sizes.items() if image_count >= min_image_count)
    limit = min(batch_size, row_count, _MAX_BATCH_PIXELS / (shape.height * shape.width))
    return max(2, 1 << int(math.log2(max(1, limit))))


def _set_training_length(recipe: NetworkRecipe, row_count: int, image_count: float) -> NetworkRecipe:
    """Returns the longest training of at most `image_count` images, or else one step."""

    def count_images(epochs: float, min_steps: int = 0) -> int:
        return count_training_images(replace(recipe, epochs=epochs, min_steps=min_steps), row_count)

    step_count = int(image_count / recipe.batch_size)
    long_epoch_count = min(_MAX_EPOCHS, max(1, step_count // _MIN_EPOCH_STEPS))
    if count_images(max(_MAX_SHORT_EPOCHS, long_epoch_count)) >= image_count:
        index = bisect.bisect_right(_EPOCH_VALUES, image_count, lo=1, key=count_images)
        return replace(recipe, epochs=_EPOCH_VALUES[index - 1], min_steps=0)
    count_long_epoch_images = functools.partial(count_images, long_epoch_count)
    min_steps = bisect.bisect_right(range(step_count + 1), image_count, lo=1, key=count_long_epoch_images) - 1
    return replace(recipe, epochs=long_epoch_count, min_steps=min_steps)
