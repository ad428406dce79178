"""Weight-only int8 quantization of ONNX graphs: symmetric, with one scale for each output channel.

Cast and Mul nodes restore the weights. ONNX Runtime folds them when it loads the graph, so inference uses the same
float32 kernels as before. It would run DequantizeLinear on every call, and without its optimized weight layouts.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from digitlab.inference.onnx_graph import ModelComponent

_MAX_LEVEL = 127
_MIN_WEIGHT_COUNT = 512  # a smaller tensor, such as the first convolution, saves little and is sensitive to rounding
_MIN_WEIGHTS_PER_CHANNEL = 8  # each channel's scale takes 4 bytes
_GRID_TOLERANCE = 1e-5  # in grid coordinates, which span [-1, 1]

type Replacement = tuple[list[TensorProto], list[onnx.NodeProto]]  # constants, and nodes that compute the original


def is_forest(component: ModelComponent) -> bool:
    """A forest has split thresholds, which rounding would change, and no weight matrices."""
    return any(node.op_type == "TreeEnsemble" for node in onnx.load_from_string(component.graph).graph.node)


def quantize_components(components: Sequence[ModelComponent]) -> list[ModelComponent]:
    """Leaves forests unchanged. Components that share a graph share its quantized form."""
    quantize = functools.cache(quantize_graph)

    def quantize_component(component: ModelComponent) -> ModelComponent:
        if component.feature_graphs:  # quantizing a probe's head would add error and save almost nothing
            return replace(component, feature_graphs=tuple(map(quantize, component.feature_graphs)))
        return component if is_forest(component) else replace(component, graph=quantize(component.graph))

    return list(map(quantize_component, components))


def quantize_graph(serialized_graph: bytes) -> bytes:
    model = onnx.load_from_string(serialized_graph)
    _replace_constants(model.graph)
    return bytes(model.SerializeToString())


def _replace_constants(graph: onnx.GraphProto) -> None:
    consumers: dict[str, tuple[onnx.NodeProto, int]] = {}
    for node in reversed(graph.node):
        for index, name in enumerate(node.input):
            # fp16 weights reach their operator through a Cast.
            consumers[name] = consumers.get(node.output[0], (node, index)) if node.op_type == "Cast" else (node, index)
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _replace_constants(attribute.g)
    constants: list[TensorProto] = []
    nodes: list[onnx.NodeProto] = []
    for constant in graph.initializer:
        replacement = _compress_constant(constant, *consumers[constant.name]) if constant.name in consumers else None
        constants += replacement[0] if replacement else [constant]
        nodes += replacement[1] if replacement else []
    nodes += graph.node
    graph.ClearField("initializer")
    graph.ClearField("node")
    graph.initializer.extend(constants)
    graph.node.extend(nodes)


def _compress_constant(constant: TensorProto, consumer: onnx.NodeProto, input_index: int) -> Replacement | None:
    if constant.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16) or len(constant.dims) < 2:
        return None
    array = numpy_helper.to_array(constant).astype(np.float32)
    if array.size < _MIN_WEIGHT_COUNT or not np.isfinite(array).all():  # an attention mask holds -inf
        return None
    if consumer.op_type == "GridSample" and input_index == 1:
        return _factorize_grid(constant.name, array)
    axis = _get_channel_axis(array, consumer, input_index)
    return (
        _quantize_weights(constant, array, axis) if array.size >= _MIN_WEIGHTS_PER_CHANNEL * array.shape[axis] else None
    )


def _get_channel_axis(weights: np.ndarray, consumer: onnx.NodeProto, input_index: int) -> int:
    """The last axis of a matrix product's right operand. Otherwise PyTorch's layout, in which channels come first."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in consumer.attribute)
    if consumer.op_type in ("Gemm", "MatMul") and input_index == 1 and not is_transposed:
        return weights.ndim - 1
    return 0 if consumer.op_type in ("Conv", "Gemm") else int(np.argmax(np.array(weights.shape) > 1))


def _quantize_weights(constant: TensorProto, weights: np.ndarray, axis: int) -> Replacement:
    other_axes = tuple(index for index in range(weights.ndim) if index != axis)
    scales = np.maximum(np.abs(weights).max(other_axes, keepdims=True) / _MAX_LEVEL, np.finfo(np.float32).tiny)
    levels_name, scales_name, cast_name, product_name = (
        f"{constant.name}_{suffix}" for suffix in ("int8", "scale", "cast", "float")
    )
    is_half = constant.data_type == TensorProto.FLOAT16
    constants = [
        numpy_helper.from_array((weights / scales).round().astype(np.int8), levels_name),
        numpy_helper.from_array(scales, scales_name),
    ]
    nodes = [
        helper.make_node("Cast", [levels_name], [cast_name], to=TensorProto.FLOAT),
        helper.make_node("Mul", [cast_name, scales_name], [product_name if is_half else constant.name]),
    ]
    if is_half:
        nodes.append(helper.make_node("Cast", [product_name], [constant.name], to=TensorProto.FLOAT16))
    return constants, nodes


def _factorize_grid(name: str, grid: np.ndarray) -> Replacement | None:
    """Test-time views need exact coordinates, and their grids have a low rank: 4, for any number of affine views."""
    matrix = grid.reshape(-1, grid.shape[-2] * grid.shape[-1])
    left, singular_values, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
    rank = max(1, np.count_nonzero(singular_values > _GRID_TOLERANCE))
    if rank * sum(matrix.shape) >= matrix.size:
        return None
    arrays = {
        f"{name}_left": (left * singular_values)[:, :rank].astype(np.float32),
        f"{name}_right": right[:rank].astype(np.float32),
        f"{name}_shape": np.array(grid.shape, np.int64),
    }
    left_name, right_name, shape_name = arrays
    return [numpy_helper.from_array(array, key) for key, array in arrays.items()], [
        helper.make_node("MatMul", [left_name, right_name], [f"{name}_matrix"]),
        helper.make_node("Reshape", [f"{name}_matrix", shape_name], [name]),
    ]
