"""Inspects an arbitrary network by running it: its output layer and its supported memory format."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def capture_last_layer(network: nn.Module) -> Iterator[list[tuple[nn.Module, torch.Tensor]]]:
    """Yields a list whose only item, after a forward pass, is the last linear or conv layer called and its input."""
    captured: list[tuple[nn.Module, torch.Tensor]] = []

    def record_call(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        captured[:] = [(layer, tensor) for tensor in inputs[:1]]

    layers = [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record_call))
        yield captured


@torch.no_grad()
def find_head(network: nn.Module, images: torch.Tensor) -> nn.Module | None:
    """The output layer, by call order and not by declaration order."""
    with capture_last_layer(network) as captured:
        network.eval()(images[:2].contiguous() / 255)
    network.train()
    return captured[0][0] if captured else None


@torch.no_grad()
def choose_memory_format(network: nn.Module, images: torch.Tensor) -> torch.memory_format:
    """Converts `network` to channels-last, which is twice as fast, unless that breaks a `view` in its `forward`."""
    if images.device.type == "mps":  # channels-last batch norm has wrong gradients there before torch 2.14
        return torch.contiguous_format
    memory_format = torch.channels_last
    try:
        network.to(memory_format=memory_format).eval()(images[:2] / 255)
    except RuntimeError:
        network.to(memory_format=(memory_format := torch.contiguous_format))
    network.train()
    return memory_format
