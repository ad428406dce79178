"""Descriptors and distances for near-duplicate detection.

Every descriptor is computed from exact integer sums or in float64, then rounded to integers, so that the distances do
not depend on the BLAS library.
"""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from digitlab.data.image_view import Images
from digitlab.data.near_duplicates.neighbor_search import quantize_vectors

_LAYOUT_SIZE = 6
_THUMBNAIL_SIZE = 24
_MAX_FREQUENCY = 8  # cycles per image; finer detail does not survive a few degrees of rotation
_SHIFTS = np.arange(-6, 7) / 32  # fractions of the image's side
_SPECTRUM_NORM = 256
_PHASE_SCALE = 128  # _SPECTRUM_NORM**2 * _PHASE_SCALE < 2**24, the limit of exact float32 integers
_MIN_COLOR_BIN_COUNT = 24  # histograms with fewer occupied bins match by chance
_PIXEL_BATCH_SIZE = 2**18
_PAIR_BATCH_SIZE = 512


class ImageDescriptors:
    """Lazily computed descriptors of `images[rows]`. Indices into this object count within `rows`."""

    def __init__(self, images: Images, rows: np.ndarray) -> None:
        self.images = images
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: np.ndarray) -> "ImageDescriptors":
        return ImageDescriptors(self.images, self.rows[indices])

    @cached_property
    def layouts(self) -> np.ndarray:
        """Coarse brightness, which is invariant to exposure and tolerates small shifts."""
        return _map_batches(_compute_layouts, self.images, self.rows)

    @cached_property
    def spectra(self) -> np.ndarray:
        """Fourier coefficients of band-passed thumbnails, with real and imaginary parts interleaved."""
        return _map_batches(_compute_spectra, self.images, self.rows)

    @cached_property
    def amplitudes(self) -> np.ndarray:
        """The moduli of `spectra`, which are invariant to shifts."""
        return _map_batches(_compute_amplitudes, self.spectra, np.arange(len(self)))

    def get_search_vectors(self, round_index: int) -> np.ndarray:
        """Successive rounds of a search use different vectors, because each kind misses different pairs."""
        if round_index % 3 == 0:
            return np.hstack([self.layouts, self.amplitudes])
        return self.layouts if round_index % 3 == 1 else self.amplitudes


def compute_aligned_distances(
    queries: ImageDescriptors, query_indices: np.ndarray, references: ImageDescriptors, reference_indices: np.ndarray
) -> np.ndarray:
    """For each pair, 1 minus the correlation at the best shift. Unrelated photographs give about 0.78."""
    correlations = np.empty(len(query_indices))
    for start in range(0, len(query_indices), _PAIR_BATCH_SIZE):
        batch = slice(start, start + _PAIR_BATCH_SIZE)
        first = queries.spectra.take(query_indices[batch], 0).astype(np.float32).view(np.complex64)
        second = references.spectra.take(reference_indices[batch], 0).astype(np.float32).view(np.complex64)
        correlations[batch] = ((first * second.conj()).view(np.float32) @ _build_shift_matrix()).max(1)
    return np.maximum(1 - correlations / (_SPECTRUM_NORM**2 * _PHASE_SCALE), 0)


def compute_pixel_distances(
    queries: ImageDescriptors,
    query_indices: np.ndarray,
    references: ImageDescriptors,
    reference_indices: np.ndarray,
    max_distance: float,
) -> np.ndarray:
    """For each pair, the RMS difference in gray levels. Above `max_distance` it is only a lower bound."""
    first, second = queries.rows[query_indices], references.rows[reference_indices]
    pixel_count = queries.images[0].size
    middle = queries.images.shape[1] // 2
    # One scan line rules out most pairs.
    sums = _sum_squared_differences(queries.images, first, references.images, second, middle)
    is_candidate = sums <= max_distance**2 * pixel_count
    sums[is_candidate] = _sum_squared_differences(
        queries.images, first[is_candidate], references.images, second[is_candidate]
    )
    return np.sqrt(sums / pixel_count)


def compute_color_histograms(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Square roots of 8x8x8 RGB histograms, which barely change with the viewpoint. Zero for nearly uniform images."""

    def compute_batch(batch: np.ndarray) -> np.ndarray:
        levels = (batch.reshape(len(batch), -1, 3) >> 5).astype(np.uint16)
        bins = (levels[..., 0] << 6 | levels[..., 1] << 3 | levels[..., 2]) + 512 * np.arange(len(batch))[:, None]
        counts = np.bincount(bins.ravel(), minlength=512 * len(batch)).reshape(-1, 512)
        is_varied = np.count_nonzero(counts, axis=1) >= _MIN_COLOR_BIN_COUNT
        return quantize_vectors(np.sqrt(counts) * is_varied[:, None])

    return _map_batches(compute_batch, images, rows)


def compute_background_fraction(images: np.ndarray) -> float:
    """The median fraction of an image that has its most frequent brightness, within 1/32 of its range."""
    pixels = np.sort(_resize(images, _THUMBNAIL_SIZE).reshape(len(images), -1), axis=1)
    levels = pixels[:, ::_THUMBNAIL_SIZE, None]
    tolerances = np.ptp(pixels, axis=1)[:, None, None] / 32 + 1e-6
    return float(np.median((np.abs(pixels[:, None] - levels) <= tolerances).mean(2).max(1)))


def _sum_squared_differences(
    first_images: Images,
    first_rows: np.ndarray,
    second_images: Images,
    second_rows: np.ndarray,
    lines: int | slice = slice(None),
) -> np.ndarray:
    sums = np.empty(len(first_rows))
    batch_size = max(1, _PIXEL_BATCH_SIZE // first_images[0, lines].size)
    for start in range(0, len(first_rows), batch_size):
        batch = slice(start, start + batch_size)
        first, second = first_images[first_rows[batch], lines], second_images[second_rows[batch], lines]
        differences = np.subtract(first, second, dtype=np.float32)
        differences = differences.reshape(len(differences), -1)
        sums[batch] = np.einsum("ij,ij->i", differences, differences)  # exact up to 2**24
    return sums


def _compute_layouts(images: np.ndarray) -> np.ndarray:
    layouts = _resize(images, _LAYOUT_SIZE).reshape(len(images), -1)
    return quantize_vectors(layouts - layouts.mean(1, keepdims=True))


def _compute_spectra(images: np.ndarray) -> np.ndarray:
    thumbnails = _resize(images, _THUMBNAIL_SIZE)
    detail = _blur(thumbnails, 0.5) - _blur(thumbnails, 1.5)
    # Without local contrast normalization one strong edge, such as a horizon, makes unrelated photographs correlate.
    energy = _blur(detail**2, 2.25)
    window = np.sqrt(np.sin(np.pi * (np.arange(_THUMBNAIL_SIZE) + 0.5) / _THUMBNAIL_SIZE))
    detail *= window * window[:, None] / np.sqrt(energy + 0.05 * energy.mean((1, 2), keepdims=True) + 0.3)
    y_frequencies, x_frequencies = _get_frequencies()
    spectra = np.ascontiguousarray(np.fft.rfft2(detail)[:, y_frequencies, x_frequencies])
    return quantize_vectors(spectra.view(np.float64), _SPECTRUM_NORM)


def _compute_amplitudes(spectra: np.ndarray) -> np.ndarray:
    """Subtracts the mean at each radius, because all images have a similar radial profile."""
    amplitudes = np.abs(spectra.astype(np.float64).view(np.complex128))
    return quantize_vectors(amplitudes - amplitudes @ _build_radial_mean_matrix())


def _map_batches(compute_batch: Callable[[np.ndarray], np.ndarray], array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    batch_size = max(1, _PIXEL_BATCH_SIZE // max(array[0].size, _THUMBNAIL_SIZE**2))
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return np.concatenate([compute_batch(array.take(batch, 0)) for batch in batches])


def _resize(images: np.ndarray, size: int) -> np.ndarray:
    """Area-averages to gray float64 images of `size` by `size`."""
    count, height, width = images.shape[:3]
    channel_count = images[0].size // (height * width)
    y_weights = _build_area_weights(height, size).T.astype(np.float32, order="C")
    x_weights = _build_area_weights(width, size).repeat(channel_count, 0)
    column_sums = y_weights @ images.reshape(count, height, -1).astype(np.float32)
    if 255 * images[0].size < 2**24:  # float32 is faster, and still exact
        x_weights = x_weights.astype(np.float32)
    sums = column_sums.reshape(count * size, -1) @ x_weights
    return sums.reshape(count, size, size).astype(np.float64) / images[0].size


def _blur(thumbnails: np.ndarray, sigma: float) -> np.ndarray:
    weights = _build_blur_weights(sigma)
    return weights @ (thumbnails.reshape(-1, _THUMBNAIL_SIZE) @ weights.T).reshape(thumbnails.shape)


@cache
def _build_area_weights(length: int, size: int) -> np.ndarray:
    """The integer overlap of each input pixel with each output pixel. Columns sum to `length`."""
    starts, output_starts = np.arange(length)[:, None] * size, np.arange(size) * length
    overlaps = np.minimum(starts + size, output_starts + length) - np.maximum(starts, output_starts)
    return overlaps.clip(0).astype(np.float64)


@cache
def _build_blur_weights(sigma: float) -> np.ndarray:
    indices = np.arange(_THUMBNAIL_SIZE)
    weights = np.exp(-0.5 * ((indices[:, None] - indices) / sigma) ** 2)
    weights[weights < 1e-6] = 0  # subnormal products are slow
    return weights / weights.sum(1, keepdims=True)


@cache
def _get_frequencies() -> tuple[np.ndarray, np.ndarray]:
    """The (y, x) frequencies of one half-plane; the other half holds their complex conjugates."""
    y, x = np.mgrid[-_MAX_FREQUENCY : _MAX_FREQUENCY + 1, : _MAX_FREQUENCY + 1]
    is_kept = ((x > 0) | (y > 0)) & (np.hypot(y, x) < _MAX_FREQUENCY + 0.5)
    return y[is_kept], x[is_kept]


@cache
def _build_shift_matrix() -> np.ndarray:
    """The inverse Fourier transform of a cross-spectrum, evaluated only at `_SHIFTS`."""
    y, x = (frequencies[:, None, None] for frequencies in _get_frequencies())
    phases = 2 * np.pi * (y * _SHIFTS[:, None] + x * _SHIFTS).reshape(len(y), -1)
    matrix = np.stack([np.cos(phases), np.sin(phases)], axis=1).reshape(2 * len(y), -1)
    return np.rint(_PHASE_SCALE * matrix).astype(np.float32)


@cache
def _build_radial_mean_matrix() -> np.ndarray:
    radii = np.rint(np.hypot(*_get_frequencies()))
    is_same_radius = radii[:, None] == radii
    return is_same_radius / is_same_radius.sum(0)
