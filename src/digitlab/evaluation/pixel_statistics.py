"""Pixel histogram, mean, standard deviation and PCA variance of a split, in bounded memory."""

import math

import numpy as np

_PCA_MAX_ROWS = 10_000
_PCA_MAX_SIDE_LENGTH = 48


def compute_pixel_histogram(images: np.ndarray) -> np.ndarray:
    return np.sum(
        [np.bincount(chunk.ravel(), minlength=256) for chunk in np.array_split(images, images.size // 2**20 + 1)], 0
    )


def compute_pixel_statistics(histogram: np.ndarray) -> dict[str, float]:
    levels = np.arange(256)
    fractions = histogram / histogram.sum()
    mean = fractions @ levels
    return {"pixel_mean": mean, "pixel_std": np.sqrt(fractions @ (levels - mean) ** 2), "black_share": fractions[0]}


def compute_explained_variance(images: np.ndarray) -> np.ndarray:
    """Cumulative explained variance ratio, from a strided sample of rows (and of pixels, in large images)."""
    row_stride = -(-len(images) // _PCA_MAX_ROWS)
    pixel_stride = math.ceil(math.sqrt(images[0].size) / _PCA_MAX_SIDE_LENGTH)
    sample = images[::row_stride, ::pixel_stride, ::pixel_stride].astype(np.float32)
    centered = (sample - sample.mean(0)).reshape(len(sample), -1)
    variances = np.linalg.eigvalsh(centered.T @ centered)[::-1].clip(0)
    return np.cumsum(variances) / (variances.sum() or 1)
