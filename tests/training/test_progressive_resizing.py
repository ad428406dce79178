"""Progressive resizing: the first steps train on smaller images, and all else sees the full size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_resume import assert_resumes_exactly, fit
from test_train_step import TRAIN, VALIDATION, trace_step
from torch.utils.flop_counter import FlopCounterMode

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES, apply_overrides
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.planning.architecture import choose_low_resolution_shape
from digitlab.planning.cost import count_image_flops
from digitlab.training import trainer
from digitlab.training.device import resolve_hardware
from digitlab.training.train_step import TrainStep

RECIPE = apply_overrides(
    NETWORK_RECIPES["photo"], {"layers": "c8 pool bn relu gmean", "epochs": 3, "batch_size": 64, "low_resolution": 0.5}
)
CPU = Hardware("cpu", "fp32", 1)


def test_only_the_first_training_steps_get_small_images():
    sides = {"training": [], "inference": []}

    class RecordingStep(TrainStep):
        def forward(self, images):
            sides["training" if torch.is_grad_enabled() else "inference"].append(images.shape[2])
            return super().forward(images)

    fit_network(RECIPE, TRAIN, VALIDATION, 10, CPU, seed=0, create_step=RecordingStep)
    assert sides["training"] == [6] * 15 + [8] * 15
    assert set(sides["inference"]) == {8}


@pytest.mark.parametrize(
    ("layers", "shape", "expected"),
    [
        ("c8 pool gmean", Shape(3, 32, 32), Shape(3, 24, 24)),
        ("c8 pool gmax", Shape(1, 16, 90), Shape(1, 12, 68)),
        ("pool pool pool c8u gmean", Shape(1, 28, 28), Shape(1, 24, 24)),
        ("c8s2 gmean", Shape(1, 16, 16), Shape(1, 16, 16)),
        ("c8 pool d16", Shape(1, 28, 28), Shape(1, 28, 28)),
        ("c8 pool gmean", Shape(1, 1, 1), Shape(1, 1, 1)),
    ],
    ids=str,
)
def test_the_low_resolution_is_one_that_the_network_accepts(layers, shape, expected):
    assert choose_low_resolution_shape(replace(RECIPE, layers=layers), shape) == expected


@pytest.mark.parametrize("name", ["photo", "worn", "chipped", "default", "mlp"])
def test_a_network_runs_at_the_low_resolution_of_any_input(name):
    recipe = replace(NETWORK_RECIPES[name], width=0.1, low_resolution=0.5)
    for height, width in np.random.default_rng(0).integers(1, 40, (20, 2)).tolist():
        shape = Shape(3, height, width)
        images = torch.zeros(2, *choose_low_resolution_shape(recipe, shape))
        assert build_network(recipe, shape, 7)(images).shape == (2, 7)


def test_the_cost_is_the_mean_of_both_resolutions():
    network = build_network(RECIPE, Shape(3, 32, 32), 10).eval()
    with FlopCounterMode(display=False) as counter:
        for side in (24, 32):
            network(torch.zeros(1, 3, side, side))
    assert count_image_flops(RECIPE, Shape(3, 32, 32), 10) == pytest.approx(3 * counter.get_total_flops() / 2)


def test_a_network_without_global_pooling_reports_the_setting_as_unused():
    assert "gmean" in replace(RECIPE, layers="c8 pool d16").find_unused_settings()["low_resolution"]


def test_training_resumes_exactly_on_either_side_of_the_change():
    assert_resumes_exactly(lambda *arguments: fit(*arguments, recipe=RECIPE), steps=(1, 7, 8, 9))


def test_a_traced_step_is_traced_again_for_the_full_resolution(monkeypatch):
    eager = fit_network(RECIPE, TRAIN, VALIDATION, 10, CPU, seed=0)
    monkeypatch.setattr(trainer, "capture_cuda_graph", trace_step)
    replayed = fit_network(RECIPE, TRAIN, VALIDATION, 10, replace(CPU, cuda_graph=True), seed=0)
    torch.testing.assert_close(replayed.network.state_dict(), eager.network.state_dict(), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_graphs_match_the_training_loss_of_the_eager_step():
    eager, replayed = (
        fit_network(RECIPE, TRAIN, VALIDATION, 10, resolve_hardware("cuda", "auto", 1, cuda_graph), seed=0)
        for cuda_graph in (False, True)
    )
    assert replayed.history[-1]["train_loss"] == pytest.approx(eager.history[-1]["train_loss"], rel=0.1)
