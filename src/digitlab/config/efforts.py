"""The options of each pipeline step at each `--effort`. Omitted options keep the job's default."""

import math
from itertools import cycle, islice
from typing import Any

from digitlab.config.recipes import MEMBER_COUNTS, MEMBER_RECIPES

_QUICK_LENGTH = {"epochs": 2, "min_steps": 150}

EFFORTS: dict[str, dict[str, dict[str, Any]]] = {
    "quick": {
        "baseline": {"grid_rows": 1500, "max_rows": 10_000},
        "mlp": _QUICK_LENGTH,
        "cnn": {"recipe": "sprint"},
        "search": {"trials": 4, "epochs": 0.5, "min_steps": 60},
        "ensemble": {"members": 2, "recipe": ("default",), **_QUICK_LENGTH},
    },
    "standard": {"search": {"trials": 5}, "ensemble": {"members": 6}},
    "best": {"search": {"trials": 20}, "ensemble": {"members": 13, "refit": True}},
}


def get_effort_steps(effort: str, kind: str) -> dict[str, dict[str, Any]]:
    """Returns the options by step. The ensemble gets the member recipes of `kind`, then the best search trial."""
    steps = EFFORTS[effort]
    if "recipe" in steps["ensemble"]:
        return steps
    # Image kinds with fewer members train each member for longer.
    recipe_count = math.ceil((steps["ensemble"]["members"] - 1) * MEMBER_COUNTS[kind] / MEMBER_COUNTS["marks"])
    ensemble_options = {"members": recipe_count + 1, "recipe": tuple(islice(cycle(MEMBER_RECIPES[kind]), recipe_count))}
    return steps | {"ensemble": steps["ensemble"] | ensemble_options}
