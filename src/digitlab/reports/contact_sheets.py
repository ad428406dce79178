"""Contact sheets: numbered images with their predicted labels, for review beside a table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from digitlab.reports.style import chunk_rows, draw_image_grid, format_label

_COLUMN_COUNT = 10
_IMAGES_PER_SHEET = 100
_MAX_SMALL_IMAGE_WIDTH = 48


def report_contact_sheets(
    output_directory: Path, stem: str, images: Sequence[np.ndarray], labels: Sequence[object]
) -> list[Path]:
    """Images are numbered from 1."""
    paths = []
    for page, indices in enumerate(chunk_rows(range(len(images)), _IMAGES_PER_SHEET), 1):
        paths.append(output_directory / (f"{stem}.png" if page == 1 else f"{stem}-page-{page}.png"))
        draw_image_grid(
            paths[-1],
            f"Images {indices[0] + 1:,} to {indices[-1] + 1:,} of {len(images):,} to review",
            chunk_rows([images[index] for index in indices], _COLUMN_COUNT),
            chunk_rows([f"#{index + 1}\n{format_label(labels[index], 20)}" for index in indices], _COLUMN_COUNT),
            axis_labels=(f"the number in {stem}.csv, and the predicted label", ""),
            image_inches=0.7 if images[0].shape[1] <= _MAX_SMALL_IMAGE_WIDTH else 1.4,
        )
    return paths


def list_contact_sheets(directory: Path, stem: str) -> list[Path]:
    return [path for path in directory.glob(f"{stem}*.png") if re.fullmatch(rf"{stem}(-page-\d+)?", path.stem)]
