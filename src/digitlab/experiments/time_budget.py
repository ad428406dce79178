"""`TimeBudget`: a command's time limit, and the measurements from which its plan is computed.

A plan is a pure function of these measurements. They are stored on the run and replayed by the same command, which
therefore gets the same plan, reuses its finished runs and resumes from its checkpoints.
"""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace

from digitlab.config.base_options import TimeLimitOptions
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.console import format_duration
from digitlab.cpu_resources import count_physical_cores
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.errors import DigitlabError
from digitlab.execution.session import Session
from digitlab.experiments.run_cache import compute_fingerprint
from digitlab.experiments.task import Task
from digitlab.experiments.throughput import measure_training
from digitlab.planning.networks import NetworkPlan, Throughput
from digitlab.planning.workload import Workload
from digitlab.tracking import tags
from digitlab.tracking.records import find_latest_tag, tag_run
from digitlab.tracking.runs import Run

# The rest absorbs errors of estimation. Beyond that, a deadline shortens the training.
PLANNED_FRACTION = 0.92
_REFUSAL_MARGIN = 1.2
# The fingerprint has their content, if it matters.
_UNPLANNED_OPTIONS = "data", "groups", "extra", "unlabeled", "network", "output"


class TimeBudget:
    def __init__(self, options: TimeLimitOptions, session: Session) -> None:
        self.options, self.session = options, session
        self.end_time = session.start_time + 60 * options.minutes if options.minutes else None
        self._run: Run | None = None
        self._is_replayed = options.origin.measurements is not None
        settings = {name: value for name, value in options.values().items() if name not in _UNPLANNED_OPTIONS}
        self._key = compute_fingerprint(
            session.dataset,
            *(options.job, settings, options.parse_overrides(), options.origin.fixed),
            *(vars(session.executors.network_hardware), count_physical_cores()),
        )
        stored = options.origin.measurements or find_latest_tag(
            session.store, {tags.PLAN_KEY: self._key}, tags.MEASUREMENTS
        )
        self._measurements: dict[str, float] = json.loads(stored or "{}")

    def attach(self, run: Run) -> None:
        """Stores the measurements on `run`, now and after each further one, so that they survive a kill."""
        self._run = run
        if self._measurements:
            self._store_measurements()

    def recall(self, name: str, measure: Callable[[], float]) -> float:
        """Returns the stored measurement `name`, or takes and stores it."""
        if name not in self._measurements:
            self._measurements[name] = float(f"{measure():.4g}")
            self._store_measurements()
        return self._measurements[name]

    def get_seconds_left(self) -> float:
        """By the clock, for a decision that is part of no plan. A reproduced run has no limit."""
        return math.inf if self.end_time is None or self._is_replayed else self.end_time - time.time()

    def allocate_seconds(self, stage: str, reserved_seconds: float) -> float:
        """The seconds to plan for `stage`, as of the first time that this command reached it."""
        end_time = self.end_time
        assert end_time is not None
        return PLANNED_FRACTION * (self.recall(stage, lambda: end_time - time.time()) - reserved_seconds)

    def plan_stage(
        self, stage: str, reserved_seconds: float, plan: Callable[[float, Throughput], NetworkPlan]
    ) -> NetworkPlan:
        """Plans twice, because the first plan's measurements take some of the time."""
        plan(self.allocate_seconds(f"before {stage}", reserved_seconds), self.get_throughput())
        return plan(self.allocate_seconds(stage, reserved_seconds), self.get_throughput())

    def get_deadline(self, reserved_seconds: float) -> float | None:
        return None if self.end_time is None or self._is_replayed else self.end_time - reserved_seconds

    def validate_sufficient(self, required_seconds: float) -> None:
        """Raises if the smallest possible plan takes `required_seconds` from now, and those are not left."""
        if required_seconds > self.get_seconds_left():
            total_seconds = time.time() - self.session.start_time + required_seconds / PLANNED_FRACTION
            minutes = math.ceil(_REFUSAL_MARGIN * total_seconds / 6) / 10
            raise DigitlabError(
                f"minutes: {self.options.minutes:g} is too short for any model on this data and machine; "
                f"the least that would do is about {minutes:g}"
            )

    def describe_unused_time(self, reason: str, required_seconds: float = 0) -> list[str]:
        """A message if over 30% of the limit will be unused after a further `required_seconds`."""
        unused_seconds = self.get_seconds_left() - required_seconds
        if not self.options.minutes or not 0.3 * 60 * self.options.minutes < unused_seconds < math.inf:
            return []
        return [f"About {format_duration(unused_seconds)} of the time limit is not used, because {reason}"]

    def get_throughput(self) -> Throughput:
        session, executors = self.session, self.session.executors

        def get_image_seconds(recipe: NetworkRecipe, concurrency: int) -> float:
            recipe = replace(recipe, epochs=1, min_steps=0, tta=0)
            family = Task.from_recipe(session, None, "", recipe, 0, warm_start=None).family
            hardware = executors.get_local_hardware(concurrency, [family])
            name = compute_digest(_describe_step(recipe), hardware.threads)[:8]
            seconds = self.recall(name, lambda: measure_training(family, session.dataset, hardware))
            return seconds * executors.count_workers_per_gpu(concurrency)

        return Throughput(get_image_seconds, executors.count_devices(), executors.network_hardware.device != "cpu")

    def _store_measurements(self) -> None:
        if self._run:
            values = {
                tags.PLAN_KEY: self._key,
                tags.MEASUREMENTS: json.dumps(self._measurements, separators=(",", ":")),
            }
            tag_run(self._run.store, self._run.id, values)


def _describe_step(recipe: NetworkRecipe) -> list[object]:
    """The settings that the time of a step mostly depends on."""
    return [recipe.layers, recipe.made_by, recipe.width, recipe.batch_size, recipe.optimizer, recipe.augment]


def describe_workload(dataset: Dataset) -> Workload:
    val_row_count = int(dataset.is_val.sum())
    return Workload(
        dataset.profile,
        dataset.shape,
        len(dataset.classes),
        len(dataset.labels) - val_row_count + len(dataset.extra_hashes) + len(dataset.unlabeled_hashes),
        val_row_count,
        sum(len(split.hashes) for split in dataset.evaluation_splits.values()),
        has_unlabeled_rows=dataset.unlabeled is not None,
    )
