"""Selects the model that `pipeline` submits, after its promotion step."""

from dataclasses import dataclass

from digitlab.data.dataset import Dataset
from digitlab.data.labels import respell_labels
from digitlab.errors import MissingError
from digitlab.evaluation.duplicates import count_overlap, is_leak
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows, select_unseen_rows
from digitlab.registry.lineage import match_version
from digitlab.registry.promotion import PromotionResult
from digitlab.registry.task_match import LabeledHashes
from digitlab.tracking.records import RunRecord
from digitlab.tracking.registry import Version


@dataclass(frozen=True)
class SubmissionModel:
    version: Version | None
    fallback_message: str | None = None  # why it is not the champion


def choose_submission_model(promotion: PromotionResult, dataset: Dataset, allow_overlap: bool) -> SubmissionModel:
    """Returns the champion, or the candidate if the champion is unsuitable for `dataset`."""
    champion, candidate = promotion.champion, promotion.candidate
    fallback_message = None
    if champion and champion != candidate:
        skip_reason = _find_skip_reason(champion, promotion, dataset, allow_overlap)
        if skip_reason is None:
            return SubmissionModel(champion)
        fallback_message = f"The champion stays, but {skip_reason}; so the result is {candidate.uri}"
    if candidate.outcome != "forced" and CandidateModel.from_version(candidate, dataset).is_at_chance:
        return SubmissionModel(
            None, f"No submission: {candidate.uri} is no better than chance; 'submit --model' submits it anyway"
        )
    if promotion.was_rolled_back:
        return SubmissionModel(None, f"No submission: {candidate.uri} was rolled back, and no champion suits this data")
    return SubmissionModel(candidate, fallback_message)


def find_significantly_better_run(runs: list[RunRecord], champion: Version, dataset: Dataset) -> RunRecord | None:
    """Returns the run with the best validation score among those significantly better than `champion`."""
    champion_model = CandidateModel.from_version(champion, dataset)
    rows = select_unseen_rows([champion_model], LabeledRows.from_dataset(dataset).select_rows(dataset.is_val))
    champion_predictions = champion_model.predict_rows(rows)
    for run in sorted(runs, key=lambda run: rows.metric.get_sort_key(run.metrics)):
        if champion_predictions.compare(CandidateModel.from_run(run).predict_rows(rows)).is_significantly_worse:
            return run
    return None


def _find_skip_reason(
    champion: Version, promotion: PromotionResult, dataset: Dataset, allow_overlap: bool
) -> str | None:
    if not promotion.gate_result.is_comparable:
        return "it cannot be compared with the current runs"
    try:
        champion_model = CandidateModel.from_version(champion, dataset)
    except MissingError:
        return "it does not load"
    classes = respell_labels(champion_model.manifest.classes, dataset.classes, dataset.source.raw.class_codes)
    if set(classes) != set(map(str, dataset.classes)):
        return "its classes differ from those of the current data"
    if staleness := match_version(LabeledHashes.from_dataset(dataset), champion).describe_staleness():
        return staleness
    if "test" in dataset.evaluation_splits and not allow_overlap:
        test_hashes = dataset.source.raw.loader.load_hashes("test", champion_model.align(dataset).preprocessor)
        if is_leak(count_overlap(test_hashes, champion_model.hashes), len(test_hashes)):
            return "it was trained on the test images"
    if champion_model.is_at_chance and champion.outcome != "forced":
        return "it is no better than chance"
    # If the candidate failed before the comparison (with shuffled labels, say), the gate did not score the champion.
    if not promotion.was_rolled_back and not promotion.gate_result.was_compared:
        rows = select_unseen_rows([champion_model], LabeledRows.from_dataset(dataset))
        if not len(rows.hashes) or champion_model.predict_rows(rows).is_at_chance:
            return "it is no better than chance on the current labels"
    return None
