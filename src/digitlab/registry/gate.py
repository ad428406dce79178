"""The promotion gate: a candidate must improve the champion's score by at least one paired standard error."""

from dataclasses import dataclass, field, replace

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.shape import Shape
from digitlab.errors import DamagedError, DigitlabError, MissingError
from digitlab.evaluation.metrics import METRICS, Accuracy, LogLoss
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows, select_unseen_rows
from digitlab.registry.lineage import match_version
from digitlab.registry.previous_split import have_compatible_groups
from digitlab.registry.task_match import LabeledHashes
from digitlab.tracking import tags
from digitlab.tracking.loading import LoadedModel, load_pyfunc
from digitlab.tracking.registry import Version

_MIN_COMPARISON_ROWS = 10  # a standard error from fewer rows is unreliable


@dataclass(frozen=True)
class GateResult:
    is_better: bool
    reason: str
    metrics: dict[str, float] = field(default_factory=dict)
    is_comparable: bool = True

    @property
    def was_compared(self) -> bool:
        return "difference" in self.metrics


def evaluate_gate(
    candidate: Version, champion: Version | None, dataset: Dataset | None, min_accuracy: float | None, metric_name: str
) -> GateResult:
    """If `dataset` is None, compares on the stored holdout and labels of the newer model."""
    if split := candidate.tags.get(tags.ADAPTED_TO):
        return GateResult(False, f"it is adapted to one split, {split}, and is valid only for that split's submission")
    try:
        candidate_model = CandidateModel.from_version(candidate, dataset)
    except MissingError as error:
        return GateResult(False, f"it does not load: {error}")
    if not len(candidate_model.val.hashes):
        return GateResult(False, "its holdout predictions were deleted, so only --force can promote it")
    predictions = candidate_model.predict_rows(_replace_metric(candidate_model.val, metric_name))
    metrics = _summarize_scores(predictions)
    if predictions.is_at_chance:
        return GateResult(
            False, f"it is no better than chance on its {len(predictions.labels):,} holdout rows", metrics
        )
    if min_accuracy is not None and predictions.accuracy < min_accuracy:
        return GateResult(
            False, f"its accuracy, {predictions.accuracy:.4f}, is below --min-accuracy {min_accuracy}", metrics
        )
    scores = f"log loss {predictions.log_loss:.4f}, accuracy {predictions.formatted_accuracy}"
    if metric_name not in (LogLoss.name, Accuracy.name):
        scores = f"{predictions.metric} {predictions.score:.4f}, {scores}"
    if champion is None:
        return GateResult(True, f"there was no champion; {scores}", metrics)
    if deletion := _find_deleted_files(champion):
        return GateResult(
            True, f"version {champion.number}, the champion, has missing files: {deletion}; {scores}", metrics
        )
    task = LabeledHashes.from_dataset(dataset) if dataset else LabeledHashes.from_model(candidate.uri, candidate.run_id)
    if match_version(task, champion).is_other_task:
        return _build_incomparable_result(champion, "which was trained with other labels on these images", metrics)
    if not have_compatible_groups(candidate.tags, champion.tags):
        return _build_incomparable_result(champion, "which has other --groups", metrics)
    champion_model = CandidateModel.from_version(champion, dataset)
    newer_model = candidate_model if candidate.number > champion.number else champion_model
    rows = select_unseen_rows(
        [candidate_model, champion_model], LabeledRows.from_dataset(dataset) if dataset else newer_model.val
    )
    if len(rows.hashes) < min(_MIN_COMPARISON_ROWS, len(predictions.labels)):
        return _build_incomparable_result(champion, _describe_missing_rows(champion_model, len(rows.hashes)), metrics)
    return _compare_models(candidate_model, champion_model, _replace_metric(rows, metric_name), champion)


def find_model_error(version: Version) -> str | None:
    """Returns why the model cannot be served, if so. Raises on a possibly transient failure, such as an outage."""
    try:
        model, pyfunc = LoadedModel(version.uri), load_pyfunc(version.uri)
    except MissingError as error:
        return f"it does not load ({error})"
    size = model.manifest.preprocessor.get_array_sizes()[-1]
    noise = np.random.default_rng(0).random((4, *Shape(model.shape.channels, *size).axes), np.float32)
    min_value, max_value = model.manifest.preprocessor.pixel_range
    try:
        probabilities = model.get_probabilities(
            pyfunc.predict(noise if min_value == 0 else min_value + noise * (max_value - min_value))
        )
    except Exception as error:  # the model's bundled code can raise any exception
        raise DigitlabError(f"{version.uri} does not predict ({type(error).__name__}: {error})") from None
    return None if np.allclose(probabilities.sum(1), 1) else "its probabilities do not sum to one"


def _find_deleted_files(champion: Version) -> str | None:
    """Describes the error if the champion's files are deleted. Raises on any other load failure."""
    try:
        LoadedModel(champion.uri)
        load_pyfunc(champion.uri)
    except DamagedError as error:
        raise DigitlabError(f"{error}; restore its files, or use 'digitlab rollback' or 'promote --force'") from None
    except MissingError as error:
        return f"it does not load ({error})"
    return None


def _replace_metric(rows: LabeledRows, metric_name: str) -> LabeledRows:
    return replace(rows, metric=METRICS[metric_name](rows.metric.is_balanced))


def _summarize_scores(predictions: ValidationPredictions) -> dict[str, float]:
    return {
        "log_loss": predictions.log_loss,
        "accuracy": predictions.accuracy,
        predictions.metric.name: predictions.score,
    }


def _compare_models(
    candidate_model: CandidateModel, champion_model: CandidateModel, rows: LabeledRows, champion: Version
) -> GateResult:
    candidate_predictions, champion_predictions = candidate_model.predict_rows(rows), champion_model.predict_rows(rows)
    difference = candidate_predictions.compare(champion_predictions)
    metrics = {
        **_summarize_scores(candidate_predictions),
        **{f"champion_{name}": value for name, value in _summarize_scores(champion_predictions).items()},
        "difference": difference.mean,
        "margin": difference.margin,
        "standard_error": difference.standard_error,
        "rows": len(rows.hashes),
    }
    if (
        candidate_model.is_refit
        and not champion_model.is_refit
        and candidate_model.has_same_predictions(champion_model)
    ):
        return GateResult(True, f"it is version {champion.number}, refitted on all rows", metrics)
    reason = (
        f"on {len(rows.hashes):,} rows that neither was trained on, "
        f"{_describe_difference(candidate_predictions, champion_predictions, champion)}"
    )
    if not (isinstance(rows.metric, LogLoss) or difference.is_significant or difference.deficit > 0):
        tie_break = _describe_difference(candidate_predictions.tie_breaker, champion_predictions.tie_breaker, champion)
        reason += f"; as a tie-breaker, {tie_break}"
    reason += f"; accuracy {candidate_predictions.formatted_accuracy} against {champion_predictions.formatted_accuracy}"
    return GateResult(candidate_predictions.outperforms(champion_predictions), reason, metrics)


def _describe_difference(candidate: ValidationPredictions, reference: ValidationPredictions, champion: Version) -> str:
    difference = candidate.compare(reference)
    direction = "higher" if difference.mean > 0 else "lower"
    if difference.improves_by_one_standard_error:
        relation = f"is {direction}, by at least one standard error, than"
    elif difference.deficit < 0:
        relation = f"is {direction}, but by less than one standard error, than"
    else:
        relation = f"is {direction} than" if difference.mean else "ties with"
    return (
        f"{candidate.metric} {candidate.score:.4f} {relation} version {champion.number}'s {reference.score:.4f} "
        f"(difference {difference.mean:+.4f}, standard error {difference.standard_error:.4f})"
    )


def _describe_missing_rows(champion_model: CandidateModel, row_count: int) -> str:
    if not len(champion_model.val.hashes):
        return "whose holdout predictions were deleted with its run"
    return f"since only {row_count} rows are known that neither was trained on (--data may have more)"


def _build_incomparable_result(champion: Version, cause: str, metrics: dict[str, float]) -> GateResult:
    reason = f"it cannot be compared with version {champion.number}, {cause}; --force promotes it anyway"
    return GateResult(False, reason, metrics, is_comparable=False)
