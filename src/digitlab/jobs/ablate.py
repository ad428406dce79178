"""The `ablate` job: an ablation study that varies one setting at a time, over several seeds."""

import pandas as pd

from digitlab.config.options import Ablate
from digitlab.console import print_line, print_table
from digitlab.evaluation.ablation import summarize_ablation
from digitlab.evaluation.metrics import Metric, get_metric
from digitlab.execution.result import Result
from digitlab.execution.run_names import format_recipe_name
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import ChildTask, format_run_list, train_children
from digitlab.experiments.evaluation import validate_objective
from digitlab.experiments.task import Task
from digitlab.reports.style import save_table
from digitlab.reports.training import report_ablation
from digitlab.tracking.markdown import escape_markdown, format_artifact_link
from digitlab.tracking.records import RunRecord, read_epoch_metrics
from digitlab.tracking.runs import Run


def run(options: Ablate, session: Session) -> Result:
    session.dataset.validate_folds(1)
    validate_objective(session.dataset, options.aim)
    metric = get_metric(session.dataset)
    variants = options.build_variants()
    seeds = range(options.seed, options.seed + options.seeds)
    # A recipe that several settings share, such as the base recipe, is trained once.
    variant_names = {
        recipe: f"{setting}={value}" for setting, values in variants.items() for value, recipe in values.items()
    }
    children = {
        (recipe, seed): ChildTask(
            "variant", f"{name}, seed {seed}", Task.from_recipe(session, None, options.recipe, recipe, seed)
        )
        for recipe, name in variant_names.items()
        for seed in seeds
    }
    run_name = (
        f"ablate {', '.join(variants)} in {format_recipe_name(options.recipe, options.resolve_recipe().values())}"
    )

    with session.start_run(options, run_name, session.dataset, options.resolve_recipe().values()) as run:
        finished_runs = dict(zip(children, train_children(session, run, list(children.values())), strict=True))
        tables = []
        for setting, values in variants.items():
            runs_by_value = {value: [finished_runs[recipe, seed] for seed in seeds] for value, recipe in values.items()}
            tables.append(_report_setting(run, setting, runs_by_value, options.aim, metric))
        table = pd.concat(tables, ignore_index=True)
        save_table(run.artifacts / "reports" / "differences.csv", table)
        verdicts = (f"{row.setting}={row.value}: {row.verdict}" for row in table.itertuples())
        run.description_headline = (
            f"{escape_markdown('; '.join(verdicts))}. See {format_artifact_link(run, 'reports/differences.csv')}."
        )
        run.description_paragraphs.append(format_run_list(finished_runs.values()))
    print_table(table)
    print_line(
        "Changes are relative to each setting's first value, paired by seed. Margins are 95% confidence intervals. "
        f"Verdicts are by {metric}."
    )
    return Result.from_run(session.store, run.id, table=table)


def _report_setting(
    parent: Run, setting: str, runs_by_value: dict[str, list[RunRecord]], objective_split: str, metric: Metric
) -> pd.DataFrame:
    epoch_metrics = {
        value: [read_epoch_metrics(parent.store, run.id) for run in seed_runs]
        for value, seed_runs in runs_by_value.items()
    }
    report_ablation(parent.artifacts / "reports" / f"{setting}.png", setting, epoch_metrics)
    metrics = {value: pd.DataFrame([run.metrics for run in seed_runs]) for value, seed_runs in runs_by_value.items()}
    table = summarize_ablation(metrics, objective_split, metric)
    table.insert(0, "setting", setting)
    return table
