"""Decides whether a split has the kind of distribution shift that self-training corrects, and whether it is safe."""

from dataclasses import dataclass

import numpy as np

from digitlab.evaluation.calibration import fit_temperature
from digitlab.evaluation.drift import BatchComparison
from digitlab.evaluation.metrics import Accuracy
from digitlab.inference.temperature import apply_temperature

# Errors bias the predicted class prior in proportion to the error rate. A larger difference indicates label shift.
MIN_PRIOR_TOLERANCE = 0.15
PRIOR_TOLERANCE_PER_ERROR = 4.0
MAX_PRIOR_TOLERANCE = 0.5
MIN_IMAGES_PER_CLASS = 50  # with fewer, label propagation adds as many errors as it corrects
MIN_ACCURACY = 0.9  # below this, label propagation is less accurate than the model
# Another alphabet or rotated images lower the mean confidence by more. Shifts that adaptation corrects cost about half.
MAX_CONFIDENCE_DROP = 0.15
COLLAPSED_FRACTION = 0.9  # inverted images are nearly all predicted as one class, with high confidence


@dataclass(frozen=True)
class DistributionShift:
    low_confidence_fraction: float  # in the split
    expected_low_confidence_fraction: float  # in the validation set, reweighted to the split's class prior
    is_shifted: bool
    class_prior: np.ndarray | None  # the training prior, if the split's predictions are consistent with it
    skip_reason: str | None  # why the model should not be adapted, even if `is_shifted`


def measure_shift(
    val_probabilities: np.ndarray, val_labels: np.ndarray, split_probabilities: np.ndarray, training_prior: np.ndarray
) -> DistributionShift:
    """`val_probabilities` and `split_probabilities` are one model's uncalibrated outputs."""
    temperature = fit_temperature(val_probabilities, val_labels)
    val_probabilities = apply_temperature(val_probabilities, temperature)
    split_probabilities = apply_temperature(split_probabilities, temperature)
    val_confidence, confidence = val_probabilities.max(1), split_probabilities.max(1)

    # Only confidence is tested: label shift, or an appearance that costs no confidence, is no reason to adapt.
    comparison = BatchComparison(val_probabilities, val_labels, split_probabilities)
    test = comparison.compare_confidence()

    predicted_prior = np.bincount(split_probabilities.argmax(1), minlength=len(training_prior)) / len(confidence)
    prior_difference = float(np.abs(predicted_prior / training_prior - 1).max())
    tolerance = min(MIN_PRIOR_TOLERANCE + PRIOR_TOLERANCE_PER_ERROR * (1 - confidence.mean()), MAX_PRIOR_TOLERANCE)
    has_training_prior = prior_difference <= tolerance

    confidence_drop = np.average(val_confidence, weights=comparison.class_weights[val_labels]) - confidence.mean()
    is_collapsed = not has_training_prior and predicted_prior.max() > COLLAPSED_FRACTION
    skip_reason = _find_skip_reason(
        split_probabilities, Accuracy().score(val_probabilities, val_labels), float(confidence_drop), bool(is_collapsed)
    )
    class_prior = training_prior if has_training_prior else None
    return DistributionShift(test.observed, test.expected, test.is_detected(), class_prior, skip_reason)


def _find_skip_reason(
    split_probabilities: np.ndarray, val_accuracy: float, confidence_drop: float, is_collapsed: bool
) -> str | None:
    image_count, class_count = split_probabilities.shape
    min_image_count = MIN_IMAGES_PER_CLASS * class_count
    if image_count < min_image_count:
        return f"{image_count:,} images are too few for self-training; {class_count:,} classes need {min_image_count:,}"
    if val_accuracy < MIN_ACCURACY:
        return f"self-training needs a validation accuracy of {MIN_ACCURACY:.0%}, and the model has {val_accuracy:.1%}"
    if confidence_drop > MAX_CONFIDENCE_DROP:
        return (
            f"the distribution shift is too large: mean confidence drops by {100 * confidence_drop:.0f} points, "
            f"and the limit is {100 * MAX_CONFIDENCE_DROP:.0f}"
        )
    if is_collapsed:
        return f"the model predicts one class for over {COLLAPSED_FRACTION:.0%} of the images"
    return None
