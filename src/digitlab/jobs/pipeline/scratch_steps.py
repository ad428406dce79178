"""The pipeline's models from scratch: baselines, single networks, a search, and the ensemble."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from digitlab.adaptation.eligibility import plan_adaptation
from digitlab.config.efforts import EFFORTS, get_effort_steps
from digitlab.execution.executor import iterate_completed
from digitlab.execution.executors import ExecutorProvider
from digitlab.experiments.child_runs import submit_child
from digitlab.experiments.network_allocation import describe_plan
from digitlab.experiments.run_cache import has_intact_model
from digitlab.experiments.time_budget import describe_workload
from digitlab.jobs import baseline, cnn, ensemble, mlp, search
from digitlab.jobs.pipeline.steps import StepRunner
from digitlab.planning import pipeline as planning
from digitlab.planning.networks import NetworkPlan, estimate_remaining_seconds, summarize_plan
from digitlab.planning.pipeline import PipelinePlan
from digitlab.planning.workload import Workload
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.models import get_model_uri
from digitlab.tracking.records import RunRecord, find_run, read_run
from digitlab.tracking.runs import Run

_REFIT_COST = 2.2  # of the members' training, with their refits


def plan_scratch_steps(steps: StepRunner) -> PipelinePlan:
    """Raises if the time limit is too short for any model."""
    options, budget, workload = steps.options, steps.budget, describe_workload(steps.session.dataset)
    is_gpu = steps.session.executors.network_hardware.device != "cpu"
    if not options.minutes:
        return planning.plan_preset(options.effort, workload, is_gpu)
    final_seconds = planning.estimate_final_seconds(workload)
    smallest_plan = ensemble.plan_members(steps.build_options(ensemble, members=1), budget, 0, workload)
    budget.validate_sufficient(smallest_plan.min_seconds + final_seconds)
    first_seconds = steps.estimate_network_seconds(steps.build_options(cnn, **EFFORTS["quick"]["cnn"]))
    return planning.plan_time_limit(budget.allocate_seconds("start", final_seconds), workload, is_gpu, first_seconds)


def run_scratch_steps(steps: StepRunner, run: Run, plan: PipelinePlan) -> RunRecord:
    """Returns the ensemble, which may draw on every earlier candidate."""
    workload = describe_workload(steps.session.dataset)
    for name, reason in plan.skip_reasons.items():
        run.log_message(f"Skipping {name}, because {reason}")
    steps.plan |= {"steps": plan.steps, "skipped": plan.skip_reasons}
    if not steps.options.minutes and steps.options.effort != "quick":
        steps.expect_seconds(_estimate_preset_seconds(steps, plan, workload))

    wait_for_baselines = None
    if "baseline" in plan.steps and plan.has_background_baselines:
        wait_for_baselines = _start_background_baselines(steps, run, plan.steps["baseline"])
    # Under a time limit, a network comes first, so that there is a submission early.
    for name in ("cnn", "baseline") if steps.options.minutes else ("baseline", "mlp", "cnn"):
        if name == "baseline" and name in plan.steps and not wait_for_baselines:
            table = steps.run_step(baseline, **plan.steps[name]).table  # its child runs are reused
            assert table is not None
            for run_id in table["run_id"]:
                steps.add_candidate(read_run(steps.session.store, run_id))
        elif name != "baseline" and name in plan.steps:
            job = {"mlp": mlp, "cnn": cnn}[name]
            steps.add_candidate(steps.run_cached_step(job, steps.start_step(job, **plan.steps[name])))
    search_values = plan.steps.get("search") or _plan_custom_search(steps, workload)
    study = _run_search(steps, search_values) if search_values else None

    options = steps.start_step(ensemble, **plan.steps.get("ensemble", {}), study=study)
    member_plan, end_time = None, steps.budget.get_deadline(planning.estimate_final_seconds(workload))
    if "ensemble" not in plan.steps:
        options, member_plan = _plan_ensemble(steps, run, options, workload)
    return run_ensemble_step(steps, options, member_plan, end_time, wait_for_baselines)


def run_ensemble_step(
    steps: StepRunner,
    options: Any,
    member_plan: NetworkPlan | None = None,
    end_time: float | None = None,
    wait_for_baselines: Callable[[], None] | None = None,
) -> RunRecord:
    def get_extra_candidates() -> list[RunRecord]:
        if wait_for_baselines:
            wait_for_baselines()
        # Reversed so that the networks come first and win ties in accuracy.
        return [] if options.runs else steps.candidate_runs[::-1]

    training_seconds: list[float] = []

    def record_member(run: RunRecord) -> None:
        steps.interim_submission.offer(run)
        if member_plan:
            training_seconds.append(run.metrics["train_seconds"])
            _expect_ensemble(steps, options, member_plan, estimate_remaining_seconds(member_plan, training_seconds))

    context = ensemble.PipelineContext(get_extra_candidates, record_member, member_plan, end_time)
    recipes = [recipe.values() for recipe in member_plan.recipes] if member_plan else []
    key_terms = [run.id for run in steps.candidate_runs], recipes, wait_for_baselines is not None
    run = steps.run_cached_step(
        ensemble, options, key_terms, run_job=lambda: ensemble.run(options, steps.session, context)
    )
    steps.interim_submission.offer(run)
    return run


def _start_background_baselines(steps: StepRunner, run: Run, values: dict[str, Any]) -> Callable[[], None]:
    """Fits them in workers of their own, on the cores that a GPU's training leaves idle."""
    session, options = steps.session, steps.build_options(baseline, **values)
    provider = ExecutorProvider(replace(options, threads=1), session.dataset, session.store)
    session.add_executors(provider)
    children = baseline.build_baseline_tasks(options, session)
    workers = provider.get_workers(len(children), False, [child.task.family for child in children])
    futures = [submit_child(workers, run, child) for child in children]

    def wait_for_baselines() -> None:
        for _ in iterate_completed(len(futures), enumerate(futures)):
            pass
        for future in futures:
            steps.add_candidate(steps.record_step(future.result().run_id))
        provider.stop()

    return wait_for_baselines


def _plan_custom_search(steps: StepRunner, workload: Workload) -> dict[str, Any]:
    """Returns no options unless a search is worth its time."""
    if not steps.options.network:
        return {}
    trial_seconds = steps.estimate_network_seconds(steps.build_options(cnn, epochs=2, min_steps=120))
    trial_count = planning.plan_trial_count(_allocate_seconds(steps, "search", workload), trial_seconds)
    return {"trials": trial_count} if trial_count else {}


def _run_search(steps: StepRunner, values: dict[str, Any]) -> str | None:
    """Returns the study's name. A study resumes without the step cache."""
    result = steps.run_step(search, **values)
    assert result.table is not None
    trial = find_run(steps.session.store, result.table["run_id"][0])
    if trial and has_intact_model(trial):
        steps.add_candidate(trial)
    return result.study


def _plan_ensemble(steps: StepRunner, run: Run, options: Any, workload: Workload) -> tuple[Any, NetworkPlan]:
    if _expects_adaptation(steps):
        workload = replace(workload, adapted_row_count=len(steps.session.dataset.evaluation_splits["test"].hashes))
    seconds = _allocate_seconds(steps, "ensemble", workload)
    plan = ensemble.plan_members(options, steps.budget, seconds, workload)
    options = replace(options, members=len(plan.recipes), refit=_REFIT_COST * plan.seconds <= seconds)
    for line in describe_plan(plan):
        run.log_message(line)
    steps.plan["ensemble"] = {
        "refit": options.refit,
        "adapted_rows": workload.adapted_row_count,
        "seconds": round(plan.seconds),
        "members": [recipe.values() for recipe in plan.recipes],
    }
    _expect_ensemble(steps, options, plan, plan.seconds)
    return options, plan


def _expect_ensemble(steps: StepRunner, options: Any, plan: NetworkPlan, member_seconds: float) -> None:
    """Updates the ETA. `member_seconds` remain for training the members and adapting them."""
    refit_seconds = (_REFIT_COST - 1) * plan.seconds if options.refit else 0
    final_seconds = planning.estimate_final_seconds(describe_workload(steps.session.dataset))
    steps.expect_seconds(member_seconds + refit_seconds + final_seconds)


def _allocate_seconds(steps: StepRunner, stage: str, workload: Workload) -> float:
    if steps.options.minutes:
        return steps.budget.allocate_seconds(stage, planning.estimate_final_seconds(workload))
    if steps.session.executors.network_hardware.device != "cpu":
        return planning.GPU_PRESET_SECONDS[steps.options.effort]
    return planning.BEST_TO_STANDARD_RATIO * _estimate_member_seconds(steps, workload)


def _expects_adaptation(steps: StepRunner) -> bool:
    """Judged by the first network, so that the members leave time for it."""
    session, mode = steps.session, steps.options.adapt
    networks = [run for run in steps.candidate_runs if run.job == "cnn"]
    if mode == "false" or "test" not in session.dataset.evaluation_splits or not networks:
        return mode == "true"
    plan = plan_adaptation(session.store, LoadedModel(get_model_uri(networks[-1])), session.dataset, "test")
    return not plan.skip_reason and (mode == "true" or plan.shift.is_shifted)


def _estimate_member_seconds(steps: StepRunner, workload: Workload) -> float:
    """For the ensemble of `--effort standard` on a CPU."""
    values = get_effort_steps("standard", workload.profile.kind)["ensemble"]
    recipes = [steps.build_options(ensemble, **values).get_recipe(values["recipe"][0])] * values["members"]
    return summarize_plan(recipes, 0, workload, steps.budget.get_throughput()).seconds


def _estimate_preset_seconds(steps: StepRunner, plan: PipelinePlan, workload: Workload) -> float:
    """Rough, and only for the ETA: the MLP takes about half of the CNN's time, and a trial a quarter."""
    relative_costs = {"cnn": 1, "mlp": 0.5, "search": 0.25 * plan.steps.get("search", {}).get("trials", 0)}
    network_count = sum(cost for name, cost in relative_costs.items() if name in plan.steps)
    seconds = network_count * steps.estimate_network_seconds(steps.build_options(cnn))
    if not plan.has_background_baselines:
        seconds += workload.estimate_baseline_seconds(plan.steps["baseline"].get("max_rows", workload.row_count))
    has_fixed_members = "ensemble" in plan.steps
    seconds += (
        _estimate_member_seconds(steps, workload) if has_fixed_members else _allocate_seconds(steps, "", workload)
    )
    return seconds + planning.estimate_final_seconds(workload)
