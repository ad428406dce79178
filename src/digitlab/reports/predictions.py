"""Figure of preprocessed model inputs and their predicted probabilities."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from digitlab.reports import style
from digitlab.reports.style import STYLE, format_label

MAX_IMAGES = 24
_MAX_CLASSES = 10


def report_model_inputs(
    path: Path, names: Sequence[str], images: np.ndarray, probabilities: np.ndarray, classes: Sequence[object]
) -> None:
    """`probabilities` is NaN for a blank image."""
    image_count = min(len(names), MAX_IMAGES)
    with matplotlib.rc_context(STYLE):
        figure = Figure((8, 0.5 + 2 * image_count), layout="constrained")
        figure.suptitle(
            "Preprocessed inputs and predictions" + (f" (the first {image_count})" if image_count < len(names) else ""),
            fontsize=12,
        )
        panels = figure.subplots(image_count, 2, width_ratios=(1, 3), squeeze=False)
        for (image_axes, bar_axes), name, image, row_probabilities in zip(
            panels, names, images, probabilities, strict=False
        ):
            image_axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            image_axes.set(title=format_label(name, 24), xticks=[], yticks=[])
            if np.isnan(row_probabilities).any():
                bar_axes.set(title="blank", frame_on=False, xticks=[], yticks=[])
                continue
            top_classes = np.sort(np.argsort(-row_probabilities)[:_MAX_CLASSES])
            bar_axes.bar(
                range(len(top_classes)),
                row_probabilities[top_classes],
                tick_label=[format_label(classes[index], 8) for index in top_classes],
            )
            title = f"{format_label(classes[row_probabilities.argmax()])}, {row_probabilities.max():.1%}"
            bar_axes.set(title=title, xlabel="class", ylabel="probability", ylim=(0, 1))
        style.save_figure(figure, path)
