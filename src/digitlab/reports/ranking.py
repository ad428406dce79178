"""Model comparison figures: the leaderboard, and accuracy against ensemble size."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from digitlab.reports.style import BLUE, GRAY, clip_axis_at_one, create_figure, format_label, save_table

_MAX_RUNS = 20


def report_leaderboard(output_directory: Path, leaderboard: pd.DataFrame, metric_title: str) -> None:
    save_table(output_directory / "leaderboard.csv", leaderboard)
    shown = leaderboard.head(_MAX_RUNS)
    names = [f"{rank}. {format_label(name, 34)}" for rank, name in zip(shown["rank"], shown["name"], strict=True)]
    metric_names = [name for name in shown if f"{name}_low" in shown]
    size = 9, 1.7 + len(shown) * 0.14 * (len(metric_names) + 1)
    title = f"Accuracy on each split with its 95% interval, best {metric_title} first"
    with create_figure(output_directory / "accuracy_by_split.png", title, size, margins=(2.8, 0.6)) as (axes,):
        for index, name in enumerate(metric_names):
            offsets = np.arange(len(shown)) + (index + 0.5) * 0.7 / len(metric_names) - 0.35
            (dots,) = axes.plot(shown[name], offsets, "o", markersize=4, label=format_label(name, 30), clip_on=False)
            axes.hlines(offsets, shown[f"{name}_low"], shown[f"{name}_high"], dots.get_color(), linewidth=1)
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="accuracy", ylim=(len(shown) - 0.5, -0.5))
        axes.set_xlim(right=min(axes.get_xlim()[1], 1))
        axes.grid(axis="x", alpha=0.25)
        axes.legend(ncols=len(metric_names), loc="lower center", bbox_to_anchor=(0.5, 1))
    with create_figure(output_directory / "accuracy_against_time.png", "Accuracy against training time", (10.5, 5)) as (
        axes,
    ):
        for name, (_, run) in zip(names, shown.iterrows(), strict=True):
            point = run["train_seconds"], run["val_accuracy"]
            axes.plot(*point, "o", color=BLUE if run["verdict"] in ("best", "tied") else GRAY, label=name)
            axes.annotate(str(run["rank"]), point, (4, 4), textcoords="offset points")
        axes.set(xscale="log", xlabel="train_seconds", ylabel="val_accuracy", position=(0.08, 0.12, 0.6, 0.73))
        clip_axis_at_one(axes)
        axes.set_title("Blue: the best run, and runs not significantly different from it")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8)


def report_growth(output_directory: Path, growth: pd.DataFrame) -> None:
    save_table(output_directory / "accuracy_against_size.csv", growth)
    title = "Uniform average of the first members, in the given order"
    with create_figure(output_directory / "accuracy_against_size.png", title, (10, 4), 2) as panels:
        for axes, metric_name in zip(panels, ("val_accuracy", "val_log_loss"), strict=True):
            axes.plot(growth["members"], growth[metric_name], "o-", label="ensemble")
            axes.plot(growth["members"], growth[f"member_{metric_name}"], "x", color=GRAY, label="single member")
            axes.set(xlabel="members", ylabel=metric_name)
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
        clip_axis_at_one(panels[0])
        panels[0].legend()
