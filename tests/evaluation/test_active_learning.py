"""The selection of images to label."""

import numpy as np
import pytest

from digitlab.evaluation.active_learning import select_informative_images


def test_uncertain_images_are_selected_from_every_cluster():
    rng = np.random.default_rng(0)
    clusters = np.repeat([0, 1, 2, 3], [24, 3, 3, 200])
    images = rng.integers(0, 250, (4, 12, 12), np.uint8)[clusters] + rng.integers(0, 5, (230, 12, 12), np.uint8)
    confidence = np.array([0.5, 0.6, 0.7, 0.99])[clusters]
    rows = select_informative_images(images, np.stack([confidence, 1 - confidence], 1), 3)
    assert sorted(clusters[rows]) == [0, 1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 19, 20, 21])
def test_the_selected_rows_are_distinct_even_if_all_features_are_equal(count):
    rows = select_informative_images(np.zeros((20, 5, 7, 3), np.uint8), np.eye(3)[[0] * 20], count)
    assert len(set(rows.tolist())) == len(rows) == min(count, 20)
