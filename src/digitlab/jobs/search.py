"""The `search` job: hyperparameter optimization in a resumable Optuna study."""

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.options import Search
from digitlab.config.recipes import format_recipe_yaml
from digitlab.console import print_line, print_table
from digitlab.data.hashing import compute_digest
from digitlab.evaluation.metrics import get_metric
from digitlab.execution.provenance import get_version_tags
from digitlab.execution.result import Result
from digitlab.execution.run_names import format_recipe_name
from digitlab.execution.session import Session
from digitlab.experiments.child_runs import describe_reused_runs, format_run_list
from digitlab.experiments.evaluation import validate_objective
from digitlab.experiments.run_logging import copy_best_metrics
from digitlab.output_files import write_atomically
from digitlab.reports.study import report_study
from digitlab.reports.style import save_table
from digitlab.tracking import tags
from digitlab.tracking.records import find_run
from digitlab.tuning.spaces import SearchScope, build_search_scope
from digitlab.tuning.study import Study, get_data_terms, get_effective_params, get_recipe_path, get_trial_recipe
from digitlab.tuning.trials import build_trial_table, run_trials

# Studies of formats 1 and 2 lack these, so their digest has them only where they are set.
_OPTIONAL_STUDY_SETTINGS = "identity_init", "cutout", "jitter", "tta_shift"
_SELECTION_BIAS_NOTE = "The best trial's score is slightly optimistic, because it was selected on the same rows."


def run(options: Search, session: Session) -> Result:
    session.dataset.validate_folds(1)
    validate_objective(session.dataset, options.aim)
    metric = get_metric(session.dataset)
    scope = build_search_scope(options)
    study = _open_study(options, session, scope)
    path = get_recipe_path(session.store, study.name)
    # A parameter is logged only once, so the recipe's are left unset until the best trial is known.
    recipe_settings = dict.fromkeys(scope.trial_recipe.values())
    resolved_settings = recipe_settings | {"study": study.name, "recipe": scope.base}
    run_name = f"search {options.study or format_recipe_name(scope.base, scope.full_recipe.values())}"

    with session.start_run(options, run_name, session.dataset, resolved_settings) as run:
        study.claim(
            run.id,
            on_wait=lambda owner_run_id: print_line(f"Waiting for run {owner_run_id}, which holds the study's lock"),
        )
        run_trials(session, run, study, scope, options)
        table = build_trial_table(study, options.aim)
        best_trial = study.get_best_trials()[0]
        save_table(run.artifacts / "reports" / "trials.csv", table)
        report_study(run.artifacts / "reports", study.optuna, get_effective_params, best_trial.number, str(metric))
        header = f"# Trial {best_trial.number}'s settings at the recipe's full length. {_SELECTION_BIAS_NOTE}\n"
        for output_path in (run.artifacts / "best_recipe.yaml", path):
            write_atomically(output_path, header + format_recipe_yaml(get_trial_recipe(best_trial)))
        run.tags[tags.STUDY] = study.name
        run.metrics |= {f"search/best_{name}": table[f"{options.aim}_{name}"][0] for name in ("log_loss", metric.name)}
        run.metrics["search/trials"] = len(table)
        trial_runs = [
            trial_run for run_id in table["run_id"].dropna() if (trial_run := find_run(session.store, run_id))
        ]
        best_run = next(
            (trial_run for trial_run in trial_runs if trial_run.id == best_trial.user_attrs["run_id"]), None
        )
        if best_run:
            copy_best_metrics(run, best_run, f"is the best of {len(table)} trials", metric.name)
            run.log_settings({name: best_run.settings.get(name) for name in recipe_settings})
        print_table(table.drop(columns="run_id"), max_rows=10)
        values = ", ".join(f"{name}={value:.3g}" for name, value in get_effective_params(best_trial).items())
        run.log_message(f"Best: trial {best_trial.number}, with {values}")
        run.log_message(_SELECTION_BIAS_NOTE)
        run.log_message(f"Best recipe, for --recipe: {path}")
        describe_reused_runs(run, trial_runs)
        run.description_paragraphs.append(format_run_list(trial_runs))
    return Result.from_run(
        session.store,
        run.id,
        table=table,
        path=path,
        study=study.name,
        model_uri=best_run.model_uri if best_run else None,
    )


def _get_study_settings(recipe: NetworkRecipe) -> dict[str, object]:
    return {name: value for name, value in recipe.values().items() if value or name not in _OPTIONAL_STUDY_SETTINGS}


def _open_study(options: Search, session: Session, scope: SearchScope) -> Study:
    objective_digests = () if options.aim == "val" else (session.dataset.evaluation_splits[options.aim].digest,)
    requirements = {
        **get_data_terms(session.dataset),
        "hold-out": session.dataset.holdout_digest,
        "space": options.space,
        "metric": session.dataset.metric_name,
        "settings": compute_digest(
            _get_study_settings(scope.trial_recipe),
            _get_study_settings(scope.full_recipe),
            *objective_digests,
            *session.dataset.training_fingerprint,
        ),
        "code": compute_digest(get_version_tags()),
    }
    name = options.study or f"{session.dataset.name}-{options.space}-{compute_digest(requirements, options.seed)[:8]}"
    study = Study(session.store, name, create=True, metric=get_metric(session.dataset))
    if len(study.get_finished_trials()) >= options.trials:
        del requirements["code"]  # only new trials require the same code version
    study.validate_terms(requirements)
    return study
