"""Figure of a split's worst errors, each with a heat map of the regions that decided it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb

from digitlab.data.image_ops import convert_channels
from digitlab.reports.model import SplitPredictions
from digitlab.reports.style import BLUE, RED, draw_image_grid

_MIN_SCALE = 0.1  # in log odds; smaller effects stay faint, so that rounding noise is not amplified
_MAX_OPACITY = 0.8


def report_heat_maps(
    output_directory: Path, predictions: SplitPredictions, heat_maps: Mapping[int, np.ndarray], images: list[np.ndarray]
) -> None:
    """`heat_maps` are keyed by row index in `predictions`, and have the size of `images`."""
    overlays = list(map(_overlay_heat_map, images, heat_maps.values()))
    draw_image_grid(
        output_directory / predictions.split / "mistakes_heat_maps.png",
        f"{predictions.split}: occlusion heat maps of the worst errors",
        [images, overlays],
        [list(map(predictions.format_caption, heat_maps))],
        axis_labels=("orange regions support the prediction; blue regions support the label", ""),
        image_inches=1.1,
    )


def _overlay_heat_map(image: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Over a gray copy with low contrast, so that all color comes from the map."""
    gray = 110 + 0.55 * convert_channels(image[None], 1)[0, ..., None]
    strength = heat_map[..., None] / max(np.abs(heat_map).max(), _MIN_SCALE)
    color = 255 * np.where(strength > 0, to_rgb(RED), to_rgb(BLUE))
    opacity = _MAX_OPACITY * np.abs(strength)
    return np.asarray((1 - opacity) * gray + opacity * color).astype(np.uint8)
