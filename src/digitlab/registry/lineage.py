"""Maps a dataset to its registered model. Revisions of a dataset share one; a different task gets another."""

import contextlib
import enum

from digitlab.data.raw_data import IN_MEMORY_NAME
from digitlab.errors import DigitlabError, MissingError
from digitlab.registry.task_match import LabeledHashes, TaskMatch, match_tasks
from digitlab.tracking import tags
from digitlab.tracking.records import RunRecord
from digitlab.tracking.registry import (
    NAME_PREFIX,
    RegisteredModel,
    Version,
    add_version,
    create_registered_model,
    list_registered_models,
    list_versions,
)
from digitlab.tracking.store import Store

# A small subset of a large dataset, such as `sample` of MNIST, is unrelated unless it has the same name.
_MIN_FRACTION_OF_LARGER = 0.1
_MIN_AGREEMENT_WITHOUT_NAME = 0.9


class _Relation(enum.IntEnum):
    UNRELATED = 0
    AMBIGUOUS = 1  # either a revision or a different task
    REVISION = 2
    IDENTICAL = 3


def add_name_prefix(name: str) -> str:
    return name if name.startswith(NAME_PREFIX) else NAME_PREFIX + name


def find_registered_model(store: Store, data: LabeledHashes, requested_name: str | None) -> RegisteredModel | None:
    """Returns the model named by `--name`, or else the one with `data`'s task. Raises if the match is ambiguous."""
    models, is_certain = find_candidate_models(store, data, requested_name)
    if len(models) > 1:
        names = " and ".join(model.name for model in models)
        raise DigitlabError(f"this data belongs equally to {names}; choose with --name")
    if models and not is_certain:
        raise DigitlabError(
            f"this data has the images of {models[0].name}, but other classes or many other labels; give "
            f"--name {models[0].name.removeprefix(NAME_PREFIX)} if it is the same task, "
            "or a new --name if it is another"
        )
    return models[0] if models else None


def find_candidate_models(
    store: Store, data: LabeledHashes, requested_name: str | None
) -> tuple[list[RegisteredModel], bool]:
    """Returns the best-matching models, and whether `data` certainly has their task."""
    models = list_registered_models(store)
    if requested_name:
        return [model for model in models if model.name == add_name_prefix(requested_name)], True
    relations = {model: _find_relation(store, model, data) for model in models}
    ranks = {
        model: (relation >= _Relation.REVISION, model.name == NAME_PREFIX + data.name, relation)
        for model, relation in relations.items()
        if relation
    }
    best = max(ranks.values(), default=(True,))
    return [model for model, rank in ranks.items() if rank == best], best[0]


def belongs_to(store: Store, data: LabeledHashes, name: str) -> bool:
    models = [model for model in list_registered_models(store) if model.name == name]
    return any(_find_relation(store, model, data) >= _Relation.REVISION for model in models)


def register_run(store: Store, run: RunRecord, requested_name: str | None) -> Version:
    if run.job == "fold":
        raise DigitlabError(f"run {run.id} is one fold; register its parent, whose model uses all the folds")
    data = LabeledHashes.from_run(run)
    requested_name = requested_name or run.tags.get(tags.NAME)
    registered_model = find_registered_model(store, data, requested_name)
    # Stored hashes match only under the same read options. `tags.LINEAGE` was resolved from the images themselves.
    if not (registered_model or requested_name) and tags.LINEAGE in run.tags:
        registered_model = find_registered_model(store, data, run.tags[tags.LINEAGE])
    return add_version(
        store, registered_model.name if registered_model else _claim_name(store, data, requested_name), run
    )


def match_version(data: LabeledHashes, version: Version) -> TaskMatch:
    return match_tasks(data, LabeledHashes.from_model(version.uri, version.run_id, version.tags.get(tags.DATASET, "")))


def _find_relation(store: Store, model: RegisteredModel, data: LabeledHashes) -> _Relation:
    """Compares `data` with the champion's dataset, or else with that of the newest version whose files exist."""
    model_versions = list_versions(store, model.name)
    if data.identity in (model.first_identity, *(version.tags.get(tags.IDENTITY) for version in model_versions)):
        return _Relation.IDENTICAL
    for version in sorted(
        model_versions, key=lambda version: (version.number != model.champion_number, -version.number)
    ):
        with contextlib.suppress(MissingError):
            has_same_name = data.name in (version.tags.get(tags.DATASET), model.name.removeprefix(NAME_PREFIX))
            return _classify_match(match_version(data, version), has_same_name, data.name == IN_MEMORY_NAME)
    return _Relation.UNRELATED


def _classify_match(match: TaskMatch, has_same_name: bool, is_in_memory: bool) -> _Relation:
    smaller_count, larger_count = sorted((match.data_count, match.model_count))
    is_small_subset = match.shared_count <= _MIN_FRACTION_OF_LARGER * larger_count and not has_same_name
    if match.shared_count <= smaller_count / 2 or is_small_subset or match.is_other_task:
        return _Relation.UNRELATED
    if not has_same_name and (match.added_classes or match.removed_classes):
        return _Relation.UNRELATED
    # All in-memory datasets share one name, so it does not show that a reduced or relabeled task is a revision.
    is_changed = match.removed_classes or match.label_agreement < _MIN_AGREEMENT_WITHOUT_NAME
    return _Relation.AMBIGUOUS if is_changed and (is_in_memory or not has_same_name) else _Relation.REVISION


def _claim_name(store: Store, data: LabeledHashes, requested_name: str | None) -> str:
    """Creates the registered model, with a hash suffix if unrelated data has the name. Safe under concurrency."""
    suffixes = ["", f"-{data.identity[:8]}", f"-{data.identity}"]
    for name in (
        [add_name_prefix(requested_name)]
        if requested_name
        else [NAME_PREFIX + data.name + suffix for suffix in suffixes]
    ):
        if create_registered_model(store, name, data.identity):
            return name
        for model in list_registered_models(store):
            if model.name == name and (
                requested_name or model.first_identity == data.identity or not list_versions(store, name)
            ):
                return name
    raise DigitlabError(f"the registered model {name} was not created by digitlab; choose another --name")
