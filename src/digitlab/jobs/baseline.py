"""The `baseline` job: tunes and fits KNN, an SVM, a random forest, or all three."""

from dataclasses import replace

import pandas as pd

from digitlab.config.baseline_recipe import BASELINES
from digitlab.config.options import Baseline
from digitlab.evaluation.metrics import get_metric
from digitlab.execution.result import Result
from digitlab.execution.run_names import build_run_name, format_recipe_name
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import ChildTask, format_run_list, train_children
from digitlab.experiments.run_logging import copy_best_metrics
from digitlab.experiments.single_model import train_single_model
from digitlab.experiments.task import Task
from digitlab.reports.style import save_table
from digitlab.tracking import tags
from digitlab.tracking.records import read_run


def run(options: Baseline, session: Session) -> Result:
    return (
        _fit_all_baselines(options, session)
        if options.model == "all"
        else train_single_model(options, session, options.model)
    )


def build_baseline_tasks(options: Baseline, session: Session) -> list[ChildTask]:
    recipe = options.resolve_recipe()
    tasks = [Task.from_recipe(session, model, options.recipe, recipe, options.seed) for model in BASELINES]
    return [ChildTask("baseline", build_run_name(task.name, options), task) for task in tasks]


def _fit_all_baselines(options: Baseline, session: Session) -> Result:
    """Fits each model in a child run, and returns the model and metrics of the best."""
    session.dataset.validate_folds(options.folds)
    recipe = options.resolve_recipe()
    run_name = f"baselines {format_recipe_name(options.recipe, recipe.values())}"
    with session.start_run(options, run_name, session.dataset, recipe.values()) as parent:
        if options.folds > 1:  # the workers parallelize each model's folds instead
            results = [train_single_model(replace(options, model=model), session, model) for model in BASELINES]
            runs = [read_run(session.store, result.run_id) for result in results]
        else:
            runs = train_children(session, parent, build_baseline_tasks(options, session))
        rows = [{"model": model, **run.metrics, "run_id": run.id} for model, run in zip(BASELINES, runs, strict=True)]
        table = pd.DataFrame(rows)
        save_table(parent.artifacts / "baselines.csv", table)
        metric = get_metric(session.dataset)
        best_run = min(runs, key=lambda run: metric.get_sort_key(run.metrics))
        copy_best_metrics(parent, best_run, f"has the best validation {metric}", metric.name)
        parent.tags[tags.MEMBERS] = ",".join(run.id for run in runs)
        parent.description_paragraphs.append(format_run_list(runs))
    return Result.from_run(session.store, parent.id, model_uri=best_run.model_uri, table=table)
