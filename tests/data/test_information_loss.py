"""Rule 17: grayscale conversion and downscaling are automatic only if no class depends on what they discard."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sample_data import load_small_digits
from synthetic_images import sample_patches

from digitlab.data.image_ops import resize_image
from digitlab.data.information_loss import needs_color, needs_resolution, sample_by_class


def test_a_sample_has_every_class_and_spans_each_one():
    labels = np.repeat([7, 2, 5], [1000, 3, 40])
    indices = sample_by_class(labels, 4)
    assert indices.tolist() == [0, 250, 500, 750, 1000, 1001, 1002, 1003, 1013, 1023, 1033]


def build_digits_with_red_rows(red_indices):
    images, labels = load_small_digits()
    images = np.repeat(images[..., None], 3, 3)
    images[red_indices, ..., 1:] = 0
    return images, labels.copy()


@pytest.mark.parametrize(("class_count", "red_count"), [(14, 14), (2, 2), (30, 10)])
def test_a_rare_class_in_red_needs_color(class_count, red_count):
    images, labels = build_digits_with_red_rows([3, 500, *range(-red_count, 0)])
    labels[-class_count:] = 10
    assert needs_color(images, labels)


@pytest.mark.parametrize("class_count", [2, 10, 200])
@pytest.mark.parametrize("red_count", [0, 1, 16])
def test_colored_outliers_across_classes_do_not_need_color(class_count, red_count):
    rng = np.random.default_rng(0)
    images, labels = build_digits_with_red_rows(rng.choice(1797, red_count, replace=False))
    assert not needs_color(images, rng.permutation(len(labels)) % class_count)


def add_stripes(image, label, rng):
    """Of period 2, horizontal or vertical, which halving the size cancels."""
    stripes = 15 * (-1) ** (np.indices(image.shape[:2])[label] + rng.integers(2))
    return (image + stripes[..., None]).clip(0, 255)


def add_hairline(image, label, rng):
    mask = Image.new("L", image.shape[:2])
    ImageDraw.Draw(mask).line([rng.integers(10, 50), 10, rng.integers(10, 50), 50], label)
    return (image + 40.0 * np.asarray(mask)[..., None]).clip(0, 255)


def add_square(image, label, rng):
    return np.where(np.indices(image.shape[:2]).max(0)[..., None] < 32, 255 * label, image)


def return_unchanged(image, label, rng):
    return image


@pytest.mark.parametrize(
    ("transform", "class_count", "count_per_class", "expected"),
    [
        (add_stripes, 2, 20, True),
        (add_stripes, 40, 6, True),
        (add_hairline, 4, 60, True),
        (add_square, 2, 20, False),
        (return_unchanged, 2, 60, False),
        (return_unchanged, 60, 5, False),
        (add_stripes, 2, 2, False),
    ],
)
def test_resolution_is_needed_if_fine_detail_separates_classes(transform, class_count, count_per_class, expected):
    rng = np.random.default_rng(0)
    labels = np.arange(class_count * count_per_class) % class_count
    large_images = sample_patches(len(labels), 64, step=2)
    for index in np.flatnonzero(labels < 2):
        large_images[index] = transform(large_images[index], int(labels[index]), rng)
    small_images = np.array([resize_image(image, (16, 16)) for image in large_images])
    assert needs_resolution(small_images, large_images, labels) is expected


def test_constant_grayscale_images_do_not_need_resolution():
    assert not needs_resolution(np.zeros((20, 8, 24), np.uint8), np.zeros((20, 16, 48), np.uint8), np.arange(20) % 2)
