"""Champion lookup: resolves the registered model and the version that a command uses."""

import contextlib
from pathlib import Path

from digitlab.config.base_options import ModelOptions
from digitlab.errors import DigitlabError, MissingError
from digitlab.execution.session import Session
from digitlab.registry.alias_history import AliasHistory
from digitlab.registry.lineage import add_name_prefix, match_version
from digitlab.registry.task_match import LabeledHashes
from digitlab.tracking.loading import LoadedModel, load_model
from digitlab.tracking.registry import Version, get_champion, list_registered_models
from digitlab.tracking.store import STORE_ERRORS, Store


def load_champion(version: Version) -> LoadedModel:
    try:
        return LoadedModel(version.uri)
    except MissingError as error:
        raise MissingError(f"{error}; 'digitlab rollback' or 'digitlab pipeline' sets a new champion") from None


def get_current_champion(store: Store, name: str) -> Version | None:
    """Also records a manual alias change in the alias history, unless the user has read-only access."""
    try:
        return AliasHistory(store, name).champion
    except STORE_ERRORS:
        return get_champion(store, name)


def find_champion(session: Session, by_data: bool, allow_single_model: bool) -> Version:
    """Selects by `--name`, else by the data's training images, else the only champion if that is unambiguous."""
    store = session.store
    if session.resolved_options.name:
        names = [_validate_registered_name(store, session.resolved_options.name)]
    elif by_data and session.labeled_dataset and (model := session.find_registered_model()):
        names = [model.name]
    elif allow_single_model or not (by_data and session.labeled_dataset):
        names = [model.name for model in list_registered_models(store) if model.champion_number]
    else:
        names = []
    if len(names) > 1:
        raise DigitlabError(f"several datasets have a champion ({', '.join(names)}); choose with --name")
    if not names or not (version := get_current_champion(store, names[0])):
        raise DigitlabError("this data has no champion yet; run 'digitlab promote', or name a model with --model")
    return version


def find_serving_champion(session: Session, by_data: bool) -> Version:
    """The champion, validated against the data's labels, as a submission or an export requires."""
    version = find_champion(session, by_data, allow_single_model=False)
    if by_data and (dataset := session.labeled_dataset):
        with contextlib.suppress(MissingError):  # reported by load_champion
            if staleness := match_version(LabeledHashes.from_dataset(dataset), version).describe_staleness():
                raise DigitlabError(
                    f"the champion, {version.uri}, does not match {dataset.location}: {staleness}; "
                    "retrain with 'digitlab pipeline', or train a model and promote it"
                )
    return version


def choose_model(session: Session) -> LoadedModel:
    """`--model`, or else the champion of `--name` or `--data`, or else the only champion."""
    options = session.options
    assert isinstance(options, ModelOptions)
    if options.model:
        return load_model(session.store, options.model)
    return load_champion(find_serving_champion(session, by_data=bool(options.data)))


def resolve_model_name(session: Session, allow_single_model: bool) -> str:
    if session.resolved_options.name:
        return _validate_registered_name(session.store, session.resolved_options.name)
    if allow_single_model and len(models := list_registered_models(session.store)) == 1:
        return models[0].name
    if allow_single_model and models and not Path("data").exists():
        names = ", ".join(model.name for model in models)
        raise DigitlabError(f"several models are registered ({names}); choose with --name")
    if model := session.find_registered_model():
        return model.name
    raise DigitlabError("no model of this data is registered; run 'digitlab ensemble', or promote a run with --model")


def _validate_registered_name(store: Store, requested_name: str) -> str:
    names = [model.name for model in list_registered_models(store)]
    name = add_name_prefix(requested_name)
    if name not in names:
        raise DigitlabError(f"there is no registered model {name!r}; there are: {', '.join(names) or 'none'}")
    return name
