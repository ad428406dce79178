"""Tests whether a class depends on the information that grayscale conversion or downscaling discards."""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from digitlab.data.image_ops import to_grayscale

_MIN_CHANNEL_DIFFERENCE = 12  # JPEG and scanners tint gray by less
_MIN_COLORED_CLASS_FRACTION = 0.1
_FALSE_POSITIVE_RATE = 0.01
_BATCH_PIXELS = 1 << 18
_FOLD_COUNT = 5
_MIN_TESTED_COUNT = 4
_SHRINKAGE = 0.2
_MIN_SMALL_ERROR = 0.15  # of a pair of classes, where chance is 0.5
_MAX_ERROR_RATIO = 0.5  # of the large images' error rate to the small ones'
# The 5,151 pairs of Flowers-102 reach a z-score of 2.2 and a distance of 6.
_MIN_Z_SCORE = 3.5
_MIN_DISTANCE, _MIN_DISTANCE_RATIO = 10, 2
_LINE_LENGTHS = 1, 4, 10, 20
_STRIP_LENGTH = 16
_MIN_FEATURE_STD = 0.01
_EPSILON = 1e-6


def sample_by_class(labels: np.ndarray, count_per_class: int) -> np.ndarray:
    """Ascending indices of at most `count_per_class` rows of each class, evenly spaced over that class's rows."""
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    samples = []
    for rows in np.split(order, np.flatnonzero(sorted_labels[1:] != sorted_labels[:-1]) + 1):
        count = min(len(rows), count_per_class)
        samples.append(rows[np.arange(count) * len(rows) // max(count, 1)])
    return np.sort(np.concatenate(samples))


def needs_color(images: np.ndarray, labels: np.ndarray) -> bool:
    """For uint8 images of which few are colored: whether those are concentrated in some class, however rare."""
    if images.ndim == 3 or not len(images):
        return False
    batch_size = math.ceil(_BATCH_PIXELS / math.prod(images.shape[1:3]))
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    is_colored = np.concatenate([_find_colored_images(batch) for batch in batches])
    _, classes, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    colored_counts = np.bincount(classes[is_colored], minlength=len(class_counts))
    is_candidate = (colored_counts > 1) & (colored_counts >= _MIN_COLORED_CLASS_FRACTION * class_counts)
    if not is_candidate.any():
        return False
    from scipy import stats

    p_values = stats.hypergeom.sf(colored_counts - 1, len(images), is_colored.sum(), class_counts)
    # A class of two or three images cannot reach significance among many classes.
    is_significant = (p_values < _FALSE_POSITIVE_RATE / len(class_counts)) | (colored_counts > class_counts / 2)
    return bool((is_candidate & is_significant).any())


def _find_colored_images(images: np.ndarray) -> np.ndarray:
    red, green, blue = (images[..., channel].astype(np.int16) for channel in range(3))
    return np.maximum(abs(red - green), abs(blue - green)).max((1, 2)) > _MIN_CHANNEL_DIFFERENCE


def needs_resolution(small_images: np.ndarray, large_images: np.ndarray, labels: np.ndarray) -> bool:
    """Whether two classes are confused in `small_images` and clearly separated by the fine detail of `large_images`.

    The two arrays hold the same uint8 images at two sizes. The same texture features are computed at every scale, and
    a cross-validated linear discriminant gives each pair of classes an error rate with and without the finest scales.
    """
    _, classes, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_tested = class_counts >= _MIN_TESTED_COUNT
    scale = math.sqrt(math.prod(large_images.shape[1:3]) / math.prod(small_images.shape[1:3]))
    if is_tested.sum() < 2 or scale <= 1 or min(*small_images.shape[1:3], *large_images.shape[1:3]) < 4:
        return False
    indices = np.flatnonzero(is_tested[classes])
    _, classes, class_counts = np.unique(labels[indices], return_inverse=True, return_counts=True)
    coarse = _compute_texture_features(small_images[indices], 3)
    fine = _compute_texture_features(large_images[indices], max(1, round(math.log2(scale))))
    layout = _compute_layout_features(small_images[indices])

    small_results = [_cross_validate(features, classes) for features in (coarse, layout, np.hstack([coarse, layout]))]
    small_errors = np.min([errors for errors, _ in small_results], 0)
    small_distances = np.max([distances for _, distances in small_results], 0)
    large_errors, large_distances = _cross_validate(fine, classes)
    is_improved = (small_errors >= _MIN_SMALL_ERROR) & (large_errors <= _MAX_ERROR_RATIO * small_errors)
    # McNemar's statistic, as if no image were misclassified at both sizes, which is conservative.
    pair_counts = 4 / (1 / class_counts + 1 / class_counts[:, None])
    z_scores = (small_errors - large_errors) * np.sqrt(pair_counts / (small_errors + large_errors + _EPSILON))
    # A few images cannot establish an error rate, but they can show a very large distance.
    is_distant = large_distances > np.maximum(_MIN_DISTANCE, _MIN_DISTANCE_RATIO * small_distances)
    return bool((is_improved & ((z_scores > _MIN_Z_SCORE) | is_distant)).any())


def _compute_texture_features(images: np.ndarray, level_count: int) -> np.ndarray:
    """Line statistics of the images' brightness at `level_count` scales, each half of the previous one."""
    batch_size = math.ceil(_BATCH_PIXELS / math.prod(images.shape[1:3]))
    rows = []
    for start in range(0, len(images), batch_size):
        batch = images[start : start + batch_size]
        planes = batch if batch.ndim == 3 else to_grayscale(batch)
        features = []
        for _ in range(level_count):
            if min(planes.shape[1:]) >= 3:
                features += _compute_line_statistics(planes)
            planes = _reduce_mean(planes, 2, 2).round().astype(np.uint8)
        rows.append(np.stack(features, 1))
    return np.log1p(np.concatenate(rows))


def _compute_line_statistics(planes: np.ndarray) -> list[np.ndarray]:
    transposed = np.ascontiguousarray(planes.swapaxes(1, 2))
    variants = planes, 255 - planes, transposed, 255 - transposed
    statistics = [statistic for variant in variants for statistic in _measure_light_vertical_lines(variant)]
    # Stripes along the two diagonals give equal statistics along the axes.
    for upper, lower in ((planes[:, :-1, :-1], planes[:, 1:, 1:]), (planes[:, :-1, 1:], planes[:, 1:, :-1])):
        statistics.append(abs(upper.astype(np.int16) - lower).mean((1, 2), np.float32))
    return statistics


def _measure_light_vertical_lines(planes: np.ndarray) -> Iterator[np.ndarray]:
    """For several line lengths: the mean contrast, which shows stripes, and the maximum, which shows a single line."""
    # A line is lighter than both of its neighbors, so the edge of a large shape gives no response.
    neighbors = np.maximum(planes[:, :, :-2], planes[:, :, 2:])
    paths = contrast = np.maximum(planes[:, :, 1:-1], neighbors) - neighbors
    for length in range(1, min(max(_LINE_LENGTHS), planes.shape[1]) + 1):
        if length > 1:
            # A path opening: the contrast that persists over `length` rows, within 45 degrees. That of noise does not.
            previous = paths[:, :-1]
            paths = previous.copy()
            np.maximum(paths[:, :, 1:], previous[:, :, :-1], out=paths[:, :, 1:])
            np.maximum(paths[:, :, :-1], previous[:, :, 1:], out=paths[:, :, :-1])
            np.minimum(paths, contrast[:, length - 1 :], out=paths)
        if length in _LINE_LENGTHS:
            yield paths.mean((1, 2), np.float32)
            yield paths.max((1, 2))
    # Averaging over rows also finds a straight line that is fainter than the noise.
    strips = _reduce_mean(planes, min(planes.shape[1], _STRIP_LENGTH), 1)
    yield (strips[:, :, 1:-1] - np.maximum(strips[:, :, :-2], strips[:, :, 2:])).max((1, 2), initial=0)


def _reduce_mean(images: np.ndarray, cell_height: int, cell_width: int) -> np.ndarray:
    height, width = images.shape[1] // cell_height, images.shape[2] // cell_width
    row_slices = (images[:, offset : height * cell_height : cell_height] for offset in range(cell_height))
    rows = reduce(np.add, (row_slice.astype(np.float32) for row_slice in row_slices))
    cells = reduce(np.add, (rows[:, :, offset : width * cell_width : cell_width] for offset in range(cell_width)))
    return cells / (cell_height * cell_width)


def _compute_layout_features(images: np.ndarray) -> np.ndarray:
    """The mean colors of a coarse grid."""
    return _reduce_mean(images, images.shape[1] // 4, images.shape[2] // 4).reshape(len(images), -1) / 255


def _cross_validate(features: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of classes, a shrinkage LDA's balanced error rate and Mahalanobis distance, on held-out rows."""
    features = features - features.mean(0, np.float64)
    membership = (classes == np.unique(classes)[:, None]).astype(float)
    folds = classes.argsort(kind="stable").argsort() % _FOLD_COUNT
    scores = np.empty(membership.T.shape)
    for fold in range(_FOLD_COUNT):
        is_train = folds != fold
        means = membership[:, is_train] @ features[is_train] / membership[:, is_train].sum(1, keepdims=True)
        residuals = features[is_train] - means[classes[is_train]]
        covariance = residuals.T @ residuals / len(residuals)
        covariance += np.diag(_SHRINKAGE * covariance.diagonal() + _MIN_FEATURE_STD**2)
        weights = np.linalg.solve(covariance, means.T)
        scores[~is_train] = features[~is_train] @ weights - (means.T * weights).sum(0) / 2
    margins = scores[np.arange(len(classes)), classes, None] - scores
    counts = membership.sum(1, keepdims=True)
    errors = membership @ ((1 - np.sign(margins)) / 2) / counts
    mean_margins = membership @ margins / counts
    return (errors + errors.T) / 2, np.sqrt(np.maximum(mean_margins + mean_margins.T, 0))
