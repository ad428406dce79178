"""Ensemble selection: computes member weights from validation probabilities of shape (members, rows, classes)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from digitlab.evaluation.calibration import cross_fit, fit_temperature
from digitlab.evaluation.decision_offsets import fit_offsets
from digitlab.evaluation.metrics import Accuracy, ClassMeanMetric, LogLoss, Metric
from digitlab.evaluation.validation_predictions import NO_OFFSETS, ValidationPredictions, select_best_index
from digitlab.inference.temperature import apply_offsets, apply_temperature

WeightingMethod = Callable[[np.ndarray, np.ndarray], np.ndarray]
# A validation set has only a few dozen errors, so most apparent gains are noise.
_MIN_GAIN_STANDARD_ERRORS = 2.0
# To the best member's log loss. Networks of equal cost were measured below this ratio, and baselines above it.
_MAX_LOSS_RATIO = 1.5


def blend_probabilities(members: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("m,mrc->rc", weights.astype(members.dtype), members)


def compute_uniform_weights(members: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.full(len(members), 1 / len(members))


def compute_top_k_weights(members: np.ndarray, labels: np.ndarray, k: int, metric: Metric = LogLoss()) -> np.ndarray:
    """Uniform weights on the `k` best members by `metric`; under log loss, on the most accurate."""

    def get_sort_key(index: int) -> tuple[float, ...]:
        if isinstance(metric, LogLoss):
            return (-Accuracy().score(members[index], labels),)
        calibrated = _fit_calibration(members[index], labels, metric)(members[index])
        log_loss = LogLoss(metric.is_balanced).score(calibrated, labels)
        return metric.convert_to_loss(metric.score(calibrated, labels)), log_loss

    top_indices = sorted(range(len(members)), key=get_sort_key)[:k]
    return np.isin(np.arange(len(members)), top_indices) / len(top_indices)


def compute_greedy_weights(members: np.ndarray, labels: np.ndarray, metric: Metric = LogLoss()) -> np.ndarray:
    """Starts from uniform weights on the strong members, then drops or upweights one while the gain is significant.

    Log loss goes first, because it detects a weak member on far fewer rows than another `metric` does.
    """
    weights = _minimize_log_loss(members, labels, LogLoss(metric.is_balanced))
    return weights if isinstance(metric, LogLoss) else _maximize_metric(members, labels, weights, metric)


def _list_neighbor_weights(weights: np.ndarray) -> np.ndarray:
    """Each way to drop one member, or to add the smallest nonzero weight to one."""
    identity = np.eye(len(weights))
    candidates = np.concatenate(
        [weights * (1 - identity[weights > 0]), weights + identity * weights[weights > 0].min()]
    )
    candidates = candidates[candidates.any(1)]
    return np.asarray(candidates / candidates.sum(1, keepdims=True))


def _fit_calibration(
    probabilities: np.ndarray, labels: np.ndarray, metric: Metric
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that applies the temperature and the decision offsets of `probabilities`."""
    temperature, offsets = fit_temperature(probabilities, labels, metric.is_balanced), NO_OFFSETS
    if isinstance(metric, ClassMeanMetric):
        offsets = fit_offsets(apply_temperature(probabilities, temperature), labels, metric)
    return lambda values: apply_offsets(apply_temperature(values, temperature), offsets)


def _maximize_metric(members: np.ndarray, labels: np.ndarray, weights: np.ndarray, metric: Metric) -> np.ndarray:
    """Each step also tries every member alone, and tests only its best candidate, which takes one bootstrap."""
    for _ in range(len(members)):
        blended = blend_probabilities(members, weights)
        calibrate = _fit_calibration(blended, labels, metric)
        candidates = np.unique(np.concatenate([np.eye(len(members)), _list_neighbor_weights(weights)]), axis=0)
        best = max(candidates, key=lambda values: metric.score(calibrate(blend_probabilities(members, values)), labels))
        difference = metric.compare(calibrate(blend_probabilities(members, best)), calibrate(blended), labels)
        if difference.mean <= _MIN_GAIN_STANDARD_ERRORS * difference.standard_error:
            break
        weights = best
    return weights


def _minimize_log_loss(members: np.ndarray, labels: np.ndarray, metric: LogLoss) -> np.ndarray:
    def compute_losses(candidates: np.ndarray) -> np.ndarray:
        return np.array([_compute_calibrated_losses(members, weights, labels, metric) for weights in candidates])

    # With few validation errors, dropping even a far weaker member may not be significant, so it starts excluded.
    is_strong = ~_mark_weak_members(compute_losses(np.eye(len(members))))
    weights = is_strong / is_strong.sum()
    losses = _compute_calibrated_losses(members, weights, labels, metric)
    for _ in range(2 * len(members)):
        candidates = _list_neighbor_weights(weights)
        candidate_losses = compute_losses(candidates)
        gains = losses - candidate_losses
        is_significant = _mark_significant_gains(gains)
        if not is_significant.any():
            break
        best_index = np.where(is_significant, gains.mean(1), 0).argmax()
        weights, losses = candidates[best_index], candidate_losses[best_index]
    return np.asarray(weights)


def _mark_weak_members(losses: np.ndarray) -> np.ndarray:
    """For losses of shape (members, rows). The ratio alone would select by noise on a small validation set."""
    best_losses = losses[losses.mean(1).argmin()]
    exceeds_ratio = losses.mean(1) > _MAX_LOSS_RATIO * best_losses.mean()
    return np.asarray(exceeds_ratio & _mark_significant_gains(losses - best_losses))


def _mark_significant_gains(gains: np.ndarray) -> np.ndarray:
    """For paired gains of shape (candidates, rows)."""
    return np.asarray(gains.mean(1) > _MIN_GAIN_STANDARD_ERRORS * gains.std(1) / gains.shape[1] ** 0.5)


def _compute_calibrated_losses(
    members: np.ndarray, weights: np.ndarray, labels: np.ndarray, metric: LogLoss
) -> np.ndarray:
    blended = blend_probabilities(members, weights)
    return metric.score_samples(_fit_calibration(blended, labels, metric)(blended), labels)


def get_weighting_methods(top_k: int, metric: Metric = LogLoss()) -> dict[str, WeightingMethod]:
    return {
        "all": compute_uniform_weights,
        "greedy": partial(compute_greedy_weights, metric=metric),
        "top-k": partial(compute_top_k_weights, k=top_k, metric=metric),
    }


def cross_fit_blend(members: np.ndarray, labels: np.ndarray, compute_weights: WeightingMethod) -> np.ndarray:
    """The blend's out-of-fold probabilities: each row uses weights that were fitted without it."""
    return cross_fit(
        len(labels),
        lambda is_train, is_held_out: blend_probabilities(
            members[:, is_held_out], compute_weights(members[:, is_train], labels[is_train])
        ),
    )


@dataclass(frozen=True)
class Weighting:
    method: str
    weights: np.ndarray
    predictions: ValidationPredictions  # cross-fitted
    by_method: dict[str, ValidationPredictions]
    by_member: list[ValidationPredictions]


def choose_weighting(
    members: np.ndarray, labels: np.ndarray, method: str, top_k: int, metric: Metric = LogLoss()
) -> Weighting:
    """`method="auto"` is greedy, unless another cross-fitted method or a single member passes the gate against it."""
    methods = get_weighting_methods(top_k, metric)
    build_predictions = partial(ValidationPredictions, labels=labels, metric=metric)
    by_method = {
        name: build_predictions(cross_fit_blend(members, labels, compute_weights))
        for name, compute_weights in methods.items()
    }
    by_member = [build_predictions(member) for member in members]
    if method == "auto":
        method = list(by_method)[select_best_index(list(by_method.values()))]
        # The gain from averaging more members is reliable, but often smaller than the noise in the validation scores.
        if not by_method[method].outperforms(by_method["greedy"]):
            method = "greedy"
        if any(member.outperforms(by_method[method]) for member in by_member):
            index = select_best_index(by_member)
            by_method["alone"] = by_member[index]
            return Weighting("alone", np.eye(len(members))[index], by_member[index], by_method, by_member)
    return Weighting(method, methods[method](members, labels), by_method[method], by_method, by_member)
