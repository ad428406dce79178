"""Out-of-distribution (OOD) detection that is independent of the model family.

The features of an image are its log energies by frequency, orientation, color and region. Its OOD score is the
Mahalanobis distance of these features from the training set's. Model confidence is unsuitable: it is high on noise,
and low on valid characters by a new writer.
"""

from dataclasses import dataclass

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.shape import Shape
from digitlab.inference.onnx_graph import GraphBuilder, OnnxRunner

_MAX_SAMPLE_VALUES = 3_000_000
_RADIAL_BAND_EDGES = 1e-9, 0.1, 0.2, 0.35, 0.6  # as fractions of the highest frequency
# Added to the energies before the logarithm. The larger color epsilon keeps grayscale photographs in distribution.
_BAND_EPSILON, _COLOR_EPSILON, _SPATIAL_EPSILON = 3e-3, 0.5, 0.05
_MIN_VARIANCE = 1e-3
_TRIMMED_FRACTION = 0.05  # the highest-scoring training images, which would inflate the covariance
_THRESHOLD_QUANTILE = 0.995  # of the validation scores
# A lower bound on the threshold: new writers score above the validation set, and a small validation set has no tail.
_MEDIAN_MULTIPLIER = 2.7


@dataclass(frozen=True)
class OodDetector:
    graph: bytes  # an ONNX graph that computes the OOD score
    threshold: float  # the highest in-distribution score
    val_scores: np.ndarray  # of a sample of the holdout
    val_labels: np.ndarray


def fit_ood_detector(dataset: Dataset) -> OodDetector:
    sample_count = max(200, _MAX_SAMPLE_VALUES // dataset.images[0].size)
    train, val = (dataset.images[np.flatnonzero(mask)[:sample_count]] for mask in (~dataset.is_val, dataset.is_val))
    graph = GraphBuilder(dataset.shape, dataset.polarity)
    features, feature_count = _add_feature_nodes(graph, dataset.profile.ground == "light")
    extract_features = OnnxRunner(graph.finish(features, feature_count), 1)
    train_features = extract_features(train)
    distances = _compute_distances(train_features, *_fit_whitening(train_features))
    mean, whitening = _fit_whitening(train_features[distances <= np.quantile(distances, 1 - _TRIMMED_FRACTION)])
    val_distances = _compute_distances(extract_features(val), mean, whitening)
    threshold = max(np.quantile(val_distances, _THRESHOLD_QUANTILE), _MEDIAN_MULTIPLIER * np.median(val_distances))
    distance = graph.op("ReduceL2", graph.op("Gemm", features, whitening, -mean @ whitening), [1])
    val_labels = dataset.labels[dataset.is_val][:sample_count]
    return OodDetector(graph.finish(distance, 1, "strangeness"), float(threshold), val_distances, val_labels)


def _add_feature_nodes(graph: GraphBuilder, has_light_background: bool) -> tuple[str, int]:
    channels, height, width = shape = graph.shape
    rows = graph.op("Sub", 1.0, graph.scaled_rows) if has_light_background else graph.scaled_rows
    # Separable DCT: first over each pixel row and its channels, then over the height.
    pixel_rows = graph.op("Reshape", rows, [-1, height, width * channels])
    row_spectrum = graph.op("MatMul", pixel_rows, np.kron(_build_dct_matrix(width), _build_dct_matrix(channels)).T)
    spectrum = graph.op("Flatten", graph.op("MatMul", _build_dct_matrix(height), row_spectrum))
    bands, band_epsilons = _build_frequency_bands(shape)
    spatial_weights = _build_spatial_weights(shape)
    energies = [
        graph.op("Gemm", graph.op("Mul", spectrum, spectrum), bands, band_epsilons),
        graph.op(
            "Gemm", graph.op("Mul", rows, rows), spatial_weights, np.full(spatial_weights.shape[1], _SPATIAL_EPSILON)
        ),
    ]
    return graph.op("Log", graph.op("Concat", *energies, axis=1)), bands.shape[1] + spatial_weights.shape[1]


def _build_dct_matrix(length: int) -> np.ndarray:
    basis = np.cos(np.pi / length * np.outer(np.arange(length), np.arange(length) + 0.5))
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


def _build_frequency_bands(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Returns each frequency's one-hot band, and each band's epsilon. Color has one coarse and one fine band."""
    frequencies = (np.arange(length) / length for length in (*shape.image_size, shape.channels))
    y_frequency, x_frequency, color_frequency = np.meshgrid(*frequencies, indexing="ij")
    radial_band = np.digitize(np.hypot(y_frequency, x_frequency), _RADIAL_BAND_EDGES)
    direction = np.digitize(np.arctan2(y_frequency, x_frequency), [np.pi / 6, np.pi / 3])
    band = np.where(color_frequency > 0, -1 - (radial_band > 3), 3 * radial_band + direction).reshape(-1, 1)
    distinct = np.unique(band)
    return (band == distinct).astype(float), np.where(distinct < 0, _COLOR_EPSILON, _BAND_EPSILON)


def _build_spatial_weights(shape: Shape) -> np.ndarray:
    """Pixel weights for five regions: the whole image, top and bottom, left and right, corners, and border."""
    y, x = np.meshgrid(*(np.abs(np.linspace(-1, 1, length)) for length in shape.image_size), indexing="ij")
    weights = np.stack([np.ones_like(y), y**2, x**2, (y * x) ** 2, np.maximum(y, x) ** 6], 2)
    return weights.reshape(-1, 5).repeat(shape.channels, 0)


def _fit_whitening(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    covariance = np.cov(features.T, bias=True) + _MIN_VARIANCE * np.eye(features.shape[1])
    return features.mean(0), np.linalg.inv(np.linalg.cholesky(covariance)).T


def _compute_distances(features: np.ndarray, mean: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm((features - mean) @ whitening, axis=1))
