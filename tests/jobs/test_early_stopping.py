"""Early stopping monitors a split of the training rows, never the validation rows used for ranking and promotion."""

from dataclasses import replace
from unittest import mock

import mlflow
import numpy as np
import pytest
from sample_data import load_small_digits, load_source

import digitlab
from digitlab.config.fields import InMemory
from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.dataset import build_dataset
from digitlab.data.early_stopping_split import select_early_stopping_rows
from digitlab.data.hashing import hash_images
from digitlab.experiments.fitting import fit_task
from digitlab.experiments.task import Task
from digitlab.models import network_fitting
from digitlab.models.network_families import create_network_family

IMAGES, LABELS = load_small_digits()
RECIPE = NetworkRecipe(layers="d32 relu", epochs=12, batch_size=64, learning_rate=0.02, monitor="loss")
MONITORING_SETTINGS = {
    "patience": {"patience": 2},
    "keep_best": {"keep_best": True, "monitor": "accuracy"},
    "plateau": {"schedule": "plateau", "decay_epochs": 1},
}


def build_ordered_dataset(images, labels, groups=None):
    """In the given row order, which a real dataset would sort by hash."""
    dataset = build_dataset(load_source(InMemory((images, labels))))
    hashes = hash_images(images)
    return replace(dataset, images=images, labels=labels, hashes=hashes, groups=groups, get_cluster_keys=lambda: hashes)


def fit_with_holdout(dataset, recipe, is_val):
    """The holdout is pinned, because the choice of it depends on the labels."""
    vars(dataset)["is_val"] = is_val
    task = Task(create_network_family(recipe, None, has_weights=False, name="mlp"), "default", seed=0)
    trained, fit_result = fit_task(dataset, task, Hardware("cpu", "fp32", 1), mock.Mock())
    return trained, fit_result.metrics["kept_epoch"]


@pytest.mark.parametrize("row_count", [600, 20], ids=["inner split", "one training image per class"])
@pytest.mark.parametrize("name", MONITORING_SETTINGS)
def test_the_holdout_labels_change_no_weight_and_no_kept_epoch(name, row_count):
    recipe = replace(RECIPE, **MONITORING_SETTINGS[name])
    images, labels = IMAGES[:row_count], LABELS[:row_count]
    is_val = np.arange(row_count) >= row_count // 2
    (expected, expected_epoch), (actual, actual_epoch) = (
        fit_with_holdout(build_ordered_dataset(images, variant), recipe, is_val)
        for variant in (labels, np.where(is_val, (labels + 1) % 10, labels))
    )
    assert actual.components[0].torch_weights == expected.components[0].torch_weights
    assert actual_epoch == expected_epoch > 1
    assert actual.curves.epochs["val_accuracy"].iloc[-1] < 0.2 < expected.curves.epochs["val_accuracy"].iloc[-1]


@pytest.mark.parametrize("name", [*MONITORING_SETTINGS, "none"])
def test_only_a_recipe_that_monitors_epochs_reserves_training_rows(name):
    recipe = replace(RECIPE, epochs=1, **MONITORING_SETTINGS.get(name, {}))
    dataset, is_val = build_ordered_dataset(IMAGES, LABELS), np.arange(len(LABELS)) >= 1500
    with mock.patch.object(network_fitting, "fit_network", wraps=network_fitting.fit_network) as fit:
        fit_with_holdout(dataset, recipe, is_val)
    train, early_stopping = fit.call_args.args[1], fit.call_args.args[-2]
    if name == "none":
        assert early_stopping is None
        np.testing.assert_array_equal(train[0], IMAGES[:1500])
    else:
        assert len(early_stopping[1]) == pytest.approx(150, abs=10)
        hashes = hash_images(np.concatenate([train[0], early_stopping[0]]))
        np.testing.assert_array_equal(np.sort(hashes), np.sort(dataset.hashes[:1500]))


def test_copies_stay_on_one_side():
    dataset = build_ordered_dataset(np.tile(IMAGES[:200], (3, 1, 1)), np.tile(LABELS[:200], 3))
    is_selected = select_early_stopping_rows(dataset, np.ones(600, bool))
    assert set(dataset.labels[is_selected]) == set(range(10))
    assert not set(dataset.hashes[is_selected]) & set(dataset.hashes[~is_selected])


def test_groups_stay_on_one_side_and_a_dominant_group_stays_in_training():
    groups = np.maximum(0, np.arange(1000) // 20 - 19)
    is_selected = select_early_stopping_rows(
        build_ordered_dataset(IMAGES[:1000], LABELS[:1000], groups), np.ones(1000, bool)
    )
    assert 0.05 < is_selected.mean() < 0.15
    assert not set(groups[is_selected]) & set(groups[~is_selected])


@pytest.mark.parametrize(
    ("labels", "groups", "expected_count"),
    [
        ([0, 1], None, 0),
        ([0, 0, 1, 1], None, 1),
        ([0] * 20 + [1], None, 2),
        ([0, 0, 1, 1], [0, 0, 1, 1], 0),
        ([0, 1, 0, 1], [0, 0, 0, 0], 0),
        ([0, 1, 2, 0, 1, 0, 1], [0, 0, 0, 1, 1, 2, 2], 2),
    ],
)
def test_every_class_stays_in_training(labels, groups, expected_count):
    dataset = build_ordered_dataset(IMAGES[: len(labels)], np.array(labels), groups and np.array(groups))
    is_selected = select_early_stopping_rows(dataset, np.ones(len(labels), bool))
    assert is_selected.sum() == expected_count
    assert set(dataset.labels[~is_selected]) == set(labels)


def test_a_job_logs_the_monitored_curve_and_keeps_its_best_epoch(workspace, undrawn):
    settings = {"epochs": 12, "width": 0.1, "monitor": "loss", "patience": 2, "learning_rate": 0.05, "threads": 1}
    result = digitlab.mlp((IMAGES[:600], LABELS[:600]), recipe="funnel", **settings)
    history = mlflow.MlflowClient().get_metric_history(result.run_id, "epoch/early_stopping_loss")
    assert min(history, key=lambda point: point.value).step == result.metrics["kept_epoch"]
