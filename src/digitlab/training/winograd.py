"""Winograd convolution (Lavin and Gray, 2016) for training in fp32 on a CPU, where torch has only direct convolution.

A tile of m x m outputs of a 3x3 convolution takes (m + 2)^2 multiplications instead of 9 m^2.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

# Interpolation points, besides infinity. All nine give tiles of 8 outputs; more would lose too much precision.
_POINTS = 0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4
_MAX_TILE_LENGTH = len(_POINTS) - 1
_CHUNK_TILES = 128  # per thread; more would not stay in the cache, and fewer would make the products memory-bound
# Memory traffic, in multiply-adds of equal duration: for each transformed feature, and each transformed weight.
_FEATURE_OVERHEAD, _WEIGHT_OVERHEAD = 20, 30
_MAX_COST_RATIO = 0.8


class _AxisTransforms(NamedTuple):
    """For one image axis. The rows of `input` and `output` are ordered by interpolation point, then by tile."""

    input: torch.Tensor  # (points x tiles, input length)
    output: torch.Tensor  # (points x tiles, output length)
    kernel: torch.Tensor  # (points, 3)


class WinogradMode(TorchFunctionMode):
    """Replaces each `conv2d` for which Winograd's algorithm is faster. The choice depends only on shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and _is_supported(*args):  # as `nn.Conv2d` calls it
            features, weight, bias, _, padding, *_ = args
            if estimate_cost_ratio(features.shape, len(weight), padding[0]) <= _MAX_COST_RATIO:
                output = convolve(features, weight, padding[0])
                return output if bias is None else output + bias[:, None, None]
        return func(*args, **kwargs or {})


def convolve(features: torch.Tensor, weight: torch.Tensor, padding: int) -> torch.Tensor:
    """`conv2d` for a 3x3 kernel with stride 1. The result is channels-last."""
    axes = [_build_transforms(length, padding) for length in features.shape[2:]]
    output: torch.Tensor = _WinogradConvolution.apply(features.movedim(1, -1), weight, *axes)
    return output.movedim(-1, 1)


@functools.cache
def estimate_cost_ratio(shape: torch.Size, output_channels: int, padding: int) -> float:
    """The time of `convolve` as a fraction of the time of direct convolution, for features of `shape`."""
    batch_size, channels, height, width = shape
    output_height, output_width = height + 2 * padding - 2, width + 2 * padding - 2
    (row_tiles, row_points), (column_tiles, column_points) = map(_choose_tiles, (output_height, output_width))
    weight_count = channels * output_channels
    feature_cost = weight_count + (channels + output_channels) * (height + width + _FEATURE_OVERHEAD)
    point_cost = row_tiles * column_tiles * feature_cost + _WEIGHT_OVERHEAD * weight_count / batch_size
    return row_points * column_points * point_cost / (9 * output_height * output_width * weight_count)


def _is_supported(features: torch.Tensor, weight: torch.Tensor, _bias: Any, *settings: Any) -> bool:
    return (
        settings in (((1, 1), (0, 0), (1, 1), 1), ((1, 1), (1, 1), (1, 1), 1))  # stride, padding, dilation, groups
        and weight.is_contiguous(memory_format=torch.channels_last)  # so the network accepts channels-last outputs
        and features.dim() == 4
        and features.dtype == weight.dtype == torch.float32
        and weight.shape[1:] == (features.shape[1], 3, 3)
        and len(features) > 0
        and min(features.shape[2:]) >= 3
    )


def _choose_tiles(output_length: int) -> tuple[int, int]:
    """Returns the number of tiles along an axis, and the interpolation points of each."""
    tile_count = math.ceil(output_length / _MAX_TILE_LENGTH)
    return tile_count, math.ceil(output_length / tile_count) + 2


@functools.cache
@torch.inference_mode(False)  # the cached tensors are also used in training
def _build_transforms(input_length: int, padding: int) -> _AxisTransforms:
    """Toom-Cook matrices, with the tiling and the zero padding folded in."""
    output_length = input_length + 2 * padding - 2
    tile_count, point_count = _choose_tiles(output_length)
    tile_length = point_count - 2

    def build_vandermonde(column_count: int) -> np.ndarray:
        finite_rows = np.vander(_POINTS[: point_count - 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    def repeat_for_tiles(matrix: np.ndarray, start: int, length: int) -> np.ndarray:
        tiled = np.zeros((point_count, tile_count, tile_count * tile_length + 2))
        for tile in range(tile_count):
            tiled[:, tile, tile * tile_length :][:, : matrix.shape[1]] = matrix
        return tiled[..., start : start + length].reshape(-1, length)

    matrices = (
        repeat_for_tiles(np.linalg.inv(build_vandermonde(point_count)).T, padding, input_length),
        repeat_for_tiles(build_vandermonde(tile_length), 0, output_length),
        build_vandermonde(3),
    )
    return _AxisTransforms(*(torch.tensor(matrix, dtype=torch.float32).contiguous() for matrix in matrices))


class _WinogradConvolution(torch.autograd.Function):
    """For features of shape (N, H, W, C). Autograd's own backward pass would not keep a chunk in the cache."""

    @staticmethod
    def forward(
        context: Any, features: torch.Tensor, weight: torch.Tensor, rows: _AxisTransforms, columns: _AxisTransforms
    ) -> torch.Tensor:
        output_channels, channels = weight.shape[:2]
        kernel_transform = torch.kron(columns.kernel, rows.kernel)
        kernels = (kernel_transform @ weight.permute(3, 2, 1, 0).reshape(9, -1)).view(-1, channels, output_channels)
        tile_count = len(rows.input) * len(columns.input) // len(kernels)
        chunk_size = math.ceil(torch.get_num_threads() * _CHUNK_TILES / tile_count)
        output = features.new_empty(len(features), rows.output.shape[1], columns.output.shape[1], output_channels)
        points, chunks = (len(columns.kernel), len(rows.kernel)), []
        for chunk, output_chunk in zip(features.split(chunk_size), output.split(chunk_size), strict=True):
            chunks.append(_transform(chunk, rows.input, columns.input, points))
            _transform_back(chunks[-1] @ kernels, rows.output, columns.output, points, output_chunk)
        context.save_for_backward(kernel_transform, kernels, *chunks)
        context.layout = features.shape, chunk_size, rows, columns, points
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel_transform, kernels, *chunks = context.saved_tensors
        shape, chunk_size, rows, columns, points = context.layout
        feature_gradient, kernel_gradient = output_gradient.new_empty(shape), torch.empty_like(kernels)
        for chunk, source, destination in zip(
            chunks, output_gradient.split(chunk_size), feature_gradient.split(chunk_size), strict=True
        ):
            gradient = _transform(source, rows.output, columns.output, points)
            kernel_gradient.baddbmm_(chunk.mT, gradient, beta=int(chunk is not chunks[0]))  # 0 overwrites
            if context.needs_input_grad[0]:
                _transform_back(gradient @ kernels.mT, rows.input, columns.input, points, destination)
        weight_gradient = (kernel_transform.T @ kernel_gradient.flatten(1)).view(3, 3, *kernels.shape[1:])
        input_gradient = feature_gradient if context.needs_input_grad[0] else None
        return input_gradient, weight_gradient.permute(3, 2, 1, 0), None, None


def _transform(
    features: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, points: tuple[int, int]
) -> torch.Tensor:
    """From (N, H, W, C) to (column points x row points, tiles x N, C). `points` holds those two counts."""
    _, height, width, channels = features.shape
    result = torch.bmm(columns.expand(height, -1, -1), features.movedim(0, 2).reshape(height, width, -1))
    result = torch.bmm(rows.expand(points[0], -1, -1), result.view(height, points[0], -1).transpose(0, 1))
    return result.view(math.prod(points), -1, channels)


def _transform_back(
    features: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, points: tuple[int, int], output: torch.Tensor
) -> None:
    """The transpose of `_transform`. Writes to `output`."""
    _, height, width, channels = output.shape
    features = features.view(points[0], len(rows), -1)
    result = features.new_empty(height, points[0], features.shape[2])
    torch.bmm(rows.T.expand(points[0], -1, -1), features, out=result.transpose(0, 1))
    result = torch.bmm(columns.T.expand(height, -1, -1), result.view(height, len(columns), -1))
    output.copy_(result.view(height, width, -1, channels).movedim(2, 0))
