"""The `compare` job: a leaderboard of the runs on one dataset."""

from digitlab.config.options import Compare
from digitlab.console import print_table
from digitlab.errors import DigitlabError
from digitlab.evaluation.metrics import get_metric
from digitlab.execution.champion_lookup import get_current_champion
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.registry.leaderboard import collect_entries, rank_entries
from digitlab.reports.ranking import report_leaderboard
from digitlab.tracking.markdown import escape_markdown, format_artifact_link, format_bullets, format_run_link

_MAX_LINK_COUNT = 30


def run(options: Compare, session: Session) -> Result:
    dataset, store = session.dataset, session.store
    registered_model = session.find_registered_model()
    collected = collect_entries(
        store, dataset, get_current_champion(store, registered_model.name) if registered_model else None
    )
    if not collected.entries:
        raise DigitlabError("; ".join(["no finished run on this data has a model to rank", *collected.notes]))
    leaderboard = rank_entries(collected.entries, dataset)
    metric = get_metric(dataset)
    runs = {entry.run.id: entry.run for entry in collected.entries if entry.run}

    with session.start_run(options, "compare", dataset) as run:
        report_leaderboard(run.artifacts / "reports", leaderboard, str(metric))
        run.metrics["compare/runs"] = len(leaderboard)
        print_table(leaderboard.drop(columns="val_rows") if leaderboard["val_rows"].nunique() == 1 else leaderboard)
        best_name = escape_markdown(leaderboard["name"][0])
        link = format_artifact_link(run, "reports/leaderboard.csv")
        run.description_headline = f"{best_name} ranks first of {len(leaderboard)} by validation {metric}. See {link}."
        lines = [
            f"{format_run_link(runs[row.run_id], row.name)}: {metric} {getattr(row, f'val_{metric.name}'):.4f}, "
            f"{row.verdict}{', champion' if row.champion else ''}"
            for row in leaderboard.head(_MAX_LINK_COUNT).itertuples()
            if row.run_id in runs
        ]
        criterion = f"{metric}, then log loss," if metric.higher_is_better else "calibrated log loss"
        run.description_paragraphs.append(format_bullets(lines))
        run.log_message(
            f"Ranked by {criterion} on {dataset.is_val.sum():,} validation rows. "
            "The best score is slightly optimistic (selection bias)."
        )
        run.log_message(
            "A 'tied' run is not significantly worse: its difference is within the paired 95% confidence interval."
        )
        for note in collected.notes:
            run.log_message(note)
    return Result.from_run(store, run.id, table=leaderboard)
