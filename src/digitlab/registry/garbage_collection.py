"""`digitlab clean`: garbage collection of unused logged models."""

import pandas as pd

from digitlab.console import print_line, print_table
from digitlab.errors import DigitlabError, MissingError
from digitlab.tracking import tags
from digitlab.tracking.logged_models import (
    LoggedModel,
    delete_model,
    get_artifact_size,
    is_managed,
    list_logged_models,
    remove_model_tag,
    select_models_in_store,
)
from digitlab.tracking.models import read_members
from digitlab.tracking.records import RunRecord, find_run, find_runs
from digitlab.tracking.registry import Version, list_versions, parse_run_id
from digitlab.tracking.store import STORE_ERRORS, Store, is_forbidden

type UnusedModel = tuple[LoggedModel, RunRecord | None, str]  # the model, its run and its category


def clean_store(store: Store, delete: bool) -> pd.DataFrame:
    """Returns the unused models. Deletes only models: each run keeps its settings, metrics and reports."""
    unused_models = _drop_external_models(store, _find_unused_models(store))
    if not unused_models:
        print_line("Nothing to clean")
        return pd.DataFrame()
    sizes = pd.DataFrame(
        {"model_uri": model.uri, "category": category, "MB": get_artifact_size(model.location) / 1e6}
        for model, _, category in unused_models
    )
    totals = sizes.groupby("category", as_index=False).agg(count=("MB", "size"), MB=("MB", "sum"))
    print_table(totals.rename(columns={"category": "models of"}))
    if not delete:
        print_line(f"'digitlab clean --yes' deletes these {_format_total(sizes)}")
        return sizes
    is_deleted = [_delete_if_permitted(store, model, run) for model, run, _ in unused_models]
    print_line(f"Deleted {_format_total(sizes[is_deleted])}")
    if forbidden_count := is_deleted.count(False):
        raise DigitlabError(
            f"{forbidden_count:,} model(s) were not deleted: this account lacks the MANAGE permission on their "
            "experiments. An admin, or the account that created the experiment, can run 'digitlab clean --yes'"
        )
    return sizes


def _find_unused_models(store: Store) -> list[UnusedModel]:
    """Reads everything before anything is deleted, so a read error leaves the store as it is."""
    versions = list_versions(store, None)
    registered_run_ids = {version.run_id or parse_run_id(version.source) for version in versions}
    sources = " ".join(version.source for version in versions)
    member_ids, are_members_known = _collect_member_ids(store, versions)
    # A running job may reuse any finished child run on its dataset.
    busy_identities = {run.tags.get(tags.IDENTITY) for run in find_runs(store, "RUNNING", {}, all_experiments=True)} - {
        None
    }
    unused_models = []
    unverified_count = 0
    for model in list_logged_models(store):
        if not model.is_tagged and not model.has_settings:
            continue
        if model.run_id in registered_run_ids or model.id in sources:
            continue
        try:
            run = find_run(store, model.run_id)
        except STORE_ERRORS as error:
            if not is_forbidden(error):
                raise
            unverified_count += 1
            continue
        is_active = run is not None and not run.is_deleted
        if (
            run
            and is_active
            and (run.id in member_ids or run.status == "RUNNING" or run.tags.get(tags.IDENTITY) in busy_identities)
        ):
            continue
        if (category := _categorize_model(model, run)) and is_managed(model, run):
            if is_active and not are_members_known:
                unverified_count += 1
            else:
                unused_models.append((model, run, category))
    if unverified_count:
        print_line(
            f"Keeping {unverified_count:,} model(s) whose use this account cannot check (HTTP 403); an admin can"
        )
    return unused_models


def _read_member_ids(store: Store, version: Version) -> set[str]:
    """Returns the member runs that refitting, ensembling or adapting `version` requires."""
    if tags.FORMAT not in version.tags:  # registered by another tool
        return set()
    run = find_run(store, version.run_id or parse_run_id(version.source))
    lineage_tags = {**(run.tags if run else {}), **version.tags}
    try:
        members = read_members(version.uri, lineage_tags)
    except MissingError:
        return set()
    return {*members.included, *members.trained}


def _collect_member_ids(store: Store, versions: list[Version]) -> tuple[set[str], bool]:
    """Also returns whether the set is complete. A non-admin gets HTTP 403 for both purged and hidden runs."""
    member_ids: set[str] = set()
    is_complete = True
    for version in versions:
        try:
            member_ids |= _read_member_ids(store, version)
        except STORE_ERRORS as error:
            if not is_forbidden(error):
                raise
            is_complete = False
    return member_ids, is_complete


def _categorize_model(model: LoggedModel, run: RunRecord | None) -> str | None:
    if run is None or run.is_deleted:
        return "deleted runs"
    if run.model_uri != model.uri:
        return "failed uploads"
    return f"{run.job}s" if run.job in tags.CHILD_JOBS else None


def _drop_external_models(store: Store, candidates: list[UnusedModel]) -> list[UnusedModel]:
    models = [model for model, _, _ in candidates]
    internal_models = set(select_models_in_store(store, models))
    if external_models := [model for model in models if model not in internal_models]:
        print_line(
            f"Keeping {len(external_models):,} model(s) whose files are outside this store or shared with another, "
            f"such as {external_models[0].location}"
        )
    return [candidate for candidate in candidates if candidate[0] in internal_models]


def _delete_if_permitted(store: Store, model: LoggedModel, run: RunRecord | None) -> bool:
    try:
        delete_model(store, model.id)
    except STORE_ERRORS as error:
        if is_forbidden(error):
            return False
        raise
    if run and run.model_uri == model.uri:
        remove_model_tag(store, run)
    return True


def _format_total(sizes: pd.DataFrame) -> str:
    return f"{len(sizes):,} model(s), {sizes['MB'].sum():,.1f} MB"
