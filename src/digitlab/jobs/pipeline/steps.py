"""`StepRunner`: runs jobs as the steps of a pipeline, reuses their finished runs, and reports progress."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from digitlab.config.options import JOBS, Pipeline
from digitlab.console import format_progress, print_line
from digitlab.cpu_resources import count_physical_cores
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.evaluation import format_scores
from digitlab.experiments.run_cache import compute_fingerprint, find_cached_run
from digitlab.experiments.time_budget import TimeBudget, describe_workload
from digitlab.jobs.pipeline.interim_submission import InterimSubmission
from digitlab.planning.networks import summarize_plan
from digitlab.tracking import tags
from digitlab.tracking.markdown import escape_markdown, format_run_link
from digitlab.tracking.records import RunRecord, read_run, tag_run

_PIPELINE_ONLY_OPTIONS = "minutes", "recipe"  # a step's options of these names mean something else
_CONTENT_OPTIONS = "data", "groups", "extra", "unlabeled", "network"  # the fingerprint has their content


class StepRunner:
    def __init__(self, options: Pipeline, session: Session) -> None:
        self.options, self.session = options, session
        self.budget = TimeBudget(options, session)
        self.interim_submission = InterimSubmission(options, session)
        self.links: list[str] = []
        self.candidate_runs: list[RunRecord] = []  # for the blend, in the order of training
        self.plan: dict[str, Any] = {}  # logged as plan.yaml
        self.expected_end_time = self.budget.end_time
        self.unused_time_reason = "longer training would not help on this data"

    def run_step(self, job: ModuleType, **values: Any) -> Result:
        result: Result = job.run(self.start_step(job, **values), self.session)
        self.record_step(result.run_id)
        return result

    def run_cached_step(
        self,
        job: ModuleType,
        options: Any,
        *key_terms: object,
        run_job: Callable[[], Result] | None = None,
    ) -> RunRecord:
        """Reuses a finished run with the same data, `options`, `key_terms`, code and hardware."""
        session = self.session
        settings = {name: value for name, value in options.values().items() if name not in _CONTENT_OPTIONS}
        # Every run logs every metric, so only a step that selects by one depends on it.
        settings["metric"] = session.dataset.metric_name if options.job == "ensemble" else None
        machine = vars(session.executors.network_hardware), count_physical_cores()
        fingerprint = compute_fingerprint(
            session.dataset, job.__name__, settings, options.overrides, options.origin.fixed, machine, key_terms
        )
        cached_run = find_cached_run(session.store, fingerprint)
        if cached_run and (self.options.minutes or "shortened" not in cached_run.metrics):
            print_line(f"Reusing run {cached_run.id}")
            return self.record_step(cached_run.id, " (reused)")
        result = run_job() if run_job else job.run(options, session)
        tag_run(session.store, result.run_id, {tags.FINGERPRINT: fingerprint})
        return self.record_step(result.run_id)

    def start_step(self, job: ModuleType, **values: Any) -> Any:
        """Prints a step's heading, and returns its options."""
        self.print_heading(job.__name__.rpartition(".")[2])
        return self.build_options(job, **values)

    def build_options(self, job: ModuleType, **values: Any) -> Any:
        name = job.__name__.rpartition(".")[2]
        # Like the baselines, the MLP is a reference for a custom network.
        excluded = (*_PIPELINE_ONLY_OPTIONS, "network") if name == "mlp" else _PIPELINE_ONLY_OPTIONS
        shared = {
            key: value
            for key, value in self.options.values().items()
            if key in JOBS[name].get_declared_fields() and key not in excluded
        }
        return self.session.resolve_options(JOBS[name].parse(shared | values))

    def print_heading(self, name: str) -> None:
        print_line("")
        print_line(f"== {name} ==  {self.describe_progress()}")

    def describe_progress(self) -> str:
        now, end_time = time.time(), self.expected_end_time
        return format_progress(now - self.session.start_time, end_time and end_time - now)

    def expect_seconds(self, seconds: float) -> None:
        """Updates the ETA: the pipeline is to take `seconds` more, unless its limit comes first."""
        self.expected_end_time = time.time() + min(seconds, self.budget.get_seconds_left())

    def estimate_network_seconds(self, options: Any) -> float:
        """For a `cnn` step with `options`, with its logging."""
        workload = describe_workload(self.session.dataset)
        plan = summarize_plan([options.resolve_recipe()], 0, workload, self.budget.get_throughput())
        return plan.seconds + workload.logging_seconds

    def add_candidate(self, run: RunRecord) -> None:
        if all(run.id != candidate.id for candidate in self.candidate_runs):
            self.candidate_runs.append(run)
            self.interim_submission.offer(run)

    def record_step(self, run_id: str, suffix: str = "") -> RunRecord:
        step = read_run(self.session.store, run_id)
        scores = format_scores(step.metrics, self.session.dataset.metric_name)
        self.links.append(format_run_link(step) + suffix + (f": {escape_markdown(scores)}" if scores else ""))
        return step
