"""The `promote` job: moves the champion alias to a model that passes the promotion gate."""

import contextlib
from dataclasses import replace
from pathlib import Path

from digitlab.config.options import Promote
from digitlab.console import print_line
from digitlab.data.dataset import Dataset
from digitlab.errors import DigitlabError, MissingError
from digitlab.evaluation.metrics import METRICS
from digitlab.execution.champion_lookup import get_current_champion, resolve_model_name
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.execution.training_data import try_read_dataset
from digitlab.registry.alias_history import AliasHistory
from digitlab.registry.lineage import add_name_prefix, belongs_to, register_run
from digitlab.registry.promotion import (
    PromotionPolicy,
    PromotionResult,
    attempt_promotion,
    find_best_version,
    record_promotion,
)
from digitlab.registry.registered_metric import inherit_metric, record_metric
from digitlab.registry.task_match import LabeledHashes
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import is_trained_on
from digitlab.tracking.models import read_manifest
from digitlab.tracking.records import find_run, read_run
from digitlab.tracking.registry import Version, resolve_run_id, resolve_version


def run(options: Promote, session: Session) -> Result:
    if options.model:
        candidate = _resolve_candidate(options.model, options, session)
        dataset = session.dataset if options.data else _find_current_dataset(session, candidate, options.balance)
    else:
        dataset = session.dataset
        name = resolve_model_name(session, allow_single_model=False)
        candidate = find_best_version(session.store, name, dataset)
        for version in AliasHistory(session.store, name).list_rolled_back_versions():
            if version != candidate:
                print_line(f"Version {version.number} was rolled back, and is excluded unless --model selects it")
    metric_name = _resolve_metric_name(options, session, candidate, dataset)
    policy = PromotionPolicy(bool(options.model), options.force, options.min_accuracy, metric_name)
    return promote_version(options, session, candidate, dataset, policy)[0]


def promote_version(
    options: Promote, session: Session, candidate: Version, dataset: Dataset | None, policy: PromotionPolicy
) -> tuple[Result, PromotionResult]:
    run_name = f"promote version {candidate.number} of {candidate.name}"
    metric_name = policy.get_metric_name(dataset)
    with session.start_run(options, run_name, dataset, {"model": candidate.uri, "metric": metric_name}) as run:
        promotion = attempt_promotion(session.store, candidate, dataset, policy)
        record_promotion(run, promotion)
        record_metric(session.store, promotion, metric_name)
    uri = promotion.champion.uri if promotion.champion else None
    print_line(f"{promotion.action.capitalize()} {candidate.uri}: {promotion.gate_result.reason}")
    print_line(f"Champion: {uri or 'none'}")
    return Result.from_run(session.store, run.id, promoted=promotion.is_promoted, version=uri, model_uri=uri), promotion


def _resolve_metric_name(options: Promote, session: Session, candidate: Version, dataset: Dataset | None) -> str:
    if not options.model or (dataset and dataset.registered_name == candidate.name):
        return session.dataset.metric_name
    metric_name = options.metric or inherit_metric(session.store, candidate.name, candidate)
    with contextlib.suppress(MissingError):  # reported by the gate
        METRICS[metric_name]().validate_class_count(len(read_manifest(candidate.uri).classes))
    return metric_name


def _resolve_candidate(model: str, options: Promote, session: Session) -> Version:
    """Registers the model if necessary. With --data, it must belong to that data's registered model."""
    store = session.store
    version = resolve_version(store, model)
    if version and options.name and version.name != add_name_prefix(options.name):
        version = None
    if version:
        if (
            options.data
            and not options.name
            and not belongs_to(store, LabeledHashes.from_dataset(session.dataset), version.name)
        ):
            raise DigitlabError(f"{model} was trained on other data than {session.dataset.location}")
        return version
    training_run = read_run(store, resolve_run_id(store, model))
    if options.data and not options.name and training_run.tags.get(tags.IDENTITY) != session.dataset.identity:
        data = LabeledHashes.from_run(training_run)
        registered_model = session.find_registered_model()
        if is_trained_on(training_run, session.dataset):  # in an earlier format, so its stored hashes may match nothing
            return register_run(
                store,
                training_run,
                training_run.tags.get(tags.NAME) or (registered_model.name if registered_model else None),
            )
        if not (
            registered_model
            and (
                training_run.tags.get(tags.LINEAGE) == registered_model.name
                or belongs_to(store, data, registered_model.name)
            )
        ):
            raise DigitlabError(f"{model} was trained on other data than {session.dataset.location}")
    return register_run(store, training_run, options.name)


def _find_current_dataset(session: Session, candidate: Version, balance: bool | None) -> Dataset | None:
    """Without --data, tries ./data and then the newer version's data path, if it matches the registered model."""
    store = session.store
    champion = get_current_champion(store, candidate.name)
    if champion is None or champion == candidate:
        return None
    newer_run = find_run(store, max(candidate, champion, key=lambda version: version.number).run_id)
    for path in filter(None, ["data", newer_run.settings.get("data") if newer_run else None]):
        dataset = try_read_dataset(session, path, newer_run) if Path(path).exists() else None
        if dataset and belongs_to(store, LabeledHashes.from_dataset(dataset), candidate.name):
            print_line(f"Labels and new rows are read from {dataset.location}")
            was_balanced = newer_run is not None and newer_run.settings.get("balance") == "true"
            return replace(dataset, is_balanced=was_balanced if balance is None else balance)
    return None
