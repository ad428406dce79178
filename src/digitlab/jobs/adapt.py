"""The `adapt` job: unsupervised domain adaptation to one split's images, by self-training."""

from dataclasses import replace

from digitlab.adaptation.adapt_model import adapt_model, find_regression
from digitlab.adaptation.eligibility import AdaptationPlan, compute_adaptation_key, plan_adaptation
from digitlab.config.options import Adapt
from digitlab.execution.champion_lookup import find_champion, load_champion
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.evaluation import evaluate_model
from digitlab.experiments.run_logging import log_model, log_reports, print_run_summary
from digitlab.experiments.trained_model import TrainedModel, predict_splits
from digitlab.reports.adaptation import report_changes
from digitlab.tracking import tags
from digitlab.tracking.loading import load_model
from digitlab.tracking.markdown import format_artifact_link, format_run_link
from digitlab.tracking.records import find_run
from digitlab.tracking.registry import find_source_run_id
from digitlab.tracking.runs import Run


def run(options: Adapt, session: Session, deadline: float | None = None) -> Result:
    store = session.store
    if options.model:
        model = load_model(store, options.model)
    else:
        model = load_champion(find_champion(session, by_data=True, allow_single_model=False))
    session = session.with_model_metric(model)
    plan = plan_adaptation(store, model, session.dataset, options.to)
    session = session.with_training_data(plan.input_shape)
    dataset = session.dataset
    source_run = find_run(store, find_source_run_id(store, model.uri))
    status = "not adapted" if plan.skip_reason else "adapted"
    run_name = f"{status} to {options.to}, from {source_run.name if source_run else model.uri}"

    with session.start_run(options, run_name, dataset, {"model": model.uri}) as run:
        run.log_message(f"The {options.to} images {plan.shift_description}")
        if not plan.skip_reason:
            if plan.components is not plan.model.components:
                run.log_message(
                    "All ensemble members get equal weight, because the weights were fitted on another distribution"
                )
            trained = adapt_model(
                session,
                run,
                replace(plan.model, components=plan.components),
                options.to,
                plan.shift,
                options.seed,
                deadline,
            )
            plan = replace(plan, skip_reason=find_regression(plan.model, trained, dataset))
        if plan.skip_reason:
            run.log_message(f"The model is unchanged, because {plan.skip_reason}")
            if run.name.startswith("adapted to"):
                run.rename(f"not {run.name}")
            trained = _score_unadapted_model(plan, session)
        else:
            adaptation_key = compute_adaptation_key(
                store, model.uri, session.create_model_reader(model).load_hashes(options.to)
            )
            run.tags |= {tags.ADAPTED_TO: options.to, tags.ADAPTATION: adaptation_key}
        _report_changes(run, session, options.to, plan, trained)
        if source_run:
            run.description_paragraphs.append(
                f"The source model is {format_run_link(source_run)}, which has the unadapted scores."
            )
        evaluation = evaluate_model(trained, dataset)
        log_model(run, dataset, trained, evaluation)
        log_reports(run, dataset, trained, evaluation)
    return print_run_summary(run)


def _score_unadapted_model(plan: AdaptationPlan, session: Session) -> TrainedModel:
    model = plan.model
    unscored_splits = [name for name in session.dataset.evaluation_splits if name not in model.evaluation_splits]
    return replace(
        model,
        evaluation_splits=model.evaluation_splits | predict_splits(model.components, session.dataset, unscored_splits),
    )


def _report_changes(run: Run, session: Session, split_name: str, plan: AdaptationPlan, trained: TrainedModel) -> None:
    dataset, shift = session.dataset, plan.shift
    before, after = plan.model.evaluation_splits[split_name], trained.evaluation_splits[split_name]
    changed_count = report_changes(
        run.artifacts / "reports" / split_name, dataset.evaluation_splits[split_name], dataset.classes, before, after
    )
    run.metrics |= {
        "adapt/changed": changed_count,
        "adapt/doubted": shift.low_confidence_fraction,
        "adapt/doubted_in_val": shift.expected_low_confidence_fraction,
    }
    if not plan.skip_reason:
        prior_description = (
            "the training set's class prior"
            if shift.class_prior is not None
            else "the split's own class prior, which differs"
        )
        run.log_message(
            f"{changed_count:,} of {len(before):,} predictions changed; "
            f"pseudo-labels were balanced to {prior_description}"
        )
        run.description_paragraphs.append(
            f"See {format_artifact_link(run, f'reports/{split_name}/changed_answers.png')}."
        )
