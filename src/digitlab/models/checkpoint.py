"""Network initialization, and stored weights for warm starts. An interrupted training uses `ResumeState` instead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import nn

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.image_view import Images
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.models.convnet import build_network, fit_whitening
from digitlab.models.pretrained import Pretrained, find_output_layers
from digitlab.training.tensors import compute_mean_and_std, to_tensor

_MAX_WHITENING_BYTES = 2**25  # more than `fit_whitening` reads

NetworkBuilder = Callable[[Shape, int], nn.Module]


@dataclass(frozen=True)
class Checkpoint:
    tensors: bytes = field(repr=False)  # in safetensors format
    class_count: int
    class_indices: Sequence[int] = ()  # for each current class, its index in the checkpoint's classes, or -1


def initialize_network(
    recipe: NetworkRecipe, images: Images, class_count: int, builder: NetworkBuilder | None
) -> nn.Module:
    if builder:
        return builder(Shape.from_images(images), class_count)
    mean_and_std = compute_mean_and_std(images) if recipe.standardize else (0, 1)
    network = build_network(recipe, Shape.from_images(images), class_count, mean_and_std)
    fit_whitening(network, to_tensor(images[: max(2, _MAX_WHITENING_BYTES // images[0].size)]))
    return network


def rebuild_network(
    recipe: NetworkRecipe, shape: Shape, checkpoint: Checkpoint, builder: NetworkBuilder | None
) -> nn.Module:
    with torch.random.fork_rng([]):  # weight initialization must not advance the caller's RNG
        network = (
            builder(shape, checkpoint.class_count) if builder else build_network(recipe, shape, checkpoint.class_count)
        )
    _load_state_dict(network, safetensors.torch.load(checkpoint.tensors))
    return network.eval()


def load_checkpoint(network: nn.Module, checkpoint: Checkpoint, head: nn.Module | None) -> None:
    """In the output layer, known classes are remapped to their new indices and new classes keep initial weights."""
    stored, initial = safetensors.torch.load(checkpoint.tensors), network.state_dict()
    class_indices = torch.tensor(checkpoint.class_indices)
    if not torch.equal(class_indices, torch.arange(checkpoint.class_count)):
        heads = [head, *(find_output_layers(network.body) if isinstance(network, Pretrained) else [])]
        prefixes = [name for name, module in network.named_modules() if module in heads]
        for name in {f"{prefix}.{suffix}" for prefix in prefixes for suffix in ("weight", "bias")} & set(stored):
            if len(stored[name]) == checkpoint.class_count and stored[name].shape[1:] == initial[name].shape[1:]:
                initial[name][class_indices >= 0] = stored[name][class_indices[class_indices >= 0]]
                stored[name] = initial[name]
    _load_state_dict(network, stored)


def serialize_weights(network: nn.Module) -> bytes:
    return safetensors.torch.save({name: tensor.clone().contiguous() for name, tensor in network.state_dict().items()})


def _load_state_dict(network: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise DigitlabError(
            f"network: its architecture does not match the model's weights ({cause}); "
            "pass the network that the model was trained with"
        ) from None
