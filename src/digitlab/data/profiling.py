"""Infers the ImageProfile (kind, background, flip sensitivity) and polarity, which determine the default settings."""

import math

import numpy as np

from digitlab.config.image_profile import ImageProfile
from digitlab.data.edge_features import compute_edge_features
from digitlab.data.flip_sensitivity import is_flip_sensitive
from digitlab.data.image_ops import get_border_pixels
from digitlab.data.image_view import Images, iterate_batches, select_images
from digitlab.data.information_loss import sample_by_class
from digitlab.data.shape import Shape

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_PIXELS = 3000, 8_000_000
_BACKGROUND_TOLERANCE = 0.2  # fraction of an image's contrast within which a pixel counts as background
_MIN_PLAIN_FRACTION = 0.75  # of images with a plain background of one polarity; below it, the kind is photographs
_MIN_INTERIOR_FRACTION = 0.55  # of the foreground that survives erosion, for objects; strokes keep almost none
_MIN_FRAGMENTED_FRACTION = 0.15  # of images with more components than their class's mode; clean writing has 3%
_MIN_DIRECTED_FRACTION = 0.6  # of images that are distinguishable from their mirror images; chance is 0.5
_MIN_POLARITY_COUNT_PER_CLASS = 50
_MAX_INVERTED_FRACTION, _MAX_INVERTED_CLASS_FRACTION = 0.001, 0.02
INVERTED_BORDER_THRESHOLD = 0.6  # mean border intensity (background 0, foreground 1) that indicates inverted polarity


def infer_image_profile(images: Images, labels: np.ndarray, kind: str = "auto") -> ImageProfile:
    """Rows are in hash order, so the first are a uniform sample. Flip sensitivity is also tested per class."""
    shape = Shape.from_images(images)
    side_length = math.sqrt(shape.height * shape.width)
    sample_count = min(_MAX_SAMPLE_ROWS, max(50, _MAX_SAMPLE_PIXELS // (shape.height * shape.width)))
    sample = np.asarray(images[:sample_count])
    grayscale = sample.astype(np.float32) if sample.ndim == 3 else sample.mean(3, dtype=np.float32)
    sample_labels = labels[:sample_count]
    minima, maxima = grayscale.min((1, 2), keepdims=True), grayscale.max((1, 2), keepdims=True)
    normalized = (grayscale - minima) / np.maximum(maxima - minima, 1)

    borders = get_border_pixels(normalized)
    dark_fraction, light_fraction = (
        _compute_plain_background_fraction(borders),
        _compute_plain_background_fraction(1 - borders),
    )
    if kind == "photographs" or (kind == "auto" and max(dark_fraction, light_fraction) < _MIN_PLAIN_FRACTION):
        is_directed = _has_consistent_asymmetry(normalized, sample_labels) or is_flip_sensitive(images, labels)
        return ImageProfile("photographs", "none", is_directed, side_length)
    is_light = light_fraction > dark_fraction
    if kind == "auto":
        kind = _infer_foreground_kind(1 - normalized if is_light else normalized, sample_labels)
    background = "light" if is_light else "black" if np.median(get_border_pixels(grayscale)) < 1 else "dark"
    is_directed = (
        kind != "objects" or _has_consistent_asymmetry(normalized, sample_labels) or is_flip_sensitive(images, labels)
    )
    return ImageProfile(kind, background, is_directed, side_length)


def _compute_plain_background_fraction(borders: np.ndarray) -> float:
    """The fraction of images whose median border pixel is near their minimum."""
    return float(np.mean(np.median(borders, 1) < _BACKGROUND_TOLERANCE))


def _infer_foreground_kind(foreground: np.ndarray, labels: np.ndarray) -> str:
    from scipy import ndimage

    structure = np.zeros((3, 3, 3), bool)
    structure[1] = True
    is_foreground = foreground > _BACKGROUND_TOLERANCE
    erosion_count = max(1, round(min(foreground.shape[1:]) / 28))
    if (
        ndimage.binary_erosion(is_foreground, structure, erosion_count).sum()
        > _MIN_INTERIOR_FRACTION * is_foreground.sum()
    ):
        return "objects"
    components, _ = ndimage.label(foreground >= 0.5, structure)
    component_counts = np.diff(np.maximum.accumulate(components.max((1, 2))), prepend=0)
    modal_counts = {label: np.bincount(component_counts[labels == label]).argmax() for label in np.unique(labels)}
    is_fragmented = component_counts > np.array([modal_counts[label] for label in labels])
    return "scans" if is_fragmented.mean() > _MIN_FRAGMENTED_FRACTION else "marks"


def _has_consistent_asymmetry(normalized: np.ndarray, labels: np.ndarray) -> bool:
    """Whether images share their class's left-right asymmetry, as house numbers do and cats do not."""
    asymmetries = compute_edge_features(normalized) - compute_edge_features(normalized[:, :, ::-1])
    class_sums = np.zeros((labels.max() + 1, asymmetries.shape[1]))
    np.add.at(class_sums, labels, asymmetries)
    agreement = (asymmetries * (class_sums[labels] - asymmetries)).sum(1)
    return bool(np.mean(agreement > 0) > _MIN_DIRECTED_FRACTION)


def infer_polarity(images: Images, profile: ImageProfile, labels: np.ndarray | None = None) -> str | None:
    """The background, "dark" or "light", to which a model may normalize images with inverted polarity.

    None if inverted images are common, overall or in any one class. Without `labels`, all rows count as one class.
    """
    if profile.ground == "none" or images.ndim > 3:
        return None
    labels = np.zeros(len(images), int) if labels is None else labels
    class_counts = np.bincount(labels)
    indices = sample_by_class(labels, max(_MAX_SAMPLE_ROWS // len(class_counts), _MIN_POLARITY_COUNT_PER_CLASS))
    batches = iterate_batches(select_images([images], indices))
    is_inverted = np.concatenate(
        [_mark_inverted(255 - batch if profile.ground == "light" else batch) for batch in batches]
    )
    inverted_counts = np.bincount(labels[indices], is_inverted)
    fractions = inverted_counts / np.maximum(np.bincount(labels[indices]), 1)
    # One inverted image is an outlier, unless its class has hardly any others.
    is_class_inverted = fractions > np.where(inverted_counts > 1, _MAX_INVERTED_CLASS_FRACTION, 0.2)
    if is_class_inverted.any() or np.average(fractions, weights=class_counts) > _MAX_INVERTED_FRACTION:
        return None
    return "light" if profile.ground == "light" else "dark"


def _mark_inverted(foreground: np.ndarray) -> np.ndarray:
    minima, maxima = foreground.min((1, 2)), foreground.max((1, 2))
    return get_border_pixels(foreground).mean(1) - minima > INVERTED_BORDER_THRESHOLD * (maxima - minima)
