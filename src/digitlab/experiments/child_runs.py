"""Trains models in parallel as child runs, and reuses cached runs."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from digitlab.config.hardware import BASELINE_HARDWARE, Hardware
from digitlab.console import print_line, show_progress
from digitlab.data.dataset import Dataset
from digitlab.errors import TrainingError
from digitlab.evaluation.metrics import LogLoss
from digitlab.execution.executor import map_unordered
from digitlab.execution.executors import Workers
from digitlab.execution.provenance import open_job_run
from digitlab.execution.session import Session
from digitlab.experiments.evaluation import evaluate_model, format_scores
from digitlab.experiments.fitting import StepCallback
from digitlab.experiments.run_cache import compute_fingerprint, find_cached_run
from digitlab.experiments.run_logging import fit_and_log, log_model, log_reports, print_warnings
from digitlab.experiments.task import Task
from digitlab.tracking import tags
from digitlab.tracking.connection import silence_mlflow
from digitlab.tracking.markdown import escape_markdown, format_bullets, format_run_link
from digitlab.tracking.records import RunRecord, read_run
from digitlab.tracking.runs import Run
from digitlab.tracking.store import Store

MAX_INLINE_COST = 150_000  # about five seconds of training, the cost of worker startup
_MAX_REUSED_LINKS = 10
_SUMMARIES = {
    "fold": "One fold of a cross-validation. Its parent's model averages all the folds.",
    "member": "One member of an ensemble, whose run lists its weight.",
    "refit": "An ensemble's member, retrained on all rows. Its validation scores are from before the refit.",
    "variant": "One value and seed of an ablation.",
    "trial": "One trial of a search, trained with the search's epochs and min_steps instead of the recipe's.",
    "baseline": "A classical model, tuned by a grid search on its training rows.",
}


class TrialPruned(TrainingError):  # noqa: N818 - control flow, not an error
    """Raised by a step callback to stop a trial early. The message says when and why."""


@dataclass(frozen=True)
class ChildTask:
    role: str
    name: str
    task: Task
    scope: str = ""  # an additional part of the run cache's fingerprint
    refit_of: str | None = None  # the ID of the run that this one refits on all rows
    inherited_val: tuple[np.ndarray, np.ndarray] | None = None  # that run's `is_val` and `val`
    create_callback: Callable[[], StepCallback] | None = None


@dataclass(frozen=True)
class ChildResult:
    run_id: str
    was_reused: bool


def train_children(
    session: Session, parent: Run, children: Sequence[ChildTask], on_finish: Callable[[RunRecord], None] | None = None
) -> list[RunRecord]:
    """Returns the runs in the order of `children`. The first failure propagates; finished runs stay cached."""
    workers = start_workers(session, parent, [child.task for child in children])
    print_line(f"Training {len(children)} {children[0].role} run(s) on {workers}")
    calls = [
        (parent.store, parent.id, child, workers.hardware) for child in _stagger_deadlines(children, workers.count)
    ]
    runs: dict[int, RunRecord] = {}
    deadline = children[0].task.deadline
    with show_progress(f"{children[0].role} runs", workers.count, deadline - time.time() if deadline else 0) as advance:
        advance(0, len(children))
        for index, result in map_unordered(workers.executor, workers.count, _train_child, calls):
            runs[index] = read_run(session.store, result.run_id)
            note = " (reused)" if result.was_reused else ""
            print_line(
                f"  {children[index].name}{note}: {format_scores(runs[index].metrics, session.dataset.metric_name)}"
            )
            print_warnings(runs[index].tags)
            advance(len(runs), len(children))
            if on_finish:
                on_finish(runs[index])
    ordered_runs = [runs[index] for index in range(len(children))]
    describe_reused_runs(parent, ordered_runs)
    return ordered_runs


def describe_reused_runs(parent: Run, runs: Sequence[RunRecord]) -> None:
    """Says which of `runs` an earlier command trained, because the runs table nests those under its run."""
    reused_runs = [run for run in runs if run.tags.get(tags.PARENT) != parent.id]
    if reused_runs:
        subject = f"{len(reused_runs)} of the {len(runs)} {runs[0].job} runs"
        links = "" if len(reused_runs) > _MAX_REUSED_LINKS else f": {', '.join(map(format_run_link, reused_runs))}"
        parent.description_paragraphs.append(f"Reused {subject} from earlier commands{links}.")


def _stagger_deadlines(children: Sequence[ChildTask], worker_count: int) -> list[ChildTask]:
    """The children share one deadline, so each round of workers gets an equal part of the time until it."""
    deadline, now, round_count = children[0].task.deadline, time.time(), math.ceil(len(children) / worker_count)
    if deadline is None:
        return list(children)
    deadlines = [now + (deadline - now) * (index // worker_count + 1) / round_count for index in range(len(children))]
    return [
        replace(child, task=replace(child.task, deadline=value))
        for child, value in zip(children, deadlines, strict=True)
    ]


def format_run_list(runs: Iterable[RunRecord]) -> str:
    """A Markdown list of links, which also covers cached runs that have another parent."""
    return format_bullets(f"{format_run_link(run)}: {escape_markdown(_format_outcome(run))}" for run in runs)


def _format_outcome(run: RunRecord) -> str:
    return "pruned" if tags.PRUNED in run.tags else format_scores(run.metrics, run.tags.get(tags.METRIC, LogLoss.name))


def start_workers(session: Session, run: Run, tasks: Sequence[Task]) -> Workers:
    """Gets workers for `tasks`, and logs their count and hardware as settings of `run`."""
    runs_inline = sum(task.family.estimate_cost(len(session.dataset.labels)) for task in tasks) < MAX_INLINE_COST
    concurrency = tasks[0].concurrency
    workers = session.executors.get_workers(
        concurrency or len(tasks), runs_inline and not concurrency, [task.family for task in tasks]
    )
    run.log_settings(workers.get_settings())
    return workers


def submit_child(workers: Workers, parent: Run, child: ChildTask) -> Future[ChildResult]:
    return workers.executor.submit(_train_child, parent.store, parent.id, child, workers.hardware)


def _train_child(
    dataset: Dataset, store: Store, parent_run_id: str, child: ChildTask, hardware: Hardware
) -> ChildResult:
    """Runs in a worker."""
    task = child.task
    hardware = resolve_worker_hardware(hardware, task.family.uses_torch)
    settings = task.get_settings() | vars(hardware)
    if task.folds > 1:
        settings["fold"] = task.fold + 1
    fingerprint = compute_fingerprint(
        dataset, child.role, child.scope, child.refit_of, settings | {"recipe": None}, task.family.get_weights_key()
    )
    with silence_mlflow():
        cached_run = find_cached_run(store, fingerprint)
        if cached_run and (task.deadline or "shortened" not in cached_run.metrics):
            return ChildResult(cached_run.id, was_reused=True)
        summary = _SUMMARIES[child.role]
        with open_job_run(
            store, child.role, child.name, summary, parent_run_id, dataset, settings, {tags.FINGERPRINT: fingerprint}
        ) as run:
            try:
                _fit_and_log_child(dataset, child, hardware, run)
            except TrialPruned as pruning:
                run.tags[tags.PRUNED] = "true"
                run.description_headline = escape_markdown(f"Pruned {pruning}.")
    return ChildResult(run.id, was_reused=False)


def resolve_worker_hardware(planned_hardware: Hardware, is_network: bool) -> Hardware:
    if not is_network:
        return replace(BASELINE_HARDWARE, threads=planned_hardware.threads)
    if planned_hardware.is_resolved:
        return planned_hardware
    from digitlab.training.device import resolve_hardware

    return resolve_hardware(
        planned_hardware.device, planned_hardware.precision, planned_hardware.threads, planned_hardware.cuda_graph
    )


def _fit_and_log_child(dataset: Dataset, child: ChildTask, hardware: Hardware, run: Run) -> None:
    callback = child.create_callback() if child.create_callback else None
    model = fit_and_log(run, dataset, child.task, hardware, callback)
    if child.inherited_val:
        is_val, val = child.inherited_val
        model = replace(model, is_val=is_val, val=val, is_refit=True)
    evaluation = evaluate_model(model, dataset)
    log_model(run, dataset, model, evaluation)
    if child.role == "baseline":
        log_reports(run, dataset, model, evaluation)
