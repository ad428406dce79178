"""Builds the ONNX graph of a plain timm vision transformer, for any input size.

This takes a second, where torch's exporter takes twenty for each size. The last block computes only the class token.
"""

from typing import Any

import numpy as np
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from digitlab.inference.onnx_graph import GraphBuilder


def is_plain_transformer(module: Any) -> bool:
    """Checks the structure only. The caller compares the graph's outputs with the module's."""
    return (
        type(module) is VisionTransformer
        and module.global_pool == "token"
        and module.pos_embed is not None
        and isinstance(getattr(module.patch_embed, "proj", None), nn.Conv2d)
        and isinstance(module.norm, nn.LayerNorm)
        and all(type(block) is Block and type(block.mlp) is Mlp for block in module.blocks)
    )


def add_transformer(graph: GraphBuilder, images: str, module: Any) -> str:
    """From normalized images of shape (rows, 3, height, width) to class tokens."""
    width, projection = module.embed_dim, module.patch_embed.proj
    patches = graph.op("Conv", images, *_get_arrays(projection), strides=projection.stride)
    positions = module.pos_embed.detach().numpy()
    prefix = np.concatenate([token.detach() for token in (module.cls_token, module.reg_token) if token is not None], 1)
    if not module.no_embed_class:
        prefix, positions = prefix + positions[:, : prefix.shape[1]], positions[:, prefix.shape[1] :]
    positions = positions.reshape(1, *module.patch_embed.grid_size, width).transpose(0, 3, 1, 2)
    x = graph.op("Add", patches, graph.resize_bicubic(positions, graph.op("Shape", patches, start=2)))
    x = graph.op("Transpose", graph.op("Reshape", x, [0, width, -1]), perm=[0, 2, 1])
    prefix_shape = graph.op("Concat", graph.op("Shape", images, end=1), [1, 1], axis=0)
    x = graph.op("Concat", graph.op("Expand", prefix, prefix_shape), x, axis=1)
    for block in module.blocks:
        x = _add_block(graph, x, block, is_last=block is module.blocks[-1])
    return graph.op("Flatten", _add_layer_norm(graph, x, module.norm))


def _add_block(graph: GraphBuilder, x: str, block: Any, is_last: bool) -> str:
    attention = block.attn
    keys = queries = _add_layer_norm(graph, x, block.norm1)
    if is_last:
        x, queries = (graph.op("Slice", tokens, [0], [1], [1]) for tokens in (x, queries))

    def add_heads(tokens: str, index: int, axes: list[int]) -> str:
        projected = _add_linear(graph, tokens, *(np.split(array, 3)[index] for array in _get_arrays(attention.qkv)))
        return graph.op("Transpose", graph.op("Reshape", projected, [0, 0, attention.num_heads, -1]), perm=axes)

    scores = graph.op("MatMul", add_heads(queries, 0, [0, 2, 1, 3]), add_heads(keys, 1, [0, 2, 3, 1]))
    weights = graph.op("Softmax", graph.op("Mul", scores, attention.scale), axis=-1)
    values = graph.op("Transpose", graph.op("MatMul", weights, add_heads(keys, 2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    branch = _add_linear(graph, graph.op("Reshape", values, [0, 0, -1]), *_get_arrays(attention.proj))
    x = _add_residual(graph, x, branch, block.ls1)
    hidden = _add_linear(graph, _add_layer_norm(graph, x, block.norm2), *_get_arrays(block.mlp.fc1))
    branch = _add_linear(graph, graph.op("Gelu", hidden), *_get_arrays(block.mlp.fc2))
    return _add_residual(graph, x, branch, block.ls2)


def _add_residual(graph: GraphBuilder, x: str, branch: str, layer_scale: nn.Module) -> str:
    for gain in _get_arrays(layer_scale):
        branch = graph.op("Mul", branch, gain)
    return graph.op("Add", x, branch)


def _add_linear(graph: GraphBuilder, x: str, weight: np.ndarray, bias: np.ndarray | None = None) -> str:
    x = graph.op("MatMul", x, graph.add_half_constant(weight.T))
    return x if bias is None else graph.op("Add", x, bias)


def _add_layer_norm(graph: GraphBuilder, x: str, norm: nn.LayerNorm) -> str:
    return graph.op("LayerNormalization", x, *_get_arrays(norm), epsilon=norm.eps)


def _get_arrays(module: nn.Module) -> list[np.ndarray]:
    return [parameter.detach().numpy() for parameter in module.parameters()]
