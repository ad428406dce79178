"""The train step: its updates match reference optimizers, and it can be captured once and replayed."""

import copy
from dataclasses import replace

import pytest
import torch
from sample_data import load_small_digits
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES, apply_overrides
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.training import loss_scaling, trainer
from digitlab.training.cuda_graph import StepSchedule
from digitlab.training.device import resolve_hardware
from digitlab.training.muon import Muon, group_by_size
from digitlab.training.optimizers import build_optimizers
from digitlab.training.train_step import TrainStep

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:640], LABELS[:640]), (IMAGES[1400:], LABELS[1400:])
SHORT_TRAINING = {"epochs": 3, "batch_size": 64, "width": 0.25}
RECIPES = {
    "muon, fade and focus": apply_overrides(NETWORK_RECIPES["default"], SHORT_TRAINING),
    "every augmentation": apply_overrides(NETWORK_RECIPES["worn"], SHORT_TRAINING | {"bend": 0.02}),
    "adam and dropout": apply_overrides(NETWORK_RECIPES["three-block"], SHORT_TRAINING),
    "sgd with plateau schedule": apply_overrides(
        NETWORK_RECIPES["two-block"], SHORT_TRAINING | {"schedule": "plateau", "decay_epochs": 1}
    ),
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def trace_step(step):
    """Simulates CUDA graph replay: Python code runs only in the first step, and non-tensor values are frozen."""

    def iterate_steps():
        traced = make_fx(step)()
        while True:
            yield
            with torch.no_grad():
                traced()

    return iterate_steps().__next__


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_traced_once_matches_the_eager_step_over_a_whole_schedule(name, monkeypatch):
    eager = fit_network(RECIPES[name], TRAIN, VALIDATION, 10, Hardware("cpu", "fp32", 1), seed=0)
    calls, step = [], TrainStep.step
    monkeypatch.setattr(TrainStep, "step", lambda *arguments: calls.append(step(*arguments)))
    monkeypatch.setattr(trainer, "capture_cuda_graph", trace_step)
    replayed = fit_network(RECIPES[name], TRAIN, VALIDATION, 10, Hardware("cpu", "fp32", 1, cuda_graph=True), seed=0)
    assert len(calls) == 1
    assert replayed.step_metrics == eager.step_metrics
    torch.testing.assert_close(replayed.network.state_dict(), eager.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_traced_fp16_step_skips_the_same_overflows_as_the_eager_step(optimizer, monkeypatch):
    recipe = apply_overrides(RECIPES["muon, fade and focus"], {"layers": "d64 bn relu", "optimizer": optimizer})
    monkeypatch.setattr(loss_scaling, "_INITIAL_LOSS_SCALE", 2.0**26)
    monkeypatch.setattr(trainer, "capture_cuda_graph", trace_step)
    results = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        network = build_network(recipe, Shape(1, 8, 8), 10)
        train_step = TrainStep(network, recipe, *TRAIN, Hardware("cpu", "fp16", 1, cuda_graph))
        results.append(trainer.run_epochs(train_step, VALIDATION, lambda progress: None))
        assert 0 < train_step.loss_scaler.skipped_step_count < 4
    assert results[0].step_metrics == results[1].step_metrics
    torch.testing.assert_close(*(result.network.state_dict() for result in results), rtol=0, atol=0)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_cuda_graph_matches_the_training_loss_of_the_eager_step(name, precision):
    eager, replayed = (
        fit_network(RECIPES[name], TRAIN, VALIDATION, 10, resolve_hardware("cuda", precision, 1, cuda_graph), seed=0)
        for cuda_graph in (False, True)
    )
    losses = [[epoch["train_loss"] for epoch in result.history] for result in (replayed, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_cuda_step_never_synchronizes(name, precision):
    network = build_network(RECIPES[name], Shape(1, 8, 8), 10)
    train_step = TrainStep(network, RECIPES[name], *TRAIN, resolve_hardware("cuda", precision, 1))
    schedule = StepSchedule(4, train_step.batch_size, "cuda")
    schedule.start_epoch(train_step.sample_batches(4, full_epoch_steps=4), [1.0] * 4, [1.0] * 4)
    train_step.step(*schedule.get_next_step())
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            train_step.step(*schedule.get_next_step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert train_step.totals.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "create_reference"),
    [
        ({"optimizer": "adam"}, torch.optim.Adam),
        ({"optimizer": "adamw"}, torch.optim.AdamW),
        ({"optimizer": "sgd", "momentum": 0}, torch.optim.SGD),
        ({"optimizer": "sgd"}, lambda weights, **options: torch.optim.SGD(weights, momentum=0.9, **options)),
    ],
)
def test_adam_and_sgd_match_torch_optim(settings, create_reference):
    torch.manual_seed(0)
    recipe = replace(NETWORK_RECIPES["two-block"], learning_rate=0.1, weight_decay=0.1, **settings)
    networks = [network := nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), copy.deepcopy(network)]
    (optimizer,) = build_optimizers(networks[0], None, recipe, torch.float32)
    reference = create_reference(networks[1].parameters(), lr=0.05, weight_decay=0.1)
    for images in torch.randn(4, 2, 3, 5, 5):
        for network in networks:
            network.zero_grad()
            network(images).square().mean().backward()
        optimizer.step(torch.tensor(0.5))
        reference.step()
    torch.testing.assert_close(*(network.state_dict() for network in networks))


def orthogonalize_with_svd(matrix):
    """The result of three Newton-Schulz iterations, computed from the SVD."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-3), (torch.float16, 5e-4)])
def test_a_batched_muon_update_equals_the_update_of_each_layer(dtype, tolerance):
    torch.manual_seed(0)
    initial_weights = [
        torch.randn(16, 4, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(40, 9),
        torch.randn(5, 70),
    ]
    weights = [nn.Parameter(initial.clone()) for initial in initial_weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight) * 1e-3
    changes = [0.05 * orthogonalize_with_svd(weight.grad.flatten(1)).view(weight.shape) for weight in weights]
    Muon(weights, 0.1, 0.7, dtype, keeps_norms=False).step(torch.tensor(0.5))
    for weight, initial, change in zip(weights, initial_weights, changes, strict=True):
        torch.testing.assert_close(
            weight, initial * len(initial) ** 0.5 / initial.norm() - change, rtol=0, atol=tolerance
        )


@pytest.mark.parametrize("lr_multiplier", [1.0, 1e-3])
@pytest.mark.parametrize("gradient_std", [1e-9, 1e-7, 1e-5, 3e-5, 10.0, 1e6])
def test_muon_in_fp16_matches_fp32_at_any_gradient_magnitude(gradient_std, lr_multiplier):
    torch.manual_seed(0)
    initial, gradient = nn.functional.normalize(torch.randn(32, 200)), torch.randn(32, 200) * gradient_std
    changes = []
    for dtype in (torch.float32, torch.float16):
        weight = nn.Parameter(initial.clone())
        weight.grad = gradient.clone()
        Muon([weight], 0.1, 0.7, dtype, keeps_norms=True).step(torch.tensor(lr_multiplier))
        changes.append(weight.detach() - initial)
    assert (changes[1] - changes[0]).norm() < 0.005 * changes[0].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_muon_groups_layers_by_size_and_does_not_change_a_layer_without_a_gradient(dtype):
    weights = [nn.Parameter(torch.ones(size, 300)) for size in (16, 256, 64, 256)]
    assert [[len(weight) for weight in batch] for batch in group_by_size(weights)] == [[256, 256], [64, 16]]
    Muon(weights, 0.1, 0.7, dtype, keeps_norms=True).step(torch.tensor(1.0))
    assert all((weight == 1).all() for weight in weights)
