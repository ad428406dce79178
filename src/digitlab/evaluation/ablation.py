"""Ablation summary: compares the values of one setting, paired by seed."""

import math
from collections.abc import Mapping

import pandas as pd

from digitlab.evaluation.comparison import Difference, compute_paired_difference
from digitlab.evaluation.metrics import LogLoss, Metric
from digitlab.evaluation.scores import get_scored_splits

_REFERENCE_DIFFERENCE = Difference(math.nan, math.nan, math.nan)


def summarize_ablation(scores: Mapping[str, pd.DataFrame], aim: str, metric: Metric) -> pd.DataFrame:
    """`scores` holds each value's metrics, with a row for each seed. The first value is the reference."""
    reference = next(iter(scores.values()))
    return pd.DataFrame(
        [
            {"value": value, **_compare_with_reference(seed_metrics, reference, aim, metric)}
            for value, seed_metrics in scores.items()
        ]
    )


def _compare_with_reference(
    seed_metrics: pd.DataFrame, reference: pd.DataFrame, aim: str, metric: Metric
) -> dict[str, object]:
    means = seed_metrics.mean()
    prefixes = {"accuracy": "accuracy", "log_loss": "loss"}
    prefixes.setdefault(metric.name, metric.name)
    row: dict[str, object] = {}
    for name, prefix in prefixes.items():
        column, difference = f"{aim}_{name}", _REFERENCE_DIFFERENCE
        if seed_metrics is not reference:
            difference = compute_paired_difference(seed_metrics[column], reference[column], name != LogLoss.name)
        row |= {column: means[column], f"{prefix}_change": difference.mean, f"{prefix}_margin": difference.margin}
        if name == metric.name:
            # Seeds can agree exactly on a coarse metric, which gives a difference of one row a margin of 0.
            resolution = 0 if name == LogLoss.name else 1.5 / means[f"{aim}_rows"]
            verdict = _classify_difference(difference, resolution)
    other_columns = [
        f"{split}_{name}" for split in get_scored_splits(seed_metrics) if split != aim for name in prefixes
    ]
    return {**row, "verdict": verdict, **means.filter(other_columns), "train_seconds": means["train_seconds"]}


def _classify_difference(difference: Difference, resolution: float) -> str:
    if difference is _REFERENCE_DIFFERENCE:
        return "reference"
    if not difference.is_significant or (abs(difference.mean) < resolution and difference.margin < 1e-12):
        return "unclear"
    return "better" if difference.deficit < 0 else "worse"
