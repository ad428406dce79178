"""The pipeline's probes: screens backbones, compares them with training from scratch, and trains the finalists."""

from dataclasses import dataclass

from digitlab.config.efforts import EFFORTS
from digitlab.data.input_shape import choose_input_shape
from digitlab.errors import BackboneUnavailableError
from digitlab.experiments.probe_screening import ProbeScreen, describe_candidate, measure_unit_seconds
from digitlab.experiments.time_budget import describe_workload
from digitlab.jobs import cnn, probe
from digitlab.jobs.pipeline.steps import StepRunner
from digitlab.models.backbone import compute_weights_key, read_backbone_info, resolve_backbone_name
from digitlab.planning import probes as planning
from digitlab.planning.pipeline import GPU_PRESET_SECONDS, estimate_final_seconds
from digitlab.planning.probes import Candidate
from digitlab.reports.style import save_table
from digitlab.tracking.records import RunRecord
from digitlab.tracking.runs import Run

_HANDWRITING_KINDS = "marks", "scans"


@dataclass(frozen=True)
class ProbeOutcome:
    runs: list[RunRecord]
    is_decisive: bool = False  # training from scratch cannot win


def run_pretrained_steps(steps: StepRunner, run: Run) -> ProbeOutcome:
    options = steps.options
    is_requested = options.pretrained == "true" or options.backbone is not None
    is_promising = options.profile.kind not in _HANDWRITING_KINDS and not options.network
    if not (is_requested or (options.pretrained == "auto" and is_promising)):
        return ProbeOutcome([])
    steps.print_heading("backbones")
    if options.unlabeled:
        run.log_message("Only networks from scratch use --unlabeled; probes use the labeled rows alone")
    search = _ProbeSearch(steps, run)
    try:
        return search.run_steps()
    except BackboneUnavailableError as error:
        if is_requested:
            raise
        run.log_message(f"Training from scratch, because {error}")
        return ProbeOutcome([])


class _ProbeSearch:
    def __init__(self, steps: StepRunner, run: Run) -> None:
        self.steps, self.run = steps, run
        backbone = steps.options.backbone and resolve_backbone_name(steps.options.backbone)
        self.ladders = planning.list_ladders(describe_candidate(backbone) if backbone else None)
        self.runs: dict[Candidate, RunRecord] = {}
        self.remaining_cost = self.unit_seconds = 0.0

    def run_steps(self) -> ProbeOutcome:
        steps, dataset = self.steps, self.steps.session.dataset
        read_backbone_info(self.ladders[0][0].backbone)  # fails offline, before any image is decoded again
        shape = choose_input_shape(dataset.source.with_shape(dataset.hash_shape), planning.REFERENCE_RESOLUTION)
        self.screen = screen = ProbeScreen.from_session(steps.session.with_training_data(shape))
        self.workload = describe_workload(screen.session.dataset)
        self._allocate_budget()
        if not self._screen_next():
            self.run.log_message("Training from scratch, because embedding the images would take too much of the time")
            return ProbeOutcome([])
        if screen.is_screened[~dataset.is_shipped_val].all():  # its embeddings are cached, so this is an early result
            self._train_finalist(screen.rank_candidates()[0])
        fraction = self._compare_with_scratch()
        if steps.options.minutes or not fraction:  # under a preset, each family has a budget of its own
            self.remaining_cost *= fraction
        while self._screen_next():
            pass
        save_table(self.run.artifacts / "backbones.csv", screen.build_table())
        finalists = screen.select_finalists()
        for candidate in finalists:
            self._train_finalist(candidate)
        runs = [self.runs[candidate] for candidate in finalists if candidate in self.runs] or list(self.runs.values())
        runs += self._fine_tune(finalists[0])
        return ProbeOutcome(runs, is_decisive=fraction == 1 and bool(runs))

    def _allocate_budget(self) -> None:
        steps, effort = self.steps, self.steps.options.effort
        is_gpu = steps.session.executors.network_hardware.device != "cpu"
        unit_seconds = measure_unit_seconds(steps.budget, self.screen.session, self.ladders[0][0])
        if steps.options.minutes or (is_gpu and effort in GPU_PRESET_SECONDS):
            self.unit_seconds = unit_seconds
            if steps.options.minutes:
                seconds = steps.budget.allocate_seconds("probes", estimate_final_seconds(self.workload))
            else:
                seconds = GPU_PRESET_SECONDS[effort]
            self.remaining_cost = seconds / self.unit_seconds
        else:
            self.remaining_cost = planning.get_preset_budget(effort, self.workload.image_count)
            if steps.options.backbone:  # the user asked for it, whatever it costs
                self.remaining_cost = max(self.remaining_cost, self._estimate_full_cost(self.ladders[0][0]))
        if not steps.options.minutes:
            # A rough estimate for the probes. Any training from scratch updates it.
            largest_cost = sum(self._estimate_full_cost(ladder[-1]) for ladder in self.ladders)
            steps.expect_seconds(
                min(self.remaining_cost, largest_cost) * unit_seconds + estimate_final_seconds(self.workload)
            )

    def _estimate_full_cost(self, candidate: Candidate) -> float:
        return candidate.image_cost * self.workload.image_count + self._estimate_logging_cost()

    def _estimate_logging_cost(self) -> float:
        """A preset on a CPU budgets only the embeddings."""
        return 2 * self.workload.logging_seconds / self.unit_seconds if self.unit_seconds else 0

    def _screen_next(self) -> bool:
        """Returns False if no candidate is both promising and affordable."""
        screen = self.screen
        candidates = planning.list_next_candidates(
            self.ladders, screen.predictions, screen.list_contenders(), self.remaining_cost
        )
        affordable = [
            candidate for candidate in candidates if self._estimate_full_cost(candidate) <= self.remaining_cost
        ]
        if not affordable or (screen.predictions and self._is_late(self._estimate_full_cost(affordable[0]))):
            return False
        try:
            screen.score_candidate(affordable[0])
        except BackboneUnavailableError as error:  # only some of the weights were downloaded before
            if not screen.predictions:
                raise
            self.run.log_message(f"  Skipped, because {error}")
            self.ladders = [[rung for rung in ladder if rung != affordable[0]] for ladder in self.ladders]
        else:
            self.remaining_cost -= affordable[0].image_cost * screen.row_count
        return True

    def _is_late(self, cost: float) -> bool:
        """By the clock, in case a download or another process has delayed the plan."""
        return cost * self.unit_seconds + estimate_final_seconds(self.workload) > self.steps.budget.get_seconds_left()

    def _compare_with_scratch(self) -> float:
        """Returns the fraction of the budget that further probes get."""
        steps, probe_error = self.steps, self.screen.get_error_rate()
        if planning.is_unbeatable(probe_error, self.workload.val_row_count):
            self.run.log_message("Not training from scratch, because the validation set could not show a gain")
            return 1
        options = steps.build_options(cnn, **EFFORTS["quick"]["cnn"])
        if steps.options.minutes:
            cost = steps.estimate_network_seconds(options) / self.unit_seconds
            if cost > self.remaining_cost / 2:
                self.run.log_message("Not training from scratch, because too little time is left")
                return 1
            self.remaining_cost -= cost
        steps.print_heading("cnn")
        steps.add_candidate(network := steps.run_cached_step(cnn, options))
        network_error = 1 - network.metrics["val_accuracy"]
        fraction = planning.choose_probe_fraction(probe_error, network_error)
        decision = {1: "only probes are", 0.5: "both kinds of model are", 0: "only networks from scratch are"}[fraction]
        steps.print_heading("backbones")
        self.run.log_message(
            f"The probe's error is {probe_error:.1%}, and that of a short training from scratch {network_error:.1%}, "
            f"so {decision} trained from here on"
        )
        return fraction

    def _train_finalist(self, candidate: Candidate) -> None:
        cost = self._estimate_full_cost(candidate) - candidate.image_cost * self.screen.row_count
        is_affordable = cost <= self.remaining_cost + 1e-6 and not (self.runs and self._is_late(cost))
        if candidate not in self.runs and is_affordable:
            self.remaining_cost -= cost
            self.runs[candidate] = self._run_probe(candidate)

    def _fine_tune(self, candidate: Candidate) -> list[RunRecord]:
        workload, cost = self.workload, self.remaining_cost - self._estimate_logging_cost()
        epochs = planning.plan_fine_tuning_epochs(candidate, self.screen.get_error_rate(), cost, workload)
        scoring_cost = candidate.image_cost * (workload.image_count - workload.row_count)
        if not epochs or candidate not in self.runs or self._is_late(2 * scoring_cost):
            return []
        reserved_seconds = self.unit_seconds * (scoring_cost + self._estimate_logging_cost())
        deadline = self.steps.budget.get_deadline(reserved_seconds + estimate_final_seconds(workload))
        return [self._run_probe(candidate, epochs, deadline)]

    def _run_probe(self, candidate: Candidate, epochs: int = 0, deadline: float | None = None) -> RunRecord:
        steps, session = self.steps, self.screen.session
        values = {"backbone": candidate.backbone, "resolution": candidate.resolution} | (
            {"epochs": epochs} if epochs else {}
        )
        steps.plan.setdefault("probes", []).append(values)
        options = steps.start_step(probe, **values)
        key_terms = compute_weights_key(candidate.backbone), session.dataset.training_fingerprint
        run = steps.run_cached_step(probe, options, key_terms, run_job=lambda: probe.run(options, session, deadline))
        steps.interim_submission.offer(run)
        return run
