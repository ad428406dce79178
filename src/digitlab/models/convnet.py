"""Builds a PyTorch network from a recipe's layer list."""

import contextlib
import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.errors import TrainingError
from digitlab.planning.architecture import resolve_layers

# Higher than torch's default of 0.1, because the shortest recipes take only about 100 steps.
NORM_MOMENTUM = 0.2
MAX_PARAMETERS = 500_000_000
_WHITENING_PATCH_COUNT = 500_000


class Standardize(nn.Module):
    mean: torch.Tensor
    deviation: torch.Tensor  # the name is a stored state-dict key

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("deviation", torch.tensor(std))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.deviation


class Whitening(nn.Conv2d):
    """PCA whitening of 2x2 patches, as in cifar10-airbench. Fitted once and frozen, which saves a backward pass."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, 8 * channels, 2, stride)
        self.requires_grad_(False)

    def fit(self, images: torch.Tensor) -> None:
        patches = functional.unfold(images, 2, stride=2).transpose(1, 2).flatten(0, 1)
        variances, eigenvectors = torch.linalg.eigh(patches.T.cov())
        filters = eigenvectors.T / (variances[:, None] + 5e-4).sqrt()
        filters = torch.cat([filters, -filters])  # both signs, so that a following ReLU loses no information
        self.weight.copy_(filters.view_as(self.weight))
        self.bias.copy_(-filters @ patches.mean(0))  # type: ignore[union-attr]


class Residual(nn.Module):
    """A residual block of `depth` padded convolutions, each followed by batch norm and an activation."""

    def __init__(self, channels: int, depth: int, uses_gelu: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for _ in range(depth):
            self.branch.append(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
            self.branch.append(nn.BatchNorm2d(channels, momentum=NORM_MOMENTUM))
            self.branch.append(nn.GELU() if uses_gelu else nn.ReLU(inplace=True))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        residual: torch.Tensor = self.branch(features)
        return features + residual


class _SkipInitialization(TorchFunctionMode):
    """Skips weight initialization, which on the meta device imports SymPy and takes half a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func in (nn.init.uniform_, nn.init.kaiming_uniform_) else func(*args, **kwargs or {})


def build_network(
    recipe: NetworkRecipe, shape: Shape, class_count: int, mean_and_std: tuple[float, float] = (0.0, 1.0)
) -> nn.Sequential:
    """Maps (N, C, H, W) images in [0, 1] to logits. Pooling is skipped where a side is under 2 pixels."""
    parameter_count = math.inf
    suppress_size_overflow = contextlib.suppress(RuntimeError, TypeError)
    with torch.device("meta"), _SkipInitialization(), suppress_size_overflow:
        parameter_count = sum(
            parameter.numel() for parameter in _build_layers(recipe, shape, class_count, mean_and_std).parameters()
        )
    if parameter_count > MAX_PARAMETERS:
        raise TrainingError(
            f"the network is over the limit of {MAX_PARAMETERS:,} parameters in memory; "
            f"lower width (now {recipe.width:g}) or the sizes in layers"
        )
    network = _build_layers(recipe, shape, class_count, mean_and_std)
    if recipe.identity_init:
        _initialize_as_identity(network)
    return network


def _initialize_as_identity(network: nn.Sequential) -> None:
    """The first filters of each convolution copy its input channels, as in cifar10-airbench. The rest stay random."""
    for module in network.modules():
        if type(module) is nn.Conv2d:
            nn.init.dirac_(module.weight.data[: module.in_channels])


def fit_whitening(network: nn.Sequential, images: torch.Tensor) -> None:
    for index, module in enumerate(network):
        if isinstance(module, Whitening):
            row_count = max(2, 4 * _WHITENING_PATCH_COUNT // images[0, 0].numel())
            module.fit(network[:index](images[:row_count] / 255))


def _build_layers(
    recipe: NetworkRecipe, shape: Shape, class_count: int, mean_and_std: tuple[float, float]
) -> nn.Sequential:
    modules: list[nn.Module] = []
    if recipe.standardize:
        modules.append(Standardize(*mean_and_std))
    elif recipe.ground == "light":  # invert, so that zero padding matches the background
        modules.append(Standardize(1.0, -1.0))
    is_flat = False
    for resolved in resolve_layers(recipe, shape, class_count):
        layer, channels, size = resolved.layer, resolved.input_shape.channels, resolved.output_shape.channels
        dropout_rate = recipe.dropout if layer.rate is None else layer.rate
        match layer.kind:
            case "convolution":
                padding = layer.kernel // 2 if layer.padded else 0
                modules.append(nn.Conv2d(channels, size, layer.kernel, layer.stride, padding, bias=resolved.has_bias))
            case "whitening":
                modules.append(Whitening(channels, layer.stride))
            case "residual":
                modules.append(Residual(channels, layer.depth, layer.uses_gelu))
            case "dense":
                if not is_flat:
                    modules.append(nn.Flatten())
                modules.append(nn.Linear(math.prod(resolved.input_shape), size, bias=resolved.has_bias))
                is_flat = True
            case "pool":
                modules.append(nn.MaxPool2d(2))
            case "global_max":
                modules.append(nn.AdaptiveMaxPool2d(1))
            case "global_mean":
                modules.append(nn.AdaptiveAvgPool2d(1))
            case "norm":
                modules.append((nn.BatchNorm1d if is_flat else nn.BatchNorm2d)(channels, momentum=NORM_MOMENTUM))
            case "relu":
                modules.append(nn.ReLU(inplace=True))
            case "gelu":
                modules.append(nn.GELU())
            case "dropout" if dropout_rate:
                modules.append(nn.Dropout(dropout_rate))
            case "channel_dropout" if dropout_rate:
                modules.append(nn.Dropout2d(dropout_rate))
    return nn.Sequential(*modules)
