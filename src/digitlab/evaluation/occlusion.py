"""Occlusion sensitivity (Zeiler and Fergus, 2014), which needs only a model's outputs."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from digitlab.data.shape import Shape
from digitlab.inference.temperature import EPSILON

_MIN_GRID_SIZE, _MAX_GRID_SIZE = 3, 7  # window positions along each axis
_MAX_FIRST_MAP_SECONDS = 3.0  # one map may exceed a smaller budget
_MAPS_PER_BUDGET = 4  # a finer grid is used only if this many such maps fit in the remaining time

type Predict = Callable[[Mapping[Shape, np.ndarray]], np.ndarray]  # from images at each input shape to probabilities


@dataclass(frozen=True)
class Misclassification:
    images: Mapping[Shape, np.ndarray]  # one image at each input shape of the model, the primary shape first
    label: int
    predicted_label: int


def iterate_heat_maps(
    predict: Predict, errors: Iterable[Misclassification], budget_seconds: float
) -> Iterator[np.ndarray]:
    """Yields a map for each of the first `errors`, until `budget_seconds` are spent. Slower models get coarser maps."""
    deadline, is_first = time.perf_counter() + budget_seconds, True
    for error in errors:
        if is_first:
            start = time.perf_counter()
            predict({shape: image[None] for shape, image in error.images.items()})
            seconds_per_image = time.perf_counter() - start
        remaining_seconds = deadline - (start := time.perf_counter())
        limit = max(remaining_seconds, _MAX_FIRST_MAP_SECONDS) if is_first else remaining_seconds
        if seconds_per_image * (_MIN_GRID_SIZE**2 + 1) > limit:
            return
        image_count = max(remaining_seconds, 0) / seconds_per_image / _MAPS_PER_BUDGET
        grid_size = int(np.clip(np.sqrt(image_count), _MIN_GRID_SIZE, _MAX_GRID_SIZE))
        heat_map = compute_heat_map(predict, error, grid_size)
        seconds_per_image, is_first = (time.perf_counter() - start) / (grid_size**2 + 1), False
        yield heat_map


def compute_heat_map(predict: Predict, error: Misclassification, grid_size: int) -> np.ndarray:
    """For each pixel, how much the log odds of the prediction against the label fall when a window covers it."""
    masks = {shape: _build_window_masks(shape, grid_size) for shape in error.images}
    probabilities = predict({shape: _occlude_image(image, masks[shape]) for shape, image in error.images.items()})
    logits = np.log(np.maximum(probabilities, EPSILON))
    log_odds = logits[:, error.predicted_label] - logits[:, error.label]
    primary_masks = next(iter(masks.values()))
    return np.asarray(np.tensordot(log_odds[0] - log_odds[1:], primary_masks, 1) / primary_masks.sum(0))


def _build_window_masks(shape: Shape, grid_size: int) -> np.ndarray:
    """Shape (grid_size**2, height, width). Neighboring windows overlap by half."""
    starts = np.arange(grid_size)[:, None]
    cells = ((np.arange(length) + 0.5) / length * (grid_size + 1) for length in shape.image_size)
    y_masks, x_masks = ((starts <= cell) & (cell < starts + 2) for cell in cells)
    return np.asarray(y_masks[:, None, :, None] & x_masks[None, :, None, :]).reshape(-1, *shape.image_size)


def _occlude_image(image: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The image itself, then a copy for each mask. The median color is the background of a character."""
    copies = np.repeat(image[None], len(masks) + 1, 0)
    copies[1:][masks] = np.median(image, (0, 1))
    return copies
