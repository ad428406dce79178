"""Chooses a new model's input size and color: as requested, or the smallest that loses no class information."""

import numpy as np

from digitlab.data.information_loss import needs_color, needs_resolution, sample_by_class
from digitlab.data.preprocessor_fitting import choose_size
from digitlab.data.shape import Shape
from digitlab.data.source import Source

_FULL_RESOLUTION_SIDE_LENGTH = 224
_RESOLUTION_SAMPLE_ROW_COUNT = 240
_MIN_SAMPLE_ROWS_PER_CLASS = 6


def choose_input_shape(source: Source, pretrained_side_length: int = 0) -> Shape:
    """`source` is at its hash shape. A pretrained network gets up to `pretrained_side_length`."""
    raw, shape = source.raw, source.shape
    split_name = next(iter(raw.splits))
    text_labels = raw.splits[split_name].labels
    labels = None if text_labels is None else np.unique(text_labels, return_inverse=True)[1]

    is_color = raw.read_options.colour
    if is_color is None:
        is_color = shape.channels == 3 or (labels is not None and _is_color_needed(source, split_name, labels))
    shape = shape._replace(channels=3 if is_color else 1)

    if raw.read_options.image_size:
        return Shape(shape.channels, *raw.read_options.image_size)
    side_length = pretrained_side_length or _FULL_RESOLUTION_SIDE_LENGTH
    large_shape = Shape(shape.channels, *choose_size(raw.loader, source.preprocessor, side_length))
    if pretrained_side_length or (
        labels is not None and _is_resolution_needed(source, split_name, labels, shape, large_shape)
    ):
        return large_shape
    return shape


def _is_color_needed(source: Source, split_name: str, labels: np.ndarray) -> bool:
    if not source.has_color(split_name):
        return False
    return needs_color(source.with_shape(source.shape._replace(channels=3)).load_split(split_name).images, labels)


def _is_resolution_needed(
    source: Source, split_name: str, labels: np.ndarray, shape: Shape, large_shape: Shape
) -> bool:
    if large_shape.height * large_shape.width < 2 * shape.height * shape.width:
        return False
    order = np.argsort(source.load_split(split_name).hashes, kind="stable")  # so that the files' order does not matter
    count_per_class = max(_MIN_SAMPLE_ROWS_PER_CLASS, _RESOLUTION_SAMPLE_ROW_COUNT // (labels.max() + 1))
    sample = sample_by_class(labels[order], count_per_class)
    indices = order[sample]
    small_images, large_images = (
        source.raw.loader.load_sample(split_name, indices, source.preprocessor.with_shape(sample_shape))
        for sample_shape in (shape, large_shape)
    )
    return needs_resolution(small_images, large_images, labels[indices])
