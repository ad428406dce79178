"""The trial loop. The main process calls Optuna's `ask` and `tell`; workers only train."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

import optuna
import pandas as pd
from optuna.trial import FrozenTrial, TrialState

from digitlab.config.options import Search
from digitlab.console import print_line, show_progress
from digitlab.errors import DigitlabError, TrainingError
from digitlab.evaluation.metrics import LogLoss, Metric
from digitlab.execution.executor import iterate_completed
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import ChildResult, ChildTask, TrialPruned, start_workers, submit_child
from digitlab.experiments.fitting import StepCallback
from digitlab.experiments.task import Task
from digitlab.models.family import SearchSpace
from digitlab.tracking import tags
from digitlab.tracking.records import read_epoch_metrics, read_run
from digitlab.tracking.runs import Run
from digitlab.tuning.spaces import SearchScope
from digitlab.tuning.study import RANDOM_TRIALS, Study, get_direction, get_effective_params

_METRIC_NAMES = "val_accuracy", "val_accuracy_low", "val_accuracy_high", "train_seconds"


def run_trials(session: Session, run: Run, study: Study, scope: SearchScope, options: Search) -> None:
    """Runs the trials of a claimed `study`, and releases it."""
    try:
        _run_trial_loop(session, run, study, scope, options)
    finally:
        study.release()


def _run_trial_loop(session: Session, run: Run, study: Study, scope: SearchScope, options: Search) -> None:
    """Samples a trial only when a worker is free, so that the sampler sees all results available by then."""
    base_task = Task.from_recipe(session, None, scope.base, scope.trial_recipe, options.seed)
    workers = start_workers(session, run, [base_task] * options.trials)
    finished_count = len(study.get_finished_trials())
    print_line(f"Study {study.name}: {finished_count} of {options.trials} trials are finished; working on {workers}")
    deadline = time.monotonic() + 60 * (options.minutes or math.inf)
    trials = study.iterate_trials(options.trials, options.seed, scope.space.first_trial)

    ranges = base_task.family.get_search_space()

    def submit_trials() -> Iterator[tuple[optuna.Trial, Future[ChildResult]]]:
        while time.monotonic() < deadline and (trial := next(trials, None)):
            yield trial, submit_child(workers, run, _build_trial_task(study, scope, ranges, trial, options, session))

    with show_progress("trials", workers.count) as advance:
        advance(len(study.get_finished_trials()), options.trials)
        for trial, future in iterate_completed(workers.count, submit_trials()):
            study.validate_ownership()
            _record_trial_result(run, study, trial, future, options.aim)
            advance(len(study.get_finished_trials()), options.trials)


def _build_trial_task(
    study: Study, scope: SearchScope, ranges: SearchSpace, trial: optuna.Trial, options: Search, session: Session
) -> ChildTask:
    recipe = scope.space.sample_recipe(scope.trial_recipe, trial, ranges)
    task = Task.from_recipe(session, None, scope.base, recipe, options.seed, splits=(options.aim,))
    trial.set_user_attr("recipe", scope.space.sample_recipe(scope.full_recipe, trial, ranges).values())
    # The first trials depend only on the seed, not on timing. Only `val` is scored during training.
    may_prune = trial.number >= RANDOM_TRIALS and options.aim == "val"
    create_callback = (
        partial(_create_pruning_callback, study.get_finished_trials(), study.metric) if may_prune else None
    )
    return ChildTask(
        "trial", f"trial {trial.number}", task, f"{study.uid}/{trial.number}", create_callback=create_callback
    )


def _create_pruning_callback(finished_trials: list[FrozenTrial], metric: Metric) -> StepCallback:
    """Runs Optuna's `MedianPruner` in the worker, on the trials that had finished when this one was sampled.

    A trial must trail in both `metric` and log loss, because a few rows can move a coarse metric past the median.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = {metric.name: _start_pruned_trial(finished_trials, metric)}
    if not isinstance(metric, LogLoss):
        loss_trials = [
            optuna.trial.create_trial(value=0, intermediate_values=dict(trial.user_attrs["epoch_log_losses"]))
            for trial in finished_trials
            if trial.state == TrialState.COMPLETE
        ]
        trials[LogLoss.name] = _start_pruned_trial(loss_trials, LogLoss())

    def prune_trial(step: int, step_count: int, metrics: dict[str, float] | None) -> None:
        # Early epochs mostly rank learning rates, and predict the final loss poorly.
        if metrics and step_count / 2 <= step < step_count:
            for name, trial in trials.items():
                trial.report(metrics[f"val_{name}"], int(metrics["epoch"]))
            if all(trial.should_prune() for trial in trials.values()):
                raise TrialPruned(
                    f"after epoch {metrics['epoch']:.0f}, because its best val_{metric.name} so far was worse than "
                    "the median of the earlier complete trials at that epoch"
                )

    return prune_trial


def _start_pruned_trial(finished_trials: list[FrozenTrial], metric: Metric) -> optuna.Trial:
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4)
    snapshot = optuna.create_study(pruner=pruner, direction=get_direction(metric))
    snapshot.add_trials(finished_trials)
    return snapshot.ask()


def _record_trial_result(parent: Run, study: Study, trial: optuna.Trial, future: Future[ChildResult], aim: str) -> None:
    try:
        run = read_run(study.store, future.result().run_id)
    except TrainingError as error:
        trial.set_user_attr("error", str(error))
        study.optuna.tell(trial, state=TrialState.FAIL)
        parent.log_message(f"  trial {trial.number} failed: {error}")
        return
    epoch_metrics = read_epoch_metrics(study.store, run.id)
    reported_epochs = study.optuna.get_trials(False)[trial.number].intermediate_values
    metric = study.metric
    for epoch, score in zip(epoch_metrics["epoch"], epoch_metrics[f"val_{metric.name}"], strict=True):
        if epoch not in reported_epochs:
            trial.report(score, epoch)
    trial.set_user_attr("run_id", run.id)
    if tags.PRUNED in run.tags:
        study.optuna.tell(trial, state=TrialState.PRUNED)
        print_line(f"  trial {trial.number} was pruned after epoch {len(epoch_metrics)}")
        return
    trial.set_user_attr("scores", {name: run.metrics[name] for name in _METRIC_NAMES})
    if not isinstance(metric, LogLoss):
        trial.set_user_attr("log_loss", run.metrics[f"{aim}_log_loss"])
        losses = zip(epoch_metrics["epoch"].tolist(), epoch_metrics["val_log_loss"].tolist(), strict=True)
        trial.set_user_attr("epoch_log_losses", list(losses))
    score = run.metrics[f"{aim}_{metric.name}"]
    study.optuna.tell(trial, score)
    print_line(f"  trial {trial.number}: {aim}_{metric.name} {score:.4f}")


def build_trial_table(study: Study, aim: str) -> pd.DataFrame:
    """The best trial is first, and those without a final score are last."""
    finished_trials = study.get_finished_trials()
    if not finished_trials:
        raise DigitlabError("the time limit expired before any trial started; increase --minutes")
    objective_name = f"{aim}_{study.metric.name}"
    incomplete_trials = [trial for trial in finished_trials if trial.state != TrialState.COMPLETE]
    rows = [
        {
            "trial": trial.number,
            "state": trial.state.name.lower(),
            f"{aim}_log_loss": trial.user_attrs.get("log_loss", math.nan),
            objective_name: trial.value if trial.state == TrialState.COMPLETE else math.nan,  # may be the log loss
            **dict.fromkeys(_METRIC_NAMES, math.nan) | trial.user_attrs.get("scores", {}),
            **get_effective_params(trial),
            "run_id": trial.user_attrs.get("run_id"),
        }
        for trial in [*study.get_best_trials(), *incomplete_trials]
    ]
    return pd.DataFrame(rows)
