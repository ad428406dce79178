"""Screens backbones by cross-validation on training rows, without logging a run or embedding any other split."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.console import print_line
from digitlab.data.information_loss import sample_by_class
from digitlab.evaluation.metrics import get_metric
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.execution.session import Session
from digitlab.experiments.throughput import measure_embedding
from digitlab.experiments.time_budget import TimeBudget
from digitlab.models.backbone import load_backbone, read_backbone_info
from digitlab.models.probe_family import fit_probe_head
from digitlab.planning.probes import BASE_RESOLUTION, DEFAULT_BACKBONE_FLOPS, Candidate

_MAX_ROW_COUNT = 2000
_MIN_ROWS_PER_CLASS = 5


@dataclass(frozen=True)
class ProbeScreen:
    session: Session  # at the backbones' input shape
    is_screened: np.ndarray
    predictions: dict[Candidate, ValidationPredictions]  # out of fold

    @classmethod
    def from_session(cls, session: Session) -> "ProbeScreen":
        """Screens on all rows of a small dataset, and otherwise on a stratified sample."""
        dataset = session.dataset
        is_screened = ~dataset.is_shipped_val
        if is_screened.sum() > _MAX_ROW_COUNT:
            indices = np.flatnonzero(~dataset.is_val)
            count_per_class = max(_MIN_ROWS_PER_CLASS, math.ceil(_MAX_ROW_COUNT / len(dataset.classes)))
            sample = indices[sample_by_class(dataset.labels[indices], count_per_class)]
            is_screened = np.isin(np.arange(len(is_screened)), sample)
        return cls(session, is_screened, {})

    @property
    def row_count(self) -> int:
        return int(self.is_screened.sum())

    def score_candidate(self, candidate: Candidate) -> None:
        dataset, hardware = self.session.dataset, self.session.executors.get_local_hardware()
        backbone = load_backbone(candidate.backbone, candidate.resolution, dataset)
        fitted = fit_probe_head(backbone, ProbeRecipe(), dataset, self.is_screened, hardware)
        predictions = ValidationPredictions(
            fitted.out_of_fold, dataset.labels[self.is_screened], metric=get_metric(dataset)
        )
        self.predictions[candidate] = predictions
        print_line(
            f"  {backbone.info} at {candidate.resolution} pixels: cross-validated accuracy "
            f"{predictions.formatted_accuracy}, log loss {predictions.log_loss:.4f}"
        )

    def rank_candidates(self) -> list[Candidate]:
        return sorted(self.predictions, key=lambda candidate: self.predictions[candidate].sort_key)

    def list_contenders(self) -> list[Candidate]:
        """The candidates that are not significantly worse than the best, best first."""
        ranking = self.rank_candidates()
        return [
            candidate
            for candidate in ranking
            if not self.predictions[candidate].compare(self.predictions[ranking[0]]).is_significantly_worse
        ]

    def get_error_rate(self) -> float:
        return 1 - self.predictions[self.rank_candidates()[0]].accuracy

    def select_finalists(self) -> list[Candidate]:
        """The best candidate, then each other backbone's best, if averaging it in lowers the log loss."""
        best, *other_candidates = self.rank_candidates()
        finalists = [best]
        for candidate in other_candidates:
            is_new = all(candidate.backbone != finalist.backbone for finalist in finalists)
            if is_new and self._compute_mean_loss([*finalists, candidate]) < self._compute_mean_loss(finalists):
                finalists.append(candidate)
        return finalists

    def build_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"backbone": candidate.backbone, "resolution": candidate.resolution, **predictions.summarize_scores()}
            for candidate, predictions in self.predictions.items()
        )

    def _compute_mean_loss(self, candidates: list[Candidate]) -> float:
        mean = np.mean([self.predictions[candidate].probabilities for candidate in candidates], 0)
        return replace(self.predictions[candidates[0]], probabilities=mean).tie_breaker.log_loss


def describe_candidate(backbone: str, resolution: int = BASE_RESOLUTION) -> Candidate:
    """Loads any backbone but the default ones, to count its FLOPs."""
    return Candidate(backbone, resolution, DEFAULT_BACKBONE_FLOPS.get(backbone) or read_backbone_info(backbone).flops)


def measure_unit_seconds(budget: TimeBudget, session: Session, candidate: Candidate) -> float:
    """The seconds for one unit of `Candidate.image_cost`."""

    def measure() -> float:
        backbone = load_backbone(candidate.backbone, candidate.resolution, session.dataset)
        return measure_embedding(backbone, session.dataset, session.executors.get_local_hardware())

    return budget.recall("embedding", measure) / candidate.image_cost
