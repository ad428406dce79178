"""Edge features: a coarse histogram of oriented gradients, which needs no training."""

import numpy as np

from digitlab.data.flip_sensitivity import build_pooling_matrix

_GRID_SIZE = 8


def compute_edge_features(grayscale: np.ndarray) -> np.ndarray:
    """Gradient magnitudes in four directions, pooled over a coarse grid. Invariant to polarity."""
    top_left, top_right, bottom_left, bottom_right = (
        grayscale[:, :-1, :-1],
        grayscale[:, :-1, 1:],
        grayscale[:, 1:, :-1],
        grayscale[:, 1:, 1:],
    )
    gradients = np.abs(
        [
            top_left + bottom_left - top_right - bottom_right,
            top_left + top_right - bottom_left - bottom_right,
            top_left - bottom_right,
            top_right - bottom_left,
        ]
    )
    y_pooling, x_pooling = (build_pooling_matrix(length, _GRID_SIZE) for length in gradients.shape[2:])
    pooled = (y_pooling @ gradients @ x_pooling.T).transpose(1, 0, 2, 3).reshape(len(grayscale), -1)
    return pooled / (np.linalg.norm(pooled, axis=1, keepdims=True) + 1e-6)
