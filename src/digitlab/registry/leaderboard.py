"""The leaderboard: ranks the runs on a dataset by their validation score, including a champion from earlier data."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from digitlab.data.dataset import Dataset
from digitlab.errors import MissingError
from digitlab.evaluation.comparison import Difference, compute_paired_difference
from digitlab.evaluation.metrics import LogLoss, Metric, get_metric
from digitlab.evaluation.scores import summarize_proportion
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows
from digitlab.registry.previous_split import has_matching_groups
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import find_legacy_runs, is_trained_on
from digitlab.tracking.logged_models import list_runs_and_models
from digitlab.tracking.models import get_model_uri
from digitlab.tracking.predictions import read_per_sample_metrics, read_val_predictions, select_offsets
from digitlab.tracking.records import RunRecord, find_run
from digitlab.tracking.registry import Version
from digitlab.tracking.store import Store

_COST_METRICS = "train_seconds", "size_MB", "latency_ms"


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    name: str
    run: RunRecord | None
    per_sample_metrics: np.ndarray  # from `ValidationPredictions.per_sample_metrics`
    is_refit: bool
    is_scored: np.ndarray  # mask of the holdout rows that `per_sample_metrics` covers
    is_champion: bool = False
    metric_inputs: tuple[np.ndarray, np.ndarray] | None = None  # None for log loss, which `losses` suffices for

    @classmethod
    def from_predictions(
        cls, name: str, run: RunRecord | None, predictions: ValidationPredictions, is_scored: np.ndarray
    ) -> Self:
        metric_inputs = None if isinstance(predictions.metric, LogLoss) else predictions.metric_inputs
        return cls(name, run, predictions.per_sample_metrics(), predictions.is_refit, is_scored, False, metric_inputs)

    def compute_score(self, metric: Metric) -> float:
        return metric.score(*self.metric_inputs) if self.metric_inputs else float(self.losses.mean())

    @property
    def losses(self) -> np.ndarray:
        return np.asarray(self.per_sample_metrics[0])

    @property
    def is_adapted(self) -> bool:
        return self.run is not None and tags.ADAPTED_TO in self.run.tags


@dataclass(frozen=True)
class LeaderboardEntries:
    entries: list[LeaderboardEntry]
    notes: list[str]  # why runs are excluded


def collect_entries(store: Store, dataset: Dataset, champion: Version | None) -> LeaderboardEntries:
    runs, locations = list_runs_and_models(store, dataset.identity)
    champion_run_id = champion.run_id if champion else None
    entries: list[LeaderboardEntry] = []
    excluded_counts: dict[str, int] = {}
    for run in [*runs, *find_legacy_runs(store, dataset)]:
        if run.job not in tags.CHILD_JOBS and run.model_uri and run.id != champion_run_id:
            entry = _build_run_entry(run, locations.get(run.model_uri), dataset)
            if isinstance(entry, str):
                excluded_counts[entry] = excluded_counts.get(entry, 0) + 1
            else:
                entries.append(entry)
    notes = [f"{count} run(s) are excluded, because {reason}" for reason, count in excluded_counts.items()]
    unranked = Counter(
        run.job for run in runs if run.job in tags.CHILD_JOBS and run.model_uri and run.id != champion_run_id
    )
    if unranked:
        counts = ", ".join(f"{count} {job}" for job, count in unranked.items())
        notes.append(f"Child runs are listed in their parent run's table, and are not ranked here: {counts}")
    if champion:
        entry = _build_champion_entry(store, champion, dataset)
        if isinstance(entry, str):
            notes.append(f"The champion, {champion.uri}, is excluded, because {entry}")
        else:
            entries.insert(0, entry)
    return LeaderboardEntries(entries, notes)


def rank_entries(entries: list[LeaderboardEntry], dataset: Dataset) -> pd.DataFrame:
    """A champion that is scored on only some rows is ranked by its paired difference to the best entry on those."""
    fully_scored = [entry for entry in entries if entry.is_scored.all()]
    unadapted = [entry for entry in fully_scored if not entry.is_adapted]
    metric = get_metric(dataset)

    def get_sort_key(entry: LeaderboardEntry) -> tuple[float, float, bool]:
        return metric.convert_to_loss(entry.compute_score(metric)), entry.losses.mean(), not entry.is_refit

    best = min(unadapted or fully_scored or entries, key=get_sort_key)
    partially_scored = [entry for entry in entries if not entry.is_scored.all()]
    best = next((entry for entry in partially_scored if _compare_entries(entry, best, metric).deficit < 0), best)
    table = pd.DataFrame([_build_table_row(entry, best, dataset) for entry in entries])
    is_not_refit = [not entry.is_refit for entry in entries]
    is_not_best = table["verdict"] != "best"
    order = np.lexsort(
        (is_not_refit, table["val_log_loss"], is_not_best, table["behind"], table["verdict"] == "adapted")
    )
    table = table.iloc[order].reset_index(drop=True)
    table.insert(0, "rank", table.index + 1)
    return table


def _build_run_entry(run: RunRecord, model_location: str | None, dataset: Dataset) -> LeaderboardEntry | str:
    """Returns the run's entry, or the reason for excluding the run."""
    if model_location is None:
        return "their models were deleted"
    if not has_matching_groups(run.tags, dataset):
        return "different --groups gave them a different holdout"
    metric, is_scored = get_metric(dataset), np.ones(dataset.is_val.sum(), bool)
    if run.tags[tags.IDENTITY] != dataset.identity:
        try:
            model, rows = CandidateModel.from_run(run), LabeledRows.from_dataset(dataset).select_rows(dataset.is_val)
        except MissingError:
            return "their models were deleted"
        if not model.get_unseen_mask(rows).all():
            return "they trained on rows of the champion's holdout"
        predictions = model.predict_rows(rows)
    elif isinstance(metric, LogLoss) and (stored := read_per_sample_metrics(model_location, dataset)) is not None:
        return LeaderboardEntry(run.name, run, stored, run.is_refit, is_scored)
    else:
        try:
            val = read_val_predictions(get_model_uri(run), run.id)
        except MissingError:
            return "their holdout predictions are deleted or damaged"
        is_holdout = dataset.is_val[val["positions"]]
        if is_holdout.sum() < dataset.is_val.sum():
            return "they trained on rows of the champion's holdout"
        probabilities, labels = val["probabilities"][is_holdout], val["labels"][is_holdout]
        predictions = ValidationPredictions(
            probabilities, labels, run.is_refit, metric, select_offsets(val, is_holdout)
        )
    return LeaderboardEntry.from_predictions(run.name, run, predictions, is_scored)


def _build_champion_entry(store: Store, champion: Version, dataset: Dataset) -> LeaderboardEntry | str:
    if not has_matching_groups(champion.tags, dataset):
        return "different --groups gave it a different holdout"
    try:
        model = CandidateModel.from_version(champion, dataset)
    except MissingError as error:
        return str(error)
    rows = LabeledRows.from_dataset(dataset).select_rows(dataset.is_val)
    is_unseen = model.get_unseen_mask(rows)
    if is_unseen.sum() < 2:
        return "it has out-of-sample predictions for fewer than 2 rows of this holdout"
    run = find_run(store, champion.run_id)
    name = run.name if run else f"version {champion.number}"
    if champion.tags.get(tags.IDENTITY) != dataset.identity and not (run and is_trained_on(run, dataset)):
        name += ", from earlier data"
    predictions = model.predict_rows(rows.select_rows(is_unseen))
    return replace(LeaderboardEntry.from_predictions(name, run, predictions, is_unseen), is_champion=True)


def _compare_entries(entry: LeaderboardEntry, reference: LeaderboardEntry, metric: Metric) -> Difference:
    is_shared = entry.is_scored & reference.is_scored
    rows, reference_rows = is_shared[entry.is_scored], is_shared[reference.is_scored]
    if not (entry.metric_inputs and reference.metric_inputs):
        return compute_paired_difference(entry.losses[rows], reference.losses[reference_rows])
    probabilities, labels = (values[rows] for values in entry.metric_inputs)
    reference_probabilities, reference_labels = (values[reference_rows] for values in reference.metric_inputs)
    return metric.compare(probabilities, reference_probabilities, labels, reference_labels)


def _build_table_row(entry: LeaderboardEntry, best: LeaderboardEntry, dataset: Dataset) -> dict[str, object]:
    metric = get_metric(dataset)
    difference = _compare_entries(entry, best, metric)
    verdict = "worse" if difference.is_significantly_worse else "tied"
    if entry.is_adapted:
        verdict = "adapted"  # the holdout cannot measure the gain from adaptation
    losses, is_correct = entry.per_sample_metrics
    metrics = entry.run.metrics if entry.run else {}
    return {
        "name": entry.name,
        "champion": "champion" if entry.is_champion else "",
        f"val_{metric.name}": entry.compute_score(metric),
        "behind": difference.deficit,
        "margin": difference.margin,
        "verdict": "best" if entry is best else verdict,
        "val_log_loss": losses.mean(),
        **summarize_proportion("val_accuracy", is_correct.sum(), len(is_correct)),
        "val_rows": len(is_correct),
        **_summarize_split_accuracies(entry.run, dataset),
        **{name: metrics.get(name, math.nan) for name in _COST_METRICS},
        "run_id": entry.run.id if entry.run else None,
    }


def _summarize_split_accuracies(run: RunRecord | None, dataset: Dataset) -> dict[str, float]:
    """Reports a run's accuracy on a split only if the logged split hash matches `dataset`."""
    scores: dict[str, float] = {}
    for name, split in dataset.evaluation_splits.items():
        if split.labels is not None:
            metrics = run.metrics if run and run.tags.get(tags.SPLIT + name) == split.digest else {}
            key = f"{name}_accuracy"
            row_count = len(split.labels)
            scores |= dict.fromkeys([key, f"{key}_low", f"{key}_high"], math.nan)
            if key in metrics:
                scores |= summarize_proportion(key, round(metrics[key] * row_count), row_count)
    return scores
