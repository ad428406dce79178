"""What the MLflow UI says about failed, killed, reused, adapted and declined runs.

test_search.py covers pruned trials, and test_pipeline.py a pipeline's own run.
"""

import time

import numpy as np
import pytest
from descriptions import list_linked_run_ids, validate_descriptions
from harness import TINY_NETWORK, get_description, list_runs
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.errors import TrainingError
from digitlab.experiments import run_logging
from digitlab.tracking.connection import connect
from digitlab.tracking.liveness import mark_orphans
from digitlab.tracking.markdown import escape_markdown, format_bullets, format_description

pytestmark = pytest.mark.usefixtures("undrawn")

SHORT_TRAINING = TINY_NETWORK | {"epochs": 1, "workers": 1}


@pytest.fixture
def data(workspace):
    return write_competition(workspace / "digits", slice(0, 400))


def fail_second_fit(monkeypatch, error):
    fit_task, errors = run_logging.fit_task, iter([None, error])

    def fit_or_fail(*arguments):
        if next_error := next(errors, None):
            raise next_error
        return fit_task(*arguments)

    monkeypatch.setattr(run_logging, "fit_task", fit_or_fail)


def test_a_killed_run_gives_the_signal_and_its_rerun_links_the_reused_fold(data, monkeypatch):
    fail_second_fit(monkeypatch, KeyboardInterrupt("stopped by SIGTERM"))
    with pytest.raises(KeyboardInterrupt):
        digitlab.cnn(data, folds=2, **SHORT_TRAINING)
    result = digitlab.cnn(data, folds=2, **SHORT_TRAINING)
    killed_runs = list_runs(status="KILLED")
    assert [get_description(run.info.run_id).splitlines()[0] for run in killed_runs] == [
        "Killed: stopped by SIGTERM"
    ] * 2
    folds, description = list_runs("fold", "FINISHED"), get_description(result.run_id)
    (reuse_line,) = [line for line in description.splitlines() if line.startswith("Reused 1 of the 2 fold runs")]
    assert list_linked_run_ids(reuse_line) == [folds[0].info.run_id]
    step_count = np.mean([fold.data.metrics["steps"] for fold in folds])
    assert f"A fold's network trained for {step_count:.0f} steps" in description
    validate_descriptions()


@pytest.mark.slow
def test_a_search_lists_its_failed_trial_and_has_the_best_trials_parameters(data, monkeypatch):
    fail_second_fit(monkeypatch, TrainingError("the loss is *NaN*"))
    result = digitlab.search(data, trials=3, **SHORT_TRAINING)
    (failed_run,) = list_runs(status="FAILED")
    assert r"the loss is \*NaN\*" in get_description(failed_run.info.run_id)
    assert r"trial 1 failed: the loss is \*NaN\*" in get_description(result.run_id)
    best_run = MlflowClient().get_run(list_linked_run_ids(get_description(result.run_id))[0])
    assert result.metrics["val_log_loss"] == best_run.data.metrics["val_log_loss"]
    for name in ("settings.learning_rate", "settings.width", "settings.layers", "settings.epochs"):
        assert result.run.data.params[name] == best_run.data.params[name]
    assert result.run.info.run_name.startswith("search default, ")


def test_an_orphaned_run_ends_at_its_last_heartbeat(workspace):
    start_time = int(time.time()) - 86_400
    tags = {"digitlab.owner": '{"host": "another"}', "digitlab.heartbeat": str(start_time + 120)}
    run_id = MlflowClient().create_run("0", 1000 * start_time, tags).info.run_id
    assert mark_orphans(connect()) == 1
    info = MlflowClient().get_run(run_id).info
    assert (info.status, info.end_time - info.start_time) == ("KILLED", 120_000)
    validate_descriptions()


def test_a_declined_version_gives_the_reason_in_few_tags(data):
    champion = digitlab.baseline(data, model="knn", threads=1)
    challenger = digitlab.baseline(data, model="knn", max_rows=40, neighbors=1, threads=1)
    results = [digitlab.promote(model=result.run_id) for result in (champion, challenger)]
    for number, (result, outcome) in enumerate(zip(results, ("Promoted", "Declined"), strict=True), 1):
        version = MlflowClient().get_model_version("digitlab-digits", str(number))
        reason = escape_markdown(version.tags["promotion.reason"])
        assert version.description.startswith(f"{outcome}: {reason}.")
        assert get_description(result.run_id).startswith(f"{outcome} version {number}: {reason}.")
        assert list_linked_run_ids(version.description) == [result.run_id, version.run_id]
        assert len(version.tags) <= 8
    validate_descriptions()


@pytest.mark.slow
def test_adapted_and_unadapted_runs_say_which_they_are_and_link_their_source(workspace):
    images, labels = load_small_digits()
    data = {"train": (images[:1200], labels[:1200]), "test": (images[1200:], labels[1200:])}
    source = digitlab.cnn(data, **TINY_NETWORK | {"epochs": 8})
    adapted = digitlab.adapt(data, model=source.run_id, threads=1)
    unadapted = digitlab.adapt(data | {"test": (images[1700:], labels[1700:])}, model=source.run_id, threads=1)
    assert adapted.run.info.run_name.startswith("adapted to test, from cnn default")
    assert unadapted.run.info.run_name.startswith("not adapted to test, from cnn default")
    assert f"{adapted.metrics['adapt/changed']:.0f} of 597 predictions changed" in get_description(adapted.run_id)
    assert "The model is unchanged, because 97 images are too few" in get_description(unadapted.run_id)
    for result in (adapted, unadapted):
        assert list_linked_run_ids(get_description(result.run_id)) == [source.run_id]
    validate_descriptions()


def test_only_underscores_that_markdown_would_interpret_are_escaped():
    assert escape_markdown("val_accuracy _a_ __b__ 日_本") == r"val_accuracy \_a\_ \_\_b\_\_ 日\_本"


def test_a_long_description_is_truncated_between_links():
    description = format_description(["headline", format_bullets(["[run](#/runs/1)"] * 1000)])
    assert len(description) < 8000
    assert description.count("[") == description.count(")") > 100
