"""Backward compatibility: stores of every released format are fully usable."""

import contextlib
import shutil
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from harness import TINY_NETWORK, collect_garbage, get_champion_run_id, list_runs, read_predictions
from mlflow import MlflowClient
from sample_data import build_table_rows, load_small_digits, write_competition, write_rows
from stored_formats import unpack_store

import digitlab
from digitlab.cli import main
from digitlab.tracking.formats import FORMAT_VERSION

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NAME = "digitlab-data"


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def store_directory(request, tmp_path_factory):
    return unpack_store(f"format-{request.param}.zip", tmp_path_factory.mktemp("stored"))


@pytest.fixture(autouse=True)
def _use_store_copy(store_directory, tmp_path):
    """Each test runs in a copy of the store, which also tests relocation."""
    with contextlib.chdir(shutil.copytree(store_directory, tmp_path / "copy")):
        yield


def test_champion_reproduces_its_stored_predictions(store_directory):
    def predict_with_champion():
        return mlflow.pyfunc.load_model(f"models:/{NAME}@champion").predict(IMAGES[1500:1520])

    pd.testing.assert_frame_equal(predict_with_champion(), pd.read_csv("answers.csv"), atol=1e-5)
    assert digitlab.submit().version == f"models:/{NAME}/2"
    assert digitlab.evaluate().metrics["dig_accuracy"] == list_runs("ensemble")[0].data.metrics["dig_accuracy"]
    assert digitlab.predict("data/test.csv").model_uri == f"models:/{NAME}/2"
    assert str(store_directory) not in MlflowClient().get_model_version_download_uri(NAME, "2")
    pd.testing.assert_frame_equal(predict_with_champion(), pd.read_csv("answers.csv"), atol=1e-5)


@pytest.mark.slow
def test_old_and_new_runs_are_ranked_and_ensembled_on_the_same_holdout():
    old_run = list_runs("cnn")[0]
    new_result = digitlab.ensemble(study="kept", members=1)
    assert np.array_equal(read_predictions(old_run.info.run_id)["rows"], read_predictions(new_result.run_id)["rows"])
    leaderboard = digitlab.compare().table.set_index("run_id")
    assert leaderboard.loc[old_run.info.run_id, "val_log_loss"] == pytest.approx(
        old_run.data.metrics["val_log_loss"], abs=1e-5
    )
    assert len(leaderboard) == 3
    blended = digitlab.ensemble(runs=[old_run.info.run_id, list_runs("member")[0].info.run_id], refit=True)
    assert blended.metrics["val_accuracy"] > 0.85


def test_champion_supports_export_load_networks_and_warm_start():
    expected = pd.read_csv("answers.csv").filter(like="p_")
    (probabilities,) = onnxruntime.InferenceSession(digitlab.export().path).run(None, {"pixels": IMAGES[1500:1520]})
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    pixels = torch.tensor(IMAGES[1500:1520, None]) / 255
    for network in digitlab.load_networks(f"models:/{NAME}@champion"):
        assert np.mean(network(pixels).argmax(1).numpy() == expected.to_numpy().argmax(1)) > 0.7
    old_run = list_runs("cnn")[0]
    retrained = digitlab.cnn("data", recipe=old_run.info.run_id, init=old_run.info.run_id)
    assert retrained.metrics["val_log_loss"] < old_run.data.metrics["val_log_loss"]


def test_alias_history_supports_listing_and_rollback(capsys):
    main(["history"])
    assert "forced" in capsys.readouterr().out
    main(["rollback"])
    assert capsys.readouterr().out == f"Champion: models:/{NAME}/1\n"


def test_gate_compares_on_the_champions_holdout_and_new_rows():
    holdout_rows = set(read_predictions(get_champion_run_id(NAME))["rows"])
    write_competition(Path("data"), slice(0, 1300))
    weak, strong = (digitlab.cnn(**TINY_NETWORK | {"epochs": epochs, "width": 2}) for epochs in (0.3, 20))
    assert {row for row in read_predictions(strong.run_id)["rows"] if row < 1000} == holdout_rows
    assert not digitlab.promote(model=weak.run_id).promoted
    result = digitlab.promote(model=strong.run_id)
    assert result.metrics["promotion/rows"] == strong.metrics["val_rows"] > len(holdout_rows)
    assert result.promoted == (-result.metrics["promotion/difference"] >= result.metrics["promotion/standard_error"])


def test_champion_can_be_adapted():
    images = np.concatenate([IMAGES[1000:], np.roll(IMAGES[1000:1100], 1, 1)])
    write_rows(Path("data/test.csv"), build_table_rows(images))
    result = digitlab.adapt(threads=1)
    assert (result.run.data.tags["digitlab.adapted_to"], result.metrics["dig_accuracy"] > 0.85) == ("test", True)


def test_gate_works_after_all_runs_are_purged():
    row_count = len(read_predictions(get_champion_run_id(NAME))["rows"])
    main(["clean"])
    for run in list_runs():
        MlflowClient().delete_run(run.info.run_id)
    collect_garbage()
    main(["clean", "--yes"])
    assert digitlab.promote(model=digitlab.cnn(**TINY_NETWORK).run_id).metrics["promotion/rows"] == row_count
