"""Search spaces: the hyperparameters that Optuna samples, and the recipe built from a trial's values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from optuna.trial import BaseTrial

from digitlab.config.layers import parse_layers
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.options import Search
from digitlab.config.recipes import apply_overrides
from digitlab.models.family import Range, SearchSpace

_TRIAL_LENGTH_SETTINGS = {"epochs", "min_steps"}  # as search options, these apply to trials only


@dataclass(frozen=True)
class Space:
    trial_overrides: Mapping[str, Any]  # applied to the base recipe to shorten trials
    sample_recipe: Callable[[NetworkRecipe, BaseTrial, SearchSpace], NetworkRecipe]
    first_trial: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class SearchScope:
    """A search space with the base recipe and overrides of one search."""

    space: Space
    base: str
    full_recipe: NetworkRecipe  # the full-length recipe, to which the best values are applied
    trial_recipe: NetworkRecipe  # the shortened recipe that trials train


def _sample_multipliers(recipe: NetworkRecipe, trial: BaseTrial, ranges: SearchSpace) -> NetworkRecipe:
    """Samples multipliers of the values in `recipe`, so that the space applies to any recipe."""
    values = {name: _suggest_value(trial, name, bounds) for name, bounds in ranges.items() if isinstance(bounds, Range)}
    if "extra_layers" in values:
        recipe = _add_layers(recipe, int(values.pop("extra_layers")))
    settings: dict[str, Any] = {name: getattr(recipe, name) * multiplier for name, multiplier in values.items()}
    settings["augment_strength"] = min(3, settings["augment_strength"])
    return replace(recipe, **settings)


def _suggest_value(trial: BaseTrial, name: str, bounds: Range) -> float:
    if isinstance(bounds.low, int):
        return trial.suggest_int(name, bounds.low, int(bounds.high))
    return trial.suggest_float(name, bounds.low, bounds.high, step=bounds.step, log=bounds.log)


def _add_layers(recipe: NetworkRecipe, layer_count: int) -> NetworkRecipe:
    """Inserts the layers near the output, where feature maps are smallest and depth is cheapest."""
    tokens = recipe.layers.split()
    layers = parse_layers(recipe.layers)
    if sized_indices := [index for index, layer in enumerate(layers) if layer.size]:
        last_index = sized_indices[-1]
        tokens[last_index:last_index] = [
            f"{tokens[last_index][0]}{layers[last_index].size}",
            "bn",
            "relu",
        ] * layer_count
    return replace(recipe, layers=" ".join(tokens))


def _sample_architecture(recipe: NetworkRecipe, trial: BaseTrial, ranges: SearchSpace) -> NetworkRecipe:
    depth = trial.suggest_int("conv_layers", 2, 4)
    filters = trial.suggest_categorical("first_filters", [16, 32, 64])
    kernel = trial.suggest_categorical("kernel", [3, 5, 7])
    norm = "bn " if trial.suggest_categorical("batch_norm", [True, False]) else ""
    dense = trial.suggest_categorical("dense", [32, 64, 128, 256])
    blocks = [f"c{min(256, filters * 2**index)}k{kernel} {norm}relu pool" for index in range(depth)]
    return replace(recipe, layers=f"{' '.join(blocks)} drop d{dense} relu drop")


SPACES = {
    "default": Space(
        trial_overrides={"epochs": 2, "min_steps": 120},
        sample_recipe=_sample_multipliers,
        first_trial={"extra_layers": 0, "width": 1, "learning_rate": 1, "muon_rate": 1, "augment_strength": 1},
    ),
    "architecture": Space(trial_overrides={"epochs": 5, "schedule": "constant"}, sample_recipe=_sample_architecture),
}


def build_search_scope(options: Search) -> SearchScope:
    space = SPACES[options.space]
    length_overrides = {name: value for name, value in options.overrides.items() if name in _TRIAL_LENGTH_SETTINGS}
    other_overrides = {name: value for name, value in options.overrides.items() if name not in length_overrides}
    full = replace(options, overrides=other_overrides).get_recipe(options.base)
    trial_overrides = {name: value for name, value in space.trial_overrides.items() if name not in other_overrides}
    trial_overrides["epochs"] = min(trial_overrides["epochs"], full.epochs)
    return SearchScope(
        space, options.base, full, apply_overrides(apply_overrides(full, trial_overrides), length_overrides)
    )
