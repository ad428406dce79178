"""Occlusion heat maps and their time budget."""

import numpy as np
import pytest

from digitlab.data.shape import Shape
from digitlab.evaluation import occlusion
from digitlab.evaluation.occlusion import Misclassification, compute_heat_map, iterate_heat_maps


def create_error(*shapes):
    """Images with a bright top left and bottom right corner."""
    images = {shape: np.zeros(shape.axes, np.uint8) for shape in shapes}
    for shape, image in images.items():
        height, width = shape.height // 4, shape.width // 4
        image[:height, :width] = image[-height:, -width:] = 255
    return Misclassification(images, label=0, predicted_label=1)


def predict_from_halves(inputs):
    """The top half is evidence for class 1, and the bottom half for class 0. Only the last shape is read."""
    *_, images = inputs.values()
    top, bottom = (half.reshape(len(half), -1).mean(1) + 1 for half in np.split(images, 2, 1))
    return np.stack([bottom, top], 1) / (top + bottom)[:, None]


@pytest.mark.parametrize("grid_size", [3, 7])
@pytest.mark.parametrize("shapes", [[Shape(1, 28, 28)], [Shape(1, 4, 6)], [Shape(3, 32, 48), Shape(1, 8, 12)]])
def test_the_sign_of_a_region_shows_which_class_it_supports(shapes, grid_size):
    heat_map = compute_heat_map(predict_from_halves, create_error(*shapes), grid_size)
    assert heat_map.shape == shapes[0].image_size
    assert heat_map[0, 0] > heat_map[0, -1] == 0 > heat_map[-1, -1]


@pytest.mark.parametrize(("seconds_per_image", "expected_count"), [(0.0001, 12), (0.04, 4), (0.25, 1), (1, 0)])
def test_a_slower_model_gets_fewer_maps(seconds_per_image, expected_count, monkeypatch):
    durations = []
    monkeypatch.setattr(occlusion, "time", type("Clock", (), {"perf_counter": lambda: sum(durations)}))

    def predict(inputs):
        probabilities = predict_from_halves(inputs)
        durations.append(seconds_per_image * len(probabilities))
        return probabilities

    heat_maps = list(iterate_heat_maps(predict, [create_error(Shape(1, 8, 8))] * 12, budget_seconds=2))
    assert len(heat_maps) == expected_count
    assert sum(durations) < 3
