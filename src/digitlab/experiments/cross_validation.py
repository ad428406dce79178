"""Fits a job's model: in process with a single validation split, or by k-fold cross-validation in child runs."""

from dataclasses import replace

import numpy as np
import pandas as pd

from digitlab.config.recipes import format_recipe_yaml
from digitlab.console import print_line, show_progress
from digitlab.evaluation.scores import get_scored_splits
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import ChildTask, format_run_list, start_workers, train_children
from digitlab.experiments.run_logging import fit_and_log
from digitlab.experiments.task import Task
from digitlab.experiments.trained_model import TrainedModel, combine_models, predict_splits, read_trained_model
from digitlab.reports.training import Curves, report_curves, report_folds
from digitlab.tracking.records import RunRecord, read_epoch_metrics, read_step_metrics
from digitlab.tracking.runs import Run


def fit_on_folds(session: Session, run: Run, task: Task) -> TrainedModel:
    return _fit_in_process(session, run, task) if task.folds == 1 else _cross_validate(session, run, task)


def _fit_in_process(session: Session, run: Run, task: Task) -> TrainedModel:
    hardware = start_workers(session, run, [task]).hardware
    print_line(f"Training {task.name} on {hardware}")
    with show_progress(task.family.name) as advance:

        def report_progress(step: int, step_count: int, metrics: dict[str, float] | None) -> None:
            advance(step, step_count)
            if metrics:
                print_line(
                    "  epoch {epoch}: train_loss {train_loss:.4f}, val_accuracy {val_accuracy:.4f}".format(**metrics)
                    + (f", {metrics['pseudo_labels']:,} pseudo-labels" if "pseudo_labels" in metrics else "")
                )

        return fit_and_log(run, session.dataset, task, hardware, report_progress)


def _cross_validate(session: Session, run: Run, task: Task) -> TrainedModel:
    """Returns the mean of the fold models, with out-of-fold validation probabilities."""
    dataset = session.dataset
    children = [
        ChildTask("fold", f"fold {fold + 1} of {task.folds}", replace(task, fold=fold)) for fold in range(task.folds)
    ]
    fold_runs = train_children(session, run, children)
    members = [read_trained_model(run.store, fold, dataset) for fold in fold_runs]
    out_of_fold = np.empty((len(dataset.labels), len(dataset.classes)), np.float32)
    for member in members:
        out_of_fold[member.is_val] = member.val
    _report_cross_validation(run, task, fold_runs, dataset.metric_name)
    weights = np.full(task.folds, 1 / task.folds)
    model = combine_models(task.family.name, members, weights, np.ones(len(out_of_fold), bool), out_of_fold)
    if dataset.is_shipped_val.any():  # a predefined validation split is in no fold, so the combined model scores it
        model.val[dataset.is_val] = predict_splits(model.components, dataset, ["val"], dataset.is_val)["val"]
    return model


def _report_cross_validation(run: Run, task: Task, fold_runs: list[RunRecord], metric_name: str) -> None:
    table = pd.DataFrame([fold.metrics for fold in fold_runs])
    names = dict.fromkeys(["accuracy", "log_loss", metric_name])
    metric_names = list(table.filter([f"{split}_{name}" for split in get_scored_splits(table) for name in names]))
    run.description_paragraphs.append(format_run_list(fold_runs))
    for name in metric_names:
        run.metrics |= {f"folds/{name}_mean": table[name].mean(), f"folds/{name}_std": table[name].std()}
    run.metrics |= {name: table[name].mean() for name in ("steps", "passes") if name in table}
    print_line(f"  val_accuracy over folds: {table['val_accuracy'].mean():.4f} +/- {table['val_accuracy'].std():.4f}")
    report_directory = run.artifacts / "reports"
    report_folds(
        report_directory, table[metric_names].assign(fold=table.index + 1, run_id=[fold.id for fold in fold_runs])
    )
    if task.family.uses_torch:
        curves = [
            Curves(read_epoch_metrics(run.store, fold.id), read_step_metrics(run.store, fold.id)) for fold in fold_runs
        ]
        report_curves(report_directory / "curves.png", curves)
    (run.artifacts / "recipe.yaml").write_text(format_recipe_yaml(task.family.recipe))
