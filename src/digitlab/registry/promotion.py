"""Champion/challenger promotion: evaluates the gate, updates the alias and records the result."""

import contextlib
from dataclasses import dataclass

from digitlab.data.dataset import Dataset
from digitlab.errors import DigitlabError, MissingError
from digitlab.evaluation.metrics import LogLoss
from digitlab.registry.alias_history import PROMOTED_AT_TAG, ROLLED_BACK, AliasHistory, format_current_time
from digitlab.registry.gate import GateResult, evaluate_gate, find_model_error
from digitlab.registry.holdout_predictions import CandidateModel
from digitlab.tracking import tags
from digitlab.tracking.markdown import escape_markdown, format_run_link, format_version_link
from digitlab.tracking.registry import Version, list_versions, prepend_description, tag_version
from digitlab.tracking.runs import Run
from digitlab.tracking.store import Store

# The versions list shows every tag, so the rest of a comparison is only on its run.
_VERSION_TAGS = [tags.PROMOTION + key for key in ("outcome", "reason", "difference", "margin")]


@dataclass(frozen=True)
class PromotionPolicy:
    is_named: bool = False  # with --model, which makes a rolled-back version eligible again
    is_forced: bool = False
    min_accuracy: float | None = None
    metric_name: str | None = None  # overrides the dataset's

    def get_metric_name(self, dataset: Dataset | None) -> str:
        return self.metric_name or (dataset.metric_name if dataset else LogLoss.name)


@dataclass(frozen=True)
class PromotionResult:
    action: str  # promoted, forced or declined
    gate_result: GateResult
    candidate: Version
    previous_champion: Version | None
    was_rolled_back: bool = False

    @property
    def is_promoted(self) -> bool:
        return self.action != "declined"

    @property
    def champion(self) -> Version | None:
        return self.candidate if self.is_promoted else self.previous_champion

    def to_markdown(self) -> str:
        candidate = format_version_link(self.candidate.name, self.candidate.number)
        reason = escape_markdown(self.gate_result.reason)
        return f"{self.action.capitalize()} version {self.candidate.number}: {reason}. See {candidate}."


def attempt_promotion(
    store: Store, candidate: Version, dataset: Dataset | None, policy: PromotionPolicy
) -> PromotionResult:
    while True:  # retries only if a concurrent promotion updated the alias
        history = AliasHistory(store, candidate.name)
        result = _decide_promotion(history, candidate, dataset, policy)
        if not result.is_promoted or history.set_alias(candidate, result.action, result.gate_result.reason):
            return result


def record_promotion(run: Run, result: PromotionResult) -> None:
    metrics = result.gate_result.metrics
    promotion_tags = {
        "outcome": result.action,
        "reason": result.gate_result.reason,
        "run": run.id,
        "against": result.previous_champion.uri if result.previous_champion else "no champion",
        **{key: f"{value:.6f}" for key, value in metrics.items()},
    }
    run.tags |= {tags.PROMOTION + key: value for key, value in promotion_tags.items()}
    run.metrics |= {f"promotion/{key}": value for key, value in metrics.items()}
    run.description_headline = result.to_markdown()
    version_tags = {key: run.tags[key] for key in _VERSION_TAGS if key in run.tags}
    # Does not overwrite the tags that record a champion's promotion or a version's rollback.
    if result.is_promoted:
        tag_version(run.store, result.candidate, version_tags | {PROMOTED_AT_TAG: format_current_time()})
    elif result.candidate == result.previous_champion or result.candidate.outcome == ROLLED_BACK:
        return
    else:
        tag_version(run.store, result.candidate, version_tags)
    outcome = f"{result.action.capitalize()}: {escape_markdown(result.gate_result.reason)}"
    prepend_description(run.store, result.candidate, f"{outcome}. See the {format_run_link(run, 'promotion run')}.")


def find_best_version(store: Store, name: str, dataset: Dataset) -> Version:
    """Ranks the versions on `dataset`, or else on the newest data. Only scores on one holdout are comparable."""
    history = AliasHistory(store, name)
    models = {}
    for version in list_versions(store, name):
        with contextlib.suppress(MissingError):
            model = CandidateModel.from_version(version, dataset)
            is_eligible = len(model.val.hashes) and tags.ADAPTED_TO not in version.tags
            if is_eligible or version == history.champion:
                models[version] = model
    comparable_versions = _select_comparable_versions(list(models), dataset, history.champion)
    if not comparable_versions:
        raise DigitlabError(f"{name} has no version with these groups to promote; name a run with --model")
    if len(comparable_versions) == 1:
        return comparable_versions[0]
    rolled_back_versions = history.list_rolled_back_versions()

    def get_sort_key(version: Version) -> tuple[bool, tuple[float, ...], bool]:
        model = models[version]
        score = model.holdout_predictions.sort_key if len(model.val.hashes) else (float("inf"),)
        return (
            bool(_find_rolled_back_duplicate(version, rolled_back_versions)) and version != history.champion,
            score,
            version != history.champion,
        )

    return min(comparable_versions, key=get_sort_key)


def _select_comparable_versions(versions: list[Version], dataset: Dataset, champion: Version | None) -> list[Version]:
    """Without --groups, uses the champion's grouping, or else the newest version's."""
    identities = [version.tags.get(tags.IDENTITY) for version in versions]
    identity = dataset.identity if dataset.identity in identities or not versions else identities[-1]
    versions = [version for version in versions if version.tags.get(tags.IDENTITY) == identity]
    grouping: str | None = dataset.grouping
    if versions and (dataset.groups is None or identity != dataset.identity):
        grouping = (champion if champion and champion in versions else versions[-1]).tags.get(tags.GROUPING)
    return [version for version in versions if version.tags.get(tags.GROUPING) == grouping]


def _decide_promotion(
    history: AliasHistory, candidate: Version, dataset: Dataset | None, policy: PromotionPolicy
) -> PromotionResult:
    champion = history.champion
    if candidate == champion:
        return PromotionResult("declined", GateResult(False, "it is the champion already"), candidate, champion)
    if not (policy.is_named or policy.is_forced) and (
        duplicate := _find_rolled_back_duplicate(candidate, history.list_rolled_back_versions())
    ):
        subject = "it" if duplicate == candidate else f"it is the same model as version {duplicate.number}, which"
        reason = f"{subject} was rolled back, and is excluded unless it is passed with --model"
        return PromotionResult("declined", GateResult(False, reason), candidate, champion, was_rolled_back=True)
    try:
        gate_result = evaluate_gate(candidate, champion, dataset, policy.min_accuracy, policy.get_metric_name(dataset))
    except DigitlabError as error:
        if not policy.is_forced:
            raise
        gate_result = GateResult(False, f"it was not compared, because {error}")
    if not (gate_result.is_better or policy.is_forced):
        return PromotionResult("declined", gate_result, candidate, champion)
    if model_error := find_model_error(candidate):
        return PromotionResult("declined", GateResult(False, model_error, gate_result.metrics), candidate, champion)
    return PromotionResult("forced" if policy.is_forced else "promoted", gate_result, candidate, champion)


def _find_rolled_back_duplicate(candidate: Version, rolled_back_versions: list[Version]) -> Version | None:
    """Also matches by predictions: retraining with the same seed registers the same model as a new version."""
    if candidate in rolled_back_versions:
        return candidate
    for version in rolled_back_versions:
        with contextlib.suppress(MissingError):
            model = CandidateModel.from_version(candidate, None)
            reference = CandidateModel.from_version(version, None)
            if model.is_refit == reference.is_refit and model.has_same_predictions(reference):
                return version
    return None
