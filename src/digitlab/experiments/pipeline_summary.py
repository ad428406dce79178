"""Logs a pipeline's summary to its run: the selected model, the promotion result and the submission path."""

import shutil
from pathlib import Path

from digitlab.console import print_line
from digitlab.experiments.evaluation import format_scores, select_model_metrics
from digitlab.experiments.run_logging import log_warnings, print_warnings
from digitlab.registry.promotion import PromotionResult
from digitlab.registry.submission_model import SubmissionModel
from digitlab.tracking import tags
from digitlab.tracking.markdown import escape_markdown, format_artifact_link, format_run_link, format_version_link
from digitlab.tracking.records import RunRecord, find_run, read_run
from digitlab.tracking.registry import Version, read_version_metrics
from digitlab.tracking.runs import Run


def report_pipeline_summary(
    run: Run,
    promotion: PromotionResult,
    submission_model: SubmissionModel,
    adapted_run: RunRecord | None,
    submission_path: Path | None,
) -> None:
    print_line("")
    run.description_paragraphs.insert(0, promotion.to_markdown())
    run.tags[tags.SUBMITTED] = "none"
    if submission_model.fallback_message:
        run.log_message(submission_model.fallback_message)
    if submission_model.version is None:
        run.description_headline = "No usable model was found."
        return
    _report_selected_model(run, submission_model.version, adapted_run)
    if submission_path is None:
        run.log_message("No submission: the data has no test split")
        return
    shutil.copy(submission_path, run.artifacts / "submission.csv")
    run.tags[tags.SUBMITTED] = str(adapted_run.model_uri) if adapted_run else submission_model.version.uri
    # In the headline, because the MLflow UI collapses a description after a few lines.
    run.description_headline += f" It wrote {format_artifact_link(run, 'submission.csv')}."
    run.description_paragraphs.append(f"The submission is also at {escape_markdown(submission_path)}.")
    print_line(f"Submission: {submission_path}")


def _report_selected_model(run: Run, version: Version, adapted_run: RunRecord | None) -> None:
    """The scores are those of the model that is submitted."""
    selected_run = find_run(run.store, version.run_id)
    scored_run = adapted_run or selected_run
    run.metrics |= select_model_metrics(scored_run.metrics if scored_run else read_version_metrics(run.store, version))
    scores = format_scores(run.metrics, read_run(run.store, run.id).settings["metric"])
    links = [format_version_link(version.name, version.number)]
    if selected_run:
        links.insert(0, format_run_link(selected_run))
    if adapted_run:
        links.append(format_run_link(adapted_run, "adapted to the test images"))
    run.description_headline = f"Selected model: {escape_markdown(scores)}, from {', '.join(links)}."
    print_line(
        f"Result: {version.uri}, adapted to the test images: {scores}"
        if adapted_run
        else f"Result: {version.uri}: {scores}"
    )
    scored_tags = scored_run.tags if scored_run else version.tags
    warnings = scored_tags.get(tags.WARNINGS, "").splitlines()
    if scored_tags.get(tags.IDENTITY) != read_run(run.store, run.id).tags[tags.IDENTITY]:
        warnings.insert(0, "These scores are from the champion's earlier data; the leaderboard uses the current data")
    if tags.PRETRAINED in scored_tags:
        run.tags[tags.PRETRAINED] = scored_tags[tags.PRETRAINED]
        run.log_message(f"  The model uses pretrained weights: {scored_tags[tags.PRETRAINED]}")
    log_warnings(run, warnings)
    print_warnings(run.tags)
