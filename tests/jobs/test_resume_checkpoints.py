"""Resume checkpoint files: their key, their lifetime, and I/O faults."""

import errno
import os
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from test_early_stopping import IMAGES, LABELS, build_ordered_dataset

from digitlab.cache import get_cache_directory
from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES
from digitlab.experiments import resume_checkpoints
from digitlab.experiments.fitting import fit_task
from digitlab.experiments.task import Task
from digitlab.models.network_families import create_network_family

RECIPE = replace(NETWORK_RECIPES["two-block"], layers="d16 relu", epochs=3, batch_size=64)
TASK = Task(create_network_family(RECIPE), "two-block", seed=0)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DIGITLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(resume_checkpoints, "INTERVAL_SECONDS", 0)
    return get_cache_directory("checkpoints")


@pytest.fixture(scope="module")
def dataset():
    return build_ordered_dataset(IMAGES[:300], LABELS[:300])


def fit(dataset, task=TASK, callback=lambda *_: None):
    return fit_task(dataset, task, Hardware("cpu", "fp32", 1), callback)


def interrupt_training(dataset):
    def raise_at_step(step, step_count, metrics):
        if step == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(dataset, callback=raise_at_step)


def assert_same_model(actual, expected):
    assert actual.components[0].torch_weights == expected.components[0].torch_weights
    pd.testing.assert_frame_equal(actual.curves.epochs, expected.curves.epochs, check_exact=True)


def test_only_the_same_task_resumes_and_success_deletes_the_checkpoint(dataset, directory, capsys):
    expected, _ = fit(dataset)
    interrupt_training(dataset)
    for other_task in (replace(TASK, seed=1), replace(TASK, on_all_rows=True), replace(TASK, folds=2)):
        fit(dataset, other_task)
    assert not capsys.readouterr().out
    actual, result = fit(dataset, replace(TASK, deadline=time.time() + 3600))
    assert capsys.readouterr().out == f"  Resuming from a checkpoint at step 6 of {result.metrics['steps']}\n"
    assert_same_model(actual, expected)
    assert not list(directory.iterdir())


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"\xfe"])
def test_a_damaged_checkpoint_is_ignored(dataset, directory, damage, capsys):
    expected, _ = fit(dataset)
    interrupt_training(dataset)
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert_same_model(fit(dataset)[0], expected)
    assert not capsys.readouterr().out


def test_a_full_disk_is_reported_once_and_training_finishes(dataset, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, _ = fit(dataset)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert_same_model(fit(dataset)[0], expected)
    assert capsys.readouterr().out.count("No space left") == 1


def test_an_identical_training_may_resume_from_and_delete_the_checkpoint_of_a_running_one(dataset, directory):
    concurrent_models = []
    model, _ = fit(dataset, callback=lambda step, *_: step == 7 and concurrent_models.append(fit(dataset)[0]))
    assert_same_model(concurrent_models[0], model)
    assert not list(directory.iterdir())


def test_a_short_training_writes_nothing_and_evicts_abandoned_checkpoints(dataset, directory, monkeypatch):
    monkeypatch.setattr(resume_checkpoints, "INTERVAL_SECONDS", 3600)
    for name in ("abandoned", "recent"):
        (directory / name).touch()
    os.utime(directory / "abandoned", (0, 0))
    interrupt_training(dataset)
    assert [path.name for path in directory.iterdir()] == ["recent"]


def test_the_metrics_give_the_true_counts_and_mark_a_shortened_training(dataset):
    complete, shortened = (fit(dataset, replace(TASK, deadline=deadline))[1].metrics for deadline in (None, 0))
    assert ("shortened" in complete, shortened["shortened"]) == (False, 1)
    assert shortened["steps"] < complete["steps"] == 12
    assert complete["passes"] == 12 * 64 / (~dataset.is_val).sum()
