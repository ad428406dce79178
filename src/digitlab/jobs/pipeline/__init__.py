"""The `pipeline` job (the `main` entry point): runs the other jobs in sequence under one parent run."""

from dataclasses import replace

import yaml

from digitlab.adaptation.eligibility import UnadaptableError, plan_adaptation
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.options import Pipeline
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.console import print_line, print_periodically
from digitlab.errors import DigitlabError
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.pipeline_summary import report_pipeline_summary
from digitlab.experiments.time_budget import describe_workload
from digitlab.jobs import adapt, compare, ensemble, explore, promote, submit
from digitlab.jobs.pipeline.pretrained_steps import run_pretrained_steps
from digitlab.jobs.pipeline.scratch_steps import plan_scratch_steps, run_ensemble_step, run_scratch_steps
from digitlab.jobs.pipeline.steps import StepRunner
from digitlab.planning.networks import estimate_min_adaptation_seconds
from digitlab.planning.pipeline import PipelinePlan, estimate_final_seconds
from digitlab.registry.lineage import register_run
from digitlab.registry.promotion import PromotionPolicy, PromotionResult
from digitlab.registry.submission_model import choose_submission_model, find_significantly_better_run
from digitlab.reports.style import save_table
from digitlab.tracking import tags
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.markdown import format_artifact_link, format_bullets
from digitlab.tracking.records import RunRecord
from digitlab.tracking.runs import Run

_PROGRESS_INTERVAL_SECONDS = 60


def run(options: Pipeline, session: Session) -> Result:
    dataset, store = session.dataset, session.store
    _validate_inputs(options, session)
    steps = StepRunner(options := session.resolve_options(options), session)
    plan = plan_scratch_steps(steps)
    name = f"pipeline on {dataset.name}" + ("" if options.minutes else f", {options.effort}")

    with (
        session.start_run(options, name, dataset, {"effort": None} if options.minutes else {}) as run,
        print_periodically(lambda: f"  pipeline: {steps.describe_progress()}", _PROGRESS_INTERVAL_SECONDS),
    ):
        steps.budget.attach(run)
        run.tags[tags.EXPLICIT_OPTIONS] = ",".join([*options.get_changed_options(), *options.origin.inherited_options])
        ensemble_run = _train_models(steps, run, plan)
        promotion = _promote_best_run(steps, ensemble_run, steps.candidate_runs)
        submission_model = choose_submission_model(promotion, dataset, options.allow_overlap)
        version = submission_model.version.uri if submission_model.version else None
        has_test = "test" in dataset.evaluation_splits
        adapted_run = _adapt_to_test_split(steps, run, version) if version and has_test else None
        model_uri = adapted_run.model_uri if adapted_run else version
        leaderboard = steps.run_step(compare).table
        submission_path = steps.run_step(submit, model=model_uri).path if model_uri and has_test else None
        report_pipeline_summary(run, promotion, submission_model, adapted_run, submission_path)
        for message in steps.budget.describe_unused_time(steps.unused_time_reason):
            run.log_message(message)
        save_table(run.artifacts / "leaderboard.csv", leaderboard)
        (run.artifacts / "plan.yaml").write_text(yaml.safe_dump(steps.plan, sort_keys=False, width=200), "utf-8")
        run.description_paragraphs += [
            f"The models are ranked in {format_artifact_link(run, 'leaderboard.csv')}; members and trials are ranked "
            f"in their parent runs. The steps, as planned in {format_artifact_link(run, 'plan.yaml')}:",
            format_bullets(steps.links),
        ]
    result_fields = {"model_uri": model_uri, "version": version, "promoted": promotion.is_promoted}
    return Result.from_run(store, run.id, table=leaderboard, path=submission_path, **result_fields)


def _validate_inputs(options: Pipeline, session: Session) -> None:
    """Raises, before the first step, the errors that would stop a later one."""
    session.dataset.validate_folds(1)
    session.find_registered_model()
    if options.adapt == "true" and "test" not in session.dataset.evaluation_splits:
        raise DigitlabError("adapt: would have no effect, because the data has no test split")


def _train_models(steps: StepRunner, run: Run, plan: PipelinePlan) -> RunRecord:
    """Returns the ensemble."""
    if "explore" in plan.steps:
        steps.run_cached_step(explore, steps.start_step(explore))
    probes = run_pretrained_steps(steps, run)
    for probe_run in probes.runs:
        steps.add_candidate(probe_run)
    if not probes.is_decisive:
        return run_scratch_steps(steps, run, plan)
    steps.expect_seconds(estimate_final_seconds(describe_workload(steps.session.dataset)))
    steps.unused_time_reason = "no further probe was both promising and quick enough"
    return run_ensemble_step(steps, steps.start_step(ensemble, runs=[probe_run.id for probe_run in probes.runs]))


def _promote_best_run(steps: StepRunner, ensemble_run: RunRecord, candidate_runs: list[RunRecord]) -> PromotionResult:
    """Tries to promote the ensemble; if the gate declines it, tries a run significantly better than the champion."""
    session = steps.session
    options = steps.start_step(promote)

    def promote_run(run: RunRecord) -> PromotionResult:
        candidate = register_run(session.store, run, options.name)
        result, promotion = promote.promote_version(options, session, candidate, session.dataset, PromotionPolicy())
        steps.record_step(result.run_id)
        return promotion

    promotion = promote_run(ensemble_run)
    if promotion.is_promoted or promotion.previous_champion is None or not promotion.gate_result.was_compared:
        return promotion
    challenger = find_significantly_better_run(candidate_runs, promotion.previous_champion, session.dataset)
    return promote_run(challenger) if challenger else promotion


def _adapt_to_test_split(steps: StepRunner, run: Run, version: str) -> RunRecord | None:
    """Returns the adapted model's run, or None if adaptation is disabled, unnecessary or unsafe."""
    session, mode = steps.session, steps.options.adapt
    if mode == "false":
        return None
    print_line("")
    try:
        plan = plan_adaptation(session.store, LoadedModel(version), session.dataset, "test")
    except UnadaptableError as error:
        run.log_message(f"Not adapted, because {error}")
        return None
    if mode == "auto" and not plan.shift.is_shifted:
        run.log_message(f"Not adapted, since the test images {plan.shift_description}")
        return None
    if plan.skip_reason:
        run.log_message(f"Not adapted, because {plan.skip_reason}")
        return None
    if steps.options.minutes:
        workload = replace(
            describe_workload(session.dataset), adapted_row_count=len(plan.model.evaluation_splits["test"])
        )
        recipes = [
            parse_recipe_yaml(NetworkRecipe, str(component.recipe))
            for component in plan.components
            if component.is_network
        ]
        min_seconds = estimate_min_adaptation_seconds(recipes, workload, steps.budget.get_throughput())
        if min_seconds > steps.budget.get_seconds_left():
            run.log_message(f"Not adapted, because too little time is left; the test images {plan.shift_description}")
            return None
    options = steps.start_step(adapt, model=version)
    deadline = steps.budget.get_deadline(estimate_final_seconds(describe_workload(session.dataset)))
    adapted_run = steps.run_cached_step(adapt, options, run_job=lambda: adapt.run(options, session, deadline))
    if "test_adapted" not in adapted_run.metrics:
        run.log_message("Not adapted, because adaptation lowered val_accuracy")
        return None
    prefix = "as requested; the" if mode == "true" else "since the"
    run.log_message(f"Adapted, {prefix} test images {plan.shift_description}")
    return adapted_run
