"""ONNX export of an arbitrary network with `torch.onnx.export`."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator

import onnx
import torch
from torch import nn

from digitlab.data.shape import Shape
from digitlab.inference.merged_onnx import remove_metadata
from digitlab.inference.onnx_graph import OPSET


def export_with_torch(network: nn.Module, shape: Shape) -> onnx.ModelProto:
    """Returns a graph from images in [0, 1] to logits, with a dynamic batch size."""
    network = copy.deepcopy(network).to(memory_format=torch.contiguous_format).eval()
    # With gradients disabled, attention uses a fused kernel that cannot be exported.
    with _silence_exporter(), torch.enable_grad():
        program = torch.onnx.export(
            network,
            (torch.zeros(2, *shape),),
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    return remove_metadata(program.model_proto)


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppresses the exporter's verbose logs, warnings and stderr output."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
