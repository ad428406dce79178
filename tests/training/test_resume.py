"""A training that resumes from a checkpoint equals the uninterrupted one."""

import time
from dataclasses import replace

import pytest
import torch
from sample_data import load_small_digits
from test_train_step import trace_step
from torch import nn

from digitlab.adaptation.self_training import Teacher, adapt_network, compute_pseudo_labels
from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES, apply_overrides
from digitlab.models.network_fitting import fit_network
from digitlab.training import loss_scaling, trainer
from digitlab.training.trainer import LoopOptions

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:320], LABELS[:320]), (IMAGES[1700:], LABELS[1700:])
MISLABELED = IMAGES[1600:1700], LABELS[1500:1600]
SHORT_TRAINING = {"epochs": 3, "batch_size": 64, "width": 0.25}
RECIPE = apply_overrides(NETWORK_RECIPES["default"], SHORT_TRAINING)
EARLY_STOPPING_RECIPE = replace(
    NETWORK_RECIPES["one-block"], layers="d32 relu drop", epochs=20, batch_size=64, patience=3, decay_epochs=1
)
CPU = Hardware("cpu", "fp32", 1)


class MemoryCheckpoint:
    """Is due after every step, and keeps every version."""

    def __init__(self, content=None):
        self.content, self.versions, self.resumed_steps = content, [], []
        self.save = self.versions.append

    def is_due(self):
        return self.content is None

    def load(self):
        return self.content

    def report_resume(self, step, step_count):
        self.resumed_steps.append(step)


class CachingNetwork(nn.Module):
    """Has an expanded buffer, and a buffer that the first training step allocates."""

    def __init__(self, *_):
        super().__init__()
        self.linear = nn.Linear(64, 10)
        self.register_buffer("scale", torch.ones(1).expand(10))
        self.register_buffer("offset", None, persistent=False)

    def forward(self, images):
        if self.training and self.offset is None:
            self.offset = images.mean(0)
        return self.linear((images if self.offset is None else images - self.offset).flatten(1)) * self.scale


def fit(checkpoint, on_step=lambda progress: None, recipe=RECIPE, hardware=CPU, deadline=None, **arguments):
    options = LoopOptions(
        deadline, checkpoint, lambda probabilities: {"confidence": probabilities.max(1).mean().item()}
    )
    return fit_network(recipe, TRAIN, VALIDATION, 10, hardware, 0, on_step, loop_options=options, **arguments)


def assert_same_result(actual, expected):
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
    assert replace(actual, network=None, seconds=0) == replace(expected, network=None, seconds=0)


def assert_resumes_exactly(train, steps=(1, 5, 7, -1)):
    """Step 5 ends an epoch of `RECIPE`."""
    expected = train(checkpoint := MemoryCheckpoint(), lambda progress: None)
    for step in (step if step > 0 else expected.step_count for step in steps):
        resumed, reports = MemoryCheckpoint(checkpoint.versions[step - 1]), []
        assert_same_result(train(resumed, reports.append), expected)
        assert resumed.resumed_steps == [step]
        assert [report.scores for report in reports if report.scores] == expected.history
        assert sum(not report.scores for report in reports) == expected.step_count - step
    return expected


def test_saving_checkpoints_changes_no_result():
    assert_same_result(fit(MemoryCheckpoint()), fit(None))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"recipe": apply_overrides(NETWORK_RECIPES["two-block"], SHORT_TRAINING), "balance": True},
        {"recipe": replace(RECIPE, made_by="custom"), "builder": CachingNetwork},
    ],
    ids=["muon and focus", "sgd and balance", "custom buffers"],
)
def test_resuming_at_any_step_gives_the_same_weights_and_curves(arguments):
    assert_resumes_exactly(lambda checkpoint, on_step: fit(checkpoint, on_step, **arguments))


def test_resuming_keeps_the_best_epoch_and_the_plateau_count():
    result = assert_resumes_exactly(
        lambda checkpoint, on_step: fit(checkpoint, on_step, EARLY_STOPPING_RECIPE, early_stopping=MISLABELED), (13, -1)
    )
    assert result.kept_epoch + 3 == len(result.history) < 20


def test_resuming_keeps_the_fp16_loss_scale_and_works_with_a_replayed_step(monkeypatch):
    monkeypatch.setattr(loss_scaling, "_INITIAL_LOSS_SCALE", 2.0**26)
    monkeypatch.setattr(trainer, "capture_cuda_graph", trace_step)
    recipe = replace(RECIPE, layers="d64 bn relu", augment=False)

    def train(checkpoint, on_step):
        return fit(checkpoint, on_step, recipe, Hardware("cpu", "fp16", 1, cuda_graph=checkpoint.content is not None))

    assert_resumes_exactly(train, steps=[4])


def test_self_training_resumes_with_its_pseudo_labels():
    recipe = replace(RECIPE, layers="d32 bn relu")
    network, images = fit(None, recipe=recipe).network, IMAGES[400:600]
    pseudo_labels = compute_pseudo_labels([Teacher(network, recipe)], images, True, None, CPU, 0)
    arguments = network, recipe, TRAIN, VALIDATION, images, pseudo_labels, CPU, 0
    assert_resumes_exactly(
        lambda checkpoint, on_step: adapt_network(*arguments, on_step, loop_options=LoopOptions(None, checkpoint)), [28]
    )


def test_a_checkpoint_of_another_architecture_is_ignored():
    fit(checkpoint := MemoryCheckpoint(), recipe=replace(RECIPE, width=0.5))
    assert_same_result(fit(MemoryCheckpoint(checkpoint.versions[3])), fit(None))


def test_a_shortened_schedule_resumes_only_under_a_deadline():
    checkpoint = MemoryCheckpoint()
    assert fit(checkpoint, deadline=0).is_shortened
    assert_same_result(fit(MemoryCheckpoint(checkpoint.versions[-1])), fit(None))
    assert fit(MemoryCheckpoint(checkpoint.versions[-1]), deadline=time.time() + 3600).is_shortened
