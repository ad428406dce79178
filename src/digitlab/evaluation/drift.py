"""Drift detection: tests whether a batch's confidence, predicted classes or OOD scores differ from validation's.

Every statistic is a fraction of the images, and is compared by Fisher's exact test. The false-alarm rate therefore
holds for any batch size, any validation size and any number of ties.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betaln, logsumexp

FALSE_ALARM_RATE = 0.01  # family-wise, by Bonferroni correction
_STATISTIC_COUNT = 3
STATISTIC_FALSE_ALARM_RATE = FALSE_ALARM_RATE / _STATISTIC_COUNT

# A large batch makes any difference significant, so a fraction must also grow by a minimum ratio. New writers at
# least double the 2% tail, and resampling the same writers changes it by at most a third. A small validation set has
# no such tail, and needs the wider one.
_MIN_RATIO_BY_TAIL_FRACTION = {0.02: 1.5, 0.2: 2.0}
_MIN_CLASS_RATIO, _MIN_CLASS_DIFFERENCE = 1.5, 0.01
# Below the validation quantile. Retraining alone moves saturated confidences, as a refit does.
_CONFIDENCE_MARGIN = 0.01
_EM_STEPS = 30


@dataclass(frozen=True)
class FractionTest:
    observed: float  # in the batch
    expected: float  # in the validation set
    p_value: float  # corrected for the statistic's number of tails or classes
    exceeds_min_effect: bool
    class_index: int | None = None

    def is_detected(self, false_alarm_rate: float = STATISTIC_FALSE_ALARM_RATE) -> bool:
        return self.exceeds_min_effect and self.p_value < false_alarm_rate


@dataclass(frozen=True)
class BatchComparison:
    """One model's calibrated probabilities, for its validation rows and for a batch of distinct new images."""

    val_probabilities: np.ndarray
    val_labels: np.ndarray
    probabilities: np.ndarray

    def compare_confidence(self) -> FractionTest:
        """Tests for more images of low confidence."""
        val_confidence, confidence = self.val_probabilities.max(1), self.probabilities.max(1)
        return self._compare_upper_tails(-val_confidence, self.val_labels, -confidence, _CONFIDENCE_MARGIN)

    def compare_ood_scores(self, val_scores: np.ndarray, val_labels: np.ndarray, scores: np.ndarray) -> FractionTest:
        """Tests for more images with a high OOD score. `val_scores` may cover a sample of the validation rows."""
        return self._compare_upper_tails(val_scores, val_labels, scores, margin=0)

    def compare_predicted_classes(self, training_prior: np.ndarray | None = None) -> FractionTest:
        """Tests each class for a higher and for a lower frequency.

        A frequency close to `training_prior` is never drift, because an atypical holdout would affect every batch.
        """
        (size, class_count), val_size = self.probabilities.shape, len(self.val_labels)
        counts, val_counts = (
            np.bincount(probabilities.argmax(1), minlength=class_count).tolist()
            for probabilities in (self.probabilities, self.val_probabilities)
        )
        tests = []
        for index, (count, val_count) in enumerate(zip(counts, val_counts, strict=True)):
            observed, expected = count / size, val_count / val_size
            if observed > expected:
                p_value = _compute_p_value(count, size, val_count, val_size)
            else:
                p_value = _compute_p_value(size - count, size, val_size - val_count, val_size)
            references = [expected] if training_prior is None else [expected, training_prior[index]]
            is_large = all(_is_large_class_change(observed, reference) for reference in references)
            tests.append(FractionTest(observed, expected, min(1, 2 * class_count * p_value), is_large, index))
        return _select_strongest(tests)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """Importance weights that give the validation rows the batch's class prior.

        Classes differ in difficulty and appearance, so without them label shift alone would change every statistic.
        The prior is estimated by the EM algorithm of Saerens et al. (2002).
        """
        weights = np.ones_like(self._model_prior)
        for _ in range(_EM_STEPS):
            counts = weights * (1 / (self.probabilities @ weights) @ self.probabilities)
            weights = (counts / self._model_prior + 1) / (len(self.probabilities) + 1)  # smoothed by one image
        return weights

    @cached_property
    def _model_prior(self) -> np.ndarray:
        """The prior that the probabilities imply. With `--balance` or decision offsets it is not the labels'."""
        row_count, class_count = self.val_probabilities.shape
        return np.asarray((self.val_probabilities.sum(0) + 1 / class_count) / (row_count + 1))

    def _compare_upper_tails(
        self, val_values: np.ndarray, val_labels: np.ndarray, values: np.ndarray, margin: float
    ) -> FractionTest:
        weights = self.class_weights[val_labels]
        # Kish's effective sample size. The second estimate also counts the classes that have no validation row.
        val_size = min(
            weights.sum() ** 2 / np.square(weights).sum(), len(weights) / (self._model_prior @ self.class_weights**2)
        )
        tests = []
        for tail_fraction, min_ratio in _MIN_RATIO_BY_TAIL_FRACTION.items():
            threshold = np.quantile(val_values, 1 - tail_fraction, weights=weights, method="inverted_cdf") + margin
            count = int(np.count_nonzero(values > threshold))
            observed, expected = count / len(values), float(np.average(val_values > threshold, weights=weights))
            p_value = _compute_p_value(count, len(values), expected * val_size, val_size)
            is_large = observed > max(min_ratio * expected, tail_fraction / 2)
            tests.append(FractionTest(observed, expected, min(1, len(_MIN_RATIO_BY_TAIL_FRACTION) * p_value), is_large))
        return _select_strongest(tests)


def _compute_p_value(count: int, size: int, val_count: float, val_size: float) -> float:
    """Fisher's one-sided exact test for a higher fraction in the batch, in a form that allows weighted counts.

    It is the upper tail of a beta-binomial distribution. `scipy.stats` has one, but is slow to import.
    """
    alpha, beta = val_count + 1, val_size - val_count
    if beta <= 0:
        return 1.0
    counts = np.arange(count, size + 1)
    log_coefficients = -np.log(size + 1) - betaln(counts + 1, size - counts + 1)
    log_probabilities = log_coefficients + betaln(counts + alpha, size - counts + beta) - betaln(alpha, beta)
    return float(np.exp(logsumexp(log_probabilities)))


def _is_large_class_change(frequency: float, reference: float) -> bool:
    low, high = sorted((frequency, reference))
    return bool(high > _MIN_CLASS_RATIO * low and high - low > _MIN_CLASS_DIFFERENCE)


def _select_strongest(tests: Sequence[FractionTest]) -> FractionTest:
    """The most significant of the tests that exceed their minimum effect, or else the first test."""
    return min((test for test in tests if test.exceeds_min_effect), key=lambda test: test.p_value, default=tests[0])
