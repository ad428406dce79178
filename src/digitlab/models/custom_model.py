"""Validation of a custom network (`--network`). Only code that is passed to the current call is executed."""

from typing import TYPE_CHECKING

import numpy as np

from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.console import print_line
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.errors import DigitlabError
from digitlab.inference.onnx_graph import OnnxRunner

if TYPE_CHECKING:
    from digitlab.models.model_factory import ModelFactory

_TOLERANCE = 2e-3  # absolute, on probabilities


def validate_model_factory(model_factory: "ModelFactory", dataset: Dataset) -> str:
    """Checks the backward pass and the ONNX export before training. Returns the value of the recipe's `made_by`."""
    import torch

    from digitlab.models.model_factory import get_source
    from digitlab.models.network_onnx import export_network
    from digitlab.training.tensors import to_tensor

    print_line(f"Checking that {model_factory.title} trains and can be exported")
    images = dataset.images[:3]
    pixels = to_tensor(images).contiguous() / 255
    with torch.random.fork_rng([]), torch.enable_grad():
        network = model_factory(dataset.shape, len(dataset.classes))
        with model_factory.wrap_user_errors("fails in training"):
            network(pixels).sum().backward()
        with model_factory.wrap_user_errors("cannot be exported to ONNX"):
            expected = network.eval()(pixels).softmax(1).detach().numpy()
            recipe = NetworkRecipe(made_by=model_factory.title)
            predict = OnnxRunner(export_network(network, recipe, dataset.shape, np.empty(0)), 1)
            unbatched = np.concatenate([predict(images[row : row + 1]) for row in range(len(images))])
            batched = predict(images)
    if not all(np.allclose(actual, expected, atol=_TOLERANCE) for actual in (unbatched, batched)):
        raise DigitlabError(
            f"network: {model_factory.title} gives ONNX and PyTorch outputs that differ by more than "
            f"atol={_TOLERANCE}; in eval mode, forward must be deterministic and independent of other rows in the batch"
        )
    if model_factory.title.startswith(PRETRAINED_PREFIX):
        return model_factory.title
    # A notebook function has no source file, so the source of every module class that it uses is hashed too.
    module_classes = dict.fromkeys(type(module) for module in network.modules())
    class_sources = "" if model_factory.import_directory else "".join(map(get_source, module_classes))
    return f"{model_factory.title} {compute_digest(model_factory.sources, class_sources, repr(network))[:12]}"
