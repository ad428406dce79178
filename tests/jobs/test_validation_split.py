"""Rule 18: a shipped validation split is the validation set."""

import numpy as np
import pytest
from harness import TINY_NETWORK, read_predictions
from sample_data import load_small_digits

import digitlab

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NEAREST_NEIGHBOR = {"model": "knn", "neighbors": 1, "grid_rows": 60, "threads": 1}


def build_splits(val=slice(600, 700), test=slice(700, 800), labels=LABELS):
    return {name: (IMAGES[rows], labels[rows]) for name, rows in (("train", slice(600)), ("val", val), ("test", test))}


def test_the_shipped_split_is_scored_as_val_and_every_training_row_is_trained_on(workspace, capsys):
    result = digitlab.baseline(build_splits(), **NEAREST_NEIGHBOR)
    assert "is the validation set" in capsys.readouterr().out
    assert sorted(read_predictions(result.run_id)["rows"]) == list(range(100))
    evaluated = digitlab.evaluate(build_splits(), model=result.run_id).metrics
    assert evaluated["valid_accuracy"] == result.metrics["val_accuracy"]
    assert (evaluated["train_accuracy"], evaluated["evaluate/valid_also_in_train"]) == (1, 0)
    assert digitlab.promote(build_splits(), model=result.run_id).promoted


def test_no_fold_trains_on_the_shipped_split(workspace):
    """1-NN is correct on every training row, and these validation labels are all wrong."""
    labels = np.where(np.arange(len(LABELS)) < 600, LABELS, (LABELS + 1) % 10)
    result = digitlab.baseline(build_splits(labels=labels), folds=2, **NEAREST_NEIGHBOR)
    val = read_predictions(result.run_id)
    is_correct = val["probabilities"].argmax(1) == val["labels"]
    assert (len(is_correct), val["holdout"].sum()) == (700, 100)
    assert is_correct[val["holdout"]].mean() < 0.1 < 0.9 < is_correct[~val["holdout"]].mean()


def test_copies_of_training_and_test_images_are_excluded_from_validation(workspace):
    result = digitlab.baseline(build_splits(val=slice(590, 720)), **NEAREST_NEIGHBOR)
    assert sorted(read_predictions(result.run_id)["rows"]) == list(range(10, 110))


def test_a_copy_of_the_test_split_is_not_used_for_validation(workspace, capsys):
    result = digitlab.baseline(build_splits(val=slice(700, 800)), **NEAREST_NEIGHBOR)
    assert "is only scored, and is not the validation set" in capsys.readouterr().out
    assert result.metrics["valid_rows"] == 100 > result.metrics["val_rows"]


def test_a_search_accepts_the_shipped_splits_name_as_aim(workspace):
    assert digitlab.search(build_splits(), aim="valid", trials=1, **TINY_NETWORK).metrics["val_rows"] == 100
