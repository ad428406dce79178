"""Trains and logs one model, as `cnn`, `mlp`, `probe`, `distill` and `baseline --model` do."""

from collections.abc import Sequence
from dataclasses import replace

from digitlab.config.base_options import RecipeOptions, SingleModelOptions, TimeLimitOptions
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.cross_validation import fit_on_folds
from digitlab.experiments.evaluation import evaluate_model
from digitlab.experiments.network_allocation import describe_plan, describe_saturation, plan_networks, schedule_task
from digitlab.experiments.run_logging import log_model, log_reports, print_run_summary
from digitlab.experiments.task import Task
from digitlab.experiments.time_budget import TimeBudget, describe_workload


def train_single_model(options: SingleModelOptions, session: Session, family_name: str) -> Result:
    session.dataset.validate_folds(options.folds)
    task = Task.from_recipe(
        session, family_name, options.recipe, options.resolve_recipe(), options.seed, folds=options.folds
    )
    return train_task_within_limit(options, session, task, is_scalable=family_name == "cnn")


def train_task_within_limit(
    options: RecipeOptions, session: Session, task: Task, is_scalable: bool, messages: Sequence[str] = ()
) -> Result:
    """`is_scalable` is whether a time limit may replace the default architecture."""
    if not (isinstance(options, TimeLimitOptions) and options.minutes):
        return train_task(options, session, task, messages=messages)
    budget = TimeBudget(options, session)
    task, plan_messages = _fit_task_to_limit(options, task, budget, is_scalable)
    return train_task(options, session, task, budget, [*messages, *plan_messages])


def train_task(
    options: RecipeOptions, session: Session, task: Task, budget: TimeBudget | None = None, messages: Sequence[str] = ()
) -> Result:
    dataset = session.dataset
    with session.start_run(options, task.name, dataset, task.get_settings()) as run:
        if budget:
            budget.attach(run)
        for message in messages:
            run.log_message(message)
        model = fit_on_folds(session, run, task)
        evaluation = evaluate_model(model, dataset)
        log_model(run, dataset, model, evaluation)
        log_reports(run, dataset, model, evaluation)
    return print_run_summary(run)


def _fit_task_to_limit(
    options: RecipeOptions, task: Task, budget: TimeBudget, is_scalable: bool
) -> tuple[Task, list[str]]:
    workload, has_named_recipe = describe_workload(budget.session.dataset), options.recipe != "default"
    reserved_seconds = workload.logging_seconds
    plan = budget.plan_stage(
        "training",
        reserved_seconds,
        lambda seconds, throughput: plan_networks(
            *(options, [task.family.recipe] * task.folds, seconds, workload, throughput),
            is_scalable=is_scalable,
            has_named_recipe=has_named_recipe,
            count=task.folds,
            is_diverse=False,
        ),
    )
    budget.validate_sufficient(plan.min_seconds + reserved_seconds)
    task = replace(task, family=replace(task.family, recipe=plan.recipes[0]))
    reason = describe_saturation(options, has_named_recipe)
    messages = [*describe_plan(plan), *budget.describe_unused_time(reason, plan.seconds + reserved_seconds)]
    return schedule_task(task, plan, budget.get_deadline(reserved_seconds)), messages
