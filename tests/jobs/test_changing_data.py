"""A dataset keeps its registered model and a valid promotion gate across revisions."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import TINY_NETWORK, get_champion_run_id, read_predictions
from mlflow import MlflowClient
from sample_data import build_table_rows, load_small_digits, write_rows

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NAME = "digitlab-digits"


def write_data(rows, labels=LABELS, directory="digits", images=IMAGES):
    return write_rows(Path(directory, "train.csv"), build_table_rows(images[rows], labels[rows])).parent


def train_cnn(data, epochs=6, **options):
    return digitlab.cnn(data, **TINY_NETWORK | {"epochs": epochs} | options).run_id


def get_promotion_metrics(result):
    return {name.removeprefix("promotion/"): value for name, value in result.metrics.items()}


def write_data_with_corrected_label():
    labels = LABELS.copy()
    labels[5] = 9
    return write_data(slice(0, 1000), labels)


CHANGES = {
    "rows appended": lambda: write_data(slice(0, 1500)),
    "rows removed": lambda: write_data(slice(600, 1000)),
    "one label fixed": write_data_with_corrected_label,
    "tripled in another directory": lambda: write_data(slice(0, 1797), directory="renamed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_dataset_revision_keeps_its_registered_model_and_gate(change, workspace):
    best = train_cnn(write_data(slice(0, 1000)))
    digitlab.promote(model=best)
    data = CHANGES[change]()
    result = digitlab.promote(model=train_cnn(data, epochs=0.7))
    assert (result.promoted, result.version, get_champion_run_id(NAME)) == (False, f"models:/{NAME}/1", best)
    assert get_promotion_metrics(result)["difference"] > 0
    assert [model.name for model in MlflowClient().search_registered_models()] == [NAME]
    leaderboard = digitlab.compare(data).table
    assert leaderboard[["run_id", "champion", "verdict"]].values[0].tolist() == [best, "champion", "best"]


def test_unrelated_data_joins_a_registered_model_only_by_name(workspace):
    digitlab.promote(model=train_cnn(write_data(slice(0, 600)), epochs=1))
    unrelated = train_cnn(write_data(slice(600, 1797)))
    assert digitlab.promote(model=unrelated).version.startswith(f"models:/{NAME}-")
    named = digitlab.promote(model=unrelated, name="digits")
    assert (named.promoted, named.version) == (True, f"models:/{NAME}/2")
    assert digitlab.evaluate("digits", name="digits").model_uri == named.version


def test_name_creates_a_separate_registered_model_for_the_same_data(workspace):
    data = write_data(slice(0, 600))
    first = digitlab.promote(model=train_cnn(data, name="north"))
    second = digitlab.ensemble(data, name="south", members=1, recipe="default", **TINY_NETWORK)
    assert (first.version, second.version) == ("models:/digitlab-north/1", "models:/digitlab-south/1")
    with pytest.raises(digitlab.DigitlabError, match="belongs equally to digitlab-north and digitlab-south"):
        digitlab.promote(data)
    assert digitlab.promote(data, name="south").promoted


def test_small_subset_with_another_name_is_unrelated(workspace):
    digitlab.promote(model=digitlab.baseline(write_data(slice(0, 1797)), model="knn").run_id)
    subset = digitlab.baseline(write_data(slice(0, 150), directory="excerpt"), model="knn")
    assert digitlab.promote(model=subset.run_id).version == "models:/digitlab-excerpt/1"


@pytest.mark.parametrize("champion", ["plain", "folds", "refit"])
def test_gate_never_scores_a_model_on_its_training_rows(champion, workspace):
    """1-NN classifies every training row correctly and 35% of the labels are random, so a leak inflates accuracy."""
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(len(LABELS)) < 0.35, rng.integers(0, 10, len(LABELS)), LABELS)
    knn_options = {"model": "knn", "neighbors": 1, "threads": 1}
    data = write_data(slice(0, 1200), labels)
    first = digitlab.baseline(data, folds=3 if champion == "folds" else 1, **knn_options)
    if champion == "refit":
        first = digitlab.ensemble(data, runs=first.run_id, refit=True)
    digitlab.promote(model=first.run_id)
    second = digitlab.baseline(write_data(slice(100, 1797), labels), **knn_options)
    metrics = get_promotion_metrics(digitlab.promote(model=second.run_id))
    assert metrics["rows"] == second.metrics["val_rows"]
    assert metrics["champion_accuracy"] < 0.65


def test_cross_validation_does_not_change_the_holdout(workspace):
    data = write_data(slice(0, 600))
    before, _, after = (read_predictions(train_cnn(data, epochs=0.3, folds=folds))["rows"] for folds in (1, 2, 1))
    assert np.array_equal(before, after)


@pytest.mark.slow
def test_gate_scores_the_champion_on_the_current_labels(workspace):
    swapped = np.array([0, 7, 2, 3, 4, 5, 6, 1, 8, 9])[LABELS]
    first = digitlab.cnn(write_data(slice(0, 1000), swapped), **TINY_NETWORK | {"epochs": 8})
    digitlab.promote(model=first.run_id)
    result = digitlab.promote(model=train_cnn(write_data(slice(0, 1000)), epochs=3))
    assert result.promoted
    assert get_promotion_metrics(result)["champion_accuracy"] < 0.9 < first.metrics["val_accuracy"]


@pytest.mark.slow
def test_new_class_counts_against_the_champion_that_lacks_it(workspace):
    digitlab.promote(model=train_cnn(write_data(np.flatnonzero(LABELS != 4))))
    result = digitlab.promote(model=train_cnn(write_data(slice(None)), epochs=3))
    assert (result.promoted, result.version) == (True, f"models:/{NAME}/2")


def test_gate_uses_stored_predictions_if_the_data_is_deleted(workspace):
    digitlab.promote(model=train_cnn(data := write_data(slice(0, 1000)), epochs=0.5))
    better = train_cnn(write_data(slice(0, 1300)))
    shutil.rmtree(data)
    assert digitlab.promote(model=better).promoted


@pytest.mark.slow
def test_groups_stay_in_their_split_when_rows_are_added(workspace):
    def train_with_groups(row_count):
        Path("writers").write_text("\n".join(str(row % 25) for row in range(row_count)))
        return train_cnn(write_data(slice(0, row_count)), epochs=row_count / 300, groups="writers")

    digitlab.promote(model=(first := train_with_groups(500)))
    second = train_with_groups(1797)
    assert set(read_predictions(first)["rows"] % 25) == set(read_predictions(second)["rows"] % 25)
    assert digitlab.promote(model=second).promoted


@pytest.mark.slow
def test_gain_below_one_standard_error_is_not_promoted(workspace):
    data = write_data(slice(0, 1000))
    sorted_results = sorted(
        (digitlab.cnn(data, seed=seed, **TINY_NETWORK) for seed in range(5)),
        key=lambda result: -result.metrics["val_log_loss"],
    )
    outcomes = []
    for worse, better in itertools.pairwise(sorted_results):
        digitlab.promote(model=worse.run_id, force=True)
        result = digitlab.promote(model=better.run_id)
        assert result.promoted == (
            -get_promotion_metrics(result)["difference"] >= get_promotion_metrics(result)["standard_error"]
        )
        assert get_promotion_metrics(result)["difference"] < 0
        outcomes.append(result.promoted)
    assert False in outcomes


@pytest.mark.slow
def test_rolled_back_model_is_excluded_unless_passed_explicitly(workspace, capsys):
    data = write_data(slice(0, 1000))
    first, second = train_cnn(data, epochs=0.5), train_cnn(data)
    for run_id in (first, second):
        digitlab.promote(model=run_id)
    main(["rollback"])
    duplicate = digitlab.ensemble(data, runs=second)
    for _ in range(2):
        assert not digitlab.promote(data).promoted
    assert "Version 2 was rolled back, and is excluded" in capsys.readouterr().out
    assert (duplicate.version, get_champion_run_id(NAME)) == (f"models:/{NAME}/3", first)
    assert digitlab.promote(model=f"models:/{NAME}/2").promoted


def test_chance_level_model_is_promoted_only_by_force(workspace):
    chance_run_id = train_cnn(write_data(slice(0, 600), np.random.default_rng(0).permutation(LABELS)))
    declined = digitlab.promote(model=chance_run_id)
    assert "no better than chance" in declined.run.data.tags["promotion.reason"]
    assert (declined.version, digitlab.promote(model=chance_run_id, force=True).promoted) == (None, True)
