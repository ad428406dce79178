"""Warnings about misleading scores, and how reports identify rows."""

import re
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from harness import TINY_NETWORK, download_artifact, get_description, list_runs
from PIL import Image
from sample_data import build_table_rows, load_small_digits, write_competition, write_rows

import digitlab

IMAGES, LABELS = load_small_digits()
KNN_OPTIONS = {"model": "knn", "threads": 1}


def write_splits(train, test):
    write_rows(Path("data/train.csv"), build_table_rows(*train))
    write_rows(Path("data/test.csv"), build_table_rows(*test))


TRAIN = IMAGES[:500], LABELS[:500]
BRIGHTENED_IMAGES = np.minimum(IMAGES[:500], 254) + 1
WARNING_CASES = {
    "duplicate rows": (
        TRAIN,
        (IMAGES[450:550], LABELS[450:550]),
        "test: 50 of the 100 images are also training images",
    ),
    "unseen class": (TRAIN, (IMAGES[600:700], np.where(LABELS[600:700] == 3, 12, LABELS[600:700])), "lacks ('12')"),
    "other spelling": (
        (TRAIN[0], [f"digit {label}" for label in TRAIN[1]]),
        (IMAGES[600:700], [f"Digit {label}" for label in LABELS[600:700]]),
        "'Digit 0' is spelled 'digit 0'",
    ),
    "near-duplicates": (
        TRAIN,
        (BRIGHTENED_IMAGES[:100], LABELS[:100]),
        "of the 100 images are near-duplicates of training images",
    ),
    "shuffled labels": (
        (IMAGES[:500], np.random.default_rng(0).permutation(LABELS[:500])),
        (IMAGES[600:700], LABELS[:100] // 5),
        "not significantly better than chance",
    ),
}


@pytest.mark.parametrize("case", WARNING_CASES)
def test_a_warning_is_printed_and_logged_with_the_score(case, workspace, capsys):
    train, test, warning = WARNING_CASES[case]
    write_splits(train, test)
    result = digitlab.baseline(**KNN_OPTIONS)
    assert warning in capsys.readouterr().out.split("val_accuracy")[-1]
    assert warning in get_description(result.run_id)


def test_a_small_clean_validation_set_reports_intervals_and_counts_without_warnings(workspace, capsys):
    write_splits(TRAIN, (IMAGES[600:700], LABELS[600:700]))
    result = digitlab.baseline(**KNN_OPTIONS)
    output = capsys.readouterr().out
    lower_bound = float(re.search(r"val_accuracy [\d.]+ \(([\d.]+)-[\d.]+\)", output)[1])
    assert lower_bound == pytest.approx(result.metrics["val_accuracy_low"], abs=1e-4)
    assert lower_bound < 0.94
    assert f"of {result.metrics['val_rows']:.0f} correct, balanced accuracy" in output
    assert "digitlab.doubts" not in result.run.data.tags
    by_class = pd.read_csv(download_artifact(result.run_id, "reports/val/classification_report.csv"))
    assert (by_class["recall_low"] < 0.8).all()
    assert pd.read_csv(download_artifact(result.run_id, "reports/test/accuracy_by_coverage.csv"))["answered"][0] == 100


def test_explore_counts_near_duplicates_and_prints_the_figure_directory(workspace, capsys):
    write_splits(
        (np.concatenate([IMAGES[:500], BRIGHTENED_IMAGES[:40]]), LABELS[[*range(500), *range(40)]]),
        (BRIGHTENED_IMAGES[100:125],),
    )
    table = digitlab.explore().table.set_index("split")
    assert table["near_copies"].to_dict() == {"train": 80, "test": 25}
    assert Path(capsys.readouterr().out.split("Figures: ")[1].strip(), "class_balance.png").exists()


def test_a_mislabeled_row_is_identified_by_zero_based_index_and_id(workspace):
    labels = LABELS[:600].copy()
    labels[::50] = (labels[::50] + 5) % 10
    write_rows(
        Path("data/train.csv"), build_table_rows(IMAGES[:600], labels, ids=[f"scan {row}" for row in range(600)])
    )
    result = digitlab.baseline(folds=3, **KNN_OPTIONS)
    label_issues = pd.read_csv(download_artifact(result.run_id, "reports/val/likely_mislabelled.csv"))
    source = pd.read_csv("data/train.csv").iloc[label_issues["row"]]
    assert (source["id"].tolist(), source["label"].tolist()) == (
        label_issues["id"].tolist(),
        label_issues["label"].tolist(),
    )
    assert len(set(label_issues["row"][:14]) & set(range(0, 600, 50))) >= 11


def test_a_mislabeled_image_is_identified_by_its_file_path(workspace):
    for row in range(300):
        (class_directory := Path("data", str(3 if row == 10 else LABELS[row]))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row]).save(class_directory / f"{row}.png")
    result = digitlab.baseline(folds=3, **KNN_OPTIONS)
    assert (
        "3/10.png" in pd.read_csv(download_artifact(result.run_id, "reports/val/likely_mislabelled.csv"))["id"].tolist()
    )


def test_submit_warns_about_another_datasets_model_and_single_class_predictions(workspace, capsys):
    model = digitlab.baseline(write_competition(workspace / "other", slice(0, 400)), **KNN_OPTIONS).run_id
    write_splits((IMAGES[500:900], LABELS[500:900]), (IMAGES[1000:][LABELS[1000:] == 0][:20],))
    digitlab.submit(model=model)
    output = capsys.readouterr().out
    assert "trained on other data" in output
    assert "Every prediction is the same class, '0'" in output


@pytest.mark.slow
def test_runs_that_differ_in_a_setting_differ_in_name(workspace):
    write_competition(workspace / "data", slice(0, 300))
    changes = [{}, {"seed": 1}, {"rotate": 5}, {"layers": "c16 bn relu pool d32 bn relu d32 bn relu"}]
    for change in changes:
        digitlab.cnn(**TINY_NETWORK | {"epochs": 0.3} | change)
    assert len({run.info.run_name for run in list_runs()}) == len(changes)


def test_labels_are_escaped_in_a_run_description(workspace):
    label = "[x](javascript:1) <img src=1>"
    write_splits(TRAIN, (IMAGES[600:700], [label, *LABELS[601:700]]))
    assert r"\[x\](javascript:1) &lt;img src=1&gt;" in get_description(digitlab.baseline(**KNN_OPTIONS).run_id)


@pytest.mark.slow
def test_autologging_is_disabled_during_a_job_and_restored_afterwards(workspace):
    code = (
        "import mlflow, digitlab; mlflow.autolog(log_models=False)\n"
        "with mlflow.start_run(run_name='user'): digitlab.baseline(grid_rows=100, trees=5, depths=0, workers=1)\n"
        "from sklearn.dummy import DummyClassifier; DummyClassifier().fit([[0], [1]], [0, 1])"
    )
    write_competition(workspace / "data", slice(0, 300))
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    user_run, *digitlab_runs, autologged_run = list_runs()
    assert (user_run.data.params, [run.data.tags["digitlab.job"] for run in digitlab_runs]) == ({}, ["baseline"] * 4)
    assert autologged_run.data.tags["estimator_name"] == "DummyClassifier"
    assert len(mlflow.MlflowClient().search_logged_models(["0"])) == 3
