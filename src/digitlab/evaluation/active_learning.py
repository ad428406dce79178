"""Active learning: selects the unlabeled images that are most worth labeling, for any model family.

The method follows Zhdanov (2019), "Diverse mini-batch Active Learning": k-means, weighted by uncertainty, over the
most uncertain images. Uncertainty alone would select many variants of the same few confusions.
"""

import warnings

import numpy as np

from digitlab.data.image_ops import resize_image
from digitlab.data.image_view import Images

_CANDIDATES_PER_SELECTION = 10
# Every image with a smaller margin between its two most probable classes is a candidate too. In a large pool, the most
# uncertain images alone are atypical, and teach less.
_MAX_CANDIDATE_MARGIN = 0.65
_MAX_CANDIDATE_COUNT = 20_000
_THUMBNAIL_SIZE = 12, 12
_FEATURE_COUNT = 32  # principal components, of the thumbnails and of the probabilities
_KMEANS_ITERATION_COUNT = 10


def select_informative_images(images: Images, probabilities: np.ndarray, count: int) -> np.ndarray:
    """Indices of `count` distinct rows, or of all rows if there are fewer."""
    if count >= len(probabilities):
        return np.arange(len(probabilities))
    from sklearn.cluster import KMeans, kmeans_plusplus
    from sklearn.exceptions import ConvergenceWarning

    runner_up, best = np.partition(probabilities, -2, axis=1)[:, -2:].T
    uncertainty = 1 - (best - runner_up)
    candidate_count = max(_CANDIDATES_PER_SELECTION * count, np.count_nonzero(best - runner_up < _MAX_CANDIDATE_MARGIN))
    candidate_count = max(count, min(candidate_count, _MAX_CANDIDATE_COUNT))
    candidates = np.argsort(-uncertainty, kind="stable")[:candidate_count]
    thumbnails = np.array([resize_image(images[index], _THUMBNAIL_SIZE).ravel() for index in candidates])
    # Pixels separate styles within a class. The probabilities separate classes, which a photograph's pixels do not.
    features = np.hstack([_reduce_dimensions(thumbnails), _reduce_dimensions(np.sqrt(probabilities[candidates]))])
    weights = uncertainty[candidates] + 1e-3  # positive even for one-hot probabilities
    centers, _ = kmeans_plusplus(features, count, sample_weight=weights, random_state=0, n_local_trials=1)
    kmeans = KMeans(count, init=centers, n_init=1, max_iter=_KMEANS_ITERATION_COUNT)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal features are handled below
        centers = kmeans.fit(features, sample_weight=weights).cluster_centers_

    squared_norms = np.square(features).sum(1)
    nearest_indices = []
    for center in centers:
        nearest_indices.append(index := np.argmin(squared_norms - 2 * features @ center))
        squared_norms[index] = np.inf
    return candidates[nearest_indices]


def _reduce_dimensions(features: np.ndarray) -> np.ndarray:
    """The leading principal components, scaled to a total variance of 1."""
    centered = (features - features.mean(0)).astype(np.float32)
    components = centered @ np.linalg.eigh(centered.T @ centered).eigenvectors[:, -_FEATURE_COUNT:]
    return np.asarray(components / (np.sqrt(components.var(0).sum()) + 1e-6))
