"""Format 2 had a dataset identity per `--size`, and used a provided validation split only for scoring."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import get_champion_run_id, list_runs, read_predictions
from mlflow import MlflowClient
from sample_data import load_small_digits, write_validation_split
from stored_formats import unpack_store

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NAME = "digitlab-data"


@pytest.fixture(autouse=True)
def _use_store(tmp_path):
    with contextlib.chdir(unpack_store("format-2-resized.zip", tmp_path)):
        write_validation_split(Path("data"))
        yield


def test_champion_supports_predict_submit_and_rollback():
    expected = pd.read_csv("answers.csv").filter(like="p_")
    np.testing.assert_allclose(digitlab.predict(IMAGES[1500:1520]).table.filter(like="p_"), expected, atol=1e-5)
    assert digitlab.submit().version == f"models:/{NAME}/2"
    assert digitlab.evaluate().metrics["dig_accuracy"] == list_runs("ensemble")[0].data.metrics["dig_accuracy"]
    main(["rollback"])
    assert digitlab.submit().version == f"models:/{NAME}/1"


@pytest.mark.parametrize("has_validation_split", [True, False])
@pytest.mark.slow
def test_runs_are_ranked_ensembled_and_compared_at_any_size(has_validation_split):
    if not has_validation_split:
        Path("data/valid.csv").unlink()
    old_id, champion_id = list_runs("cnn")[0].info.run_id, get_champion_run_id(NAME)
    new_result = digitlab.baseline(model="knn", threads=1)
    expected_rows = range(150) if has_validation_split else read_predictions(champion_id)["rows"]
    assert set(read_predictions(new_result.run_id)["rows"]) == set(expected_rows)
    assert set(digitlab.compare().table["run_id"]) == {old_id, champion_id, new_result.run_id}

    result = digitlab.promote(model=new_result.run_id)
    assert result.metrics["promotion/rows"] == len(expected_rows)
    assert result.metrics["promotion/champion_accuracy"] > 0.85
    blend = digitlab.ensemble(runs=[old_id, new_result.run_id], method="all", refit=True, threads=1)
    assert blend.metrics["dig_accuracy"] > 0.85
    assert digitlab.ensemble(study="kept", members=1, size=6).metrics["dig_accuracy"] > 0.7
    assert [model.name for model in MlflowClient().search_registered_models()] == [NAME]
