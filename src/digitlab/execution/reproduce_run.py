"""`--recipe RUN_ID`: reproduces an earlier run's settings. Explicit options take precedence."""

import os
from collections.abc import Mapping
from typing import Any

from digitlab.config.base_options import JobOptions
from digitlab.config.baseline_recipe import BASELINES, BaselineRecipe
from digitlab.config.fields import InMemory
from digitlab.config.initialization import PRETRAINED_PREFIX, Initialization
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.options import Pipeline
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.data.raw_data import is_location, resolve_location
from digitlab.errors import DigitlabError
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import upgrade_settings
from digitlab.tracking.records import RunRecord, find_run, read_run
from digitlab.tracking.store import Store

_TRAINING_OPTIONS = "seed", "folds", "precision", "threads", "balance", "metric", "init", "model"
_PIPELINE_OPTIONS = "minutes", "effort", "adapt", "pretrained", "backbone", "workers"
_RECIPE_CLASSES: dict[str | None, type[NetworkRecipe | BaselineRecipe | ProbeRecipe]] = {
    **dict.fromkeys(BASELINES, BaselineRecipe),
    "cnn": NetworkRecipe,
    "mlp": NetworkRecipe,
    "probe": ProbeRecipe,
}
_DATA_OPTIONS = (
    "data",
    "label_column",
    "label_pattern",
    "skip_unreadable",
    "pixel_range",
    "size",
    "colour",
    "transpose",
    "kind",
    "groups",
    "extra",
    "unlabeled",
)


def reproduce_options(job: type[JobOptions], values: Mapping[str, Any], run_ids: list[str], store: Store) -> JobOptions:
    """With several `run_ids`, as for an ensemble, only the recipes are inherited."""
    runs = [read_run(store, run_id) for run_id in run_ids]
    if job is Pipeline:
        return _reproduce_pipeline(values, runs[0], store)
    recipes = {run.id: _read_run_recipe(run, job) for run in runs}
    explicit = {name: value for name, value in values.items() if value is not None}
    previous = _read_run_options(runs[0], store, explicit.get("data")) if len(runs) == 1 else {}
    if "device" in explicit or "folds" not in job.get_declared_fields():
        previous = {name: value for name, value in previous.items() if name not in ("precision", "threads")}
    inherited = {
        name: value for name, value in previous.items() if name in job.get_declared_fields() and name not in explicit
    }
    return job.parse(inherited | explicit, Initialization(run_recipes=recipes, inherited_options=frozenset(inherited)))


def read_data_options(run: RunRecord, store: Store, data: object) -> dict[str, str]:
    """How `run` read and weighted its data, without any extra or unlabeled images that are no longer readable."""
    options = _read_run_options(run, store, data)
    return {
        name: value
        for name, value in options.items()
        if name in (*_DATA_OPTIONS, "balance") and (name not in ("extra", "unlabeled") or is_location(value))
    }


def _reproduce_pipeline(values: Mapping[str, Any], run: RunRecord, store: Store) -> JobOptions:
    """Inherits the options, and the measurements from which the same plan follows."""
    if run.job != "pipeline":
        raise DigitlabError(f"recipe: run {run.id} ({run.name}) is not a pipeline; pass a run that is")
    explicit = {name: value for name, value in values.items() if value is not None}
    previous = _read_run_options(run, store, explicit.get("data"))
    previous |= {name: run.settings[name] for name in _PIPELINE_OPTIONS if name in run.settings}
    # The pipeline logs the input shape of its own networks, and its probes choose another unless one was given.
    for name in {"size", "colour", "kind"} - set(run.tags.get(tags.EXPLICIT_OPTIONS, "size,colour,kind").split(",")):
        previous.pop(name, None)
    if changed := [name for name in ("minutes", "effort") if name in explicit]:
        raise DigitlabError(f"{changed[0]}: would have no effect, because run {run.id} determines the plan")
    inherited = {
        name: value
        for name, value in previous.items()
        if name in Pipeline.get_declared_fields() and name not in explicit
    }
    origin = Initialization(inherited_options=frozenset(inherited), measurements=run.tags.get(tags.MEASUREMENTS, "{}"))
    return Pipeline.parse(inherited | explicit, origin)


def _read_run_recipe(run: RunRecord, job: type[JobOptions]) -> NetworkRecipe | BaselineRecipe | ProbeRecipe:
    family = run.tags.get(tags.FAMILY)
    if family not in _RECIPE_CLASSES:
        raise DigitlabError(f"recipe: run {run.id} ({run.name}) did not train a single model; pass a run that did")
    recipe_class = _RECIPE_CLASSES[family]
    if not isinstance(job.recipes["default"], recipe_class):
        raise DigitlabError(f"recipe: run {run.id} trained a {family}, which {job.__name__.lower()} does not support")
    values: dict[str, Any] = {
        name: value for name, value in run.settings.items() if name in recipe_class.get_declared_fields()
    }
    return recipe_class(**values)


def _read_run_options(run: RunRecord, store: Store, data: object) -> dict[str, str]:
    """Data options are inherited only for the same `data`. A child run takes them from its parent run."""
    settings = upgrade_settings(run)
    parent = find_run(store, run.tags.get(tags.PARENT))
    if parent and parent.tags.get(tags.IDENTITY) == run.tags[tags.IDENTITY]:
        settings = {name: value for name, value in parent.settings.items() if name in _DATA_OPTIONS} | settings
    is_same_data = data is None or (
        isinstance(data, str | os.PathLike) and str(resolve_location(str(data))) == settings["data"]
    )
    options = {
        name: settings[name] for name in _TRAINING_OPTIONS + (_DATA_OPTIONS if is_same_data else ()) if name in settings
    }
    if data is None and options["data"] == repr(InMemory(None)):
        raise DigitlabError(f"run {run.id} used in-memory data; pass data again")
    if settings.get("made_by", "").startswith(PRETRAINED_PREFIX):
        options["network"] = settings["made_by"]
    return options
