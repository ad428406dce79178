"""Tests, class by class, whether a horizontal flip discards class information.

An image's asymmetry is its features minus those of its mirror image. A flip negates it, so its mean is zero in a
flip-invariant class, and opposite in two classes that are each other's mirror image.
"""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from digitlab.data.information_loss import sample_by_class

_SAMPLE_COUNT, _MIN_COUNT_PER_CLASS, _MAX_COUNT_PER_CLASS = 2000, 24, 200
_MIN_TESTED_COUNT = 3
_MAX_SIDE_LENGTH = 64
_BATCH_PIXELS = 1 << 15  # so that a batch's feature maps stay in the CPU cache
_GRID_SIZE = 6
_OFFSETS = [(dy * step, dx * step) for step in (1, 2, 4) for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1))]
_RIDGE = 2.0
_FALSE_POSITIVE_RATE = 0.05  # an upper bound, over all pairs of classes and all feature sets
# An effect size is the mean of a class's scores over their std. At 0.5, about 70% of the scores have the mean's sign.
_MIN_PAIR_EFFECT_SIZE = 0.5
_MIN_TEXT_EFFECT_SIZE = 1.0  # lighting from one side reaches 0.8
_MIN_TEXT_T_STATISTIC = 3.0
_EPSILON = 1e-6


def is_flip_sensitive(images: np.ndarray, labels: np.ndarray) -> bool:
    """Whether two classes mirror each other, as left and right arrows do, or most have one direction, as text has."""
    from scipy import special

    count_per_class = np.clip(_SAMPLE_COUNT // len(np.unique(labels)), _MIN_COUNT_PER_CLASS, _MAX_COUNT_PER_CLASS)
    indices = sample_by_class(labels, int(count_per_class))
    _, classes, counts = np.unique(labels[indices], return_inverse=True, return_counts=True)
    is_tested = counts >= _MIN_TESTED_COUNT
    if not is_tested.any() or min(images.shape[1:3]) < 2:
        return False
    indices, counts = indices[is_tested[classes]], counts[is_tested]
    membership = (labels[indices] == np.unique(labels[indices])[:, None]).astype(np.float32)
    feature_sets = _compute_feature_sets(images, indices)
    for feature_set in feature_sets:
        original, mirrored = feature_set.astype(np.float32)
        # Standardization would turn a symmetric image's rounding errors into a signal.
        asymmetries = np.where(np.isclose(original, mirrored, rtol=2e-3, atol=1e-5), 0, original - mirrored)
        effect_sizes = _compute_effect_sizes(asymmetries, membership)
        t_statistics = effect_sizes * np.sqrt(counts)[:, None]
        # Leave-one-out scores count each pair of images twice, which doubles the variance of their mean.
        is_directed = t_statistics.diagonal() / math.sqrt(2) > _MIN_TEXT_T_STATISTIC
        if np.mean(is_directed & (effect_sizes.diagonal() > _MIN_TEXT_EFFECT_SIZE)) > 0.5:
            return True
        is_opposite = np.maximum(effect_sizes, effect_sizes.T) < -_MIN_PAIR_EFFECT_SIZE
        np.fill_diagonal(is_opposite, False)
        p_values = special.stdtr(counts + counts[:, None] - 2, np.maximum(t_statistics, t_statistics.T))
        significance_levels = _compute_significance_levels(original + mirrored, membership) / len(feature_sets)
        if (is_opposite & (p_values < significance_levels)).any():
            return True
    return False


def _compute_effect_sizes(asymmetries: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """At [i, j], the effect size of class i's images, scored along class j's mean asymmetry.

    Scaling and whitening do not depend on the rows' signs, and no image is scored against itself, so chance gives 0.
    """
    features = _standardize(asymmetries)
    covariance = features.T @ features / len(features)
    ridge = _RIDGE * max(1, features.shape[1] / len(features))
    whitened = features @ np.linalg.inv(covariance + ridge * np.eye(len(covariance), dtype=np.float32))
    classes, counts = membership.argmax(0), membership.sum(1, keepdims=True)
    scores = whitened @ (membership @ features).T
    scores[np.arange(len(classes)), classes] -= (whitened * features).sum(1)
    means = membership @ scores / counts
    variances = membership @ (scores - means[classes]) ** 2 / (counts - 1)
    return means / (np.sqrt(variances) + _EPSILON)


def _compute_significance_levels(invariant_features: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """A weighted Bonferroni correction, which favors the pairs of classes that are similar apart from their direction.

    Equal weights would hide a rare pair among the 4,950 pairs of a hundred classes.
    """
    features = _standardize(invariant_features - invariant_features.mean(0))
    directions = _standardize((membership @ features).T).T
    similarities = directions @ directions.T
    np.fill_diagonal(similarities, -np.inf)
    ranks = (-similarities).argsort(1).argsort(1) + 1
    weights = 1 / np.maximum(ranks, ranks.T) ** 2
    return _FALSE_POSITIVE_RATE * weights / max(np.triu(weights, 1).sum(), 1)


def _standardize(features: np.ndarray) -> np.ndarray:
    return features / (np.sqrt(np.mean(features**2, 0)) + _EPSILON)


def _compute_feature_sets(images: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Arrays of shape (2, rows, features): the features of the images, and those of their mirror images."""
    batch_size = _BATCH_PIXELS // min(math.prod(images.shape[1:3]), _MAX_SIDE_LENGTH**2)
    batches = []
    for start in range(0, len(indices), batch_size):
        batch = _prepare_batch(images.take(indices[start : start + batch_size], 0))
        batches.append([features.astype(np.float16) for features in _compute_batch_features(batch)])
    return [
        np.concatenate(feature_batches, 1).reshape(2, len(indices), -1)
        for feature_batches in zip(*batches, strict=True)
    ]


def _prepare_batch(images: np.ndarray) -> np.ndarray:
    """Floats from 0 to 1, of shape (rows, channels, height, width), with an area of at most _MAX_SIDE_LENGTH**2."""
    scale = _MAX_SIDE_LENGTH / math.sqrt(math.prod(images.shape[1:3]))
    if scale < 1:
        size = max(2, round(images.shape[2] * scale)), max(2, round(images.shape[1] * scale))
        images = np.array([Image.fromarray(image).resize(size, Image.Resampling.BILINEAR) for image in images])
    return np.ascontiguousarray(np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 1), np.float32) / 255


def _compute_batch_features(images: np.ndarray) -> Iterator[np.ndarray]:
    """Pooled grids encode position. Edge co-occurrences encode a shape's direction at any position."""
    grid = _pool(images, _GRID_SIZE, _GRID_SIZE)
    yield np.stack([grid, grid[..., ::-1]])

    # The structure tensor ignores an edge's sign, so it suits shapes of any color.
    dx, dy = _compute_gradients(images)
    axial, diagonal = (dx * dx - dy * dy).mean(1), (2 * dx * dy).mean(1)
    edges = np.maximum(np.stack([axial, -axial, diagonal, -diagonal], 1), 0)
    grid = np.sqrt(_pool(edges, _GRID_SIZE, _GRID_SIZE))
    yield np.stack([grid, grid[:, [0, 1, 3, 2], :, ::-1]])
    yield _compute_cooccurrences(edges, mirrored_channels=[0, 1, 3, 2])

    # Eighth powers of the extreme channels isolate white and black shapes from a cluttered background.
    planes = [images.mean(1), *(np.square(np.square(plane**2)) for plane in (images.min(1), 1 - images.max(1)))]
    if images.shape[1] == 3:
        planes += [images[:, 0] - images[:, 1], images[:, 2] - images[:, 1]]
    for plane in planes:
        dx, dy = _compute_gradients(plane)
        projections = np.stack([dx, dy, (dx + dy) * math.sqrt(0.5), (dx - dy) * math.sqrt(0.5)], 1)
        # Each of the eight directions responds to the gradients within 45 degrees of it.
        threshold = np.sqrt((dx * dx + dy * dy) / 2)[:, None]
        edges = np.maximum(np.concatenate([projections, -projections], 1) - threshold, 0) ** 2
        yield _compute_cooccurrences(edges, mirrored_channels=[4, 1, 7, 6, 0, 5, 3, 2])


def _compute_gradients(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    row_sums, column_sums = planes[..., :-1, :] + planes[..., 1:, :], planes[..., :-1] + planes[..., 1:]
    return np.diff(row_sums, axis=-1), np.diff(column_sums, axis=-2)


def _compute_cooccurrences(maps: np.ndarray, mirrored_channels: list[int]) -> np.ndarray:
    """Sums of products, for each offset and pair of channels. A flip maps i to `mirrored_channels[i]`."""
    height, width = ((length + 1) // 2 for length in maps.shape[2:])
    padding = max(dx for _, dx in _OFFSETS)
    # With zeros to the right and below, an offset is a slice of the flattened map, and needs no copy.
    padded = np.zeros((*maps.shape[:2], height + padding + 1, width + padding), np.float32)
    padded[..., :height, :width] = _pool(maps, height, width)
    flat, length = padded.reshape(*maps.shape[:2], -1), height * (width + padding)
    sums = {}
    for dy, dx in _OFFSETS:
        start = dy * (width + padding) + dx
        sums[dy, dx] = flat[..., :length] @ flat[..., start : start + length].swapaxes(1, 2)
    original = np.stack(list(sums.values()), 1)
    mirrored = np.stack([sums[dy, -dx] if dy else sums[dy, dx].swapaxes(1, 2) for dy, dx in _OFFSETS], 1)
    cooccurrences = np.stack([original, mirrored[:, :, mirrored_channels][..., mirrored_channels]])
    return np.sqrt(cooccurrences / (original.sum((1, 2, 3), keepdims=True) + _EPSILON**2))


def _pool(maps: np.ndarray, height: int, width: int) -> np.ndarray:
    return build_pooling_matrix(maps.shape[-2], height) @ maps @ build_pooling_matrix(maps.shape[-1], width).T


def build_pooling_matrix(length: int, cell_count: int) -> np.ndarray:
    """Overlapping triangular windows that tile an axis, symmetric under a flip."""
    centers = (np.arange(length) + 0.5) / length * cell_count - 0.5
    return np.maximum(0, 1 - np.abs(centers - np.arange(cell_count)[:, None])).astype(np.float32)
