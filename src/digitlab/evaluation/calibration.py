"""Temperature scaling, and cross-fitting for an unbiased estimate of the calibrated score."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar

from digitlab.inference.temperature import EPSILON, apply_temperature

CROSS_FIT_FOLD_COUNT = 5
_TEMPERATURE_RANGE = 0.05, 20.0


def compute_sample_weights(labels: np.ndarray, balance: bool) -> np.ndarray:
    """Weights with mean 1. With `balance`, every class has the same total weight."""
    if not balance:
        return np.ones(len(labels))
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return len(labels) / len(counts) / counts[class_indices]


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray, balance: bool = False) -> float:
    """The temperature that minimizes log loss. Rows with an unknown label (-1) are ignored."""
    probabilities, labels = probabilities[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return 1.0
    # Classes along the first axis make the sums below several times faster.
    logits = np.log(np.maximum(np.ascontiguousarray(probabilities.T), EPSILON), dtype=np.float64)
    logits -= logits.max(0)
    # One pseudo-error, as in Platt scaling, prevents overconfidence when the validation set has no errors.
    weights = compute_sample_weights(labels, balance)
    true_logit_sum = (weights * logits[labels, np.arange(len(labels))]).sum()
    runner_up = np.partition(logits, -2, axis=0)[-2].mean()
    target = (true_logit_sum + runner_up) / (len(labels) + 1)

    def compute_loss(log_temperature: float) -> float:
        inverse_temperature = np.exp(-log_temperature)
        return float(
            (weights * np.log(np.exp(inverse_temperature * logits).sum(0))).mean() - inverse_temperature * target
        )

    return float(np.exp(minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_RANGE)).x))


def cross_fit(row_count: int, fit_then_apply: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Out-of-fold results in row order. `fit_then_apply` takes a training mask and a held-out mask."""
    fold_indices = np.arange(row_count) % CROSS_FIT_FOLD_COUNT
    results = [
        fit_then_apply(fold_indices != fold, fold_indices == fold)
        for fold in range(min(row_count, CROSS_FIT_FOLD_COUNT))
    ]
    return np.concatenate(results)[np.argsort(np.argsort(fold_indices, kind="stable"))]


def cross_calibrate(probabilities: np.ndarray, labels: np.ndarray, balance: bool = False) -> np.ndarray:
    def calibrate(is_train: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
        return apply_temperature(
            probabilities[is_held_out], fit_temperature(probabilities[is_train], labels[is_train], balance)
        )

    return cross_fit(len(labels), calibrate)
