"""Training figures: learning curves, cross-validation folds and ablations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.ticker import MaxNLocator

from digitlab.reports.style import BLUE, COLORS, GRAY, ORANGE, clip_axis_at_one, create_figure, format_label, save_table


@dataclass(frozen=True)
class Curves:
    epochs: pd.DataFrame  # validation metrics at the end of each epoch
    steps: pd.DataFrame  # training metrics and the learning rate at fractional epochs


def report_curves(path: Path, curves: Sequence[Curves]) -> None:
    """Overlays one line per element of `curves`, such as one per fold."""
    with create_figure(path, "Training curves", (12, 3.8), 3) as (loss, accuracy, learning_rate):
        for model_curves in curves:
            epochs, steps = model_curves.epochs, model_curves.steps
            for axes, name in ((loss, "loss"), (accuracy, "accuracy")):
                axes.plot(steps["epoch"], steps[f"train_{name}"], color=ORANGE, linewidth=1)
                axes.plot(epochs["epoch"], epochs[f"val_{name}"], "o-", color=BLUE, markersize=4)
            learning_rate.plot(steps["epoch"], steps["learning_rate"], color=GRAY)
        for axes, name in ((loss, "uncalibrated loss"), (accuracy, "accuracy"), (learning_rate, "learning rate")):
            axes.set(title=name.capitalize(), xlabel="epoch", ylabel=name)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        clip_axis_at_one(accuracy)
        learning_rate.ticklabel_format(axis="y", scilimits=(-2, 2))
        loss.legend(["training batches", "validation"])


def report_folds(output_directory: Path, folds: pd.DataFrame) -> None:
    save_table(output_directory / "folds.csv", folds)
    metric_names = [name for name in folds if name.endswith("_accuracy")]
    with create_figure(
        output_directory / "folds.png",
        "Accuracy of each fold's model",
        (4.5 * len(metric_names), 3.8),
        len(metric_names),
    ) as panels:
        for axes, name in zip(panels, metric_names, strict=True):
            mean, std = folds[name].mean(), folds[name].std()
            axes.axhspan(mean - std, mean + std, color=BLUE, alpha=0.12)
            axes.axhline(mean, color=BLUE, linewidth=1)
            axes.plot(folds["fold"], folds[name], "o")
            axes.set(title=f"{mean:.4f} ± {std:.4f}", xlabel="fold", ylabel=format_label(name, 30))
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
            clip_axis_at_one(axes)


def report_ablation(path: Path, setting: str, histories: Mapping[str, Sequence[pd.DataFrame]]) -> None:
    with create_figure(path, f"{setting}: mean and range over seeds", (10, 4), 2) as panels:
        for axes, metric_name in zip(panels, ("val_accuracy", "val_log_loss"), strict=True):
            for index, (value, seeds) in enumerate(histories.items()):
                by_epoch = pd.concat(seeds).groupby("epoch")[metric_name]
                color = COLORS[index % len(COLORS)]
                axes.plot(by_epoch.mean(), ".-", color=color, label=f"{setting} = {format_label(value, 40)}")
                axes.fill_between(by_epoch.mean().index, by_epoch.min(), by_epoch.max(), color=color, alpha=0.15)
            axes.set(xlabel="epoch", ylabel=metric_name)
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        clip_axis_at_one(panels[0])
        panels[0].legend()
