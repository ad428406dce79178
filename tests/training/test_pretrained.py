"""timm's architectures, built with random weights so that nothing is downloaded."""

import pytest
import torch

from digitlab.models.checkpoint import Checkpoint, load_checkpoint, serialize_weights
from digitlab.models.pretrained import build_pretrained_network
from digitlab.training.introspection import find_head

pytest.importorskip("timm")


@pytest.mark.parametrize(("image_size", "expected"), [((28, 28), (256, 256)), ((100, 400), (256, 512))])
def test_images_are_resized_to_a_multiple_of_min_input_size(image_size, expected):
    network = build_pretrained_network("eca_halonext26ts", False, (1, *image_size), 3).eval()
    with torch.no_grad():
        assert network(torch.zeros(1, 1, *image_size)).shape == (1, 3)
    assert network.image_size == expected


@pytest.mark.parametrize(
    "name",
    ["test_resnet", "deit_tiny_distilled_patch16_224", "repvit_m0_9"],
    ids=["linear", "distilled", "wrapped"],
)
def test_every_output_layer_starts_with_zero_weights(name):
    network = build_pretrained_network(name, False, (3, 32, 32), 5)
    network(torch.rand(2, 3, 32, 32))[0, 0].backward()
    shapes = {
        tuple(parameter.shape)
        for parameter in network.parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    assert {shape[0] for shape in shapes} == {5}


def test_a_warm_start_remaps_the_classes_of_both_heads_of_a_distilled_model():
    previous, network = (
        build_pretrained_network("deit_tiny_distilled_patch16_224", False, (3, 32, 32), count) for count in (3, 2)
    )
    for head in previous.body.get_classifier():
        torch.nn.init.normal_(head.weight)
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    load_checkpoint(network, Checkpoint(serialize_weights(previous), 3, [2, 0]), find_head(network, images))
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(images / 255), previous.eval()(images / 255)[:, [2, 0]])
