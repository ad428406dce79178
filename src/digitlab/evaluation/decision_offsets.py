"""Decision offsets: a per-class bias on calibrated logits, the multiclass form of threshold tuning."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from digitlab.evaluation.calibration import cross_fit
from digitlab.evaluation.metrics import ClassMeanMetric, Metric
from digitlab.inference.temperature import EPSILON, apply_offsets

_SHARPNESS = 2.0  # the inverse temperature of the softmax that stands in for argmax
_CLASS_PENALTY, _PRIOR_PENALTY = 1.0, 0.2  # L2 coefficients, in misclassified rows of one class
_COUNT_STEP = 1e-4  # of the finite differences
_MAX_ITERATIONS = 25
_MIN_GAIN_STANDARD_ERRORS = 0.5


@dataclass(frozen=True)
class DecisionOffsets:
    values: np.ndarray  # shape (classes,), fitted on all rows
    cross_fitted: np.ndarray  # shape (rows, classes); each row's were fitted without it


def choose_offsets(calibrated: np.ndarray, labels: np.ndarray, metric: Metric) -> DecisionOffsets | None:
    """Returns None unless offsets improve the cross-fitted `metric`."""
    if not isinstance(metric, ClassMeanMetric):
        return None

    def fit_fold(is_train: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
        return np.tile(fit_offsets(calibrated[is_train], labels[is_train], metric), (is_held_out.sum(), 1))

    cross_fitted = cross_fit(len(labels), fit_fold)
    difference = metric.compare(apply_offsets(calibrated, cross_fitted), calibrated, labels)
    if difference.mean <= _MIN_GAIN_STANDARD_ERRORS * difference.standard_error:
        return None
    return DecisionOffsets(fit_offsets(calibrated, labels, metric), cross_fitted)


def fit_offsets(calibrated: np.ndarray, labels: np.ndarray, metric: ClassMeanMetric) -> np.ndarray:
    """Maximizes a smoothed `metric`, because the exact one is a step function whose maximum overfits.

    The offsets are a multiple of the log class frequencies, which all rows determine together, plus a term for each
    class that is shrunk to 0 in proportion to how few rows the class has.
    """
    calibrated, labels = calibrated[labels >= 0], labels[labels >= 0]
    class_count = calibrated.shape[1]
    support = np.bincount(labels, minlength=class_count)
    is_present = support > 0
    if is_present.sum() < 2:
        return np.zeros(class_count)
    rarity = -np.log(support.clip(1))
    rarity -= rarity.mean()
    penalties = np.append(_PRIOR_PENALTY / support[is_present].min(), _CLASS_PENALTY / support.clip(1))
    sharpened = np.maximum(calibrated, EPSILON, dtype=np.float64) ** _SHARPNESS
    true_sharpened = sharpened[np.arange(len(labels)), labels]

    def compute_offsets(parameters: np.ndarray) -> np.ndarray:
        return np.asarray(parameters[0] * rarity + parameters[1:])

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        # The soft predictions are sharpened * scales / totals. Matrix-vector products avoid building that matrix.
        scales = np.exp(_SHARPNESS * compute_offsets(parameters))
        totals = sharpened @ scales
        hits = true_sharpened * scales[labels] / totals
        correct, predicted = np.bincount(labels, hits, class_count), (1 / totals) @ sharpened * scales
        scores = metric.score_classes(correct, predicted, support)
        correct_slopes = (metric.score_classes(correct + _COUNT_STEP, predicted, support) - scores) / _COUNT_STEP
        predicted_slopes = (metric.score_classes(correct, predicted + _COUNT_STEP, support) - scores) / _COUNT_STEP
        row_slopes = hits * correct_slopes[labels] + sharpened @ (scales * predicted_slopes) / totals
        gradient = _SHARPNESS * (
            correct * correct_slopes + predicted * predicted_slopes - (row_slopes / totals) @ sharpened * scales
        )
        loss = penalties @ parameters**2 - scores.sum()
        return loss, 2 * penalties * parameters - np.append(gradient @ rarity, gradient)

    bounds = [(-1.5, 1.5)] + [(-5, 5)] * class_count
    result = minimize(
        compute_loss, np.zeros(class_count + 1), jac=True, bounds=bounds, options={"maxiter": _MAX_ITERATIONS}
    )
    return compute_offsets(result.x)
