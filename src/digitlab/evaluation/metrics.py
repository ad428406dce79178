"""Metrics of predicted probabilities. Labels are class indices, and -1 is a label that the model lacks.

They are written in NumPy, because importing scikit-learn takes longer than a short training. Tests compare the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import sparse

from digitlab.errors import DigitlabError
from digitlab.evaluation.calibration import compute_sample_weights
from digitlab.evaluation.comparison import Difference, bootstrap_paired_difference, compute_paired_difference
from digitlab.inference.temperature import EPSILON

if TYPE_CHECKING:
    from digitlab.data.dataset import Dataset

_TIE_DECIMALS = 12  # equal scores can differ by rounding, because their terms are summed in another order


@dataclass(frozen=True)
class Metric(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    higher_is_better: ClassVar[bool] = True
    fits_offsets: ClassVar[bool] = False  # whether models get decision offsets for it
    min_class_count: ClassVar[int] = 2

    is_balanced: bool = False  # each class has the same total weight in calibration and in log loss

    @abstractmethod
    def score(self, probabilities: np.ndarray, labels: np.ndarray) -> float: ...

    @abstractmethod
    def compare(
        self,
        probabilities: np.ndarray,
        reference: np.ndarray,
        labels: np.ndarray,
        reference_labels: np.ndarray | None = None,
    ) -> Difference:
        """The score of `probabilities` minus that of `reference`, paired by row.

        `reference_labels` are the same labels as indices of the reference's classes, if those differ.
        """

    def convert_to_loss(self, score: float) -> float:
        """A value that is lower for a better `score`."""
        return -round(score, _TIE_DECIMALS) if self.higher_is_better else score

    def get_sort_key(self, logged_metrics: Mapping[str, float], split: str = "val") -> tuple[float, float]:
        """Sorts the better run first, by its logged metrics. Ties go to the lower log loss."""
        return self.convert_to_loss(logged_metrics[f"{split}_{self.name}"]), logged_metrics[f"{split}_log_loss"]

    def validate_class_count(self, class_count: int) -> None:
        if class_count < self.min_class_count:
            raise DigitlabError(
                f"metric: {self.name} needs at least {self.min_class_count} classes, but the data has {class_count}; "
                "choose another --metric"
            )

    def validate_labels(self, labels: np.ndarray, split: str) -> None:  # noqa: B027 - most metrics accept any labels
        """Raises if the metric is undefined for the `labels` of `split`."""

    def __str__(self) -> str:
        return self.title


class PerSampleMetric(Metric):
    """A mean over rows, whose paired comparison needs no resampling."""

    @abstractmethod
    def score_samples(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray: ...

    def score(self, probabilities: np.ndarray, labels: np.ndarray) -> float:
        return float(self.score_samples(probabilities, labels).mean())

    def compare(
        self,
        probabilities: np.ndarray,
        reference: np.ndarray,
        labels: np.ndarray,
        reference_labels: np.ndarray | None = None,
    ) -> Difference:
        reference_scores = self.score_samples(reference, labels if reference_labels is None else reference_labels)
        scores = self.score_samples(probabilities, labels)
        return compute_paired_difference(scores, reference_scores, self.higher_is_better)


class BootstrapMetric(Metric):
    """Not a mean over rows, so models are compared by a paired bootstrap."""

    @abstractmethod
    def score_resamples(self, probabilities: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The score of each column of `counts`, which holds how often a resample draws each row.

        Class sizes keep their observed values, so that a resample may lack a class. Stratified resampling would
        instead report no variance for classes of one row.
        """

    def compare(
        self,
        probabilities: np.ndarray,
        reference: np.ndarray,
        labels: np.ndarray,
        reference_labels: np.ndarray | None = None,
    ) -> Difference:
        first, second = (probabilities, labels), (reference, labels if reference_labels is None else reference_labels)
        return bootstrap_paired_difference(
            round(self.score(*first) - self.score(*second), _TIE_DECIMALS),
            lambda counts: self.score_resamples(*first, counts) - self.score_resamples(*second, counts),
            len(labels),
            self.higher_is_better,
        )


class LogLoss(PerSampleMetric):
    """The default selection metric, and the tie-breaker of the others."""

    name, title = "log_loss", "log loss"
    higher_is_better = False

    def score_samples(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        true_probabilities = np.where(labels >= 0, probabilities[np.arange(len(labels)), labels], 0)
        return np.asarray(
            -np.log(np.maximum(true_probabilities, EPSILON)) * compute_sample_weights(labels, self.is_balanced)
        )

    def __str__(self) -> str:
        return f"balanced {self.title}" if self.is_balanced else self.title


class Accuracy(PerSampleMetric):
    name = title = "accuracy"

    def score_samples(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.argmax(1) == labels, float)


class TopKAccuracy(PerSampleMetric):
    """Whether the label is among the `k` most probable classes. A tie goes to the earlier class, as in a submission."""

    k: ClassVar[int]

    def score_samples(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        true_probabilities = probabilities[np.arange(len(labels)), labels, None]
        is_earlier = np.arange(probabilities.shape[1]) < labels[:, None]
        is_ahead = (probabilities > true_probabilities) | (is_earlier & (probabilities == true_probabilities))
        return np.asarray((is_ahead.sum(1) < self.k) & (labels >= 0), float)


class Top3Accuracy(TopKAccuracy):
    name, title = "top3_accuracy", "top-3 accuracy"
    k, min_class_count = 3, 4


class Top5Accuracy(TopKAccuracy):
    name, title = "top5_accuracy", "top-5 accuracy"
    k, min_class_count = 5, 6


class ClassMeanMetric(BootstrapMetric):
    """A score of the predicted labels, averaged over the classes in `labels`."""

    fits_offsets = True

    @abstractmethod
    def score_classes(self, correct: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
        """Each class's score from its row counts, which may be fractional."""

    def score(self, probabilities: np.ndarray, labels: np.ndarray) -> float:
        return float(self.score_resamples(probabilities, labels, np.ones((len(labels), 1)))[0])

    def score_resamples(self, probabilities: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        predictions, bin_count = probabilities.argmax(1), probabilities.shape[1] + 1
        classes, support = np.unique(labels, return_counts=True)
        # The last bin collects the errors. It is also that of the unknown label, -1, which is never correct.
        correct = _sum_rows_by_bin(np.where(predictions == labels, labels, bin_count - 1), bin_count, counts)
        correct[-1] = 0
        predicted = _sum_rows_by_bin(predictions, bin_count, counts)
        return np.asarray(self.score_classes(correct[classes], predicted[classes], support[:, None]).mean(0))


class BalancedAccuracy(ClassMeanMetric):
    """The mean recall."""

    name, title = "balanced_accuracy", "balanced accuracy"

    def score_classes(self, correct: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
        return np.asarray(correct / support.clip(1))


class MacroF1(ClassMeanMetric):
    name, title = "macro_f1", "macro F1"

    def score_classes(self, correct: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
        return np.asarray(2 * correct / (predicted + support).clip(1))


class RocAuc(BootstrapMetric):
    """One class against the rest, averaged over the classes in `labels`. It is 0.5 if they are all one class."""

    name, title = "auc", "AUC"

    def validate_labels(self, labels: np.ndarray, split: str) -> None:
        if len(np.unique(labels)) < 2:
            raise DigitlabError(f"metric: auc needs 2 classes, but the {split} split has 1; choose another --metric")

    def score(self, probabilities: np.ndarray, labels: np.ndarray) -> float:
        if len(np.unique(labels)) < 2:
            return 0.5
        classes = np.unique(labels[labels >= 0])
        return float(np.mean([_compute_auc(probabilities[:, label], labels == label) for label in classes]))

    def score_resamples(self, probabilities: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if len(np.unique(labels)) < 2:
            return np.full(counts.shape[1], 0.5)
        classes = np.unique(labels[labels >= 0])
        aucs = [_compute_resampled_aucs(probabilities[:, label], labels == label, counts) for label in classes]
        return np.asarray(np.mean(aucs, 0))


_METRIC_CLASSES = LogLoss, Accuracy, BalancedAccuracy, MacroF1, RocAuc, Top3Accuracy, Top5Accuracy
METRICS: dict[str, type[Metric]] = {metric_class.name: metric_class for metric_class in _METRIC_CLASSES}


def get_metric(dataset: "Dataset") -> Metric:
    """The metric that every selection on `dataset` optimizes."""
    return METRICS[dataset.metric_name](dataset.is_balanced)


def compute_class_scores(predictions: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Precision, recall, F1 and support. A ratio with a denominator of zero is 0."""
    correct, predicted, support = (
        np.bincount(values + 1, minlength=classes.max() + 2)[classes + 1]
        for values in (labels[predictions == labels], predictions, labels)
    )
    return correct / predicted.clip(1), correct / support.clip(1), 2 * correct / (predicted + support).clip(1), support


def _compute_auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The fraction of (positive, negative) pairs that are ranked correctly. A tie counts half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    ranks = [negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")]
    return float(np.mean(ranks) / len(negatives))


def _compute_resampled_aucs(scores: np.ndarray, is_positive: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sorts once for all resamples: only the number of negatives below each positive's score varies."""
    thresholds, positive_bins = np.unique(scores[is_positive], return_inverse=True)
    # Even bins lie between thresholds and odd bins on them. The last bin discards the positives.
    bins = thresholds.searchsorted(scores, "left") + thresholds.searchsorted(scores, "right")
    bin_count = 2 * len(thresholds) + 2
    negatives = _sum_rows_by_bin(np.where(is_positive, bin_count - 1, bins), bin_count, counts)
    negatives_below = (negatives.cumsum(0) - negatives / 2)[2 * positive_bins + 1]
    correct_pairs = (counts[is_positive] * negatives_below).sum(0, np.float64)
    return np.asarray(correct_pairs / is_positive.sum() / (~is_positive).sum())


def _sum_rows_by_bin(bins: np.ndarray, bin_count: int, counts: np.ndarray) -> np.ndarray:
    """`np.bincount` for each column of `counts`."""
    membership = np.ones(len(bins), counts.dtype), bins, np.arange(len(bins) + 1)
    return np.asarray(sparse.csc_array(membership, (bin_count, len(bins))) @ counts)
