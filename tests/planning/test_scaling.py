"""A compute budget determines a recipe of that cost, for every image kind, input size and dataset size."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits

from digitlab.config.hardware import Hardware
from digitlab.config.image_profile import KINDS, ImageProfile
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import CNN_RECIPES, adjust_recipes, format_recipe_yaml, parse_recipe_yaml
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.planning.cost import count_forward_flops, count_training_flops, count_training_images
from digitlab.planning.scaling import choose_member_count, get_flops_range, scale_recipe

MNIST = ImageProfile(), Shape(1, 28, 28), 54_000, 10
FASHION = ImageProfile("objects", is_flip_sensitive=False), *MNIST[1:]
CIFAR = ImageProfile("photographs", "none", False, 32), Shape(3, 32, 32), 45_000, 10


def build_profile(kind, shape):
    ground = "none" if kind == "photographs" else "black"
    return ImageProfile(kind, ground, kind in ("marks", "scans"), math.sqrt(shape.height * shape.width))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "row_count", "class_count"),
    [
        (Shape(1, 28, 28), 54_000, 10),
        (Shape(1, 4, 4), 3, 2),
        (Shape(1, 16, 90), 100, 5),
        (Shape(3, 224, 224), 2500, 102),
        (Shape(3, 64, 64), 5_000_000, 1000),
    ],
    ids=str,
)
def test_cost_follows_the_budget_and_the_network_never_shrinks(kind, shape, row_count, class_count):
    dataset = build_profile(kind, shape), shape, row_count, class_count
    budgets = np.geomspace(*get_flops_range(*dataset), 12)
    recipes = [scale_recipe(*dataset, budget, is_gpu=shape.channels == 3) for budget in budgets]
    ratios = [count_training_flops(recipe, *dataset[1:]) for recipe in recipes] / budgets
    assert 0.92 <= ratios.min() <= ratios.max() <= 1
    forward_flops = [count_forward_flops(recipe, shape, class_count) for recipe in recipes]
    assert forward_flops == sorted(forward_flops)
    assert all(2 <= recipe.batch_size <= row_count and recipe.epochs <= 200 for recipe in recipes)


def test_cost_is_monotonic_across_changes_of_architecture_and_batch_size():
    budgets = np.geomspace(7.2e10, 2e12, 120)
    costs = [count_training_flops(scale_recipe(*CIFAR, budget), *CIFAR[1:]) for budget in budgets]
    assert costs == sorted(costs)


def test_a_budget_below_the_minimum_gives_at_least_one_step():
    recipe = scale_recipe(*MNIST, 0)
    assert count_training_images(recipe, MNIST[2]) == recipe.batch_size


@pytest.mark.parametrize(
    ("dataset", "name"), [(MNIST, "sprint"), (MNIST, "default"), (FASHION, "solid"), (CIFAR, "photo")]
)
def test_a_tuned_recipes_cost_buys_a_network_of_its_size(dataset, name):
    tuned = adjust_recipes(CNN_RECIPES, dataset[0])[name]
    scaled = scale_recipe(*dataset, count_training_flops(tuned, *dataset[1:]))
    assert count_forward_flops(scaled, dataset[1], 10) == count_forward_flops(tuned, dataset[1], 10)


def test_airbench96s_budget_buys_its_architecture_and_augmentation():
    recipe = scale_recipe(*CIFAR, 3.1e15, is_gpu=True)
    network = build_network(recipe, CIFAR[1], 10)
    widths = [module.out_channels for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
    assert widths == [24, *[128] * 3, *[384] * 3, *[512] * 3]
    assert (network[0].stride, recipe.batch_size, recipe.shift * 32, recipe.cutout * 32) == ((1, 1), 1024, 4, 12)


def test_fewer_rows_get_stronger_augmentation_at_the_same_budget():
    large, small = (scale_recipe(*CIFAR[:2], row_count, 10, 5e12) for row_count in (45_000, 500))
    assert small.shift > large.shift
    assert small.cutout > large.cutout == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_follows_the_profile_and_survives_yaml(kind):
    profile = ImageProfile(kind, "light", is_flip_sensitive=True, side_length=200)
    recipe = scale_recipe(profile, Shape(1, 200, 200), 5000, 10, 1e15)
    assert (recipe.ground, recipe.flip) == ("light", False)
    assert "s2" in recipe.layers
    assert scale_recipe(replace(profile, is_flip_sensitive=False), Shape(1, 200, 200), 5000, 10, 1e15).flip
    assert parse_recipe_yaml(NetworkRecipe, format_recipe_yaml(recipe)) == recipe


@pytest.mark.parametrize("kind", ["marks", "scans"])
def test_members_differ_at_equal_cost(kind):
    dataset = ImageProfile(kind), *MNIST[1:]
    members = [scale_recipe(*dataset, 2e13, member_index) for member_index in range(3)]
    assert len({member.layers for member in members}) == 3
    assert [count_training_flops(member, *dataset[1:]) for member in members] == pytest.approx([2e13] * 3, rel=0.08)


@pytest.mark.parametrize("dataset", [MNIST, CIFAR], ids=["marks", "photographs"])
@pytest.mark.parametrize("parallel_count", [1, 2, 6, 64])
def test_the_member_count_grows_with_the_budget_and_fills_the_workers(dataset, parallel_count):
    min_flops, max_flops = get_flops_range(*dataset)
    budgets = np.geomspace(min_flops, 20 * max_flops, 30)
    counts = [choose_member_count(*dataset, budget, parallel_count) for budget in budgets]
    assert counts == sorted(counts)
    assert counts[0] == 1 < counts[-1]
    assert all(parallel_count % count == 0 or count % parallel_count == 0 for count in counts)
    assert (budgets / counts >= min_flops).all()


def test_photographs_get_one_network_on_two_cores_and_several_on_many():
    assert [choose_member_count(*CIFAR, 2e14, core_count) for core_count in (2, 16)] == [1, 4]


def test_beyond_eight_members_on_two_cores_the_budget_goes_to_larger_ones():
    assert [choose_member_count(*MNIST, budget, 2) for budget in (6e14, 6e15)] == [8, 8]


def test_only_the_later_members_for_flip_sensitive_objects_try_flips():
    def list_flips(kind):
        return [scale_recipe(ImageProfile(kind), *MNIST[1:], 5e13, index).flip for index in range(4)]

    assert list_flips("objects") == [False, False, True, True]
    assert not any(flip for kind in ("marks", "scans", "photographs") for flip in list_flips(kind))


def test_handwriting_gets_more_members_than_photographs():
    assert choose_member_count(*MNIST, 2e14, 2) >= 4 * choose_member_count(*CIFAR, 2e14, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_the_minimum_budget_trains_a_usable_model(kind):
    images, labels = load_small_digits()
    dataset = replace(build_profile(kind, Shape(1, 8, 8)), is_flip_sensitive=True), Shape(1, 8, 8), 1400, 10
    recipe = scale_recipe(*dataset, get_flops_range(*dataset)[0])
    train, validation = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])
    result = fit_network(recipe, train, validation, 10, Hardware("cpu", "fp32", 1), seed=0)
    assert result.history[-1]["val_accuracy"] > 0.8
