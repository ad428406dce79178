"""Tests a job's batches of images for drift against a model's validation statistics, and logs the results."""

import contextlib
from dataclasses import dataclass

import numpy as np

from digitlab.console import print_line
from digitlab.data.image_view import select_images
from digitlab.errors import MissingError
from digitlab.evaluation.drift import FALSE_ALARM_RATE, STATISTIC_FALSE_ALARM_RATE, BatchComparison, FractionTest
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.models import read_training_labels
from digitlab.tracking.predictions import read_val_predictions
from digitlab.tracking.registry import find_source_run_id
from digitlab.tracking.runs import Run

MIN_IMAGE_COUNT = 20
_MAX_IMAGE_COUNT = 20_000  # more add no power, because a difference must also exceed a minimum effect
_STATISTIC_TITLES = {"confidence": "confidence", "classes": "predicted classes", "ood": "OOD score"}


@dataclass(frozen=True)
class DriftMonitor:
    model: LoadedModel
    val_probabilities: np.ndarray  # calibrated; empty if they are deleted
    val_labels: np.ndarray
    training_prior: np.ndarray | None  # formats 1 and 2 do not store it
    batch_count: int = 1  # the batches of one command share the false-alarm rate

    @classmethod
    def from_model(cls, model: LoadedModel, run_id: str | None, batch_count: int = 1) -> "DriftMonitor":
        probabilities, labels, prior = np.empty((0, len(model.classes))), np.empty(0, int), None
        with contextlib.suppress(MissingError):
            val = read_val_predictions(model.uri, run_id)
            probabilities, labels = model.predictor.calibrate(val["probabilities"]), val["labels"]
            if not model.manifest.is_legacy:
                counts = np.bincount(read_training_labels(model.uri), minlength=len(model.classes))
                prior = counts / counts.sum()
        return cls(model, probabilities, labels, prior, batch_count)

    def select_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Indices of independent samples: no duplicates, and none of the model's own training or validation rows."""
        distinct_hashes, indices = np.unique(hashes, return_index=True)  # in hash order, so a prefix is unbiased
        return np.sort(indices[~np.isin(distinct_hashes, self.model.training_hashes)][:_MAX_IMAGE_COUNT])

    def compare_batch(self, images: np.ndarray, probabilities: np.ndarray) -> dict[str, FractionTest]:
        """One test for each statistic that the model stores."""
        comparison = BatchComparison(self.val_probabilities, self.val_labels, probabilities)
        tests = {
            "confidence": comparison.compare_confidence(),
            "classes": comparison.compare_predicted_classes(self.training_prior),
        }
        if self.model.val_ood_scores:
            scores = self.model.predictor.compute_ood_scores(images)
            tests["ood"] = comparison.compare_ood_scores(*self.model.val_ood_scores, scores)
        return tests

    def select_detected(self, tests: dict[str, FractionTest]) -> dict[str, FractionTest]:
        rate = STATISTIC_FALSE_ALARM_RATE / self.batch_count
        return {statistic: test for statistic, test in tests.items() if test.is_detected(rate)}


def create_drift_monitor(run: Run, model: LoadedModel, batch_count: int = 1) -> DriftMonitor:
    return DriftMonitor.from_model(model, find_source_run_id(run.store, model.uri), batch_count)


def report_drift(
    run: Run,
    monitor: DriftMonitor,
    images: np.ndarray,
    hashes: np.ndarray,
    probabilities: np.ndarray,
    split_name: str | None = None,
) -> None:
    """`drift/detected` covers all the batches of `run`. With `split_name`, the other metrics are named after it."""
    prefix, noun = (f"drift/{split_name}_", f"{split_name} images") if split_name else ("drift/", "images")
    rows = monitor.select_rows(hashes)
    run.metrics.setdefault("drift/detected", 0)
    run.metrics |= {f"{prefix}detected": 0, f"{prefix}images": 0}
    if len(hashes) < MIN_IMAGE_COUNT:
        return
    if not len(monitor.val_labels):
        run.log_message(f"Drift was not tested in the {noun}, because the model's validation predictions are deleted")
        return
    if len(rows) < MIN_IMAGE_COUNT:
        reason = f"fewer than {MIN_IMAGE_COUNT} are distinct and new to the model"
        print_line(f"Drift was not tested in the {noun}, because {reason}")
        return
    tests = monitor.compare_batch(select_images([images], rows), probabilities[rows])
    detected = monitor.select_detected(tests)
    run.metrics[f"{prefix}images"] = len(rows)
    run.metrics[f"{prefix}mean_confidence"] = float(probabilities[rows].max(1).mean())
    run.metrics |= {f"{prefix}{statistic}_detected": int(statistic in detected) for statistic in tests}
    if detected:
        run.metrics |= {"drift/detected": 1, f"{prefix}detected": 1}
    subject = f"{len(rows):,} {noun}" + ("" if len(rows) == len(hashes) else f" (of {len(hashes):,})")
    basis = f"{len(monitor.val_labels):,} validation images, false-alarm rate {FALSE_ALARM_RATE:.0%}"
    if detected:
        scope = ", only in the class distribution" if list(detected) == ["classes"] else ""
        findings = "; ".join(_describe_finding(*item, monitor.model) for item in detected.items())
        run.log_message(f"Drift detected in {subject}{scope}: {findings} ({basis})")
    else:
        statistics = ", ".join(_STATISTIC_TITLES[statistic] for statistic in tests)
        run.log_message(f"No drift detected in {subject}: tested {statistics} ({basis})")


def _describe_finding(statistic: str, test: FractionTest, model: LoadedModel) -> str:
    if test.class_index is not None:
        finding = f"are predicted as {str(model.classes[test.class_index])!r}"
    else:
        finding = "have low confidence" if statistic == "confidence" else "have a high OOD score"
    return f"{test.observed:.1%} {finding}, against {test.expected:.1%} expected"
