"""The cost model agrees with PyTorch's FLOP counter and with the trainer."""

from dataclasses import replace

import pytest
import torch
from sample_data import load_small_digits
from torch.utils.flop_counter import FlopCounterMode

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.planning.cost import count_forward_flops, count_training_images

RECIPES = {name: NETWORK_RECIPES[name] for name in ("sprint", "worn", "broad", "deep-photo", "deep-5x5", "funnel")}
RECIPES["stride-1 whitening"] = replace(RECIPES["worn"], layers="whites1 gelu c24s2 bn gelu res3g c40u pool d32 gelu")


@pytest.mark.parametrize("shape", [Shape(1, 1, 9), Shape(1, 4, 4), Shape(1, 28, 28), Shape(3, 45, 32)], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_forward_flops_match_pytorchs_counter(name, shape):
    recipe = replace(RECIPES[name], width=0.3)
    with FlopCounterMode(display=False) as counter:
        build_network(recipe, shape, 7).eval()(torch.zeros(1, *shape))
    assert count_forward_flops(recipe, shape, 7) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (500, {"epochs": 0.4, "min_steps": 0}),
        (500, {"epochs": 2.5, "min_steps": 0, "focus": 0.6}),
        (40, {"epochs": 2, "min_steps": 11}),
    ],
)
def test_the_image_count_matches_the_trainer(row_count, settings):
    images, labels = load_small_digits()
    recipe = replace(NETWORK_RECIPES["sprint"], width=0.25, batch_size=64, **settings)
    train, validation = (images[:row_count], labels[:row_count]), (images[-10:], labels[-10:])
    result = fit_network(recipe, train, validation, 10, Hardware("cpu", "fp32", 1), seed=0)
    assert count_training_images(recipe, row_count) == result.images_seen
