"""A model that knows its classes by their codes keeps working after a class map names them."""

import mlflow
import pandas as pd
import pytest
from sample_data import build_table_rows, load_small_digits, write_rows

import digitlab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]

IMAGES, LABELS = load_small_digits()
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def test_champion_with_padded_codes_is_evaluated_submitted_and_challenged(workspace, capsys):
    data = workspace / "signs"
    write_rows(data / "train.csv", build_table_rows(IMAGES[:600], [f"{label:05}" for label in LABELS[:600]]))
    write_rows(data / "test.csv", build_table_rows(IMAGES[600:700], LABELS[600:700], range(100)))
    write_rows(data / "sample_submission.csv", [["id", "label"], *([row, 3] for row in range(100))])
    champion = digitlab.baseline(data, model="knn", neighbors=60)
    assert digitlab.promote(data, model=champion.run_id).promoted

    write_rows(data / "classes.csv", [["id", "name"], *enumerate(NAMES)])
    assert digitlab.evaluate(data).metrics["test_accuracy"] == champion.metrics["test_accuracy"] > 0.7
    submitted_labels = pd.read_csv(digitlab.submit(data).path, dtype=str)["label"]
    assert (submitted_labels == LABELS[600:700].astype(str)).mean() == pytest.approx(champion.metrics["test_accuracy"])
    assert "should be retrained" not in capsys.readouterr().out

    worse = digitlab.baseline(data, model="knn", neighbors=200)
    assert set(worse.model.predict(IMAGES[:50])["label"]) <= set(NAMES)
    assert not digitlab.promote(data, model=worse.run_id).promoted
    assert digitlab.promote(data, model=digitlab.baseline(data, model="svm").run_id).promoted
    assert len(mlflow.search_registered_models()) == 1
    assert (pd.read_csv(digitlab.submit(data).path)["label"] == LABELS[600:700]).mean() > 0.9
