"""The `evaluate` job: metrics and reports for a logged model on any labeled data."""

from dataclasses import replace

from digitlab.config.options import Evaluate
from digitlab.console import print_line
from digitlab.data.raw_data import VALIDATION_SPLIT
from digitlab.data.source import Split
from digitlab.errors import DigitlabError
from digitlab.evaluation.diagnostics import diagnose_overlap, diagnose_predictions, diagnose_unknown_labels
from digitlab.evaluation.duplicates import count_overlap
from digitlab.evaluation.metrics import LogLoss
from digitlab.evaluation.scores import compute_split_metrics
from digitlab.execution.champion_lookup import find_champion, load_champion
from digitlab.execution.prediction_inputs import ModelReader
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.drift_summary import DriftMonitor, create_drift_monitor, report_drift
from digitlab.experiments.error_heat_maps import log_heat_maps
from digitlab.experiments.evaluation import (
    ADAPTED_WARNING,
    build_split_predictions,
    format_scores,
    get_adaptation_metrics,
)
from digitlab.experiments.evaluation_tables import log_evaluation_tables
from digitlab.experiments.ood_summary import report_ood_count
from digitlab.experiments.run_logging import log_warnings, print_run_summary
from digitlab.registry.previous_split import read_fitted_hashes
from digitlab.reports.model import report_label_issues, report_split
from digitlab.tracking import tags
from digitlab.tracking.loading import load_model
from digitlab.tracking.markdown import escape_markdown
from digitlab.tracking.runs import Run

_HEAT_MAP_SECONDS = 15  # the time budget of all splits together


def run(options: Evaluate, session: Session) -> Result:
    model = load_model(session.store, options.model) if options.model else None
    data = session.open_data(model)
    labeled_splits = sorted(name for name, split in data.splits.items() if split.labels is not None)
    if not labeled_splits:
        raise DigitlabError(
            f"{session.location}: has no labels to evaluate against; use 'digitlab predict' for unlabeled data"
        )
    model = model or load_champion(find_champion(session, by_data="train" in labeled_splits, allow_single_model=True))
    reader = session.create_model_reader(model)
    splits = {name: reader.load_split(name) for name in labeled_splits}

    settings = {"model": model.uri, "data": data.location}
    with session.start_run(options, f"evaluate on {data.name}", None, settings) as run:
        monitor = create_drift_monitor(run, model, len(splits))
        warnings = [
            f"{name}: {warning}"
            for name, split in splits.items()
            for warning in _evaluate_split(run, reader, monitor, name, split)
        ]
        run.tags |= {tags.DATASET: data.name, tags.METRIC: model.manifest.metric_name}
        run.description_headline = escape_markdown(f"{model.uri}: {format_scores(run.metrics)}")
        log_warnings(run, warnings)
    print_line(f"Model: {model.uri}")
    return replace(print_run_summary(run), model_uri=model.uri)


def _evaluate_split(run: Run, reader: ModelReader, monitor: DriftMonitor, name: str, split: Split) -> list[str]:
    """Logs one split's metrics and reports, and returns its warnings."""
    assert split.labels is not None
    model = reader.model
    inputs = reader.load_inputs(name)
    table = model.predictor.predict(inputs)
    predictions = build_split_predictions(name, split, model.classes, model.get_probabilities(table))
    label_warnings = diagnose_unknown_labels(split.labels, model.classes)
    if (predictions.labels < 0).all():
        raise DigitlabError(f"{split.origin}: none of its labels is a class of the model: {label_warnings[0]}")
    overlap_count = count_overlap(split.hashes, model.training_hashes)
    if name == VALIDATION_SPLIT:  # the stored hashes include these rows, although they were held out
        overlap_count = count_overlap(split.hashes, read_fitted_hashes(model.uri, None))
    run.metrics |= compute_split_metrics(
        name, predictions.probabilities, predictions.labels, LogLoss(model.manifest.is_balanced)
    )
    run.metrics[f"evaluate/{name}_also_in_train"] = overlap_count
    report_ood_count(run, table, f"evaluate/{name}_unfamiliar", f"{name} images")
    report_drift(run, monitor, split.images, split.hashes, predictions.probabilities, name)
    run.tags[tags.SPLIT + name] = split.digest
    report_split(run.artifacts / "reports", predictions, model.manifest.temperature)
    log_evaluation_tables(run, predictions)
    report_label_issues(run.artifacts / "reports", predictions.select_known_classes())
    log_heat_maps(
        run.artifacts / "reports",
        model.predictor,
        [predictions],
        lambda _, index, shape: inputs[shape][index],
        _HEAT_MAP_SECONDS / monitor.batch_count,
    )
    prediction_warnings = diagnose_predictions(
        predictions.probabilities, predictions.labels, model.classes, model.manifest.metric_name
    )
    adaptation_metrics = get_adaptation_metrics(name, split, model.adapted_hashes, model.unlabeled_hashes)
    run.metrics |= adaptation_metrics
    return [
        *prediction_warnings,
        *label_warnings,
        *diagnose_overlap(len(split.images), overlap_count),
        *([ADAPTED_WARNING] if adaptation_metrics else []),
    ]
