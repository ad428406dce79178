"""Semi-supervised training and distillation on the training loop."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sample_data import load_small_digits
from test_resume import assert_resumes_exactly, fit
from test_self_training import CNN, CPU, needs_cuda

from digitlab.models.checkpoint import initialize_network
from digitlab.models.network_fitting import fit_network
from digitlab.training import semi_supervised
from digitlab.training.device import resolve_hardware
from digitlab.training.distillation import DistillationStep
from digitlab.training.pseudo_label_selection import mark_confident_rows
from digitlab.training.semi_supervised import SemiSupervisedStep

IMAGES, LABELS = load_small_digits()
ORDER = np.random.default_rng(0).permutation(len(LABELS))
LABELED, POOL, VALIDATION = np.arange(20), ORDER[ORDER >= 20][:1200], ORDER[ORDER >= 20][1200:]
RECIPE = replace(CNN, epochs=1, min_steps=120, augment=True, augment_strength=0.5, settle_steps=8)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def measure_accuracy(hardware=CPU, labels=LABELS[LABELED], **arguments):
    train, validation = (IMAGES[LABELED], labels), (IMAGES[VALIDATION], LABELS[VALIDATION])
    return fit_network(RECIPE, train, validation, 10, hardware, 0, **arguments).history[-1]["val_accuracy"]


def measure_semi_supervised_accuracy(unlabeled, hardware=CPU):
    return measure_accuracy(hardware, create_step=partial(SemiSupervisedStep, unlabeled=unlabeled))


@pytest.mark.parametrize("device", DEVICES)
def test_unlabeled_images_raise_the_accuracy(device):
    hardware = resolve_hardware(device, "auto", 1, cuda_graph=True)
    assert measure_semi_supervised_accuracy(IMAGES[POOL], hardware) > measure_accuracy(hardware) + 0.05


@pytest.mark.parametrize(
    "unlabeled",
    [
        IMAGES[POOL][LABELS[POOL] < 3],
        np.random.default_rng(0).integers(0, 256, (400, 8, 8), np.uint8),
        IMAGES[POOL[:1]],
    ],
    ids=["three classes", "noise", "one image"],
)
def test_unsuitable_unlabeled_images_do_no_harm(unlabeled):
    assert measure_semi_supervised_accuracy(unlabeled) > measure_accuracy() - 0.03


@pytest.mark.parametrize("balance", [False, True])
def test_relabeling_preserves_class_weights_and_subsamples_a_large_pool(balance, monkeypatch):
    monkeypatch.setattr(semi_supervised, "MAX_IMAGES", 300)
    images, labels = IMAGES[:25], LABELS[:25]
    network = initialize_network(RECIPE, images, 10, None)
    step = SemiSupervisedStep(network, RECIPE, images, labels, CPU, balance, unlabeled=IMAGES[POOL])
    step.network.load_state_dict(
        fit_network(RECIPE, (images, labels), (images, labels), 10, CPU, 0).network.state_dict()
    )
    step.relabel(0.5)
    assert 0 < step.row_weights[25:].count_nonzero() <= 300
    totals, expected = np.bincount(step.labels, step.row_weights), np.bincount(labels) ** (0.5 if balance else 1)
    np.testing.assert_allclose(totals / totals.sum(), expected / expected.sum(), rtol=1e-4)
    np.testing.assert_array_equal(step.labels[:25], labels)


def test_pseudo_labels_are_selected_by_margin_per_class():
    first_class = torch.tensor([0.9, 0.45, 0.99, 0.3, 0.8, 0.95, 0.1, 0.48])
    probabilities = torch.stack([first_class, 1 - first_class], 1)
    is_selected = mark_confident_rows(probabilities, 0.5, torch.tensor([5, 5]))
    assert is_selected.tolist() == [False, False, True, True, False, True, True, False]


def test_semi_supervised_training_resumes_before_at_and_after_a_relabeling():
    create_step = partial(SemiSupervisedStep, unlabeled=IMAGES[400:600])
    assert_resumes_exactly(lambda checkpoint, on_step: fit(checkpoint, on_step, create_step=create_step), (5, 6, 7))


@pytest.mark.parametrize("device", DEVICES)
def test_a_student_follows_its_teacher_where_the_labels_are_noisy(device):
    hardware = resolve_hardware(device, "auto", 1, cuda_graph=True)
    labels = np.where(LABELED < 8, (LABELS[LABELED] + 1) % 10, LABELS[LABELED])
    create_step = partial(DistillationStep, teacher_probabilities=np.eye(10)[LABELS[LABELED]])
    assert measure_accuracy(hardware, labels, create_step=create_step) > measure_accuracy(hardware, labels) + 0.1
