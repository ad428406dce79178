"""Reports changed settings that have no effect, from the `unused_if` and `ignored_if` conditions that they declare."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from digitlab.config.base_options import JobOptions, RecipeOptions
from digitlab.config.baseline_recipe import BASELINES
from digitlab.config.image_profile import ImageProfile
from digitlab.config.options import Ablate, Baseline, Ensemble, Search
from digitlab.config.recipes import MEMBER_RECIPES, resolve_recipe
from digitlab.errors import DigitlabError


def validate_settings_used(options: JobOptions) -> None:
    """Rejects a changed setting that cannot affect the model, because the run would log a misleading parameter."""
    for name, reason in _find_unused_changes(options).items():
        raise DigitlabError(f"{name}: would have no effect, because {reason}")


def validate_settings_before_loading(options: JobOptions) -> None:
    """The image profile is not known yet, so this passes any setting that photographs would use."""
    if {"network", "init", "unlabeled"} & set(options.get_changed_options()):  # these may still change the recipe
        return
    if _find_unused_changes(replace(options, profile=ImageProfile("photographs", "none"))):
        validate_settings_used(options)


def describe_unused_options(options: JobOptions) -> list[str]:
    """Returns a warning for each changed option that this job ignores."""
    reasons = options.find_ignored_settings()
    return [
        f"--{name} has no effect here, because {reasons[name]}"
        for name in options.get_changed_options()
        if name in reasons
    ]


def _find_unused_changes(options: JobOptions) -> dict[str, str]:
    """Maps each changed setting or option that has no effect to the reason."""
    reasons = _find_unused_overrides(options)
    if isinstance(options, Ablate):
        for name, variants in options.build_variants().items():
            reasons |= _intersect_reasons({name}, [variant.find_unused_settings() for variant in variants.values()])
        return reasons
    changed = options.get_changed_options()
    return reasons | {name: reason for name, reason in options.find_unused_settings().items() if name in changed}


def _find_unused_overrides(options: JobOptions) -> dict[str, str]:
    """Returns the changed recipe settings that no model of the job uses."""
    changed_names: set[str] = set()
    reasons_by_model: list[dict[str, str]] = []
    for name in _get_recipe_names(options):
        recipe = options.get_recipe(name)
        changed_names |= _find_changed_settings(name, recipe, options)
        if isinstance(options, Baseline):
            models = BASELINES if options.model == "all" else (options.model,)
            reasons_by_model += [recipe.find_unused_settings(model=model) for model in models]
        elif isinstance(options, Ablate):
            for variants in options.build_variants().values():
                reasons_by_model += [variant.find_unused_settings() for variant in variants.values()]
        else:
            reasons_by_model.append(recipe.find_unused_settings())
    return _intersect_reasons(changed_names, reasons_by_model)


def _intersect_reasons(names: set[str], reasons_by_model: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {
        name: reasons_by_model[0][name]
        for name in sorted(names)
        if all(name in reasons for reasons in reasons_by_model)
    }


def _get_recipe_names(options: JobOptions) -> Sequence[str]:
    if isinstance(options, RecipeOptions):
        return [options.recipe]
    if isinstance(options, Search):
        return [options.base]
    if isinstance(options, Ensemble) and not options.runs and not options.study:  # a study's recipes are not known yet
        return (options.recipe or MEMBER_RECIPES[options.profile.kind])[: options.member_count]
    return []


def _find_changed_settings(name: str, recipe: Any, options: JobOptions) -> set[str]:
    """Returns the settings that the options or a recipe file change from the base recipe.

    A file that lists most settings is a run's logged recipe, so its values do not count as changes.
    """
    base_name = name
    explicit_names = set(options.overrides)
    if name not in options.get_named_recipes():
        import yaml

        values = yaml.safe_load(Path(name).expanduser().read_bytes())
        if len(values) < len(recipe.get_declared_fields()) / 2:
            base_name = str(values.pop("base", "default"))
            explicit_names |= set(values)
    base = resolve_recipe(base_name, options.get_named_recipes(), {})
    return {setting for setting in explicit_names if getattr(recipe, setting) != getattr(base, setting)}
