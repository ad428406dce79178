"""Rule 17: flips and polarity inversion are automatic only if no class depends on what they discard."""

import numpy as np
import pytest
from digits import load_source, mnist_digits
from PIL import Image, ImageDraw
from synthetic_images import draw_arrow, sample_patches

from digitlab.config.declaration import InMemory
from digitlab.data.dataset import make_dataset
from digitlab.data.flip_sensitivity import is_flip_sensitive
from digitlab.data.look import look_of


def build_arrow_dataset(class_counts, directions, color="white"):
    """The last classes have arrows in `directions`. The rows are sorted by class, so those come last."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    images = sample_patches(len(labels))
    for label, direction in enumerate(directions, len(class_counts) - len(directions)):
        for index in np.flatnonzero(labels == label):
            fill = tuple(rng.integers(0, 256, 3).tolist()) if color == "random" else color
            images[index] = draw_arrow(images[index], direction or rng.choice((-1, 1)), fill, rng)
    return images, labels


@pytest.mark.parametrize(
    ("class_counts", "color"),
    [
        pytest.param([60, 60], "random", id="two classes"),
        pytest.param([40] * 10, "black", id="ten classes"),
        pytest.param([10] * 98 + [12, 12], "red", id="a hundred classes"),
        pytest.param([3100, 15, 15], "white", id="a rare pair in the last rows"),
    ],
)
def test_left_and_right_arrows_on_photographs_are_not_flipped(class_counts, color):
    look = look_of(*build_arrow_dataset(class_counts, (-1, 1), color))
    assert (look.kind, look.is_handed) == ("photographs", True)


def test_a_mirrored_pair_is_found_in_grayscale():
    images, labels = build_arrow_dataset([40] * 10, (-1, 1))
    assert look_of(images[..., 1], labels).is_handed


@pytest.mark.parametrize(
    ("class_counts", "directions"),
    [
        pytest.param([40] * 10, (), id="no arrows"),
        pytest.param([6] * 100, (), id="many small classes"),
        pytest.param([200, 1, 2, 3], (), id="tiny classes"),
        pytest.param([40] * 10, (0, 0), id="arrows in both directions"),
        pytest.param([30] * 14, (1,), id="a directed class whose mirror image is no class"),
    ],
)
def test_photographs_are_flipped_if_no_class_depends_on_direction(class_counts, directions):
    assert not look_of(*build_arrow_dataset(class_counts, directions)).is_handed


def test_classes_that_differ_by_the_side_of_a_shape_are_not_flipped():
    images, labels = build_arrow_dataset([30] * 16, ())
    images[labels == 3, 8:16, 2:8] = images[labels == 11, 8:16, -8:-2] = 128
    assert look_of(images, labels).is_handed


def test_text_at_random_positions_is_not_flipped():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 3
    images = sample_patches(len(labels), 48)
    for index, label in enumerate(labels):
        canvas = Image.fromarray(images[index])
        ImageDraw.Draw(canvas).text(rng.integers(0, 26, 2).tolist(), ["cafe", "stop", "park"][label], "yellow")
        images[index] = canvas
    assert look_of(images, labels).is_handed


def test_rounding_errors_give_symmetric_images_no_direction():
    halves = sample_patches(4)[:, :, :12]
    labels = np.arange(80) % 4
    assert not is_flip_sensitive(np.concatenate([halves, halves[:, :, ::-1]], 2)[labels], labels)


@pytest.mark.parametrize("shape", [(1, 16), (2, 2), (3, 400), (400, 3), (90, 70, 3)])
def test_noise_of_any_shape_has_no_direction(shape):
    images = np.random.default_rng(0).integers(0, 256, (20, *shape), np.uint8)
    assert not is_flip_sensitive(images, np.arange(20) % 2)


@pytest.mark.parametrize("background", ["dark", "light"])
@pytest.mark.parametrize(
    ("inverted_count", "is_own_class", "is_automatic"),
    [(0, False, True), (2, False, True), (2, True, False), (80, False, False)],
    ids=["none", "two outliers", "a class of two", "common in every class"],
)
def test_polarity_is_normalized_only_if_no_class_is_inverted(background, inverted_count, is_own_class, is_automatic):
    images, labels = (array.copy() for array in mnist_digits()["train"])
    images[:inverted_count] = 255 - images[:inverted_count]
    if is_own_class:
        labels[:inverted_count] = 10
    dataset = make_dataset(load_source(InMemory((images if background == "dark" else 255 - images, labels))))
    assert dataset.paper == (background if is_automatic else None)
