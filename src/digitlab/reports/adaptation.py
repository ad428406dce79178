"""Report of the predictions that domain adaptation changed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from digitlab.data.source import Split
from digitlab.reports.style import chunk_rows, draw_image_grid, format_label, save_table

_MAX_GALLERY_IMAGES = 48
_GALLERY_COLUMNS = 8


def report_changes(
    output_directory: Path, split: Split, classes: Sequence[object], before: np.ndarray, after: np.ndarray
) -> int:
    """Returns the number of changed predictions. Does not use the labels of `split`."""
    rows = np.flatnonzero(before.argmax(1) != after.argmax(1))
    class_names = np.array(classes)
    table = pd.DataFrame(
        {"row": rows, "before": class_names[before[rows].argmax(1)], "after": class_names[after[rows].argmax(1)]}
    )
    if split.names is not None:
        table.insert(1, "id", split.names[rows])
    save_table(output_directory / "changed_answers.csv", table)

    shown = table.sample(min(len(table), _MAX_GALLERY_IMAGES), random_state=0).sort_values(["before", "after", "row"])
    row_names = [f"row {row}" for row in shown["row"]] if split.names is None else map(format_label, shown["id"])
    changes = zip(shown["before"], shown["after"], row_names, strict=True)
    captions = [f"{format_label(old)} → {format_label(new)}\n{row_name}" for old, new, row_name in changes]
    title = f"{len(rows):,} of {len(before):,} predictions changed" + (
        f"; {_MAX_GALLERY_IMAGES} of them" if len(rows) > _MAX_GALLERY_IMAGES else ""
    )
    image_rows = chunk_rows(list(split.images[shown["row"]]), _GALLERY_COLUMNS)
    axis_labels = f"prediction before → after, and {'row' if split.names is None else 'id'}", ""
    draw_image_grid(
        output_directory / "changed_answers.png",
        title,
        image_rows,
        chunk_rows(captions, _GALLERY_COLUMNS),
        axis_labels=axis_labels,
    )
    return len(rows)
