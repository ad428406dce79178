"""Paired comparison of two models, with confidence intervals."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

_RESAMPLE_COUNT = 200


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float  # half the width of the 95% interval
    standard_error: float
    higher_is_better: bool = False

    @property
    def deficit(self) -> float:
        """By how much the first model is worse; negative if it is better."""
        return 0 - self.mean if self.higher_is_better else self.mean

    @property
    def is_significant(self) -> bool:
        return abs(self.mean) > self.margin

    @property
    def improves_by_one_standard_error(self) -> bool:
        return self.deficit < 0 and -self.deficit >= self.standard_error

    @property
    def is_significantly_worse(self) -> bool:
        return self.deficit > self.margin

    def __str__(self) -> str:
        return f"{self.mean:+.4f} +/- {self.margin:.4f}"


def compute_paired_difference(values: ArrayLike, reference: ArrayLike, higher_is_better: bool = False) -> Difference:
    """Student's interval for the mean of `values - reference`, paired by row or by seed."""
    differences = np.asarray(values, float) - np.asarray(reference, float)
    if len(differences) < 2:
        return Difference(float(differences.mean()), np.inf, np.inf, higher_is_better)
    standard_error = float(differences.std(ddof=1) / len(differences) ** 0.5)
    margin = float(stdtrit(len(differences) - 1, 0.975) * standard_error)
    return Difference(float(differences.mean()), margin, standard_error, higher_is_better)


def bootstrap_paired_difference(
    difference: float, compute_differences: Callable[[np.ndarray], np.ndarray], row_count: int, higher_is_better: bool
) -> Difference:
    """For a metric that is not a mean over rows. `compute_differences` maps resample counts to each resample's."""
    if row_count < 2:
        return Difference(difference, np.inf, np.inf, higher_is_better)
    standard_error = float(np.std(compute_differences(_draw_resample_counts(row_count)), ddof=1))
    margin = float(stdtrit(row_count - 1, 0.975) * standard_error)
    return Difference(difference, margin, standard_error, higher_is_better)


@functools.lru_cache(maxsize=1)
def _draw_resample_counts(row_count: int) -> np.ndarray:
    """Shape (rows, resamples): how often each resample draws each row."""
    rng = np.random.default_rng(0)
    counts = np.empty((row_count, _RESAMPLE_COUNT), np.float32)
    for resample in counts.T:
        resample[:] = np.bincount(rng.integers(row_count, size=row_count), minlength=row_count)
    return counts
