"""The `ensemble` job: trains members or reads finished runs, blends them, and registers the result."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.options import Ensemble
from digitlab.config.recipes import MEMBER_RECIPES, apply_overrides
from digitlab.console import print_line
from digitlab.ensembling.blending import blend_runs, refit_blend, report_blend
from digitlab.errors import DigitlabError
from digitlab.execution.result import Result
from digitlab.execution.run_names import build_ensemble_name
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import ChildTask, train_children
from digitlab.experiments.evaluation import evaluate_model
from digitlab.experiments.network_allocation import describe_plan, describe_saturation, plan_networks, schedule_task
from digitlab.experiments.run_logging import log_model, log_reports, print_run_summary
from digitlab.experiments.task import Task
from digitlab.experiments.time_budget import TimeBudget, describe_workload
from digitlab.planning.networks import NetworkPlan
from digitlab.planning.workload import Workload
from digitlab.registry.lineage import register_run
from digitlab.tracking import tags
from digitlab.tracking.models import MemberIds, get_model_uri, read_manifest
from digitlab.tracking.records import RunRecord, read_run
from digitlab.tracking.registry import resolve_run_id

_UNREFITTED_FRACTION = 0.45  # of the time; a refit trains on a ninth more rows
_MAX_TAGGED_RUN_COUNT = 100  # MLflow truncates a long tag, so only the model's manifest has the full list


@dataclass(frozen=True)
class PipelineContext:
    """What the pipeline adds to an ensemble."""

    get_extra_candidates: Callable[[], list[RunRecord]] = list  # for the blend; called once the members are trained
    on_member: Callable[[RunRecord], None] | None = None
    plan: NetworkPlan | None = None
    end_time: float | None = None  # by which the plan's members must be logged


def run(options: Ensemble, session: Session, context: PipelineContext | None = None) -> Result:
    dataset, store = session.dataset, session.store
    dataset.validate_folds(1)
    session.find_registered_model()  # fails before training if the data matches two registered models
    existing_ids = dict.fromkeys(resolve_run_id(store, reference) for reference in options.runs)
    existing_members = [read_run(store, run_id) for run_id in existing_ids]
    if existing_members:
        manifests = [read_manifest(get_model_uri(member)) for member in existing_members]
        shape = max((manifest.shape for manifest in manifests), key=lambda shape: shape.height * shape.width)
        is_balanced = all(manifest.is_balanced for manifest in manifests) if options.balance is None else None
        session = session.with_training_data(shape, is_balanced=is_balanced)
        dataset = session.dataset
    budget, context = None, context or PipelineContext()
    messages: list[str] = []
    if options.minutes:
        budget = TimeBudget(options, session)
        context, messages = _plan_time_limit(options, budget)
    children = [] if existing_members else _build_member_tasks(options, session, context)
    member_count = len(existing_members) + len(children)
    name = f"ensemble of {member_count}, refitted" if options.refit else f"ensemble of {member_count}"
    resolved_settings = {"members": member_count, "recipe": tuple(child.task.recipe_name for child in children)}

    with session.start_run(options, name, dataset, resolved_settings) as run:
        if budget:
            budget.attach(run)
        for message in messages:
            run.log_message(message)
        members = existing_members or train_children(session, run, children, context.on_member)
        blend = blend_runs(session, [*members, *context.get_extra_candidates()], options.method, options.top_k)
        if options.refit:
            blend = refit_blend(session, run, blend)
        table = report_blend(run, blend)
        member_ids, trained_ids = (
            [member.id for member in runs] for runs in (blend.selected_members, blend.members[: len(children)])
        )
        run.rename(build_ensemble_name(options, blend.selected_members, trained_ids))
        trained = replace(blend.trained, members=MemberIds(member_ids, trained_ids))
        for key, run_ids in ((tags.MEMBERS, member_ids), (tags.TRAINED, trained_ids)):
            if 0 < len(run_ids) <= _MAX_TAGGED_RUN_COUNT:
                run.tags[key] = ",".join(run_ids)
        if options.study:
            run.tags[tags.STUDY] = options.study
        evaluation = evaluate_model(trained, dataset)
        log_model(run, dataset, trained, evaluation)
        log_reports(run, dataset, trained, evaluation)
        run.upload()
        version = register_run(store, read_run(store, run.id), options.name)
    result = print_run_summary(run)
    print_line(f"  registered as {version.uri}")
    return replace(result, table=table)


def plan_members(options: Ensemble, budget: TimeBudget, seconds: float, workload: Workload) -> NetworkPlan:
    throughput = budget.get_throughput()
    count = options.member_count
    if not (options.members or options.recipe):  # networks of a fixed size gain more from training than from numbers
        count = min(count, max(2, throughput.worker_count))
    recipes = itertools.islice(itertools.cycle(_get_member_recipes(options, budget.session)), count)
    return plan_networks(
        *(options, [recipe for _, recipe in recipes], seconds, workload, throughput),
        is_scalable=not options.study,
        has_named_recipe=bool(options.recipe),
        count=options.members,
    )


def _plan_time_limit(options: Ensemble, budget: TimeBudget) -> tuple[PipelineContext, list[str]]:
    if options.runs:
        raise DigitlabError("minutes: cannot be combined with runs, whose refits keep their training length")
    workload = describe_workload(budget.session.dataset)
    fraction, reserved_seconds = _UNREFITTED_FRACTION if options.refit else 1, 1.5 * workload.logging_seconds
    plan = budget.plan_stage(
        "training", reserved_seconds, lambda seconds, _: plan_members(options, budget, fraction * seconds, workload)
    )
    budget.validate_sufficient(plan.min_seconds / fraction + reserved_seconds)
    reason = describe_saturation(options, bool(options.recipe))
    messages = [*describe_plan(plan), *budget.describe_unused_time(reason, plan.seconds / fraction + reserved_seconds)]
    end_time = budget.get_deadline(reserved_seconds + plan.seconds * (1 / fraction - 1))
    return PipelineContext(plan=plan, end_time=end_time), messages


def _build_member_tasks(options: Ensemble, session: Session, context: PipelineContext) -> list[ChildTask]:
    plan, named_recipes = context.plan, itertools.cycle(_get_member_recipes(options, session))
    children = []
    for index, (name, recipe) in enumerate(
        itertools.islice(named_recipes, len(plan.recipes) if plan else options.member_count)
    ):
        if plan and plan.recipes[index] != recipe:
            name, recipe = name if options.recipe or options.study else "scaled", plan.recipes[index]
        task = Task.from_recipe(session, None, name, recipe, options.seed + index)
        task = schedule_task(task, plan, context.end_time) if plan else task
        children.append(ChildTask("member", f"member {index + 1}, {Path(name).name}", task))
    return children


def _get_member_recipes(options: Ensemble, session: Session) -> list[tuple[str, NetworkRecipe]]:
    """Returns the named recipes, then a study's best trials for the remaining members (at least one)."""
    names = options.recipe or (() if options.study else MEMBER_RECIPES[options.profile.kind])
    recipes = [(name, options.get_recipe(name)) for name in names]
    if options.study:
        from digitlab.tuning.study import Study, get_trial_recipe

        study = Study(session.store, options.study, create=False)
        study.validate_data(session.dataset)
        recipes = recipes[: options.member_count - 1]
        trials = study.get_best_trials()[: options.member_count - len(recipes)]
        recipes += [
            (
                f"trial {trial.number}",
                apply_overrides(get_trial_recipe(trial), {**options.overrides, **options.origin.fixed}),
            )
            for trial in trials
        ]
    return recipes
