"""A deadline shortens the schedule. The clock is simulated: each step and each epoch advances it."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES
from digitlab.models.network_fitting import fit_network
from digitlab.training import deadline, trainer

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:800], LABELS[:800]), (IMAGES[1750:], LABELS[1750:])
RECIPE = replace(  # 4 epochs of 50 steps
    NETWORK_RECIPES["two-block"], layers="d16 relu", augment=False, epochs=4, batch_size=16, schedule="linear", warmup=0
)


@pytest.fixture
def fit(monkeypatch):
    def fit_with_clock(limit, get_step_seconds=lambda step: 1.0, recipe=RECIPE):
        elapsed = [0.0]
        clock = SimpleNamespace(time=lambda: elapsed[0], perf_counter=time.perf_counter)
        monkeypatch.setattr(deadline, "time", clock)
        monkeypatch.setattr(trainer, "time", clock)

        def advance_clock(progress):
            elapsed[0] += 1 if progress.scores else get_step_seconds(progress.step)

        options = trainer.LoopOptions(limit)
        hardware = Hardware("cpu", "fp32", 1)
        return fit_network(recipe, TRAIN, VALIDATION, 10, hardware, 0, advance_clock, loop_options=options), elapsed[0]

    return fit_with_clock


def get_lr_multipliers(result):
    return np.array([point["learning_rate"] for point in result.step_metrics]) / RECIPE.learning_rate


@pytest.mark.parametrize(
    ("limit", "get_step_seconds"),
    [
        (30, lambda step: 1),
        (120, lambda step: 1),
        (190, lambda step: 1),
        (250, lambda step: 1 if step < 100 else 3),
        (150, lambda step: 3 if step < 20 else 1),
    ],
    ids=["in the first epoch", "in a later epoch", "slightly late", "slows down", "speeds up"],
)
def test_a_late_training_anneals_and_ends_at_the_deadline(fit, limit, get_step_seconds):
    result, seconds = fit(limit, get_step_seconds)
    assert result.is_shortened
    assert limit - 5 <= seconds <= limit
    assert result.step_metrics[-1]["step"] == result.step_count < 200
    assert (np.diff(get_lr_multipliers(result)) < 0).all()
    assert get_lr_multipliers(result)[-1] < 0.03


def test_slow_warmup_steps_and_noise_change_nothing_if_the_schedule_fits(fit):
    expected, _ = fit(None)
    actual, seconds = fit(260, lambda step: 4 if step < 5 or 60 < step < 66 or step % 40 == 0 else 1)
    assert (actual.is_shortened, actual.history, seconds) == (False, expected.history, 246)
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)


def test_a_shortened_step_schedule_reaches_its_last_decay(fit):
    result, _ = fit(40, recipe=replace(RECIPE, schedule="step", decay_epochs=1, decay_factor=0.5, min_rate=0))
    assert set(get_lr_multipliers(result)) == {1, 0.5, 0.25, 0.125}


def test_a_deadline_in_the_past_still_gives_a_scored_network(fit):
    result, _ = fit(-10)
    assert (result.step_count, len(result.history), result.is_shortened) == (3, 1, True)
