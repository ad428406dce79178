"""Each exported ONNX graph matches the outputs of its source model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from torch.nn.functional import grid_sample

pytest.importorskip("onnx")

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES
from digitlab.data.shape import Shape
from digitlab.inference.onnx_graph import GraphBuilder, OnnxRunner
from digitlab.models.convnet import build_network
from digitlab.models.exported_network import ExportedNetwork
from digitlab.models.network_onnx import export_network, export_tta_views
from digitlab.models.sklearn_fitting import FittedBaseline
from digitlab.models.sklearn_onnx import export_baseline
from digitlab.planning.cost import count_tta_views
from digitlab.training.augmentation import Augmentation
from digitlab.training.tensors import to_tensor

IMAGES, LABELS = load_small_digits()
FEATURES = IMAGES.reshape(len(IMAGES), -1) / np.float32(255)
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
RECIPES = NETWORK_RECIPES | {
    layers: replace(NETWORK_RECIPES["default"], layers=layers)
    for layers in ("res1 c32 pool res3 gmax", "c32 gmean bn relu res d32", "whites1 gelu c32 pool bn gelu res1g gmean")
}
RECIPES["flip and tta"] = replace(RECIPES["photo"], flip=True, tta=3, ground="none")
RECIPES["light background"] = replace(RECIPES["default"], ground="light")


@pytest.mark.parametrize("shape", [Shape(1, 4, 4), Shape(1, 28, 28), Shape(1, 33, 8), Shape(3, 16, 21)], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_a_networks_graph_matches_pytorch_at_any_size(name, shape):
    torch.manual_seed(0)
    recipe = replace(RECIPES[name], width=0.25)
    network = build_network(recipe, shape, 7, (0.3, 0.2))
    images = torch.randint(256, (5, *shape.axes), dtype=torch.uint8).numpy()
    pixels, grids = to_tensor(images) / 255, Augmentation(recipe, shape, torch.device("cpu")).sample_grids(recipe.tta)
    padding = "reflection" if recipe.ground == "none" else "zeros"
    with torch.no_grad():
        for _ in range(20):  # gives batch norm real statistics
            network(pixels)
        views = [grid_sample(pixels, grid.expand(5, -1, -1, -1), "bilinear", padding, False) for grid in grids]
        views = views or [pixels]
        views += [view.flip(3) for view in views if recipe.flip]
        expected = torch.stack([network.eval()(view).softmax(1) for view in views]).mean(0)
    runner = OnnxRunner(export_network(network, recipe, shape, grids.numpy()), 1)
    np.testing.assert_allclose(runner(images), expected, atol=1e-4)
    np.testing.assert_allclose(runner(images[:1]), expected[:1], atol=1e-4)


@pytest.mark.parametrize(("ground", "padding_mode"), [("black", "constant"), ("none", "edge")])
def test_tta_shift_adds_the_image_and_its_exact_diagonal_shifts(ground, padding_mode):
    recipe, shape = replace(RECIPES["photo"], tta_shift=1, ground=ground), Shape(3, 6, 9)
    images = np.random.default_rng(0).integers(256, size=(2, *shape.axes), dtype=np.uint8)
    padded = np.pad(images.transpose(0, 3, 1, 2) / 255, ((0, 0), (0, 0), (1, 1), (1, 1)), padding_mode)
    expected = np.stack([padded[:, :, offset : offset + 6, offset : offset + 9] for offset in (1, 0, 2)], 1)
    views = OnnxRunner(export_tta_views(recipe, shape, np.empty((0, 6, 9, 2), np.float32), None), 1)(images)
    np.testing.assert_allclose(views, expected.reshape(2, -1), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"flip": True}, {"tta": 2}, {"tta": 2, "tta_shift": 1, "flip": True}])
def test_count_tta_views_matches_the_graph(settings):
    recipe, shape = replace(RECIPES["photo"], **settings), Shape(1, 8, 8)
    grids = Augmentation(recipe, shape, torch.device("cpu")).sample_grids(recipe.tta).numpy()
    views = OnnxRunner(export_tta_views(recipe, shape, grids, None), 1)(IMAGES[:2])
    assert views.shape == (2, 64 * count_tta_views(recipe))


def build_and_export(name):
    torch.manual_seed(0)
    recipe = replace(RECIPES[name], width=0.25)
    network = build_network(recipe, Shape(1, 8, 8), 10)
    with torch.no_grad():
        for _ in range(20):
            network(to_tensor(IMAGES[:64]) / 255)
    return network, ExportedNetwork(network, recipe, Shape(1, 8, 8), "dark", seed=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["default", "double-conv", "flip and tta"])
def test_torch_probabilities_match_the_graph_which_runs_on_only_a_sample(name, device, monkeypatch):
    images = np.concatenate([IMAGES[:900], 255 - IMAGES[:100]])
    _, model = build_and_export(name)
    expected = OnnxRunner(model.graph, 1)(images)
    row_counts, original_call = [], OnnxRunner.__call__
    monkeypatch.setattr(
        OnnxRunner, "__call__", lambda runner, rows: row_counts.append(len(rows)) or original_call(runner, rows)
    )
    actual = model.score_with_torch(images, Hardware(device, "fp32", 1))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))
    assert 60 < sum(row_counts) < 400


def test_scoring_falls_back_to_the_graph_if_torch_outputs_differ():
    network, model = build_and_export("default")
    network[-1].bias.data[0] += 0.1
    actual = model.score_with_torch(IMAGES, Hardware("cpu", "fp32", 1))
    np.testing.assert_array_equal(actual, OnnxRunner(model.graph, 1)(IMAGES))


@pytest.mark.parametrize("polarity", ["dark", "light"])
def test_a_graph_inverts_only_the_images_of_opposite_polarity(polarity):
    graph = GraphBuilder(Shape(1, 8, 8), polarity)
    preprocess = OnnxRunner(graph.finish(graph.scaled_rows, 64), 1)
    images = np.concatenate([np.pad(IMAGES[:20, 1:7, 1:7], ((0, 0), (1, 1), (1, 1))), IMAGES[:1] * 0])
    normal_images = images if polarity == "dark" else 255 - images
    np.testing.assert_allclose(preprocess(normal_images), normal_images.reshape(-1, 64) / 255, atol=1e-6)
    np.testing.assert_allclose(preprocess(255 - normal_images[:20]), preprocess(normal_images[:20]), atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsClassifier(5),
        KNeighborsClassifier(5, weights="distance"),
        RandomForestClassifier(20, random_state=0),
        SVC(gamma=0.2, C=5),
    ],
    ids=["knn", "weighted-knn", "forest", "svm"],
)
def test_a_baselines_graph_matches_scikit_learn(estimator, class_count):
    rng = np.random.default_rng(0)
    projection = rng.normal(0, 0.2, (64, 30)).astype(np.float32), rng.normal(size=30).astype(np.float32)
    features, labels = FEATURES @ projection[0] + projection[1], LABELS % class_count
    estimator.fit(features[:1200], labels[:1200])
    fitted = FittedBaseline(estimator, projection, features[:1200], labels[:1200], None, {}, 0)
    probabilities = OnnxRunner(export_baseline(fitted, Shape(1, 8, 8)), 1)(IMAGES[1200:])
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    if isinstance(estimator, SVC):  # its one-vs-one votes can tie, and the graph breaks ties by margin
        assert np.mean(probabilities.argmax(1) == estimator.predict(features[1200:])) > 0.99
    else:
        np.testing.assert_allclose(probabilities, estimator.predict_proba(features[1200:]), atol=2e-3)
