"""Fits a job's networks to a time: plans their recipes from measured throughput, and gives their tasks a deadline."""

from collections.abc import Sequence
from dataclasses import replace

from digitlab.config.base_options import JobOptions
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import apply_overrides
from digitlab.console import format_duration
from digitlab.experiments.task import Task
from digitlab.planning.networks import NetworkPlan, Throughput, plan_scaled_networks, plan_training_lengths
from digitlab.planning.workload import Workload

_ARCHITECTURE_SETTINGS = {"layers", "width"}
_LENGTH_SETTINGS = {"epochs", "min_steps"}


def plan_networks(
    options: JobOptions,
    recipes: Sequence[NetworkRecipe],
    seconds: float,
    workload: Workload,
    throughput: Throughput,
    *,
    is_scalable: bool,
    has_named_recipe: bool,
    count: int | None,
    is_diverse: bool = True,
) -> NetworkPlan:
    """`recipes` are those that the job would train without a limit. Whatever the user set in them is kept.

    is_scalable: Whether the job's default networks are convolutional, so that a budget may replace them.
    count: The number of networks, or None to choose it.
    """
    has_fixed_length = has_named_recipe or bool(_LENGTH_SETTINGS & set(options.overrides))
    has_fixed_architecture = bool(options.origin.fixed or _ARCHITECTURE_SETTINGS & set(options.overrides))
    if has_fixed_length or has_fixed_architecture or not is_scalable:
        return plan_training_lengths(seconds, workload, throughput, recipes, can_lengthen=not has_fixed_length)
    plan = plan_scaled_networks(seconds, workload, throughput, count, is_diverse)
    overridden = [apply_overrides(recipe, options.overrides) for recipe in plan.recipes]
    if overridden == plan.recipes:
        return plan
    return plan_training_lengths(seconds, workload, throughput, overridden, can_lengthen=not plan.is_saturated)


def schedule_task(task: Task, plan: NetworkPlan, end_time: float | None) -> Task:
    """`end_time` is when all the plan's networks must be scored and logged."""
    deadline = end_time and end_time - plan.adaptation_seconds - plan.finishing_seconds
    return replace(task, deadline=deadline, concurrency=plan.concurrency)


def describe_plan(plan: NetworkPlan) -> list[str]:
    lines = [f"Planned {len(plan.recipes)} network(s), to take about {format_duration(plan.seconds)}"]
    for recipe in dict.fromkeys(plan.recipes):
        architecture = recipe.made_by or f"{recipe.layers}, at width {recipe.width:g}"
        length = f"{recipe.epochs:g} epochs" + (f" and at least {recipe.min_steps:,} steps" if recipe.min_steps else "")
        lines.append(f"  {architecture}: {length}, batch size {recipe.batch_size}")
    return lines


def describe_saturation(options: JobOptions, has_named_recipe: bool) -> str:
    """Why a plan does not use all of its time."""
    if has_named_recipe or _LENGTH_SETTINGS & set(options.overrides):
        return "the recipe or --epochs sets the training length"
    return "longer training would not help on this data"
