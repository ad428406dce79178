"""Hyperparameter search figures: optimization history, parallel coordinates and importances."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from digitlab.reports.style import BLUE, GRAY, ORANGE, create_figure

_COLORMAP = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 64)))  # without yellow, which is faint on white


def report_study(
    output_directory: Path,
    study: optuna.Study,
    get_params: Callable[[FrozenTrial], dict[str, Any]],
    best_number: int,
    objective: str,
) -> None:
    """`get_params` returns the effective hyperparameters that a trial trained with."""
    trials = study.get_trials(False, [TrialState.COMPLETE])
    scores = pd.Series({trial.number: trial.value for trial in trials}, name=objective)
    is_maximized = study.direction == optuna.study.StudyDirection.MAXIMIZE
    _draw_history(output_directory / "history.png", scores, best_number, is_maximized)
    params = pd.DataFrame(map(get_params, trials), scores.index)
    _draw_parallel_coordinates(output_directory / "parallel_coordinates.png", params, scores, best_number, is_maximized)
    # Optuna raises an error if there is only one trial, or if all trials have the same value.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, RuntimeError):
        _draw_importances(
            output_directory / "importance.png", optuna.importance.get_param_importances(study), objective
        )


def _draw_history(path: Path, scores: pd.Series, best_number: int, is_maximized: bool) -> None:
    best_scores = scores.cummax() if is_maximized else scores.cummin()
    with create_figure(path, f"Complete trials; trial {best_number} is the best", (9, 4.5)) as (axes,):
        axes.plot(scores, "o", color=BLUE, label="trial")
        axes.step(scores.index, best_scores, where="post", color=GRAY, label="best so far")
        axes.plot(best_number, scores[best_number], "*", color=ORANGE, markersize=16, label="best")
        axes.set(xlabel="trial", ylabel=scores.name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def _draw_importances(path: Path, importances: dict[str, float], objective: str) -> None:
    with create_figure(path, "Hyperparameter importance", (9, 4), margins=(1.5, 0.6)) as (axes,):
        axes.bar_label(axes.barh(list(importances)[::-1], list(importances.values())[::-1]), fmt="%.2f", padding=3)
        axes.set(xlabel=f"relative importance for the {objective}")


def _draw_parallel_coordinates(
    path: Path, values: pd.DataFrame, scores: pd.Series, best_number: int, is_maximized: bool
) -> None:
    values = values.join(scores).astype(float)
    losses = -scores if is_maximized else scores
    spans = values.max() - values.min()
    heights = ((values - values.min()) / spans).fillna(0.5)
    color_scale = ScalarMappable(cmap=_COLORMAP)
    color_scale.set_clim(losses.min(), losses.max())
    title = f"Each trial's settings; the thick line is trial {best_number}, the best"
    with create_figure(path, title, (10, 5), margins=(0.4, 0.6)) as (axes,):
        for number in losses.sort_values(ascending=False).index:
            width = 3.5 if number == best_number else 1.2
            axes.plot(heights.loc[number].to_numpy(), color=color_scale.to_rgba(losses[number]), linewidth=width)
        for index, name in enumerate(values):
            axes.axvline(index, color=GRAY, linewidth=0.8)
            is_discrete = values[name].nunique() <= 4
            for tick in (
                values[name].unique() if is_discrete else np.linspace(values[name].min(), values[name].max(), 5)
            ):
                height = (tick - values[name].min()) / spans[name] if spans[name] else 0.5
                box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
                axes.text(index + 0.03, height, f"{tick:.3g}", va="center", fontsize=8, bbox=box)
        axes.set_xticks(range(values.shape[1]), list(values))
        axes.set(yticks=[], frame_on=False, xlim=(-0.2, values.shape[1] - 0.6))
