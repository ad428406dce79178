"""`Task`: the specification of one model to train, excluding the hardware."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from digitlab.config.baseline_recipe import BASELINES
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.execution.run_names import format_recipe_name
from digitlab.execution.session import Session
from digitlab.execution.warm_start import WarmStart
from digitlab.models.family import ModelFamily
from digitlab.models.network_families import create_network_family
from digitlab.models.probe_family import ProbeFamily
from digitlab.models.sklearn_family import SklearnFamily
from digitlab.tracking.models import TrainingHashes


@dataclass(frozen=True)
class Teacher:
    uri: str
    probabilities: np.ndarray  # of the rows outside the holdout, then of the extra and the unlabeled rows
    training_hashes: TrainingHashes
    is_retrained: bool  # its main component stands in for it

    def describe(self) -> str:
        suffix = ", whose main component was retrained without the validation rows" if self.is_retrained else ""
        return f"The teacher is {self.uri}{suffix}"


@dataclass(frozen=True)
class Task:
    family: ModelFamily
    recipe_name: str
    seed: int
    folds: int = 1
    fold: int = 0
    on_all_rows: bool = False
    warm_start: WarmStart | None = None
    teacher: Teacher | None = None
    splits: tuple[str, ...] | None = None  # the evaluation splits to score; None means all
    # The `time.time()` by which training should end. It is part of no setting or fingerprint.
    deadline: float | None = field(default=None, compare=False)
    concurrency: int = 0  # the worker count that a plan assumed, if the task is planned

    @classmethod
    def from_recipe(
        cls, session: Session, family_name: str | None, recipe_name: str, recipe: Any, seed: int, **fields: Any
    ) -> Self:
        """If `family_name` is None, the family is inferred from the recipe's layers."""
        warm_start = fields.pop("warm_start", session.warm_start)
        family: ModelFamily
        if family_name in BASELINES:
            family = SklearnFamily(str(family_name), recipe)
        elif family_name == "probe":
            family = ProbeFamily("probe", recipe)
        else:
            family = create_network_family(
                recipe, session.model_factory, has_weights=warm_start is not None, name=family_name
            )
        return cls(family, recipe_name, seed, warm_start=warm_start, **fields)

    @property
    def name(self) -> str:
        if isinstance(self.family, ProbeFamily):
            recipe = self.family.recipe
            backbone = Path(recipe.backbone.removeprefix(PRETRAINED_PREFIX)).name.partition(".")[0]
            return f"probe {backbone} at {recipe.resolution}"
        kind = "distilled" if self.teacher else self.family.name
        name = f"{kind} {format_recipe_name(self.recipe_name, self.family.recipe.values())}"
        return f"{name}, {self.folds} folds" if self.folds > 1 else name

    def get_settings(self) -> dict[str, Any]:
        settings = {"recipe": self.recipe_name, "seed": self.seed, "folds": self.folds, **self.family.recipe.values()}
        if self.warm_start:
            settings["init"] = self.warm_start.uri
        if self.teacher:
            settings["model"] = self.teacher.uri
        return settings if self.family.uses_torch else {"model": self.family.name, **settings}
