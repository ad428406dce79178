"""Refitting: retrains finished runs on all rows, including the validation set."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from digitlab.config.baseline_recipe import BASELINES, BaselineRecipe
from digitlab.config.fields import InMemory
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.data.raw_data import is_location
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.execution.session import Session
from digitlab.execution.warm_start import read_warm_start
from digitlab.experiments.child_runs import ChildTask, train_children
from digitlab.experiments.task import Task
from digitlab.experiments.trained_model import read_trained_model
from digitlab.tracking import tags
from digitlab.tracking.artifacts import read_recipe
from digitlab.tracking.models import get_model_uri, read_manifest, read_unlabeled_hashes
from digitlab.tracking.records import RunRecord, find_run, read_epoch_metrics
from digitlab.tracking.runs import Run


def refit_members(session: Session, parent: Run, members: list[RunRecord]) -> list[RunRecord]:
    """Each member keeps its own input shape, extra rows, unlabeled images and class weighting."""
    by_training_data: dict[tuple[Shape, str | None, bool, str | InMemory | None], list[RunRecord]] = defaultdict(list)
    for member in members:
        manifest = read_manifest(get_model_uri(member))
        extra, unlabeled = _find_location(session, member, "extra"), _find_unlabeled(session, member)
        by_training_data[manifest.shape, extra, manifest.is_balanced, unlabeled].append(member)

    refits: dict[str, RunRecord] = {}
    for training_data, group in by_training_data.items():
        group_session = session.with_training_data(*training_data)
        children = [_build_child(group_session, member) for member in group]
        runs = train_children(group_session, parent, children)
        refits |= dict(zip((member.id for member in group), runs, strict=True))
    return [refits[member.id] for member in members]


def _find_location(session: Session, member: RunRecord, option_name: str) -> str | None:
    """The value of the member's option, if it is still readable. A child run inherits it from its parent run."""
    parent = find_run(session.store, member.tags.get(tags.PARENT))
    location = member.settings.get(option_name) or (parent.settings.get(option_name) if parent else None)
    return location if location and is_location(location) else None


def _find_unlabeled(session: Session, member: RunRecord) -> str | InMemory | None:
    unlabeled = session.resolved_options.unlabeled
    if image_count := len(read_unlabeled_hashes(get_model_uri(member))):
        unlabeled = unlabeled or _find_location(session, member, "unlabeled")
        if not (unlabeled or "init" in member.settings):
            raise DigitlabError(
                f"run {member.id} was trained with {image_count:,} unlabeled images that its refit would lack; "
                "pass them again with --unlabeled"
            )
    return unlabeled


def _build_child(session: Session, member: RunRecord) -> ChildTask:
    task = _build_refit_task(session, member)
    original = read_trained_model(session.store, member, session.dataset)
    available = [session.dataset.extra_hashes, *([task.warm_start.training_hashes.labeled] if task.warm_start else [])]
    missing_count = np.count_nonzero(~np.isin(original.training_hashes.labeled, np.concatenate(available)))
    # Hashes of another shape cannot be compared, so there only the presence of extra rows is checked.
    is_comparable = member.tags[tags.IDENTITY] == session.dataset.identity
    if missing_count and (is_comparable or not any(map(len, available))):
        raise DigitlabError(
            f"run {member.id} was trained with {missing_count:,} extra rows that its refit would lack; "
            "pass them again with --extra"
        )
    return ChildTask(
        "refit", f"refit of {member.name}", task, refit_of=member.id, inherited_val=(original.is_val, original.val)
    )


def _build_refit_task(session: Session, member: RunRecord) -> Task:
    store, family = session.store, member.tags[tags.FAMILY]
    if family == "ensemble":
        raise DigitlabError(f"run {member.id} is itself an ensemble, and cannot be refitted; pass its members")
    if member.job == "distill":
        raise DigitlabError(f"run {member.id} is a distilled model, and a refit would lack its teacher")
    recipe: BaselineRecipe | NetworkRecipe | ProbeRecipe
    if family in BASELINES:
        recipe = parse_recipe_yaml(BaselineRecipe, read_recipe(member))
    elif family == "probe":
        recipe = parse_recipe_yaml(ProbeRecipe, read_recipe(member))
    else:
        recipe = _remove_validation_monitoring(
            parse_recipe_yaml(NetworkRecipe, read_recipe(member)), member, read_epoch_metrics(store, member.id)
        )
    warm_start = read_warm_start(store, member.settings["init"]) if "init" in member.settings else None
    return Task.from_recipe(
        session,
        family,
        member.settings["recipe"],
        recipe,
        int(member.settings["seed"]),
        on_all_rows=True,
        warm_start=warm_start,
    )


def _remove_validation_monitoring(
    recipe: NetworkRecipe, member: RunRecord, epoch_metrics: pd.DataFrame
) -> NetworkRecipe:
    """A refit has no validation set, so early stopping and plateau decay become the member's fixed schedule."""
    epochs = min(recipe.epochs, member.metrics.get("kept_epoch", recipe.epochs))
    if epochs < recipe.epochs:
        recipe = replace(recipe, epochs=epochs, min_steps=int(recipe.min_steps * epochs / recipe.epochs))
    recipe = replace(recipe, patience=0, keep_best=False)
    if recipe.schedule != "plateau":
        return recipe
    learning_rates = epoch_metrics.get("learning_rate", pd.Series())[: math.ceil(epochs)]
    decay_count = int((learning_rates.diff() < 0).sum())
    return replace(recipe, schedule="step", decay_epochs=math.ceil(epochs / (decay_count + 1)))
