"""Exploratory figures of a dataset: class balance, samples, pixel histogram, PCA variance, augmentation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from digitlab.data.image_view import ImageView, iterate_batches
from digitlab.reports.style import (
    GRAY,
    chunk_rows,
    compute_label_margin,
    create_figure,
    draw_image_grid,
    format_class_names,
    format_label,
    save_table,
    set_class_ticks,
)

_IMAGES_PER_ROW = 10


def report_balance(output_directory: Path, classes: Sequence[object], labels: Mapping[str, np.ndarray]) -> None:
    counts = {
        split: np.bincount(split_labels[split_labels >= 0], minlength=len(classes))
        for split, split_labels in labels.items()
    }
    save_table(output_directory / "class_balance.csv", pd.DataFrame({"class": classes, **counts}))
    margin = compute_label_margin(classes)
    size = float(np.clip(0.25 * len(classes), 8, 14)), 3.2 + margin
    with create_figure(output_directory / "class_balance.png", "Class balance", size, margins=(0.8, margin)) as (axes,):
        width = 0.8 / len(counts)
        for index, (split, count) in enumerate(counts.items()):
            offsets = np.arange(len(classes)) + (index + 0.5) * width - 0.4
            axes.bar(offsets, 100 * count / (count.sum() or 1), width, label=f"{format_label(split)} ({count.sum():,})")
        set_class_ticks(axes.xaxis, classes)
        axes.set(xlabel="class", ylabel="fraction of the split, %")
        axes.legend(ncols=len(counts), loc="lower center", bbox_to_anchor=(0.5, 1))


def _compute_mean_image(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return sum(batch.sum(0) for batch in iterate_batches(ImageView([images], rows))) / len(rows)


def report_images(
    output_directory: Path, split: str, classes: Sequence[object], images: np.ndarray, labels: np.ndarray | None
) -> None:
    """Samples and mean images, by class where there are labels."""
    rows_by_class = {"unlabeled": np.arange(len(images))}
    if labels is not None:
        all_rows_by_class = {
            name: np.flatnonzero(labels == index) for index, name in enumerate(format_class_names(classes)[:100])
        }
        rows_by_class = {name: rows for name, rows in all_rows_by_class.items() if len(rows)}
    rng = np.random.default_rng(0)
    samples = [list(images[rng.permutation(rows)[:_IMAGES_PER_ROW]]) for rows in rows_by_class.values()]
    draw_image_grid(
        output_directory / split / "samples.png",
        f"{split}: samples",
        samples,
        (),
        list(rows_by_class),
        ("examples", "class"),
    )
    means = chunk_rows([_compute_mean_image(images, rows) for rows in rows_by_class.values()], _IMAGES_PER_ROW)
    names = chunk_rows(list(rows_by_class), _IMAGES_PER_ROW)
    draw_image_grid(
        output_directory / split / "mean_images.png", f"{split}: mean images", means, names, axis_labels=("class", "")
    )


def report_pixels(output_directory: Path, histograms: Mapping[str, np.ndarray]) -> None:
    with create_figure(output_directory / "pixel_histogram.png", "Pixel values", (8, 4)) as (axes,):
        for split, counts in histograms.items():
            bins = counts.reshape(-1, 8).sum(1)
            axes.stairs(100 * bins / bins.sum(), np.arange(0, 257, 8), label=format_label(split), linewidth=1.5)
        axes.set(yscale="log", xlabel="pixel value", ylabel="fraction of pixels, %")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.legend()


def report_variance(output_directory: Path, explained: Mapping[str, np.ndarray]) -> None:
    with create_figure(output_directory / "pca_variance.png", "Variance explained by principal components", (8, 4)) as (
        axes,
    ):
        for split, fractions in explained.items():
            label = f"{format_label(split)}: 95% with {np.searchsorted(fractions, 0.95) + 1}"
            axes.plot(np.arange(1, len(fractions) + 1), fractions, label=label)
        axes.axhline(0.95, color=GRAY, linestyle=":")
        axes.set(xlabel="components", ylabel="cumulative explained variance ratio")
        axes.legend(loc="lower right")


def report_augmentation(output_directory: Path, originals: np.ndarray, augmented: Sequence[np.ndarray]) -> None:
    rows = [list(originals), *map(list, augmented)]
    names = ["original", *(f"augmented {number}" for number in range(1, len(rows)))]
    draw_image_grid(
        output_directory / "augmentation.png", "The default recipe's augmentation", rows, (), names, ("images", "")
    )
