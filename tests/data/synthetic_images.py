"""Seeded photographs with shapes drawn on them, for the tests of automatic preprocessing choices."""

import functools

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images


@functools.cache
def load_photographs(step):
    return [np.asarray(Image.fromarray(image).reduce(step)) for image in load_sample_images().images]


def sample_patches(count, side_length=24, step=3, seed=0):
    """Random patches of scikit-learn's two photographs. Half are mirrored, so the set has no direction."""
    rng = np.random.default_rng(seed)
    patches = []
    for _ in range(count):
        photograph = load_photographs(step)[rng.integers(2)]
        top, left = rng.integers(0, np.subtract(photograph.shape[:2], side_length))
        patches.append(photograph[top : top + side_length, left : left + side_length][:, :: rng.choice((-1, 1))])
    return np.array(patches)


def draw_arrow(image, direction, color, rng, length=10):
    """At a random position. `direction` is -1 for left and 1 for right."""
    canvas = Image.fromarray(image)
    radius = length // 2
    x, y = rng.integers(radius, len(image) - radius, 2).tolist()
    draw = ImageDraw.Draw(canvas)
    draw.line([x - radius, y, x + radius, y], color)
    draw.polygon([(x + direction * radius, y), (x, y - length // 3), (x, y + length // 3)], color)
    return np.asarray(canvas)
