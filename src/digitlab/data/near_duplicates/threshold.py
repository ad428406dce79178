"""Estimates from a sample how close two images must be to count as one burst.

No constant works: two independent handwritten digits are often closer than two photographs of one burst.
"""

import numpy as np

from digitlab.data.near_duplicates.descriptors import (
    ImageDescriptors,
    compute_aligned_distances,
    compute_background_fraction,
)
from digitlab.data.near_duplicates.neighbor_search import find_neighbors

_SCENE_DISTANCE = 0.25  # photographs this close show the same scene
_BURST_DISTANCE = 0.47  # a few unrelated photographs are this close, so it applies only where bursts are common
_MIN_BURST_FRACTION = 0.15  # of the sample, within 0.4 of a neighbor; CIFAR-10 has about 0.1
_MIN_CLIP_FRACTION = 0.45  # of the sample; MNIST has under 0.05, and noise-free synthetic shapes up to 0.3
_MIN_GAP_FRACTION = 0.3  # of the sample; handwriting, Fashion-MNIST and synthetic shapes have under 0.15

_TEXTURED_SAMPLE_SIZE = 256
_PLAIN_SAMPLE_SIZE = 48
_NEIGHBOR_COUNT = 12
_PARTNER_COUNT = 64
_MIN_TEXTURED_SIDE_LENGTH = 16
_MAX_TEXTURED_BACKGROUND = 0.36  # photographs have about 0.2, Fashion-MNIST 0.5 and MNIST 0.8
_MIN_UNRELATED_DISTANCE = 0.69  # lower quartile of random pairs; photographs have about 0.75


def estimate_threshold(
    queries: ImageDescriptors, query_ids: np.ndarray, references: ImageDescriptors, reference_ids: np.ndarray
) -> float:
    """The aligned distance below which two images are near-duplicates, or 0 if that distance cannot identify them.

    Both sets are in hash order, so their first and last rows are uniform samples that rarely change as rows are added.
    """
    partner_indices = np.arange(max(0, len(references) - _PARTNER_COUNT), len(references))
    partners = references.select(partner_indices)
    is_textured = (
        min(partners.images.shape[1:3]) >= _MIN_TEXTURED_SIDE_LENGTH
        and compute_background_fraction(partners.images.take(partners.rows, 0)) < _MAX_TEXTURED_BACKGROUND
    )
    sample = queries.select(np.arange(min(len(queries), _TEXTURED_SAMPLE_SIZE if is_textured else _PLAIN_SAMPLE_SIZE)))
    sample_ids = query_ids[: len(sample)]

    first, second = np.indices((len(sample), len(partners))).reshape(2, -1)
    random_distances = compute_aligned_distances(sample, first, partners, second).reshape(len(sample), -1)
    is_distinct = sample_ids[:, None] != reference_ids[partner_indices]
    if not is_distinct.any():
        return 0.0
    lower_quartile, median = np.quantile(random_distances[is_distinct], [0.25, 0.5]).tolist()

    first, second = find_neighbors(
        sample.layouts, sample_ids, references.layouts, reference_ids, _NEIGHBOR_COUNT, leaf_size=len(references)
    )
    neighbor_distances = np.ones((len(sample), _NEIGHBOR_COUNT))
    ranks = np.arange(len(first)) - np.searchsorted(first, first)
    neighbors = references.select(second)
    neighbor_distances[first, ranks] = compute_aligned_distances(sample, first, neighbors, np.arange(len(second)))
    neighbor_distances.sort(axis=1)
    nearest = neighbor_distances[:, 0]

    if is_textured and lower_quartile > _MIN_UNRELATED_DISTANCE:
        return _BURST_DISTANCE if np.mean(nearest < 0.4) > _MIN_BURST_FRACTION else _SCENE_DISTANCE
    if is_textured and np.median(nearest) < 0.25 * median:  # a fixed camera, or very few scenes
        return 0.4 * median
    nearest_random = np.where(is_distinct, random_distances, 1).min(1)
    return _estimate_relative_threshold(neighbor_distances, nearest_random, median)


def _estimate_relative_threshold(neighbor_distances: np.ndarray, nearest_random: np.ndarray, median: float) -> float:
    """For images that resemble unrelated ones, as characters, shapes and products on a plain background do."""
    # The frames of a long clip are far closer to each other than to the best of their random partners.
    is_in_clip = neighbor_distances[:, 0] + 0.005 < 0.15 * nearest_random
    threshold = 0.15 * median if is_in_clip.mean() > _MIN_CLIP_FRACTION else 0.0
    # A short burst leaves a gap in the sorted distances, whereas independent images give a continuum.
    near, far = neighbor_distances[:, :-1], np.minimum(neighbor_distances[:, 1:], nearest_random[:, None])
    is_gap = (far > near + 0.12) & (far > 1.7 * near + 0.02)
    if is_gap.any(1).mean() > _MIN_GAP_FRACTION:
        threshold = float(np.clip(np.median((0.75 * near + 0.25 * far)[is_gap]), 0.15 * median, 0.35 * median))
    return threshold
