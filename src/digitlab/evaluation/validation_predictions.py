"""A model's predictions on the validation set, which every ranking and promotion is computed from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from digitlab.console import format_interval
from digitlab.evaluation.calibration import cross_calibrate
from digitlab.evaluation.comparison import Difference
from digitlab.evaluation.decision_offsets import choose_offsets
from digitlab.evaluation.metrics import Accuracy, LogLoss, Metric, PerSampleMetric, RocAuc
from digitlab.evaluation.scores import is_above_chance, is_ranking_above_chance, summarize_accuracy
from digitlab.inference.temperature import apply_offsets

NO_OFFSETS = np.zeros(())


@dataclass(frozen=True)
class ValidationPredictions:
    """A model's uncalibrated probabilities for the validation rows."""

    probabilities: np.ndarray
    labels: np.ndarray
    is_refit: bool = False  # the model was since refitted on all rows
    metric: Metric = LogLoss()
    offsets: np.ndarray | None = None  # a logged model's decision offsets, by row; None fits them for `metric`
    label_names: np.ndarray | None = None  # tells apart the classes that the model lacks, whose labels are all -1

    @cached_property
    def calibrated(self) -> np.ndarray:
        """Cross-fitted: each row uses a temperature and decision offsets that were fitted without it."""
        scaled = cross_calibrate(self.probabilities, self.labels, self.metric.is_balanced)
        if self.offsets is not None:
            return apply_offsets(scaled, self.offsets)
        offsets = choose_offsets(scaled, self.labels, self.metric)
        return apply_offsets(scaled, offsets.cross_fitted) if offsets else scaled

    @cached_property
    def metric_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and labels. For a mean over classes, each class that the model lacks gets a column of zeros."""
        is_unknown = self.labels < 0
        if self.label_names is None or isinstance(self.metric, PerSampleMetric) or not is_unknown.any():
            return self.calibrated, self.labels
        names, indices = np.unique(self.label_names[is_unknown], return_inverse=True)
        labels = self.labels.copy()
        labels[is_unknown] = self.calibrated.shape[1] + indices
        return np.pad(self.calibrated, [(0, 0), (0, len(names))]), labels

    @cached_property
    def score(self) -> float:
        return self.metric.score(*self.metric_inputs)

    @cached_property
    def losses(self) -> np.ndarray:
        return LogLoss(self.metric.is_balanced).score_samples(self.calibrated, self.labels)

    @cached_property
    def tie_breaker(self) -> "ValidationPredictions":
        """The same predictions under log loss, without the decision offsets, which distort it."""
        if isinstance(self.metric, LogLoss):
            return self
        return replace(self, metric=LogLoss(self.metric.is_balanced), offsets=NO_OFFSETS)

    def compare(self, reference: "ValidationPredictions") -> Difference:
        """The paired difference in `metric`. Both must cover the same rows; their classes may differ."""
        (probabilities, labels), (reference_probabilities, reference_labels) = (
            self.metric_inputs,
            reference.metric_inputs,
        )
        return self.metric.compare(probabilities, reference_probabilities, labels, reference_labels)

    def outperforms(self, reference: "ValidationPredictions") -> bool:
        """The promotion rule. Log loss decides where a coarser metric is no worse, but not significantly better."""
        difference = self.compare(reference)
        if difference.is_significant or difference.deficit > 0:
            return difference.deficit < 0
        loss_difference = self.tie_breaker.compare(reference.tie_breaker)
        return loss_difference.improves_by_one_standard_error or (
            difference.improves_by_one_standard_error and not loss_difference.is_significantly_worse
        )

    @property
    def log_loss(self) -> float:
        return float(self.losses.mean())

    @property
    def _decision_scores(self) -> np.ndarray:
        """Their argmax is the predicted label. A temperature does not change it, so this skips fitting one."""
        has_offsets = self.metric.fits_offsets if self.offsets is None else self.offsets.any()
        return self.calibrated if has_offsets else self.probabilities

    @property
    def accuracy(self) -> float:
        return Accuracy().score(self._decision_scores, self.labels)

    @property
    def is_at_chance(self) -> bool:
        if is_above_chance(self._decision_scores, self.labels):
            return False
        return not (isinstance(self.metric, RocAuc) and is_ranking_above_chance(self.calibrated, self.labels))

    @property
    def formatted_accuracy(self) -> str:
        return format_interval(*summarize_accuracy("accuracy", self._decision_scores, self.labels).values())

    def summarize_scores(self) -> dict[str, float]:
        return {
            **summarize_accuracy("val_accuracy", self._decision_scores, self.labels),
            "val_log_loss": self.log_loss,
            f"val_{self.metric.name}": self.score,
        }

    @property
    def sort_key(self) -> tuple[float, float, bool]:
        """Sorts the better model first. Ties go to the lower log loss, then to a refit, which had more rows."""
        return self.metric.convert_to_loss(self.score), self.tie_breaker.log_loss, not self.is_refit

    def per_sample_metrics(self) -> np.ndarray:
        """Shape (2, rows): each row's loss, and 1 where its prediction is correct."""
        return np.stack([self.losses, self._decision_scores.argmax(1) == self.labels])


def select_best_index(candidates: Sequence[ValidationPredictions]) -> int:
    """The one-standard-error rule: the lowest log loss among the candidates that the best does not clearly beat."""
    best = min(candidates, key=lambda candidate: candidate.sort_key)
    tied_indices = [
        index
        for index, candidate in enumerate(candidates)
        if not best.compare(candidate).improves_by_one_standard_error
    ]
    return min(tied_indices, key=lambda index: candidates[index].sort_key[1:])
