"""Blends finished runs into a weighted ensemble, and reports each member's contribution."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from digitlab.console import print_table
from digitlab.ensembling.refit import refit_members
from digitlab.ensembling.selection import Weighting, choose_weighting
from digitlab.evaluation.metrics import get_metric
from digitlab.evaluation.validation_predictions import ValidationPredictions
from digitlab.execution.session import Session
from digitlab.experiments.trained_model import TrainedModel, combine_models, read_comparable_models, read_trained_model
from digitlab.reports.ranking import report_growth
from digitlab.reports.style import save_table
from digitlab.tracking.markdown import format_bullets, format_run_link
from digitlab.tracking.records import RunRecord
from digitlab.tracking.runs import Run


@dataclass(frozen=True)
class Blend:
    trained: TrainedModel
    members: list[RunRecord]
    predictions: list[ValidationPredictions]  # of each member
    weighting: Weighting

    @property
    def selected_members(self) -> list[RunRecord]:
        """The members with a nonzero weight."""
        return [member for member, weight in zip(self.members, self.weighting.weights, strict=True) if weight]


def blend_runs(session: Session, members: list[RunRecord], method: str, top_k: int) -> Blend:
    """Weights and scores the blend on the rows for which every member has held-out predictions."""
    dataset = session.dataset
    models = read_comparable_models(session.store, members, dataset)
    is_val, val = models[0].is_val, np.stack([model.val for model in models])
    weighting = choose_weighting(val, dataset.labels[is_val], method, top_k, get_metric(dataset))
    trained = combine_models("ensemble", models, weighting.weights, is_val, weighting.predictions.probabilities)
    return Blend(trained, members, weighting.by_member, weighting)


def refit_blend(session: Session, run: Run, blend: Blend) -> Blend:
    """Replaces each member that has a nonzero weight by its refit on all rows. The weights are unchanged."""
    original, weights = blend.trained, blend.weighting.weights
    refits = dict(
        zip(
            (member.id for member in blend.selected_members),
            refit_members(session, run, blend.selected_members),
            strict=True,
        )
    )
    models = [read_trained_model(session.store, refit, session.dataset) for refit in refits.values()]
    refitted = combine_models("ensemble", models, weights[weights > 0], original.is_val, original.val)
    members = [refits.get(member.id, member) for member in blend.members]
    run.description_paragraphs.append("Refitted from " + ", ".join(map(format_run_link, blend.selected_members)) + ".")
    return replace(blend, trained=replace(refitted, seconds=original.seconds + refitted.seconds), members=members)


def report_blend(run: Run, blend: Blend) -> pd.DataFrame:
    """Returns the table of members."""
    report_directory = run.artifacts / "reports"
    weighting = blend.weighting
    table = _build_score_table(blend.predictions).assign(
        weight=weighting.weights, run_id=[member.id for member in blend.members]
    )
    table.insert(0, "member", [member.name for member in blend.members])
    save_table(report_directory / "members.csv", table)
    methods = _build_score_table(list(weighting.by_method.values()))
    methods.insert(0, "method", list(weighting.by_method))
    save_table(report_directory / "methods.csv", methods.assign(used=methods["method"] == weighting.method))
    report_growth(report_directory, _compute_cumulative_scores(blend.predictions))
    print_table(table.drop(columns="run_id"))

    best = min(blend.predictions, key=lambda member: member.sort_key)
    blended, metric = weighting.predictions, weighting.predictions.metric
    differences = {
        blended.tie_breaker.metric: blended.tie_breaker.compare(best.tie_breaker),
        metric: blended.compare(best),
    }
    for compared, difference in differences.items():
        run.metrics |= {f"gain/{compared.name}": -difference.deficit, f"gain/{compared.name}_margin": difference.margin}
    accuracy_gain = blended.accuracy - best.accuracy
    run.metrics["gain/accuracy_points"] = 100 * accuracy_gain
    run.tags["chosen.method"] = weighting.method
    scores = ", ".join(f"{name} {predictions.score:.4f}" for name, predictions in weighting.by_method.items())
    run.log_message(f"Weighted by {weighting.method}. Cross-fitted val_{metric.name} by method: {scores}")
    changes = {"accuracy": f"{accuracy_gain:+.4f}"} | {key.title: str(value) for key, value in differences.items()}
    run.log_message(
        "Compared with the best member, whose score is optimistically biased: "
        + ", ".join(f"{title} {change}" for title, change in reversed(changes.items()))
    )
    by_weight = sorted(zip(blend.members, weighting.weights, strict=True), key=lambda pair: -pair[1])
    run.description_paragraphs.append(
        format_bullets(f"{format_run_link(member)}: weight {weight:.2f}" for member, weight in by_weight)
    )
    return table


def _compute_cumulative_scores(members: list[ValidationPredictions]) -> pd.DataFrame:
    """For each k, the scores of the uniform mean of the first k members, and of member k alone."""
    totals = np.cumsum([member.probabilities for member in members], 0)
    means = [replace(members[0], probabilities=total / count) for count, total in enumerate(totals, 1)]
    table = _build_score_table(means).join(_build_score_table(members).add_prefix("member_"))
    return table.assign(members=table.index + 1)


def _build_score_table(models: list[ValidationPredictions]) -> pd.DataFrame:
    return pd.DataFrame([model.summarize_scores() for model in models])
