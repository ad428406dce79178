"""The `probe` job: fits a linear head on a pretrained backbone's embeddings, and optionally fine-tunes both."""

from dataclasses import replace

from digitlab.config.options import Probe
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.probe_screening import describe_candidate, measure_unit_seconds
from digitlab.experiments.single_model import train_task
from digitlab.experiments.task import Task
from digitlab.experiments.time_budget import TimeBudget, describe_workload
from digitlab.models.backbone import resolve_backbone_name
from digitlab.planning.probes import PRESET_BUDGETS, RESOLUTIONS, choose_resolution, estimate_probe_cost

_LIMITED_RESOLUTIONS = 56, 84  # only a time limit justifies these


def run(options: Probe, session: Session, deadline: float | None = None) -> Result:
    session.dataset.validate_folds(1)
    recipe, budget = options.resolve_recipe(), None
    messages: list[str] = []
    recipe = replace(recipe, backbone=resolve_backbone_name(recipe.backbone))
    if options.minutes:
        budget = TimeBudget(options, session)
        recipe, deadline, messages = _fit_recipe_to_limit(recipe, budget)
    elif not recipe.resolution:
        is_gpu = session.executors.network_hardware.device != "cpu"
        candidates = [describe_candidate(recipe.backbone, resolution) for resolution in RESOLUTIONS]
        image_count = 0 if is_gpu else describe_workload(session.dataset).image_count
        recipe = replace(recipe, resolution=choose_resolution(candidates, PRESET_BUDGETS["quick"], image_count))
    task = Task.from_recipe(session, "probe", options.recipe, recipe, options.seed, deadline=deadline)
    return train_task(options, session, task, budget, messages)


def _fit_recipe_to_limit(recipe: ProbeRecipe, budget: TimeBudget) -> tuple[ProbeRecipe, float | None, list[str]]:
    """Chooses the resolution, unless it is set. Fine-tuning is shortened by the deadline."""
    workload = describe_workload(budget.session.dataset)
    resolutions = (recipe.resolution,) if recipe.resolution else (*_LIMITED_RESOLUTIONS, *RESOLUTIONS)
    candidates = [describe_candidate(recipe.backbone, resolution) for resolution in resolutions]
    unit_seconds = measure_unit_seconds(budget, budget.session, describe_candidate(recipe.backbone))
    reserved_seconds = 1.5 * workload.logging_seconds
    budget.validate_sufficient(reserved_seconds + unit_seconds * candidates[0].image_cost * workload.image_count)
    image_count = estimate_probe_cost(recipe.epochs, workload)
    resolution = choose_resolution(
        candidates, budget.allocate_seconds("training", reserved_seconds) / unit_seconds, image_count
    )
    image_seconds = unit_seconds * candidates[resolutions.index(resolution)].image_cost
    reason = "one probe needs no more; 'pipeline --minutes' also tries other backbones and fine-tuning"
    messages = budget.describe_unused_time(reason, reserved_seconds + image_seconds * image_count)
    scoring_seconds = image_seconds * (workload.image_count - workload.row_count)
    return replace(recipe, resolution=resolution), budget.get_deadline(reserved_seconds + scoring_seconds), messages
