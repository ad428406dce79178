"""The transformer's ONNX graph, the linear head, and near-duplicates by embedding."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from torch.nn import functional

timm = pytest.importorskip("timm")
pytest.importorskip("onnxruntime")

from digitlab.config.network_recipe import NetworkRecipe  # noqa: E402
from digitlab.data.near_duplicates.embedding_matches import find_embedding_matches  # noqa: E402
from digitlab.inference.onnx_graph import OnnxRunner  # noqa: E402
from digitlab.models.backbone_module import export_transformer, round_weights, set_input_size  # noqa: E402
from digitlab.models.linear_head import fit_head  # noqa: E402
from digitlab.training.optimizers import build_optimizers  # noqa: E402


def build_transformer(**options):
    torch.manual_seed(0)
    module = timm.create_model("test_vit", depth=2, num_classes=0, dynamic_img_size=False, **options).eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return round_weights(module)


def build_embeddings(row_count, class_count, cluster_std):
    points, labels = make_blobs(row_count, 32, centers=class_count, cluster_std=cluster_std, random_state=0)
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), labels


@pytest.mark.parametrize(
    "options", [{}, {"init_values": 0.3, "qkv_bias": False}, {"reg_tokens": 2, "no_embed_class": True}]
)
@pytest.mark.parametrize("size", [(64, 96), (192, 176)])
def test_one_transformer_graph_matches_timm_at_any_size(options, size):
    module, images = build_transformer(**options), torch.randn(3, 3, *size)
    graph = export_transformer(module)
    expected = functional.normalize(set_input_size(module, size)(images)).detach()
    np.testing.assert_allclose(OnnxRunner(graph, 1)(images.numpy()), expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"qk_norm": True}, {"act_layer": "relu"}, {"pre_norm": True}, {"global_pool": "avg"}]
)
def test_a_transformer_with_other_layers_is_left_to_the_general_exporter(options):
    assert export_transformer(build_transformer(**options)) is None


def test_out_of_fold_probabilities_are_calibrated_and_at_chance_on_shuffled_labels():
    embeddings, labels = build_embeddings(600, 6, cluster_std=14)
    folds = np.arange(600) % 5
    probabilities = fit_head(embeddings, labels, folds, 6, (0.1, 1, 10), False).out_of_fold
    accuracy = np.mean(probabilities.argmax(1) == labels)
    assert 0.6 < accuracy < 0.98
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.04)
    shuffled = np.random.default_rng(0).permutation(labels)
    assert np.mean(fit_head(embeddings, shuffled, folds, 6, (0.1,), False).out_of_fold.argmax(1) == shuffled) < 0.23


def test_near_duplicates_in_other_folds_do_not_inflate_out_of_fold_accuracy():
    rng = np.random.default_rng(0)
    originals, labels = rng.normal(size=(40, 128)), np.arange(40) % 2  # no signal, but few enough to memorize
    embeddings = np.repeat(originals, 5, 0) + 0.1 * rng.normal(size=(200, 128))
    embeddings = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)
    labels = np.repeat(labels, 5)
    probabilities = fit_head(embeddings, labels, np.arange(200) // 3 % 10, 2, (1.0,), False).out_of_fold
    assert np.mean(probabilities.argmax(1) == labels) < 0.75


def test_only_near_duplicates_match_by_embedding():
    embeddings, labels = build_embeddings(300, 3, cluster_std=5)
    queries = np.concatenate([embeddings[:5] * 0.999, embeddings[200:]])
    matches = find_embedding_matches(embeddings[:200], labels[:200], queries)
    assert np.flatnonzero(matches.is_query_matched).tolist() == [0, 1, 2, 3, 4]
    assert np.flatnonzero(matches.is_reference_matched).tolist() == [0, 1, 2, 3, 4]


def test_a_class_with_one_row_or_constant_embeddings_gives_finite_probabilities():
    labels = np.array([0, 0, 0, 1, 1, 2])
    for embeddings in (build_embeddings(6, 3, 1)[0], np.full((6, 4), 0.5, np.float32)):
        assert np.isfinite(fit_head(embeddings, labels, np.arange(6) % 5, 3, (1.0,), False).out_of_fold).all()


def test_layer_wise_learning_rates_scale_each_parameters_first_step():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    network.lr_scales = {network[0].weight: 0.25}
    before = [layer.weight.detach().clone() for layer in network]
    network(torch.ones(1, 2)).sum().backward()
    for optimizer in build_optimizers(network, None, NetworkRecipe(learning_rate=0.1), torch.float32):
        optimizer.step(torch.tensor(1.0))
    steps = [(layer.weight - weight).abs().max().item() for layer, weight in zip(network, before, strict=True)]
    assert steps == pytest.approx([0.025, 0.1], rel=1e-3)
