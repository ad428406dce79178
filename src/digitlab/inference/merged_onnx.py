"""Exports a model as a single ONNX graph that includes the ensemble weights and temperature scaling."""

import functools
import json
import math
from collections.abc import Sequence

import numpy as np
import onnx

from digitlab.data.image_ops import resize_image
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.inference.onnx_graph import GraphBuilder, ModelComponent, get_input_shapes
from digitlab.inference.temperature import EPSILON

_MAX_GRAPH_BYTES = 2**31 - 2**20  # the size limit of a Protocol Buffers message
_MAX_ASPECT_RATIO_FACTOR = 1.15  # between components; rounding the sides to multiples of 8 stays within it
_LUMA_WEIGHTS = 0.299, 0.587, 0.114
_ROUNDING_TOLERANCE = 1e-4  # so that float32 rounds an exact half up, as integer arithmetic does


def choose_export_shape(components: Sequence[ModelComponent], preprocessor: Preprocessor) -> Shape:
    """The components' input shape; or, if they differ, one from which the graph can derive each of them."""
    largest, *other_shapes = shapes = get_input_shapes(components)
    if not other_shapes:
        return largest
    aspect_ratios = [shape.width / shape.height for shape in shapes]
    if max(aspect_ratios) > _MAX_ASPECT_RATIO_FACTOR * min(aspect_ratios):
        raise DigitlabError(
            f"the model's components have different aspect ratios ({', '.join(map(str, shapes))}), so they cannot "
            "share one input; export each member's run with --model"
        )
    source_size = preprocessor.source_sizes[0][:: -1 if preprocessor.transposes_arrays else 1]
    is_upscaled = not preprocessor.has_mixed_sizes and math.prod(source_size) < math.prod(largest.image_size)
    return Shape(max(shape.channels for shape in shapes), *(source_size if is_upscaled else largest.image_size))


def export_merged_graph(
    components: Sequence[ModelComponent],
    shape: Shape,
    classes: Sequence[object],
    temperature: float,
    offsets: Sequence[float] = (),
) -> bytes:
    feature_graphs = {graph for component in components for graph in component.feature_graphs}
    byte_count = sum(len(component.graph) for component in components) + sum(map(len, feature_graphs))
    if byte_count > _MAX_GRAPH_BYTES:
        raise DigitlabError(
            f"the model has {byte_count:,} bytes, over ONNX's limit of {_MAX_GRAPH_BYTES:,} for one file"
        )
    graph = GraphBuilder(shape)
    inputs = {input_shape: _add_conversion(graph, input_shape) for input_shape in get_input_shapes(components)}

    @functools.cache
    def add_graphs(input_shape: Shape, graphs: tuple[bytes, ...]) -> str:
        """Cached, so that heads on one backbone share its nodes."""
        if not graphs:
            return inputs[input_shape]
        return graph.include(remove_metadata(onnx.load_from_string(graphs[-1])), add_graphs(input_shape, graphs[:-1]))

    terms = [
        graph.op("Mul", add_graphs(component.shape, (*component.feature_graphs, component.graph)), component.weight)
        for component in components
    ]
    logits = graph.op("Div", graph.op("Log", graph.op("Max", graph.op("Sum", *terms), EPSILON)), float(temperature))
    if offsets:
        logits = graph.op("Add", logits, np.array(offsets, float))
    metadata = {"classes": json.dumps(list(classes), ensure_ascii=False)}
    return graph.finish(graph.op("Softmax", logits, axis=1), len(classes), metadata=metadata)


def remove_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """torch's exporter attaches a stack trace with local paths to each node, which can be larger than the weights."""
    for entry in (*model.graph.node, *model.graph.initializer):
        entry.ClearField("metadata_props")
        entry.ClearField("doc_string")
    return model


def _add_conversion(graph: GraphBuilder, target: Shape) -> str:
    """Resizes and converts `pixels` as the Preprocessor does, with Pillow's rounding after each pass."""
    source = graph.shape
    if target == source:
        return "pixels"

    def round_levels(x: str) -> str:
        return graph.op("Floor", graph.op("Add", x, 0.5 + _ROUNDING_TOLERANCE))

    x = graph.op(
        "Reshape", graph.op("Cast", "pixels", to=onnx.TensorProto.FLOAT), [-1, *source.image_size, source.channels]
    )
    x = graph.op("Transpose", x, perm=[0, 3, 1, 2])
    x = round_levels(graph.op("MatMul", x, _compute_resampling_matrix(source.width, target.width)))
    x = round_levels(graph.op("MatMul", _compute_resampling_matrix(source.height, target.height).T, x))
    x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
    if target.channels < source.channels:
        x = round_levels(graph.op("MatMul", x, np.array(_LUMA_WEIGHTS)[:, None]))
    return graph.op("Cast", graph.op("Reshape", x, [-1, *target.axes]), to=onnx.TensorProto.UINT8)


def _compute_resampling_matrix(source_length: int, target_length: int) -> np.ndarray:
    return resize_image(np.eye(source_length, dtype=np.float32), (source_length, target_length))
