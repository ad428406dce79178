"""fp16 trains as fp32 does, skips a step that overflows, and still reports divergence."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from digitlab.adaptation.self_training import Teacher, adapt_network, compute_pseudo_labels
from digitlab.config.recipes import NETWORK_RECIPES, apply_overrides
from digitlab.errors import TrainingError
from digitlab.models.network_fitting import fit_network
from digitlab.training.cuda_graph import capture_cuda_graph
from digitlab.training.device import resolve_hardware, use_fast_kernels
from digitlab.training.loss_scaling import LossScaler
from digitlab.training.train_step import TrainStep

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:640], LABELS[:640]), (IMAGES[1400:], LABELS[1400:])
# Dense layers only, because fp16 convolutions are emulated on most CPUs.
RECIPE = apply_overrides(
    NETWORK_RECIPES["mlp"], {"epochs": 4, "batch_size": 32, "augment": False, "label_smoothing": 0}
)
OPTIMIZERS = ["muon", "adam", "adamw", "sgd"]
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


class ScaledNetwork(nn.Module):
    """An MLP with settable factors on its input and its hidden gradients."""

    def __init__(self, class_count=10, gradient_factor=1.0, zero_head=False, input_factor=1.0):
        super().__init__()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(64, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU())
        self.head = nn.Linear(32, class_count)
        self.input_factor = nn.Parameter(torch.tensor(input_factor), requires_grad=False)
        self.gradient_factor = nn.Parameter(torch.tensor(gradient_factor), requires_grad=False)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, images):
        features = self.hidden(images * self.input_factor).float()
        features = features.detach() + (features - features.detach()) * self.gradient_factor
        return self.head(features).float()


def get_hardware(device, precision="fp16"):
    return resolve_hardware(device, precision, 1, cuda_graph=True)


def copy_state(train_step):
    optimizer_state = [
        getattr(optimizer, "_states", None) or optimizer._velocities for optimizer in train_step.optimizers
    ]
    tensors = tree_leaves([dict(train_step.network.state_dict()), optimizer_state, train_step.uncertainty])
    return [tensor.detach().clone() for tensor in tensors]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "options",
    [{"class_count": 2}, {"zero_head": True}, {"gradient_factor": 1e-5}, {"gradient_factor": 1e3}],
    ids=["two classes", "zero head", "tiny gradients", "huge gradients"],
)
def test_fp16_reaches_the_loss_of_fp32(device, optimizer, options):
    class_count = options.get("class_count", 10)
    train, validation = (
        (images[labels < class_count], labels[labels < class_count]) for images, labels in (TRAIN, VALIDATION)
    )
    recipe = replace(RECIPE, optimizer=optimizer)
    expected, actual = (
        fit_network(
            recipe,
            train,
            validation,
            class_count,
            get_hardware(device, precision),
            0,
            builder=lambda *_: ScaledNetwork(**options),
        ).history[-1]
        for precision in ("fp32", "fp16")
    )
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=0.1, abs=0.01)
    assert actual["val_accuracy"] > expected["val_accuracy"] - 0.04


def test_gradients_match_fp32_while_the_loss_varies_by_orders_of_magnitude_between_batches(device):
    torch.manual_seed(0)
    network = ScaledNetwork().to(device)
    images = torch.from_numpy(IMAGES[:32]).to(device) / 255
    scaler = LossScaler(32, torch.device(device))
    for loss_weight in (1, 1e-9, 1e-9, 1, 1e6, 1e-12, 1):
        gradients = []
        for precision in ("fp32", "fp16"):
            network.zero_grad()
            with use_fast_kernels(get_hardware(device, precision)):
                logits = network(images)
            loss = loss_weight * functional.cross_entropy(logits, torch.from_numpy(LABELS[:32]).to(device))
            if precision == "fp32":
                loss.backward()
            else:
                assert not scaler.compute_gradients(loss, logits, network)
            gradients.append(network.hidden[1].weight.grad / loss_weight)
        assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("factor_name", ["input_factor", "gradient_factor"], ids=["forward", "backward"])
def test_an_overflowing_step_changes_no_state_and_the_next_step_trains(device, optimizer, factor_name):
    torch.manual_seed(0)
    network = ScaledNetwork()
    train_step = TrainStep(
        network, replace(RECIPE, optimizer=optimizer, weight_decay=0.1), *TRAIN, get_hardware(device)
    )
    arguments = torch.arange(32, device=device), *torch.ones(2, device=device)

    def run_eager_step():
        train_step.step(*arguments)

    run_step = capture_cuda_graph(run_eager_step) if device == "cuda" else run_eager_step
    for _ in range(5):
        run_step()
    expected = copy_state(train_step)
    getattr(network, factor_name).fill_(1e12)
    run_step()
    getattr(network, factor_name).fill_(1)
    torch.testing.assert_close(copy_state(train_step), expected, rtol=0, atol=0)
    assert train_step.totals.isfinite().all()
    previous_weight = network.hidden[1].weight.detach().clone()
    run_step()
    assert not torch.equal(network.hidden[1].weight, previous_weight)
    assert all(tensor.isfinite().all() for tensor in copy_state(train_step))
    assert train_step.loss_scaler.skipped_step_count == 1


def test_the_scale_recovers_from_persistent_overflow_and_then_from_underflow(device):
    torch.manual_seed(0)
    network = ScaledNetwork(gradient_factor=1e6)
    train_step = TrainStep(network, replace(RECIPE, optimizer="adam"), *TRAIN, get_hardware(device))
    for rows in train_step.sample_batches(20, full_epoch_steps=20):
        train_step.step(rows, *torch.ones(2, device=device))
    skipped_step_count = train_step.loss_scaler.skipped_step_count.item()
    assert 2 <= skipped_step_count <= 4
    assert not train_step.loss_scaler.has_diverged(20, is_finished=True)
    network.gradient_factor.fill_(1)
    for rows in train_step.sample_batches(300, full_epoch_steps=300):
        train_step.step(rows, *torch.ones(2, device=device))
    assert train_step.loss_scaler._logit_gradient > 1
    assert train_step.loss_scaler.skipped_step_count == skipped_step_count


def test_batch_norm_recalibration_skips_a_batch_that_overflows(device):
    train_step = TrainStep(ScaledNetwork(input_factor=1e12), RECIPE, *TRAIN, get_hardware(device))
    expected = copy_state(train_step)
    train_step.recalibrate_batch_norm()
    torch.testing.assert_close(copy_state(train_step), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "options", "epoch"),
    [
        ({"optimizer": "sgd", "learning_rate": 1e30}, {}, 1),
        ({}, {"gradient_factor": 1e30}, 1),
        ({}, {"input_factor": 1e12}, 1),
        ({"epochs": 2, "batch_size": 320}, {"gradient_factor": 1e30}, 2),
    ],
    ids=["learning rate", "backward overflow", "forward overflow", "every step of a short run"],
)
def test_divergence_is_an_error(device, settings, options, epoch):
    recipe = replace(RECIPE, **settings)
    with pytest.raises(TrainingError, match=f"NaN or infinite in epoch {epoch}"):
        fit_network(recipe, TRAIN, VALIDATION, 10, get_hardware(device), 0, builder=lambda *_: ScaledNetwork(**options))


class OutlierNetwork(ScaledNetwork):
    """Overflows in fp16 on any image whose top left pixel is set. No sample digit has that pixel set."""

    def forward(self, images):
        return super().forward(images * (1 + 1e6 * (images[:, :, :1, :1] > 0.99)))


def test_one_overflowing_image_in_each_split_stops_neither_training_nor_adaptation(device):
    images = IMAGES.copy()
    images[[0, 700, 1400], 0, 0] = 255
    train, validation = (images[:640], TRAIN[1]), (images[1400:], VALIDATION[1])
    recipe, hardware = replace(RECIPE, augment=False, focus=0, settle_steps=16), get_hardware(device)
    result = fit_network(recipe, train, validation, 10, hardware, 0, builder=lambda *_: OutlierNetwork())
    assert all(math.isfinite(point["train_loss"]) for point in result.step_metrics)
    assert result.history[-1]["val_accuracy"] > 0.8
    pseudo_labels = compute_pseudo_labels(
        [Teacher(result.network, recipe)], images[700:1000], True, np.full(10, 0.1), hardware, 0
    )
    adapted = adapt_network(
        result.network, recipe, train, validation, images[700:1000], pseudo_labels, hardware, 0, passes=2
    )
    assert adapted.history[-1]["val_accuracy"] > 0.8


def test_adaptation_to_two_classes_is_as_accurate_as_in_fp32(device):
    images, labels = IMAGES[LABELS < 2], LABELS[LABELS < 2]
    train, validation = (images[:200], labels[:200]), (images[200:], labels[200:])
    network = fit_network(
        RECIPE, train, validation, 2, get_hardware(device, "fp32"), 0, builder=lambda *_: ScaledNetwork(2)
    ).network
    accuracies = []
    for hardware in (get_hardware(device, "fp32"), get_hardware(device)):
        pseudo_labels = compute_pseudo_labels([Teacher(network, RECIPE)], validation[0], True, None, hardware, 0)
        adapted = adapt_network(network, RECIPE, train, validation, validation[0], pseudo_labels, hardware, 0)
        accuracies.append(adapted.history[-1]["val_accuracy"])
    assert accuracies[1] > accuracies[0] - 0.02 > 0.9
