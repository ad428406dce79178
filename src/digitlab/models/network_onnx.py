"""ONNX export of a trained network, with test-time augmentation (TTA) built into the graph."""

import math

import numpy as np
import torch
from torch import nn

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.inference.onnx_graph import GraphBuilder
from digitlab.models.convnet import Residual, Standardize
from digitlab.models.torch_onnx import export_with_torch

_PADDING_MODES = {"black": "zeros", "dark": "border", "light": "border", "none": "reflection"}


def export_network(
    network: nn.Module, recipe: NetworkRecipe, shape: Shape, tta_grids: np.ndarray, polarity: str | None = None
) -> bytes:
    """With `tta_grids` (views, height, width, 2), shifts or flips, the output is the mean over each image's views."""
    graph = GraphBuilder(shape, polarity)
    x, view_count = _add_tta_views(graph, recipe, tta_grids)
    x = graph.include(export_with_torch(network, shape), x) if recipe.made_by else _add_module(graph, x, network)
    with torch.no_grad():
        class_count = network.eval()(torch.zeros(1, *shape)).shape[1]
    x = graph.op("Softmax", x, axis=1)
    if view_count > 1:
        x = graph.op("ReduceMean", graph.op("Reshape", x, [-1, view_count, class_count]), [1], keepdims=0)
    return graph.finish(x, class_count)


def export_tta_views(recipe: NetworkRecipe, shape: Shape, tta_grids: np.ndarray, polarity: str | None) -> bytes:
    """A graph of the TTA preprocessing only. Each output row is the concatenation of one image's views."""
    graph = GraphBuilder(shape, polarity)
    x, view_count = _add_tta_views(graph, recipe, tta_grids)
    width = view_count * math.prod(shape)
    return graph.finish(graph.op("Reshape", x, [-1, width]), width, "copies")


def _add_tta_views(graph: GraphBuilder, recipe: NetworkRecipe, tta_grids: np.ndarray) -> tuple[str, int]:
    x = graph.add_scaled_images()
    if recipe.tta_shift:
        tta_grids = np.concatenate([tta_grids, _build_shift_grids(graph.shape, recipe.tta_shift)])
    view_count = max(1, len(tta_grids))
    if len(tta_grids):
        x = _add_grid_sample(graph, x, tta_grids, _PADDING_MODES[recipe.ground])
    if recipe.flip and recipe.augment:
        flipped = graph.op("Slice", x, [-1], [-graph.shape.width - 1], [3], [-1])
        x = graph.op("Reshape", graph.op("Concat", x, flipped, axis=1), [-1, *graph.shape])
        view_count *= 2
    return x, view_count


def _build_shift_grids(shape: Shape, pixel_count: int) -> np.ndarray:
    """Sampling grids for the image and its two diagonal shifts. Whole pixels avoid the blur of interpolation."""
    indices = np.stack(np.meshgrid(np.arange(shape.width), np.arange(shape.height)), -1)
    shifted_indices = np.stack([indices, indices - pixel_count, indices + pixel_count])
    return ((2 * shifted_indices + 1) / (shape.width, shape.height) - 1).astype(np.float32)


def _add_grid_sample(graph: GraphBuilder, x: str, tta_grids: np.ndarray, padding_mode: str) -> str:
    """Treats the images as channels, so that one grid applies to all. The views are stacked along its height."""
    channels, height, width = graph.shape
    x = graph.op("Reshape", x, [1, -1, height, width])
    x = graph.op("GridSample", x, tta_grids.reshape(1, -1, width, 2), align_corners=0, padding_mode=padding_mode)
    x = graph.op(
        "Transpose", graph.op("Reshape", x, [-1, channels, len(tta_grids), height, width]), perm=[0, 2, 1, 3, 4]
    )
    return graph.op("Reshape", x, [-1, *graph.shape])


def _add_module(graph: GraphBuilder, x: str, module: nn.Module) -> str:
    arrays = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    parameters = [arrays[name] for name in ("weight", "bias") if name in arrays]
    match module:
        case nn.Sequential():
            for child in module:
                x = _add_module(graph, x, child)
            return x
        case Residual():
            return graph.op("Add", x, _add_module(graph, x, module.branch))
        case nn.Conv2d():
            return graph.op("Conv", x, *parameters, strides=module.stride, pads=module.padding * 2)
        case nn.Linear():
            return graph.op("Gemm", x, *parameters, transB=1)
        case nn.BatchNorm1d() | nn.BatchNorm2d():
            moments = arrays["running_mean"], arrays["running_var"]
            return graph.op("BatchNormalization", x, *parameters, *moments, epsilon=module.eps)
        case nn.MaxPool2d():
            return graph.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        case nn.AdaptiveMaxPool2d():
            return graph.op("GlobalMaxPool", x)
        case nn.AdaptiveAvgPool2d():
            return graph.op("GlobalAveragePool", x)
        case nn.ReLU():
            return graph.op("Relu", x)
        case nn.GELU():
            return graph.op("Gelu", x)
        case nn.Flatten():
            return graph.op("Flatten", x)
        case Standardize():
            return graph.op("Div", graph.op("Sub", x, arrays["mean"]), arrays["deviation"])
        case nn.Dropout() | nn.Dropout2d():
            return x
    raise NotImplementedError(f"ONNX export is not implemented for {type(module).__name__}")
