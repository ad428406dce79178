"""BaselineRecipe: the preprocessing and grid search settings of the KNN, SVM and random forest baselines."""

from dataclasses import dataclass
from typing import Any

import click

from digitlab.config.fields import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_COUNT,
    Condition,
    Group,
    Settings,
    choice,
    declare_setting,
)
from digitlab.errors import DigitlabError

BASELINES = ("svm", "forest", "knn")  # slowest first, which minimizes the wall time of a parallel run
_NO_PCA = Condition(
    lambda recipe, model: not (recipe.forest_components if model == "forest" else recipe.components), "PCA is disabled"
)


def _require_model(name: str) -> Condition:
    return Condition(lambda recipe, model: model != name, "the model is {model}")


@dataclass(frozen=True, kw_only=True)
class BaselineRecipe(Settings):
    components: float = declare_setting(
        Group.MODEL,
        0.95,
        NON_NEGATIVE,
        "PCA components: for KNN and SVM, as a count or a fraction of the variance. 0 uses raw pixels.",
        unused_if=[Condition(lambda recipe, model: model == "forest", "the forest uses forest_components")],
    )
    forest_components: float = declare_setting(
        Group.MODEL,
        0.95,
        NON_NEGATIVE,
        "PCA components: the same, for the random forest.",
        unused_if=[_require_model("forest")],
    )
    blur: float = declare_setting(
        Group.MODEL,
        0.0,
        click.FloatRange(0, 0.5),
        "Gaussian blur: applied before PCA, as a fraction of the side length.",
        unused_if=[_NO_PCA],
    )
    grid_rows: int = declare_setting(
        Group.OPTIMIZATION,
        10_000,
        click.IntRange(30),
        "Grid search subsample: the training rows used for the 3-fold grid search.",
    )
    max_rows: int = declare_setting(
        Group.OPTIMIZATION,
        0,
        COUNT,
        "Training subsample: the maximum row count, since SVM and KNN cost is quadratic in it; lower with over "
        "250 classes. 0 uses all rows.",
    )
    neighbors: tuple[int, ...] = declare_setting(
        Group.MODEL,
        (3, 5, 7, 11),
        POSITIVE_COUNT,
        "KNN neighbor count: the values of k to search.",
        separator=",",
        unused_if=[_require_model("knn")],
    )
    votes: str = declare_setting(
        Group.MODEL,
        "uniform",
        choice("uniform", "distance"),
        "KNN weights: how the neighbors' votes are weighted.",
        unused_if=[_require_model("knn")],
    )
    svm_c: tuple[float, ...] = declare_setting(
        Group.MODEL,
        (1.0, 10.0),
        POSITIVE,
        "SVM regularization: the values of C to search.",
        separator=",",
        unused_if=[_require_model("svm")],
    )
    svm_gamma: tuple[str, ...] = declare_setting(
        Group.MODEL,
        ("scale", "auto"),
        click.STRING,
        "SVM kernel coefficient: the gammas to search; scale, auto, or a multiple of scale.",
        separator=",",
        unused_if=[_require_model("svm")],
    )
    trees: tuple[int, ...] = declare_setting(
        Group.MODEL,
        (100, 200),
        click.IntRange(1, 10_000),
        "Random forest size: the tree counts to search.",
        separator=",",
        unused_if=[_require_model("forest")],
    )
    depths: tuple[int, ...] = declare_setting(
        Group.MODEL,
        (0, 30),
        COUNT,
        "Maximum tree depth: the values to search; 0 is unlimited.",
        separator=",",
        unused_if=[_require_model("forest")],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if empty_names := [name for name, value in self.values().items() if value == ()]:
            raise DigitlabError(f"{empty_names[0]}: needs at least one value")
        for gamma in self.svm_gamma:
            if gamma not in ("scale", "auto") and not (gamma.replace(".", "", 1).isdecimal() and float(gamma)):
                raise DigitlabError(f"svm_gamma: {gamma!r} is not scale, auto or a positive number")

    def get_grid(self, model: str) -> dict[str, tuple[Any, ...]]:
        """Returns the parameter grid of `model`, keyed by setting name."""
        names = {"knn": ["neighbors"], "svm": ["svm_c", "svm_gamma"], "forest": ["trees", "depths"]}[model]
        return {name: getattr(self, name) for name in names}
