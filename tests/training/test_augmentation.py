"""Cutout and color jitter."""

from dataclasses import replace

import pytest
import torch

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.training.augmentation import Augmentation

IDENTITY = NetworkRecipe(augment=True, rotate=0, shift=0, zoom=0)


def augment_images(images, scale=1.0, **settings):
    torch.manual_seed(0)
    return Augmentation(replace(IDENTITY, **settings), Shape(*images.shape[1:]), images.device)(images, scale)


def test_cutout_erases_one_rectangle_per_image_with_the_given_side_fraction():
    is_erased = augment_images(torch.ones(500, 1, 16, 32), cutout=0.25)[:, 0] == 0
    heights, widths = is_erased.any(2).sum(1), is_erased.any(1).sum(1)
    assert torch.equal(is_erased.sum((1, 2)), heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (2, 4, 4, 8)
    assert is_erased.any(0).all()


def test_cutout_fills_a_photograph_with_its_mean_color():
    images = torch.rand(20, 3, 16, 16)
    augmented = augment_images(images, cutout=0.5, ground="none")
    is_erased = augmented != images
    assert is_erased.flatten(1).any(1).all()
    torch.testing.assert_close(augmented[is_erased], images.mean((2, 3), keepdim=True).expand_as(images)[is_erased])


@pytest.mark.parametrize(("ground", "level"), [("black", 0.0), ("dark", 0.2), ("light", 0.9)])
def test_cutout_and_jitter_preserve_a_uniform_background(ground, level):
    images = torch.full((50, 1, 16, 16), level)
    images[:, :, 4:12, 4:12] = 0.5
    augmented = augment_images(images, cutout=0.4, jitter=0.3, ground=ground)
    torch.testing.assert_close(augmented[images == level], images[images == level])
    assert len(augmented.flatten(1).unique(dim=0)) == 50


def test_jitter_scales_brightness_and_contrast_independently_within_its_limit():
    images = torch.tensor([0.3, 0.5]).repeat(1000, 3, 4, 2)
    augmented = augment_images(images, jitter=0.2, ground="none").flatten(1)
    log_factors = torch.stack([augmented.mean(1) / 0.4, (augmented.amax(1) - augmented.amin(1)) / 0.2]).log()
    assert log_factors.amax(1).tolist() == pytest.approx([0.2, 0.2], abs=0.005)
    assert log_factors.amin(1).tolist() == pytest.approx([-0.2, -0.2], abs=0.005)
    assert log_factors.corrcoef()[0, 1].abs() < 0.1


def test_annealing_removes_jitter_so_that_brightness_can_still_define_a_class():
    images = torch.rand(8, 3, 8, 8)
    torch.testing.assert_close(augment_images(images, scale=0.0, jitter=0.5, ground="none"), images)


@pytest.mark.parametrize("ground", ["black", "light", "none"])
def test_cutout_and_jitter_are_off_at_zero_strength(ground):
    images = torch.rand(8, 3, 8, 8)
    augmented = augment_images(images, cutout=0.5, jitter=0.5, augment_strength=0, ground=ground)
    torch.testing.assert_close(augmented, images)


@pytest.mark.parametrize("ground", ["black", "light", "none"])
def test_cutout_and_jitter_use_no_cpu_tensor_and_never_synchronize(ground):
    """Meta tensors have no values, so a CPU tensor or a read of a value raises."""
    images, scale = torch.empty(8, 3, 8, 12, device="meta"), torch.ones((), device="meta")
    augmented = augment_images(images, scale, cutout=0.5, jitter=0.5, ground=ground)
    assert (augmented.is_meta, augmented.shape) == (True, images.shape)
