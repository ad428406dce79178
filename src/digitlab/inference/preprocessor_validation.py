"""Derives a model's inference Preprocessor from the dataset's. Enables cropping only if it costs no accuracy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from digitlab.data.character_crop import CropParameters, crop_and_center, fit_crop_parameters
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.data.image_view import iterate_batches
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.inference.component_prediction import predict_components
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.inference.temperature import apply_temperature

_MAX_FIT_PIXELS = 2000 * 28 * 28
_CHECK_ROW_COUNT = 160
_MIN_CHECK_ROWS_PER_CLASS = 6
# Cropping is disabled if the true class's mean probability drops significantly, and by more than these values.
_MAX_CLASS_DROP, _MAX_OVERALL_DROP = 0.2, 0.05
_MIN_STANDARD_ERRORS = 2.5

_cropped_samples: dict[str, np.ndarray] = {}  # the members and trials of one command check the same rows


def fit_inference_preprocessors(
    datasets: Sequence[Dataset], components: Sequence[ModelComponent], temperature: float
) -> list[Preprocessor]:
    """`datasets` holds the same rows at each input shape of `components`."""
    crops = {dataset.shape: crop for dataset in datasets if (crop := _fit_crop(dataset))}
    if crops and _is_cropping_harmful(datasets, crops, components, temperature):
        crops = {}
    preprocessors = []
    for dataset in datasets:
        peaks = np.concatenate([batch.reshape(len(batch), -1).max(1) for batch in iterate_batches(dataset.images)])
        min_peak = float(peaks[peaks > 0].min(initial=255)) / 255
        crop = crops.get(dataset.shape)
        preprocessors.append(replace(dataset.preprocessor, is_range_fixed=False, min_peak=min_peak, crop=crop))
    return preprocessors


def _fit_crop(dataset: Dataset) -> CropParameters | None:
    if dataset.shape.channels > 1 or dataset.profile.kind not in ("marks", "scans"):
        return None
    sample = np.asarray(dataset.images[: max(100, _MAX_FIT_PIXELS // dataset.images[0].size)])
    return fit_crop_parameters(sample, dark_ink=dataset.profile.ground == "light")


def _is_cropping_harmful(
    datasets: Sequence[Dataset],
    crops: dict[Shape, CropParameters],
    components: Sequence[ModelComponent],
    temperature: float,
) -> bool:
    """Cropping discards size, position, intensity and polarity, any of which may be what identifies a class."""
    dataset = datasets[0]
    order = np.argsort(~dataset.is_val, kind="stable")  # validation rows, then training rows for a class with few
    count_per_class = max(_MIN_CHECK_ROWS_PER_CLASS, _CHECK_ROW_COUNT // len(dataset.classes))
    ordered_labels = dataset.labels[order]
    indices = np.concatenate([order[ordered_labels == label][:count_per_class] for label in np.unique(ordered_labels)])
    labels = dataset.labels[indices]

    original = {view.shape: view.images.take(indices, 0) for view in datasets}
    cropped = original | {shape: _crop_sample(original[shape], crop) for shape, crop in crops.items()}
    probabilities = predict_components(
        components, lambda shape: np.concatenate([original[shape], cropped[shape]]), threads=1
    )
    before, after = apply_temperature(probabilities, temperature).reshape(2, len(labels), -1)[
        :, np.arange(len(labels)), labels
    ]
    drops = before - after
    return _is_significant_drop(drops, _MAX_OVERALL_DROP) or any(
        _is_significant_drop(drops[labels == label], _MAX_CLASS_DROP) for label in np.unique(labels)
    )


def _crop_sample(images: np.ndarray, crop: CropParameters) -> np.ndarray:
    key = compute_digest(images, repr(crop))
    if key not in _cropped_samples:
        _cropped_samples.clear()
        _cropped_samples[key] = np.array([crop_and_center(image, crop, Shape.from_images(images)) for image in images])
    return _cropped_samples[key]


def _is_significant_drop(drops: np.ndarray, tolerance: float) -> bool:
    standard_error = drops.std() / np.sqrt(len(drops))
    return bool(drops.mean() > max(tolerance, _MIN_STANDARD_ERRORS * standard_error))
