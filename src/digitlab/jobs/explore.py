"""The `explore` job: exploratory data analysis, with checks for duplicates and leakage between splits."""

from pathlib import Path

import numpy as np
import pandas as pd

from digitlab.config.options import Explore
from digitlab.config.recipes import CNN_RECIPES, adjust_recipes
from digitlab.console import print_line, print_table
from digitlab.data.data_summary import summarize_splits
from digitlab.data.dataset import Dataset
from digitlab.data.labels import encode_labels
from digitlab.data.source import Split
from digitlab.evaluation.diagnostics import diagnose_overlap, diagnose_unknown_labels
from digitlab.evaluation.duplicates import NearDuplicateFinder, count_overlap, find_duplicate_images
from digitlab.evaluation.pixel_statistics import (
    compute_explained_variance,
    compute_pixel_histogram,
    compute_pixel_statistics,
)
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.reports.data import report_augmentation, report_balance, report_images, report_pixels, report_variance
from digitlab.reports.style import save_table
from digitlab.tracking.markdown import escape_markdown, format_artifact_link
from digitlab.tracking.ui import get_artifact_location
from digitlab.training.augmentation import preview_augmentation

_COUNT_NAMES = "images", "repeats", "near_copies", "conflicting_labels", "also_in_train", "unknown_labels"


def run(options: Explore, session: Session) -> Result:
    dataset, splits = session.dataset, session.source.splits
    labels = {
        name: encode_labels(split.labels, dataset.classes) for name, split in splits.items() if split.labels is not None
    }
    histograms = {name: compute_pixel_histogram(split.images) for name, split in splits.items()}
    duplicate_index = NearDuplicateFinder(dataset.images, dataset.hashes)

    with session.start_run(options, "explore", dataset) as run:
        report_directory = run.artifacts / "reports"
        rows = []
        for name, split in splits.items():
            report_images(report_directory, name, dataset.classes, split.images, labels.get(name))
            counts = _compute_split_counts(
                report_directory / name,
                split,
                dataset,
                duplicate_index,
                labels.get(name),
                name in dataset.evaluation_splits,
            )
            run.metrics |= {f"explore/{name}_{count_name}": counts[count_name] for count_name in _COUNT_NAMES}
            split_info = {"split": name, "shape": str(split.shape), "labelled": name in labels}
            rows.append(split_info | counts | compute_pixel_statistics(histograms[name]))
        summary = pd.DataFrame(rows)
        save_table(report_directory / "summary.csv", summary)
        report_balance(report_directory, dataset.classes, labels)
        report_pixels(report_directory, histograms)
        report_variance(
            report_directory, {name: compute_explained_variance(split.images) for name, split in splits.items()}
        )
        recipe = adjust_recipes(CNN_RECIPES, dataset.profile)["default"]
        report_augmentation(
            report_directory, dataset.images[:10], preview_augmentation(recipe, dataset.images[:10], copies=5)
        )

        layout = pd.DataFrame(summarize_splits(dataset.source.raw.splits))
        save_table(report_directory / "layout.csv", layout)
        if unread_files := dataset.source.raw.unread_files:
            save_table(report_directory / "unread_files.csv", pd.DataFrame({"path": unread_files}))

        print_table(layout)
        print_table(summary.drop(columns="shape"))
        sizes = ", ".join(f"{name} {len(split.images):,}" for name, split in splits.items())
        run.description_headline = escape_markdown(
            f"{len(dataset.classes)} classes of {dataset.shape} images: {sizes}. See "
        )
        run.description_headline += (
            format_artifact_link(run, "reports/summary.csv") + " and the figures in its directory."
        )
        for row in summary.itertuples():
            for warning in _find_warnings(splits[row.split], dataset, row.also_in_train, row.near_copies):
                run.log_message(f"{row.split}: {warning}")
    print_line(f"Figures: {get_artifact_location(session.store, run.id, 'reports')}")
    return Result.from_run(session.store, run.id, table=summary)


def _compute_split_counts(
    report_directory: Path,
    split: Split,
    dataset: Dataset,
    duplicate_index: NearDuplicateFinder,
    labels: np.ndarray | None,
    is_evaluation_split: bool,
) -> dict[str, int]:
    """`near_copies` counts near-duplicates of a training image; in the training split, of another training image."""
    duplicates = find_duplicate_images(split.hashes, split.labels, split.names)
    if len(duplicates):
        save_table(report_directory / "repeated_images.csv", duplicates)
    return {
        "images": len(split.images),
        "repeats": int((duplicates["row"] != duplicates["first_row"]).sum()),
        "near_copies": int(duplicate_index.mark_matches(split.images).sum()),
        "conflicting_labels": duplicates.loc[duplicates["conflicting"], "first_row"].nunique(),
        "also_in_train": count_overlap(split.hashes, dataset.hashes) if is_evaluation_split else 0,
        "unknown_labels": 0 if labels is None else int((labels < 0).sum()),
    }


def _find_warnings(split: Split, dataset: Dataset, overlap_count: int, near_duplicate_count: int) -> list[str]:
    label_warnings = [] if split.labels is None else diagnose_unknown_labels(split.labels, dataset.classes)
    return label_warnings + diagnose_overlap(len(split.images), overlap_count, near_duplicate_count)
