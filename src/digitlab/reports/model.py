"""One model's report on a labeled split: confusion matrix, per-class scores, calibration, errors, label issues."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm

from digitlab.evaluation.metrics import LogLoss
from digitlab.evaluation.scores import (
    compute_accuracy_by_coverage,
    compute_calibration_error,
    compute_classification_report,
    compute_confusion_matrix,
    compute_reliability_bins,
    compute_wilson_interval,
)
from digitlab.inference.temperature import apply_temperature
from digitlab.reports.style import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    chunk_rows,
    clip_axis_at_one,
    compute_label_margin,
    create_figure,
    draw_image_grid,
    format_label,
    save_table,
    set_class_ticks,
)

_MAX_GALLERY_IMAGES = 24
_GALLERY_COLUMNS = 8
_MIN_LABEL_ISSUE_CONFIDENCE = 0.5


@dataclass(frozen=True)
class SplitPredictions:
    """A model's calibrated probabilities and the true labels. `rows` are 0-based indices in the split's file."""

    split: str
    classes: Sequence[object]
    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    names: np.ndarray | None  # the rows' ids or file names
    probabilities: np.ndarray

    def select_known_classes(self) -> "SplitPredictions":
        is_known = self.labels >= 0
        if is_known.all():
            return self
        names = None if self.names is None else self.names[is_known]
        kept = {name: getattr(self, name)[is_known] for name in ("images", "labels", "rows", "probabilities")}
        return replace(self, names=names, **kept)

    def find_errors(self) -> np.ndarray:
        """Indices of the misclassified rows, by descending log loss."""
        errors = np.flatnonzero(self.probabilities.argmax(1) != self.labels)
        return errors[np.argsort(-LogLoss().score_samples(self.probabilities, self.labels)[errors], kind="stable")]

    def format_caption(self, index: int) -> str:
        label, predicted = (
            format_label(self.classes[class_index])
            for class_index in (self.labels[index], self.probabilities[index].argmax())
        )
        name = f"row {self.rows[index]}" if self.names is None else format_label(self.names[index].rpartition("/")[2])
        return f"{label} → {predicted}, {self.probabilities[index].max():.0%}\n{name}"


def report_split(output_directory: Path, predictions: SplitPredictions, temperature: float) -> None:
    output_directory = output_directory / predictions.split
    save_table(
        output_directory / "accuracy_by_coverage.csv",
        compute_accuracy_by_coverage(predictions.probabilities, predictions.labels),
    )
    predictions = predictions.select_known_classes()
    if not len(predictions.labels):
        return
    confusion = compute_confusion_matrix(predictions.probabilities, predictions.labels)
    class_report = compute_classification_report(predictions.probabilities, predictions.labels, predictions.classes)
    names = [str(name) for name in predictions.classes]
    save_table(output_directory / "classification_report.csv", class_report)
    counts = pd.DataFrame(confusion, columns=[f"predicted {name}" for name in names])
    save_table(output_directory / "confusion_matrix.csv", pd.concat([pd.Series(names, name="true"), counts], axis=1))
    _draw_confusion_matrix(output_directory / "confusion_matrix.png", predictions, confusion)
    _draw_class_scores(output_directory / "scores_by_class.png", predictions, class_report)
    _draw_calibration(output_directory / "confidence_and_calibration.png", predictions, temperature)
    _draw_confused_pairs(output_directory / "confused_pairs.png", predictions, confusion)
    errors = predictions.find_errors()
    summary = f"{_format_shown_count(len(errors))} errors, highest loss first" if len(errors) else "no errors"
    title = f"{predictions.split}: {summary}"
    _draw_gallery(output_directory / "mistakes.png", title, predictions, errors[:_MAX_GALLERY_IMAGES])
    samples = _sample_indices(np.arange(len(predictions.labels)), 2 * _GALLERY_COLUMNS)
    _draw_gallery(
        output_directory / "sample_predictions.png", f"{predictions.split}: sample predictions", predictions, samples
    )


def report_label_issues(output_directory: Path, predictions: SplitPredictions) -> None:
    """Lists the held-out rows that the model confidently assigns to another class, the least probable label first."""
    errors = predictions.find_errors()
    label_issues = errors[predictions.probabilities[errors].max(1) >= _MIN_LABEL_ISSUE_CONFIDENCE]
    output_directory = output_directory / predictions.split
    title = "Rows most likely to be mislabeled" if len(label_issues) else "No likely label errors"
    _draw_gallery(output_directory / "likely_mislabelled.png", title, predictions, label_issues[:_MAX_GALLERY_IMAGES])
    classes = np.array(predictions.classes)
    table = pd.DataFrame(
        {
            "row": predictions.rows[label_issues],
            "label": classes[predictions.labels[label_issues]],
            "model_label": classes[predictions.probabilities[label_issues].argmax(1)],
            "confidence": predictions.probabilities[label_issues].max(1),
        }
    )
    if predictions.names is not None:
        table.insert(1, "id", predictions.names[label_issues])
    save_table(output_directory / "likely_mislabelled.csv", table)


def _format_shown_count(count: int) -> str:
    return f"{_MAX_GALLERY_IMAGES} of {count:,}" if count > _MAX_GALLERY_IMAGES else f"all {count}"


def _sample_indices(indices: np.ndarray, count: int) -> np.ndarray:
    """Random, because files are often sorted by class or writer, so the first rows are not representative."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:count])


def _draw_gallery(path: Path, title: str, predictions: SplitPredictions, indices: np.ndarray) -> None:
    image_rows = chunk_rows(list(predictions.images[indices]), _GALLERY_COLUMNS)
    captions = chunk_rows([predictions.format_caption(index) for index in indices], _GALLERY_COLUMNS)
    name = "row, counted from 0" if predictions.names is None else "id"
    draw_image_grid(
        path, title, image_rows, captions, axis_labels=(f"label → prediction, with confidence and {name}", "")
    )


def _draw_confusion_matrix(path: Path, predictions: SplitPredictions, confusion: np.ndarray) -> None:
    classes = predictions.classes
    margin = compute_label_margin(predictions.classes)
    side_length = float(np.clip(0.17 * len(classes), 4.2, 9))
    percentages = 100 * confusion / confusion.sum(1, keepdims=True).clip(1)
    correct_count, row_count = confusion.trace(), confusion.sum()
    low, high = compute_wilson_interval(correct_count, row_count)
    accuracy = f"{correct_count / row_count:.2%} ({low:.2%} to {high:.2%})"
    title = f"{predictions.split}: confusion matrix; {correct_count:,} of {row_count:,} correct, {accuracy}"
    figure_size = 2 * (side_length + margin) + 0.25, side_length + margin + 0.75
    with create_figure(path, title, figure_size, 2, (margin, margin)) as panels:
        for axes, values, name in zip(
            panels, (confusion, percentages), ("Images", "Fraction of the true class, %"), strict=True
        ):
            # An exponent below 1 keeps small off-diagonal counts visible.
            norm = PowerNorm(0.35, 0, values.max())
            axes.imshow(values, cmap="Blues", norm=norm, interpolation="nearest")
            axes.set(title=name, xlabel="predicted", ylabel="true")
            set_class_ticks(axes.xaxis, classes)
            set_class_ticks(axes.yaxis, classes)
            # With many classes, only the largest off-diagonal cells are annotated.
            has_few_classes = len(classes) <= 16
            ranked = np.argsort(-(confusion if has_few_classes else confusion * (1 - np.eye(len(classes)))), axis=None)
            cells = np.unravel_index(ranked[: 256 if has_few_classes else 40], confusion.shape)
            for row, column in zip(*cells, strict=True):
                if confusion[row, column] and len(classes) <= 64 and (has_few_classes or row != column):
                    value = values[row, column]
                    text = f"{value:.1f}" if values is percentages and has_few_classes else f"{value:.0f}"
                    color = "white" if norm(value) > 0.6 else "black"
                    size = 8 if len(classes) <= 10 else 6
                    axes.text(column, row, text, ha="center", va="center", color=color, fontsize=size)


def _draw_class_scores(path: Path, predictions: SplitPredictions, table: pd.DataFrame) -> None:
    margin = compute_label_margin(predictions.classes)
    size = float(np.clip(0.22 * len(table), 7, 14)), 3.2 + margin
    with create_figure(path, f"{predictions.split}: scores by class", size, margins=(0.9, margin)) as (axes,):
        present = table[table["images"] > 0]
        for name, marker, offset in (("precision", "^", -0.2), ("recall", "v", 0), ("f1", "o", 0.2)):
            axes.plot(present.index + offset, present[name], marker, markersize=5, label=name.capitalize())
        axes.vlines(
            present.index,
            present["recall_low"],
            present["recall_high"],
            ORANGE,
            alpha=0.5,
            label="Recall's 95% interval",
        )
        set_class_ticks(axes.xaxis, predictions.classes)
        axes.set(xlabel="class", ylabel="score")
        clip_axis_at_one(axes)
        axes.grid(alpha=0.25)
        axes.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))


def _draw_calibration(path: Path, predictions: SplitPredictions, temperature: float) -> None:
    confidence = predictions.probabilities.max(1)
    is_correct = predictions.probabilities.argmax(1) == predictions.labels
    with create_figure(path, f"{predictions.split}: confidence and calibration", (10, 4.2), 2) as (histogram, diagram):
        edges = np.linspace(0, 1, 21)
        counts = [np.histogram(confidence[mask].clip(0, 1), edges)[0] for mask in (is_correct, ~is_correct)]
        for count, name, color in zip(counts, ("correct", "incorrect"), (BLUE, RED), strict=True):
            # Logarithms on a linear axis: a log axis has dozens of minor ticks, which are slow to draw.
            histogram.stairs(
                np.log10(count.clip(0.5)), edges, baseline=-0.3, fill=True, alpha=0.55, color=color, label=name
            )
        decades = range(len(str(np.max(counts))))
        histogram.set_yticks(decades, [f"{10**power:,}" for power in decades])
        histogram.set(title="Confidence of correct and incorrect predictions", xlabel="confidence", ylabel="images")
        histogram.legend(loc="upper left")

        diagram.plot([0, 1], [0, 1], ":", color=GRAY)
        curves = {f"as logged, temperature {temperature:.2f}": (predictions.probabilities, BLUE)}
        curves["uncalibrated"] = apply_temperature(predictions.probabilities, 1 / temperature), ORANGE
        for name, (probabilities, color) in curves.items():
            bins = compute_reliability_bins(probabilities, predictions.labels)
            label = f"{name} (ECE {compute_calibration_error(bins):.3f})"
            diagram.plot(bins["confidence"], bins["accuracy"], color=color, linewidth=1, label=label)
            diagram.scatter(bins["confidence"], bins["accuracy"], 6 + 18 * np.log10(bins["rows"]), color=color)
        diagram.set(title="Reliability diagram; larger dots have more images", xlabel="confidence", ylabel="accuracy")
        clip_axis_at_one(diagram)
        diagram.legend(loc="lower right")


def _draw_confused_pairs(path: Path, predictions: SplitPredictions, confusion: np.ndarray) -> None:
    error_counts = confusion - np.diag(confusion.diagonal())
    predicted_labels = predictions.probabilities.argmax(1)
    image_rows, row_names = [], []
    for flat_index in np.argsort(-error_counts, axis=None, kind="stable")[:6]:
        true, predicted = divmod(flat_index, len(confusion))
        if count := error_counts[true, predicted]:
            is_pair = (predictions.labels == true) & (predicted_labels == predicted)
            image_rows.append(list(predictions.images[np.flatnonzero(is_pair)[:10]]))
            true_name, predicted_name = (format_label(predictions.classes[index]) for index in (true, predicted))
            row_names.append(f"{true_name} → {predicted_name} ({count})")
    title = f"{predictions.split}: {'most' if row_names else 'no'} confused pairs"
    draw_image_grid(path, title, image_rows, row_names=row_names, axis_labels=("examples", "label → prediction"))
