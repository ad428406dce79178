"""Winograd convolution equals direct convolution, and replaces it only where it is supported and faster."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.training import winograd
from digitlab.training.device import use_fast_kernels

CPU = Hardware("cpu", "fp32", 1)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 2e-4 * expected.norm()


def count_winograd_calls(layer, features, hardware=CPU):
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve, use_fast_kernels(hardware):
        layer(features)
    return convolve.call_count


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(("height", "width"), [(3, 3), (4, 7), (8, 8), (10, 5), (9, 17), (31, 14)])
@pytest.mark.parametrize("batch_size", [1, 300], ids=["one chunk", "several chunks"])
def test_the_output_and_both_gradients_equal_those_of_direct_convolution(batch_size, height, width, padding):
    torch.manual_seed(0)
    inputs = torch.randn(batch_size, 5, height, width, requires_grad=True), torch.randn(6, 5, 3, 3, requires_grad=True)
    actual, expected = winograd.convolve(*inputs, padding), functional.conv2d(*inputs, padding=padding)
    assert_close(actual, expected)
    output_gradient = torch.randn(expected.shape)
    gradients = (torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize(("memory_format", "call_count"), [(torch.channels_last, 2), (torch.contiguous_format, 0)])
def test_a_network_keeps_its_memory_format_and_its_gradients(memory_format, call_count):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.SiLU(inplace=True),
    ).to(memory_format=memory_format)
    features = torch.randn(32, 64, 7, 7).contiguous(memory_format=memory_format)
    with torch.inference_mode():  # fills the cache of transforms, which training then uses
        assert count_winograd_calls(network, features) == call_count
    with use_fast_kernels(CPU):
        actual = network(features)
    expected = network(features)
    assert actual.stride() == expected.stride()
    gradients = (torch.autograd.grad(output.square().sum(), network.parameters()) for output in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 2},
        {"padding": (1, 0)},
        {"kernel_size": 5},
        {"kernel_size": (3, 1)},
        {"in_channels": 1},
    ],
    ids=str,
)
def test_an_unsupported_or_narrow_layer_uses_direct_convolution(settings):
    layer = nn.Conv2d(**{"in_channels": 64, "out_channels": 64, "kernel_size": 3} | settings).to(
        memory_format=torch.channels_last
    )
    assert count_winograd_calls(layer, torch.zeros(32, layer.in_channels, 8, 8)) == 0


def test_only_fp32_on_a_cpu_uses_it():
    layer, features = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last), torch.zeros(32, 64, 8, 8)
    assert count_winograd_calls(layer, features) == 1
    assert count_winograd_calls(layer, features, Hardware("cpu", "bf16", 1)) == 0
    assert count_winograd_calls(layer, features, Hardware("cuda", "fp32", 1)) == 0
