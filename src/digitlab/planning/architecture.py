"""Shape inference: the layers that a recipe's network has for one input shape, with their sizes."""

import math
from dataclasses import dataclass, replace

from digitlab.config.layers import Layer, parse_layers
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape

_LOW_RESOLUTION_SCALE = 0.75


@dataclass(frozen=True)
class ResolvedLayer:
    layer: Layer  # with the stride and padding that the input size allows
    input_shape: Shape
    output_shape: Shape
    has_bias: bool


def resolve_layers(recipe: NetworkRecipe, shape: Shape, class_count: int) -> list[ResolvedLayer]:
    """Ends with the output layer. Omits pooling and whitening where a side is under 2 pixels."""
    layers = parse_layers(recipe.layers)
    resolved_layers = []
    for index, declared_layer in enumerate([*layers, Layer("dense")]):
        layer, min_side = declared_layer, min(shape.image_size)
        if layer.kind in ("pool", "whitening") and min_side < 2:
            continue
        if layer.kind == "convolution":
            # A stride only saves time, and would discard too much detail of a small image.
            stride = layer.stride if min_side >= 8 * layer.stride else 1
            layer = replace(layer, stride=stride, padded=layer.padded or min_side < layer.kernel)
        size = max(1, round(layer.size * recipe.width)) if layer.size else class_count
        output_shape = _compute_output_shape(layer, shape, size)
        resolved_layers.append(ResolvedLayer(layer, shape, output_shape, not _is_followed_by_norm(layers[index + 1 :])))
        shape = output_shape
    return resolved_layers


def choose_low_resolution_shape(recipe: NetworkRecipe, shape: Shape) -> Shape:
    """The input of the first steps of progressive resizing: the smallest for which the network has the same layers."""

    def describe_network(input_shape: Shape) -> list[tuple[Layer, Shape | None]]:
        return [
            (resolved.layer, resolved.input_shape if resolved.layer.kind == "dense" else None)
            for resolved in resolve_layers(recipe, input_shape, class_count=2)
        ]

    if not recipe.low_resolution or "low_resolution" in recipe.find_unused_settings():
        return shape
    side = min(shape.image_size)
    candidates = (
        Shape(shape.channels, *(math.ceil(length * low_side / side) for length in shape.image_size))
        for low_side in range(math.ceil(_LOW_RESOLUTION_SCALE * side), side + 1)
    )
    return next(candidate for candidate in candidates if describe_network(candidate) == describe_network(shape))


def _compute_output_shape(layer: Layer, shape: Shape, size: int) -> Shape:
    match layer.kind:
        case "convolution":
            window = 1 if layer.padded else layer.kernel
            return Shape(size, *((length - window) // layer.stride + 1 for length in shape.image_size))
        case "whitening":
            return Shape(8 * shape.channels, *((length - 2) // layer.stride + 1 for length in shape.image_size))
        case "pool":
            return Shape(shape.channels, shape.height // 2, shape.width // 2)
        case "global_max" | "global_mean":
            return Shape(shape.channels, 1, 1)
        case "dense":
            return Shape(size, 1, 1)
    return shape


def _is_followed_by_norm(next_layers: list[Layer]) -> bool:
    """Whether batch norm follows, possibly after pooling. It then cancels the layer's bias."""
    return next((layer.kind for layer in next_layers if layer.kind != "pool"), None) == "norm"
