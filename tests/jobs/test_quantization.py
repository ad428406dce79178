"""`export --quantize int8`: the graphs of every model family, and the check on validation images."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import TINY_NETWORK, get_description, list_runs
from sample_data import load_small_digits, write_competition, write_tiny_backbone
from torch import nn

import digitlab
from digitlab.config.recipes import CNN_RECIPES
from digitlab.data.shape import Shape
from digitlab.inference import quantization
from digitlab.inference.merged_onnx import export_merged_graph
from digitlab.inference.onnx_graph import GraphBuilder, ModelComponent, OnnxRunner
from digitlab.models.convnet import build_network
from digitlab.models.exported_network import ExportedNetwork

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
SHAPE = Shape(1, 28, 28)
RANDOM_IMAGES = np.random.default_rng(0).integers(0, 256, (16, 28, 28), np.uint8)


def list_constants(graph):
    return [onnx.numpy_helper.to_array(constant) for constant in onnx.load_from_string(graph).graph.initializer]


def list_optimized_operators(graph, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(graph, options)
    return sorted(node.op_type for node in onnx.load(path).graph.node)


def test_a_network_of_170_000_weights_with_test_time_views_fits_in_200_kb(tmp_path):
    layers = "c16k5 pool bn relu c32u bn relu c64u pool bn relu c128u bn relu d64 bn relu"
    recipe = replace(CNN_RECIPES["default"], layers=layers, tta=5, tta_shift=1)
    torch.manual_seed(0)
    network = build_network(recipe, SHAPE, 10).eval()
    weight_count = sum(parameter.numel() for parameter in network.parameters())
    component = ModelComponent(ExportedNetwork(network, recipe, SHAPE, "dark", 0).graph, shape=SHAPE)
    float_graph, graph = (
        export_merged_graph(components, SHAPE, range(10), 1.0)
        for components in ([component], quantization.quantize_components([component]))
    )
    assert 170_000 < weight_count < len(graph) < 200_000
    onnx.checker.check_model(onnx.load_from_string(graph), full_check=True)
    np.testing.assert_allclose(
        *(OnnxRunner(exported, 1)(RANDOM_IMAGES) for exported in (graph, float_graph)), atol=1e-3
    )
    # The same kernels run, so the speed is the same.
    assert list_optimized_operators(graph, tmp_path / "a") == list_optimized_operators(float_graph, tmp_path / "b")


@pytest.mark.parametrize("operator", ["Conv", "Gemm", "transposed Gemm", "MatMul", "fp16 MatMul"])
def test_every_output_channel_keeps_its_relative_precision(operator):
    channel_scales = np.append(np.geomspace(1e-3, 1e2, 9), 0)
    weights = np.random.default_rng(0).normal(size=(784, 10)) * channel_scales
    builder = GraphBuilder(SHAPE)
    if operator == "Conv":
        x = builder.op("Flatten", builder.op("Conv", builder.add_scaled_images(), weights.T.reshape(10, *SHAPE)))
    elif operator == "transposed Gemm":
        x = builder.op("Gemm", builder.scaled_rows, weights.T, transB=1)
    else:
        operand = builder.add_half_constant(weights) if "fp16" in operator else weights
        x = builder.op(operator.split()[-1], builder.scaled_rows, operand)
    float_graph = builder.finish(x, 10)
    graph = quantization.quantize_graph(float_graph)
    errors = np.abs(OnnxRunner(graph, 1)(RANDOM_IMAGES) - OnnxRunner(float_graph, 1)(RANDOM_IMAGES))
    assert (errors <= 0.6 * channel_scales).all()
    assert [array.dtype for array in list_constants(graph) if array.size > 10] == [np.int8]


def test_a_mask_with_infinite_values_is_not_quantized():
    builder = GraphBuilder(SHAPE)
    mask = np.where(np.arange(784) % 2, 0, -np.inf)[None]
    graph = builder.finish(builder.op("Softmax", builder.op("Add", builder.scaled_rows, mask)), 784)
    assert quantization.quantize_graph(graph) == graph


@functools.cache
def train_network(directory):
    return digitlab.cnn(write_competition(directory / "digits"), **TINY_NETWORK)


@pytest.fixture
def network(shared_workspace, undrawn):
    """Not module-scoped, because `undrawn` would then not apply to the training."""
    return train_network(shared_workspace)


def score_file(path):
    return OnnxRunner(Path(path).read_bytes(), 1)(IMAGES[1500:])


def test_export_finds_the_training_data_and_reports_both_accuracies_and_sizes(network, capsys):
    float_result = digitlab.export(model=network.run_id, output="float.onnx")
    result = digitlab.export(model=network.run_id, quantize="int8")
    metrics = {name.removeprefix("export/"): value for name, value in result.metrics.items()}
    assert metrics["float_val_accuracy"] == pytest.approx(network.metrics["val_accuracy"])
    assert metrics["val_accuracy_change"] == pytest.approx(metrics["val_accuracy"] - metrics["float_val_accuracy"])
    assert (metrics["bytes"], metrics["float_bytes"]) == (result.path.stat().st_size, float_result.path.stat().st_size)
    assert metrics["bytes"] < 0.45 * metrics["float_bytes"]
    np.testing.assert_allclose(score_file(result.path), score_file(float_result.path), atol=0.05)
    assert "Validation accuracy: " in capsys.readouterr().out
    assert "with int8 weights" in get_description(result.run_id)


def test_moved_data_is_an_error_until_it_is_passed(network):
    shutil.move("digits", "moved")
    try:
        with pytest.raises(digitlab.DigitlabError, match=r"validation images are not in .*digits.*--data"):
            digitlab.export(model=network.run_id, quantize="int8", output="moved.onnx")
        assert not Path("moved.onnx").exists()
        result = digitlab.export("moved", model=network.run_id, quantize="int8")
    finally:
        shutil.move("moved", "digits")
    assert result.metrics["export/float_val_accuracy"] == pytest.approx(network.metrics["val_accuracy"])


def test_a_significant_accuracy_drop_fails_and_keeps_the_existing_file(network, monkeypatch):
    monkeypatch.setattr(quantization, "_MAX_LEVEL", 0.51)  # rounds all but each channel's largest weights to 0
    Path("kept.onnx").write_text("kept")
    with pytest.raises(digitlab.DigitlabError, match="int8 lowers the validation accuracy from"):
        digitlab.export(model=network.run_id, quantize="int8", output="kept.onnx")
    assert (Path("kept.onnx").read_text(), list_runs("export")[-1].info.status) == ("kept", "FAILED")


def build_custom_network(shape, class_count):
    return nn.Sequential(
        nn.Flatten(1, 2), nn.Linear(8, 96), nn.ReLU(), nn.Flatten(), nn.Linear(768, 32), nn.Linear(32, class_count)
    )


CUSTOM_SETTINGS = {name: value for name, value in TINY_NETWORK.items() if name != "layers"}
TRAINERS = {
    "knn": lambda: digitlab.baseline("digits", model="knn"),
    "svm": lambda: digitlab.baseline("digits", model="svm"),
    "custom": lambda: digitlab.cnn("digits", network=build_custom_network, **CUSTOM_SETTINGS),
    "probe": lambda: digitlab.probe("digits", backbone=write_tiny_backbone(), resolution=32, threads=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", TRAINERS)
def test_every_family_with_weights_shrinks_and_keeps_its_predictions(family, network):
    run_id = TRAINERS[family]().run_id
    float_path = digitlab.export(model=run_id, output="float.onnx").path
    path = digitlab.export(model=run_id, quantize="int8").path
    assert path.stat().st_size < 0.65 * float_path.stat().st_size
    assert np.mean(score_file(path).argmax(1) == score_file(float_path).argmax(1)) > 0.95
    assert __file__.encode() not in float_path.read_bytes()


@pytest.mark.slow
def test_a_forest_is_rejected_alone_and_left_unchanged_in_a_blend(network, capsys):
    forest = digitlab.baseline("digits", model="forest", trees=10)
    with pytest.raises(digitlab.DigitlabError, match="is a random forest, which has no weights"):
        digitlab.export(model=forest.run_id, quantize="int8")
    blend = digitlab.ensemble("digits", runs=[forest.run_id, network.run_id], method="all")
    metrics = digitlab.export(model=blend.run_id, quantize="int8").metrics
    assert metrics["export/bytes"] < metrics["export/float_bytes"]
    assert "its random forest is not quantized" in capsys.readouterr().out
