"""Initialization: how --network, --init, --unlabeled and `--recipe RUN_ID` modify a job's recipes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from digitlab.config.network_recipe import NetworkRecipe

PRETRAINED_PREFIX = "timm:"
_WARM_START_LR_MULTIPLIER = 0.3  # the full peak learning rate would cause catastrophic forgetting
# Wrong pseudo-labels are corrected over many steps at a high learning rate.
_UNLABELED_PASSES, _UNLABELED_BATCH_SIZE, _MAX_UNLABELED_STEP_MULTIPLIER = 30, 128, 6


@dataclass(frozen=True)
class Initialization:
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the settings that --network or --init determines
    is_warm_start: bool = False
    unlabeled_count: int = 0
    run_recipes: Mapping[str, Any] = field(default_factory=dict)  # the recipes of earlier runs, by run ID
    inherited_options: frozenset[str] = frozenset()  # the options copied from such a run
    measurements: str | None = None  # the JSON from which such a run's plan was computed

    def adjust_recipe(self, recipe: Any) -> Any:
        """Adjusts a named recipe's optimization settings to the network and to unlabeled images."""
        if not isinstance(recipe, NetworkRecipe):
            return recipe
        if self.fixed.get("made_by", "").startswith(PRETRAINED_PREFIX):
            length: dict[str, Any] = {"epochs": min(recipe.epochs, 8), "min_steps": min(recipe.min_steps, 120)}
            optimizer: dict[str, Any] = {"optimizer": "adamw", "learning_rate": 5e-4, "weight_decay": 0.01}
            recipe = replace(recipe, **length, **optimizer, batch_size=32, focus=0, warmup=0.1, settle_steps=0)
        elif self.fixed.get("made_by"):
            recipe = replace(recipe, batch_size=min(recipe.batch_size, 128), muon_rate=recipe.muon_rate / 2)
        if self.unlabeled_count:
            batch_size = min(recipe.batch_size, _UNLABELED_BATCH_SIZE)
            step_count = _UNLABELED_PASSES * self.unlabeled_count // batch_size
            min_steps = min(max(step_count, recipe.min_steps), _MAX_UNLABELED_STEP_MULTIPLIER * recipe.min_steps)
            recipe = replace(recipe, augment=True, batch_size=batch_size, min_steps=min_steps)
        if self.is_warm_start:
            recipe = replace(
                recipe,
                learning_rate=recipe.learning_rate * _WARM_START_LR_MULTIPLIER,
                muon_rate=recipe.muon_rate * _WARM_START_LR_MULTIPLIER,
            )
        return recipe
