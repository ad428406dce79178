import signal
from pathlib import Path
from types import SimpleNamespace

import optuna
import pandas as pd
import psutil
import pytest
from descriptions import validate_descriptions
from harness import (
    COMMAND,
    TINY_NETWORK,
    download_artifact,
    format_flags,
    get_description,
    list_runs,
    start_process,
    wait_until,
)
from mlflow import MlflowClient
from sample_data import write_competition

import digitlab
from digitlab.config.options import Cnn
from digitlab.tuning.spaces import SPACES

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def data(workspace):
    return write_competition(workspace / "digits", slice(0, 500))


def load_trials(name):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{Path.cwd()}/studies/optuna.db").trials


@pytest.mark.draws
@pytest.mark.slow
def test_a_search_starts_from_the_default_recipe_prunes_trials_and_saves_the_best_recipe(data):
    result = digitlab.search(data, trials=12, study="it's $mine", workers=1, **TINY_NETWORK | {"epochs": 4})
    trials, table = load_trials("it's $mine"), result.table
    assert trials[0].params == SPACES["default"].first_trial
    assert len({tuple(trial.params.values()) for trial in trials}) == len(list_runs("trial")) == 12
    assert set(table["state"]) == {"complete", "pruned"}
    assert not [name for run in list_runs("trial") for name in run.data.metrics if name.startswith(("test_", "dig_"))]
    assert table["val_log_loss"][0] == table["val_log_loss"].min() == result.metrics["search/best_log_loss"]
    reports = {path.name for path in download_artifact(result.run_id, "reports").iterdir()}
    assert reports == {"trials.csv", "history.png", "importance.png", "parallel_coordinates.png"}
    best_recipe = Cnn(recipe=str(result.path)).resolve_recipe()
    assert best_recipe.epochs == Cnn().resolve_recipe().epochs
    sampled_settings = ["width", "learning_rate", "muon_rate", "augment_strength"]
    for row in (0, 5):
        params = MlflowClient().get_run(table["run_id"][row]).data.params
        assert table.loc[row, sampled_settings].tolist() == [
            float(params[f"settings.{name}"]) for name in sampled_settings
        ]
    assert table.loc[0, sampled_settings].tolist() == [getattr(best_recipe, name) for name in sampled_settings]
    assert result.metrics["val_log_loss"] == table["val_log_loss"][0]
    assert f"Best: trial {table['trial'][0]}" in get_description(result.run_id)
    for row in table[table["state"] == "pruned"].itertuples():
        epoch_count = len(MlflowClient().get_metric_history(row.run_id, "epoch/val_loss"))
        assert get_description(row.run_id).startswith(f"Pruned after epoch {epoch_count}, because")
        assert f"{row.run_id}): pruned" in get_description(result.run_id)
    validate_descriptions()

    members = digitlab.ensemble(data, study="it's $mine", members=2, epochs=1, threads=1).table["member"]
    assert members.tolist() == [f"member {rank + 1}, trial {table['trial'][rank]}" for rank in range(2)]


def test_a_study_is_never_resumed_on_other_data_groups_space_or_settings(data, workspace):
    digitlab.search(data, trials=1, study="one", **TINY_NETWORK)
    (workspace / "writers").write_text("\n".join(str(row // 25) for row in range(500)))
    other_data = write_competition(workspace / "other", slice(1, 500))
    for change, cause in [
        ({"data": other_data}, "data"),
        ({"groups": "writers"}, "groups"),
        ({"space": "architecture", "layers": None}, "space"),
        ({"epochs": 2}, "settings"),
    ]:
        with pytest.raises(digitlab.DigitlabError, match=f"'one' was created with different {cause}"):
            digitlab.search(**{"data": data, "trials": 2, "study": "one", **TINY_NETWORK, **change})
    with pytest.raises(digitlab.DigitlabError, match="different data"):
        digitlab.ensemble(other_data, study="one")
    assert len(load_trials("one")) == 1


def test_a_trial_that_diverges_or_runs_out_of_memory_does_not_stop_the_search(data, monkeypatch):
    from digitlab.models import network_fitting

    fit_network, calls = network_fitting.fit_network, []

    def fit_with_failures(recipe, *arguments):
        calls.append(recipe)
        overrides = {2: {"optimizer": "sgd", "learning_rate": 1e30}, 3: {"layers": "d9000000000000"}}.get(
            len(calls), {}
        )
        return fit_network(type(recipe)(**recipe.values() | overrides), *arguments)

    monkeypatch.setattr(network_fitting, "fit_network", fit_with_failures)
    table = digitlab.search(data, trials=4, study="s", workers=1, **TINY_NETWORK).table.sort_values("trial")
    assert table["state"].tolist() == ["complete", "fail", "fail", "complete"]
    assert "NaN" in load_trials("s")[1].user_attrs["error"]
    assert "memory" in load_trials("s")[2].user_attrs["error"]


def test_an_architecture_search_stops_at_its_time_limit(data, monkeypatch):
    # Each trial advances the clock by one minute, so the third starts before the limit and the fourth would not.
    clock = SimpleNamespace(monotonic=lambda: 1000 + 60 * len(list_runs("trial")))
    monkeypatch.setattr("digitlab.tuning.trials.time", clock)
    result = digitlab.search(
        data, space="architecture", trials=5, minutes=2.5, epochs=0.3, width=0.25, workers=1, threads=1
    )
    assert len(result.table) == len(list_runs("trial")) == 3
    assert {"conv_layers", "first_filters", "kernel", "batch_norm", "dense"} <= set(result.table)


@pytest.mark.parametrize(
    ("signal_number", "workers"), [(signal.SIGKILL, 2), (signal.SIGINT, 1)], ids=["kill-9", "ctrl-c"]
)
@pytest.mark.faults
def test_an_interrupted_study_resumes_with_no_trial_lost_or_repeated(signal_number, workers, data):
    options = {"data": data, "trials": 6, "study": "s", "workers": workers, **TINY_NETWORK}
    with start_process([*COMMAND, "search", *format_flags(options)]) as search:
        wait_until(lambda: len(list_runs("trial", "FINISHED")) >= 2)
        child_processes = psutil.Process(search.pid).children()
        search.send_signal(signal_number)
        search.wait()
        wait_until(
            lambda: not any(process.is_running() and process.status() != "zombie" for process in child_processes)
        )
    finished_runs = {run.info.run_name: run.info.run_id for run in list_runs("trial", "FINISHED")}
    assert len(finished_runs) < 6

    table = digitlab.search(**options).table
    assert sorted(table["trial"]) == [trial.number for trial in load_trials("s")] == list(range(6))
    assert finished_runs.items() <= {(f"trial {row.trial}", row.run_id) for row in table.itertuples()}
    assert len(list_runs("trial", "FINISHED")) == 6
    assert [run.info.status for run in list_runs("search")] == ["KILLED", "FINISHED"]
    assert not list_runs(status="RUNNING")


@pytest.mark.parametrize(("trials", "workers"), [(5, 2), (8, 1)])
@pytest.mark.slow
def test_a_search_is_deterministic_in_its_first_trials_or_with_one_worker(trials, workers, data):
    first = digitlab.search(data, trials=trials, study="a", workers=workers, **TINY_NETWORK).table
    second = digitlab.search(data, trials=trials, study="b", workers=1, **TINY_NETWORK).table
    pd.testing.assert_frame_equal(*(table.drop(columns=["run_id", "train_seconds"]) for table in (first, second)))


def test_search_and_ablate_accept_a_custom_objective_split_but_not_the_test_split(data):
    (data / "Dig-MNIST.csv").rename(data / "writers.csv")
    table = digitlab.search(data, trials=2, aim="writers", **TINY_NETWORK).table
    losses = [MlflowClient().get_run(run_id).data.metrics["writers_log_loss"] for run_id in table["run_id"]]
    assert table["writers_log_loss"].tolist() == losses == sorted(losses)

    Path("low_rate.yaml").write_text("learning_rate: 0.000001\nmuon_rate: 0.000001")
    table = digitlab.ablate(data, vary="recipe=default,low_rate.yaml", aim="writers", seeds=1, **TINY_NETWORK).table
    assert table["loss_change"][1] == table["writers_log_loss"].diff()[1] > 0.5
    assert table["verdict"][1] == "unclear"
    for aim, message in (("test", "cannot be used for model selection"), ("nosuch", "no labeled split")):
        with pytest.raises(digitlab.DigitlabError, match=message):
            digitlab.search(data, aim=aim)
