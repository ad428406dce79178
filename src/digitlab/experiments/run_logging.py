"""Logs a trained model to its run: model files, predictions, metrics and reports."""

from collections.abc import Mapping
from functools import partial

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import format_recipe_yaml
from digitlab.console import print_line
from digitlab.data.dataset import Dataset
from digitlab.evaluation.metrics import LogLoss, get_metric
from digitlab.evaluation.scores import get_scored_splits
from digitlab.execution.provenance import log_sources
from digitlab.execution.result import Result
from digitlab.experiments.error_heat_maps import log_training_heat_maps
from digitlab.experiments.evaluation import (
    ADAPTED_WARNING,
    EvaluationResult,
    build_held_out_predictions,
    find_warnings,
    format_scores,
    format_split_scores,
    get_adaptation_metrics,
    select_model_metrics,
)
from digitlab.experiments.evaluation_tables import log_evaluation_tables
from digitlab.experiments.fitting import StepCallback, fit_task
from digitlab.experiments.inference_cost import measure_inference_cost
from digitlab.experiments.model_packaging import save_model
from digitlab.experiments.task import Task
from digitlab.experiments.trained_model import TrainedModel
from digitlab.reports.background import draw_in_background
from digitlab.reports.model import report_label_issues, report_split
from digitlab.reports.out_of_fold import save_out_of_fold
from digitlab.reports.style import save_table
from digitlab.reports.training import report_curves
from digitlab.tracking import tags
from digitlab.tracking.markdown import escape_markdown, format_bullets, format_run_link
from digitlab.tracking.predictions import save_predictions
from digitlab.tracking.records import RunRecord
from digitlab.tracking.runs import Run


def fit_and_log(
    run: Run, dataset: Dataset, task: Task, hardware: Hardware, callback: StepCallback | None
) -> TrainedModel:
    """Calls `fit_task`, and logs the recipe, the metrics of each epoch, and the `FitResult`."""
    (run.artifacts / "recipe.yaml").write_text(format_recipe_yaml(task.family.recipe))
    log_sources(run, task.family.get_sources())
    excluded = ("epoch", "val_") if task.on_all_rows else ("epoch",)  # a refit has trained on its validation rows

    def log_epoch(step: int, step_count: int, metrics: dict[str, float] | None) -> None:
        if metrics:
            run.log_epoch_metrics(
                int(metrics["epoch"]), {key: metrics[key] for key in metrics if not key.startswith(excluded)}
            )
        if callback:
            callback(step, step_count, metrics)

    model, result = fit_task(dataset, task, hardware, log_epoch, run.exit_stack)
    run.log_step_metrics(result.step_metrics)
    run.tags |= result.tags
    run.metrics |= result.metrics
    for name, table in result.tables.items():
        save_table(run.artifacts / "reports" / name, table)
    return model


def log_model(run: Run, dataset: Dataset, model: TrainedModel, evaluation: EvaluationResult) -> None:
    run.tags |= {tags.FAMILY: model.family, tags.EVIDENCE: "inherited" if model.is_refit else "measured"}
    run.metrics |= {
        "train_seconds": model.seconds,
        "temperature": evaluation.temperature,
        **evaluation.compute_metrics(),
    }
    hashes = model.training_hashes
    for name, split in dataset.evaluation_splits.items():
        run.metrics |= get_adaptation_metrics(name, split, hashes.adapted, hashes.unlabeled)
    adapted_splits = [name for name in dataset.evaluation_splits if f"{name}_adapted" in run.metrics]
    if adapted_splits or len(hashes.adapted):  # also inherited, through --init or from a member or teacher
        run.tags.setdefault(tags.ADAPTED_TO, adapted_splits[0] if adapted_splits else "other images")
    run.tags[tags.METRIC] = dataset.metric_name
    if notices := dict.fromkeys(component.pretrained for component in model.components if component.pretrained):
        run.tags[tags.PRETRAINED] = "; ".join(notices)
        run.description_paragraphs.append(escape_markdown(f"It uses pretrained weights: {run.tags[tags.PRETRAINED]}."))
    run.description_headline = escape_markdown(format_scores(run.metrics, dataset.metric_name))
    if "steps" in run.metrics:  # `min_steps`, early stopping and deadlines make these differ from `epochs`
        steps, passes = run.metrics["steps"], run.metrics["passes"]
        subject = "A fold's network" if len(model.components) > 1 else "The network"
        run.description_paragraphs.append(f"{subject} trained for {steps:,.0f} steps, or {passes:.1f} passes.")
    offsets, val_offsets = None, None
    if evaluation.offsets:
        offsets, val_offsets = evaluation.offsets.values, evaluation.offsets.cross_fitted
    save_predictions(run, dataset, model.is_val, model.val, model.evaluation_splits, val_offsets)
    save_model(run, dataset, model.components, evaluation.temperature, model.training_hashes, model.members, offsets)
    if run.job not in tags.CHILD_JOBS:
        save_out_of_fold(
            run.artifacts / "predictions" / "oof.csv", build_held_out_predictions(model, dataset, evaluation)
        )
        run.metrics |= measure_inference_cost(run.model_directory)
        if (metric := get_metric(dataset)).fits_offsets:
            run.description_paragraphs.append(
                f"The model has decision offsets for {metric}."
                if evaluation.offsets
                else f"The model has no decision offsets, because they did not improve the cross-fitted {metric}."
            )


def log_reports(run: Run, dataset: Dataset, model: TrainedModel, evaluation: EvaluationResult) -> None:
    report_directory = run.artifacts / "reports"
    drawings = [
        partial(report_split, report_directory, predictions, evaluation.temperature)
        for predictions in evaluation.splits
    ]
    with draw_in_background(drawings):
        report_label_issues(report_directory, build_held_out_predictions(model, dataset, evaluation))
        log_training_heat_maps(run, dataset, model, evaluation.splits)
        for predictions in evaluation.splits:
            log_evaluation_tables(run, predictions)
        if model.curves is not None:
            report_curves(report_directory / "curves.png", [model.curves])
        warnings = find_warnings(evaluation, dataset, model.components)
    warnings += [
        f"{split}: {ADAPTED_WARNING}" for split in dataset.evaluation_splits if f"{split}_adapted" in run.metrics
    ]
    if model.is_refit:
        warnings.append("val: the model was refitted on all rows, so these scores are inherited from before the refit")
    log_warnings(run, warnings)


def log_warnings(run: Run, warnings: list[str]) -> None:
    if warnings:
        run.tags[tags.WARNINGS] = "\n".join(warnings)
        run.description_paragraphs.insert(0, format_bullets(map(escape_markdown, warnings)))


def copy_best_metrics(parent: Run, best_run: RunRecord, reason: str, metric_name: str = LogLoss.name) -> None:
    """Copies the metrics of `best_run` to `parent`, so that the parent's row in the runs table shows them."""
    parent.metrics |= select_model_metrics(best_run.metrics)
    scores = escape_markdown(format_scores(best_run.metrics, metric_name))
    parent.description_headline = f"{scores}, from {format_run_link(best_run)}, which {reason}."


def print_run_summary(run: Run) -> Result:
    """Prints a finished run's scores, warnings and model URI."""
    metric_name = run.tags.get(tags.METRIC, LogLoss.name)
    print_line(f"{run.name}: {format_scores(run.metrics, metric_name)}")
    for split in get_scored_splits(run.metrics):
        print_line(f"  {format_split_scores(run.metrics, split, metric_name)}")
    print_warnings(run.tags)
    print_weights_notice(run.tags)
    print_line(f"  run {run.id}, model {run.model_uri}" if run.model_uri else f"  run {run.id}")
    return Result.from_run(run.store, run.id)


def print_weights_notice(run_tags: Mapping[str, str]) -> None:
    if tags.PRETRAINED in run_tags:
        print_line(f"  Pretrained weights: {run_tags[tags.PRETRAINED]}")


def print_warnings(run_tags: Mapping[str, str]) -> None:
    for warning in run_tags.get(tags.WARNINGS, "").splitlines():
        print_line(f"  {warning}")
