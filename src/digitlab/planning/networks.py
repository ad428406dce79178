"""Divides a time among networks: their number, their size and their training length."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.planning.cost import (
    TRAINING_TO_FORWARD_RATIO,
    compute_resizing_factor,
    count_image_flops,
    count_training_images,
    count_tta_views,
)
from digitlab.planning.scaling import choose_member_count, get_flops_range, scale_recipe
from digitlab.planning.workload import Workload

_FORWARD_COST = 1 / TRAINING_TO_FORWARD_RATIO
_ADAPTATION_PASSES = 17  # over the unlabeled images: 14 of training batches, and 7 forward passes
_MIN_ADAPTATION_FRACTION = 0.6  # of its time; a deadline shortens the training, but not the third that is scoring
_RELABELING_COST = 0.3  # of semi-supervised training, for each training image
_RESIZING_EFFICIENCY = 0.85  # time saved per FLOP saved, since augmentation and the optimizer cost the same
_MAX_ADAPTED_ROWS = 20_000
_SIZING_ROUNDS = 3  # each measures at most one architecture; the length of the last is then adjusted
_MIN_STEP_COUNT = 20
_MAX_LENGTH_FACTOR = 20  # an architecture of fixed size gains little from training longer than this times its recipe
_SATURATION_FRACTION = 0.9
_MEMBER_LOGGING_FRACTION = 0.3  # of `logging_seconds`; a member has no reports
_WORKER_STARTUP_SECONDS = 7


@dataclass(frozen=True)
class Throughput:
    """A machine's measured speed."""

    # The seconds for one training image of a recipe, while the given number of networks train concurrently.
    get_image_seconds: Callable[[NetworkRecipe, int], float]
    worker_count: int  # the most networks that can train concurrently
    is_gpu: bool = False


@dataclass(frozen=True)
class NetworkPlan:
    recipes: list[NetworkRecipe]
    seconds: float  # the estimated wall time for all, with scoring and any adaptation
    min_seconds: float  # if they were shortened to the least useful length
    adaptation_seconds: float
    finishing_seconds: float  # to score and log one network
    concurrency: int
    is_saturated: bool  # more time would not improve these networks


def plan_scaled_networks(
    seconds: float, workload: Workload, throughput: Throughput, count: int | None = None, is_diverse: bool = True
) -> NetworkPlan:
    """Chooses the architectures and, unless `count` is given, their number. May exceed too small a `seconds`."""
    dataset_terms = workload.profile, workload.shape, workload.row_count, workload.class_count
    min_flops, max_flops = get_flops_range(*dataset_terms)

    def resize(total_flops: float, count: int, index: int) -> tuple[NetworkRecipe, float, float]:
        """Returns one network's recipe, the images that its time affords, and the total FLOPs at that throughput."""
        flops = min(max(total_flops / count, min_flops), max_flops)
        recipe = scale_recipe(*dataset_terms, flops, index, throughput.is_gpu)
        # A GPU step has a fixed cost, and pseudo-labels need batch norm statistics of the full resolution.
        if throughput.is_gpu or workload.has_unlabeled_rows:
            recipe = replace(recipe, low_resolution=0)
        concurrency = min(count, throughput.worker_count)
        network_seconds = _divide_seconds(seconds, count, concurrency, workload)
        image_count = _count_affordable_images(recipe, network_seconds, workload, throughput, concurrency)
        image_flops = count_image_flops(recipe, workload.shape, workload.class_count)
        return recipe, image_count, max(total_flops / 4, count * image_count * image_flops)

    # Larger networks use the hardware better, so the budget in FLOPs and the networks that it buys are found together.
    total_flops, network_count = min_flops, 1
    for _ in range(_SIZING_ROUNDS):
        *_, total_flops = resize(total_flops, network_count, 0)
        network_count = count or choose_member_count(
            *dataset_terms, total_flops, throughput.worker_count, throughput.is_gpu
        )
    recipes = []
    for index in range(network_count if is_diverse else 1):
        recipe, image_count, _ = resize(total_flops, network_count, index)
        min_length = _count_min_images(recipe, workload)
        max_length = max_flops / count_image_flops(recipe, workload.shape, workload.class_count)
        recipes.append(_set_length(recipe, min(max(image_count, min_length), max_length), workload.row_count))
    return summarize_plan(recipes if is_diverse else recipes * network_count, seconds, workload, throughput)


def plan_training_lengths(
    seconds: float,
    workload: Workload,
    throughput: Throughput,
    recipes: Sequence[NetworkRecipe],
    can_lengthen: bool = True,
) -> NetworkPlan:
    """Keeps the architectures of `recipes`, and changes only how long each trains."""
    concurrency = min(len(recipes), throughput.worker_count)
    network_seconds = _divide_seconds(seconds, len(recipes), concurrency, workload)

    def fit_length(recipe: NetworkRecipe) -> NetworkRecipe:
        max_count = count_training_images(recipe, workload.row_count) * (_MAX_LENGTH_FACTOR if can_lengthen else 1)
        image_count = _count_affordable_images(recipe, network_seconds, workload, throughput, concurrency)
        image_count = min(max(image_count, _count_min_images(recipe, workload)), max_count)
        return _set_length(recipe, image_count, workload.row_count)

    return summarize_plan([fit_length(recipe) for recipe in recipes], seconds, workload, throughput)


def summarize_plan(
    recipes: Sequence[NetworkRecipe], available_seconds: float, workload: Workload, throughput: Throughput
) -> NetworkPlan:
    """Estimates the time of `recipes`, if each worker takes the next one whenever it is free."""
    concurrency = min(len(recipes), throughput.worker_count)
    startup_seconds, logging_seconds = _estimate_overheads(concurrency, workload)
    worker_seconds, shortest_seconds = [startup_seconds] * concurrency, startup_seconds
    adaptation_seconds = finishing_seconds = 0.0
    for recipe in recipes:
        image_seconds = throughput.get_image_seconds(recipe, concurrency)
        factor, fixed_count = _describe_costs(recipe, workload, throughput.is_gpu)
        fixed_seconds = fixed_count * image_seconds + logging_seconds
        training_seconds = factor * count_training_images(recipe, workload.row_count) * image_seconds
        worker_seconds[worker_seconds.index(min(worker_seconds))] += training_seconds + fixed_seconds
        shortest_seconds += (_count_min_images(recipe, workload) * factor * image_seconds + fixed_seconds) / concurrency
        member_adaptation_seconds = _count_adaptation_images(recipe, workload, throughput.is_gpu) * image_seconds
        adaptation_seconds += member_adaptation_seconds / concurrency
        finishing_seconds = max(finishing_seconds, fixed_seconds - member_adaptation_seconds)
    seconds = max(worker_seconds)
    is_saturated = seconds < _SATURATION_FRACTION * available_seconds
    return NetworkPlan(
        list(recipes), seconds, shortest_seconds, adaptation_seconds, finishing_seconds, concurrency, is_saturated
    )


def estimate_remaining_seconds(plan: NetworkPlan, training_seconds: Sequence[float]) -> float:
    """Corrects the plan by the `training_seconds` of its finished networks. Workers finish theirs in rounds."""
    round_count = math.ceil(len(plan.recipes) / plan.concurrency)
    round_seconds = statistics.fmean(training_seconds) + plan.finishing_seconds
    slowdown = round_count * round_seconds / (plan.seconds - plan.adaptation_seconds)
    remaining_round_count = round_count - math.ceil(len(training_seconds) / plan.concurrency)
    return remaining_round_count * round_seconds + slowdown * plan.adaptation_seconds


def estimate_min_adaptation_seconds(
    recipes: Sequence[NetworkRecipe], workload: Workload, throughput: Throughput
) -> float:
    """Less than a plan reserves, because members that end at their deadline leave no time for blending."""
    full_seconds = summarize_plan(recipes, 0, workload, throughput).adaptation_seconds
    return _MIN_ADAPTATION_FRACTION * full_seconds + workload.logging_seconds


def _estimate_overheads(concurrency: int, workload: Workload) -> tuple[float, float]:
    """The seconds to start the workers, and to log each network."""
    return _WORKER_STARTUP_SECONDS * (concurrency > 1), _MEMBER_LOGGING_FRACTION * workload.logging_seconds


def _divide_seconds(seconds: float, count: int, concurrency: int, workload: Workload) -> float:
    startup_seconds, logging_seconds = _estimate_overheads(concurrency, workload)
    return (seconds - startup_seconds) / math.ceil(count / concurrency) - logging_seconds


def _count_min_images(recipe: NetworkRecipe, workload: Workload) -> int:
    return _MIN_STEP_COUNT * min(recipe.batch_size, workload.row_count)


def _count_affordable_images(
    recipe: NetworkRecipe, seconds: float, workload: Workload, throughput: Throughput, concurrency: int
) -> float:
    factor, fixed_count = _describe_costs(recipe, workload, throughput.is_gpu)
    return (seconds / throughput.get_image_seconds(recipe, concurrency) - fixed_count) / factor


def _describe_costs(recipe: NetworkRecipe, workload: Workload, is_gpu: bool) -> tuple[float, float]:
    """In units of one training image: its cost with its share of validation passes, and the cost after training."""
    images_per_epoch = count_training_images(recipe, workload.row_count) / max(1, recipe.epochs)
    recalibration_count = _FORWARD_COST * recipe.settle_steps * recipe.batch_size
    fixed_count = _count_scoring_images(recipe, workload, is_gpu) + _count_adaptation_images(recipe, workload, is_gpu)
    saving = _RESIZING_EFFICIENCY * (1 - compute_resizing_factor(recipe, workload.shape, workload.class_count))
    factor = 1 - saving + _FORWARD_COST * workload.val_row_count / images_per_epoch
    return factor + _RELABELING_COST * workload.has_unlabeled_rows, fixed_count + recalibration_count


def _count_scoring_images(recipe: NetworkRecipe, workload: Workload, is_gpu: bool) -> float:
    # Both exceed `_FORWARD_COST`, because scoring uses neither half precision nor Winograd convolution.
    view_cost = 1.5 if is_gpu else 0.5
    return view_cost * count_tta_views(recipe) * (workload.val_row_count + workload.scored_row_count)


def _count_adaptation_images(recipe: NetworkRecipe, workload: Workload, is_gpu: bool) -> float:
    if not workload.adapted_row_count:
        return 0
    training_count = _ADAPTATION_PASSES * min(workload.adapted_row_count, _MAX_ADAPTED_ROWS)
    return training_count + 2 * workload.val_row_count + _count_scoring_images(recipe, workload, is_gpu)


def _set_length(recipe: NetworkRecipe, image_count: float, row_count: int) -> NetworkRecipe:
    """Scales the training to about `image_count` images. With hard-example sampling, that is not linear in epochs."""
    for _ in range(4):
        factor = image_count / count_training_images(recipe, row_count)
        if abs(factor - 1) < 0.02:
            break
        epochs = max(0.001, float(f"{recipe.epochs * factor:.3g}"))
        recipe = replace(recipe, epochs=epochs, min_steps=min(10**7, round(recipe.min_steps * factor)))
    return recipe
