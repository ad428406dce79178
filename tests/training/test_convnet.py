"""The initial weights of a network that is built from `layers`."""

import torch

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network, fit_whitening


def test_stride_1_whitening_decorrelates_overlapping_patches():
    torch.manual_seed(0)
    images = (torch.rand(200, 1, 12, 12).cumsum(3) * 40).remainder(255).byte()
    network = build_network(NetworkRecipe(layers="whites1 gelu"), Shape(1, 12, 12), 2)
    fit_whitening(network, images)
    features = network[0](images / 255)
    assert features.shape == (200, 8, 11, 11)
    torch.testing.assert_close(features[:, :4].transpose(0, 1).flatten(1).cov(), torch.eye(4), atol=0.25, rtol=0)


def test_identity_init_copies_the_input_channels_and_leaves_the_other_filters_random():
    network = build_network(NetworkRecipe(layers="c8 c4k5", identity_init=True), Shape(3, 8, 8), 2)
    for convolution in network[:2]:
        torch.nn.init.zeros_(convolution.bias)
    images = torch.rand(2, 3, 8, 8)
    features = network[:2](images)
    torch.testing.assert_close(features[:, :3], images)
    assert features[:, 3].std() > 0
