"""Builds and runs ONNX graphs that take uint8 `pixels` (rows, height, width[, 3]) and return `probabilities`.

Graphs are built node by node: that takes milliseconds where the exporters take seconds for each
ensemble member, and it lets KNN and SVM run as matrix products.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from digitlab.data.image_ops import get_border_pixels
from digitlab.data.profiling import INVERTED_BORDER_THRESHOLD
from digitlab.data.shape import Shape

OPSET = 20
_OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 5)]
_IR_VERSION = 10
_ONNX_BATCH_SIZE = 128
_MIN_SHARED_BYTES = 4096


class GraphBuilder:
    def __init__(self, shape: Shape, polarity: str | None = None) -> None:
        """If `polarity` is "dark" or "light", images with the opposite background are inverted."""
        self.shape = shape
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._polarity = polarity
        self._included_names: dict[tuple[int, tuple[int, ...], bytes], str] = {}

    @cached_property
    def scaled_rows(self) -> str:
        """The flattened images, scaled from 0 to 1."""
        rows = self.op("Div", self.op("Cast", self.op("Flatten", "pixels"), to=TensorProto.FLOAT), 255.0)
        return self._normalize_polarity(rows, self._polarity) if self._polarity else rows

    def _normalize_polarity(self, rows: str, polarity: str) -> str:
        foreground = self.op("Sub", 1.0, rows) if polarity == "light" else rows
        minima, maxima = self.op("ReduceMin", foreground, [1]), self.op("ReduceMax", foreground, [1])
        border_indices = get_border_pixels(np.arange(math.prod(self.shape)).reshape(1, *self.shape.image_size))[0]
        border_means = self.op("MatMul", foreground, np.bincount(border_indices)[:, None] / len(border_indices))
        threshold = self.op("Mul", self.op("Sub", maxima, minima), INVERTED_BORDER_THRESHOLD)
        is_inverted = self.op("Greater", self.op("Sub", border_means, self.op("Add", minima, 1e-4)), threshold)
        # Dividing by the maximum maps an inverted image's background to 0, however dim it is.
        gain = self.op("Where", is_inverted, self.op("Div", -1.0, maxima), 1.0)
        foreground = self.op(
            "Add", self.op("Mul", foreground, gain), self.op("Cast", is_inverted, to=TensorProto.FLOAT)
        )
        return self.op("Sub", 1.0, foreground) if polarity == "light" else foreground

    def add_scaled_images(self) -> str:
        """The images scaled from 0 to 1, of shape (rows, channels, height, width)."""
        if self.shape.channels == 1:
            return self.op("Reshape", self.scaled_rows, [-1, *self.shape])
        return self.op("Transpose", self.op("Reshape", self.scaled_rows, [-1, *self.shape.axes]), perm=[0, 3, 1, 2])

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output's name. An input is such a name, or a constant."""
        return self.add_multi_output_op(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_op(self, op_type: str, output_count: int, *inputs: Any, **attributes: Any) -> list[str]:
        output_names = [f"{op_type}_{len(self.nodes)}_{index}" for index in range(output_count)]
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        self.nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names

    def resize_bicubic(self, images: Any, size: Any) -> str:
        """As Pillow and PyTorch resize with antialiasing. `images` have the axes (rows, channels, height, width)."""
        sizes = self.op("Concat", self.op("Shape", images, end=2), size, axis=0)
        return self.op(
            "Resize", images, "", "", sizes, mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1
        )

    def add_half_constant(self, array: np.ndarray) -> str:
        """Stores `array` in fp16. The runtime converts it once, when it loads the graph."""
        return self.op("Cast", self._add_array(array.astype(np.float16)), to=TensorProto.FLOAT)

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        return self._add_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))

    def _add_array(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def include(self, model: onnx.ModelProto, input_name: str) -> str:
        """Inlines `model`, which has one input and one output, and returns its output's name.

        A large constant that was included before, such as a shared backbone's weight, is stored once.
        """
        subgraph = onnx.compose.add_prefix_graph(model.graph, f"part{len(self.nodes)}_")
        for constant in subgraph.initializer:
            content = constant.data_type, tuple(constant.dims), constant.raw_data
            name = self._included_names.setdefault(content, constant.name)
            if name == constant.name or len(content[2]) < _MIN_SHARED_BYTES:
                self.constants.append(constant)
            else:
                self.nodes.append(helper.make_node("Identity", [name], [constant.name]))
        self.nodes += [helper.make_node("Identity", [input_name], [subgraph.input[0].name]), *subgraph.node]
        return str(subgraph.output[0].name)

    def describe_pixels(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["rows", *self.shape.axes])

    def finish(
        self,
        result_name: str,
        output_width: int,
        output_name: str = "probabilities",
        metadata: dict[str, str] | None = None,
    ) -> bytes:
        """Serializes a graph whose input is `pixels`."""
        return self.serialize(result_name, self.describe_pixels(), describe_tensor(output_name, output_width), metadata)

    def serialize(
        self,
        result_name: str,
        input_info: onnx.ValueInfoProto,
        output_info: onnx.ValueInfoProto,
        metadata: dict[str, str] | None = None,
    ) -> bytes:
        nodes = [*self.nodes, helper.make_node("Identity", [result_name], [output_info.name])]
        graph = helper.make_graph(nodes, "digitlab", [input_info], [output_info], self.constants)
        domains = {node.domain for node in self.nodes}  # minimal runtimes may lack ai.onnx.ml, which only forests need
        model = helper.make_model(
            graph, opset_imports=[opset for opset in _OPSETS if opset.domain in domains], ir_version=_IR_VERSION
        )
        helper.set_model_props(model, metadata or {})
        return bytes(model.SerializeToString())


def describe_tensor(name: str, *row_shape: int | str) -> onnx.ValueInfoProto:
    """A float input or output with any number of rows. A string in `row_shape` names a dynamic axis."""
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", *row_shape])


class OnnxRunner:
    """Runs a graph in ONNX Runtime. Metrics use it, not PyTorch or scikit-learn, so they match the logged model."""

    def __init__(self, graph: bytes, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.iterate_batches(images)))

    def iterate_batches(self, images: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, max(1, len(images)), _ONNX_BATCH_SIZE):
            batch = np.asarray(images[start : start + _ONNX_BATCH_SIZE])  # `images` may be an `ImageView`
            yield self.session.run(None, {self.session.get_inputs()[0].name: batch})[0]


@dataclass(frozen=True)
class ModelComponent:
    """One term of a model's weighted mean of probabilities."""

    graph: bytes
    torch_weights: bytes | None = None
    weight: float = 1.0
    recipe: str | None = None  # YAML; needed to rebuild a network from `torch_weights`
    saw_holdout: bool = False  # trained on holdout rows, as refits and cross-validation folds are
    shape: Shape = field(kw_only=True)  # of its input
    # A probe's stem and backbone, which run before `graph`. Components that share one store it once.
    feature_graphs: tuple[bytes, ...] = field(default=(), kw_only=True, repr=False)
    pretrained: str | None = field(default=None, kw_only=True)  # the name and license of any pretrained weights

    @property
    def is_network(self) -> bool:
        return self.torch_weights is not None


def get_input_shapes(components: Sequence[ModelComponent]) -> list[Shape]:
    """The distinct input shapes, largest first. The first is the model's primary shape."""
    return sorted(
        {component.shape for component in components},
        key=lambda shape: (shape.height * shape.width, shape),
        reverse=True,
    )
