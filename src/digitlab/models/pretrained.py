"""Transfer learning: a pretrained timm model with its input preprocessing and a new output layer."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from digitlab.errors import DigitlabError

_MIN_SIDE_LENGTH = 128  # below this, a network pretrained at 224 pixels loses too much accuracy
_HEAD_GAIN = 4.0  # scales the logits, so that the new head learns quickly at a fine-tuning learning rate


class Pretrained(nn.Module):
    """Converts images in [0, 1] to the size, channels and normalization that the weights were trained with."""

    mean: torch.Tensor
    deviation: torch.Tensor  # the name is a stored state-dict key

    def __init__(self, body: nn.Module, pretrained_config: dict[str, Any], image_size: tuple[int, ...]) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("mean", torch.tensor(pretrained_config["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(pretrained_config["std"])[:, None, None])
        scale = max(1.0, min(_MIN_SIDE_LENGTH, pretrained_config["input_size"][1]) / min(image_size))
        # `min_input_size` comes from the attention block size, so each side must be a multiple of it.
        multiples = (pretrained_config.get("min_input_size") or (3, 32, 32))[1:]
        self.image_size = tuple(
            multiple * max(1, round(length * scale / multiple))
            for length, multiple in zip(image_size, multiples, strict=True)
        )
        if pretrained_config.get("fixed_input_size"):
            self.image_size = tuple(pretrained_config["input_size"][1:])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[2:] != self.image_size:
            images = functional.interpolate(images, self.image_size, mode="bilinear")
        logits: torch.Tensor = self.body((images - self.mean) / self.deviation)
        return logits * _HEAD_GAIN


def build_pretrained_network(name: str, is_pretrained: bool, shape: tuple[int, ...], class_count: int) -> nn.Module:
    import timm

    if ":" in name or not timm.is_model(name):  # the name can come from a stored run, so reject paths and URLs
        raise DigitlabError(f"network: timm has no model {name!r}; timm.list_models(pretrained=True) lists them")
    body: Any = timm.create_model(name, pretrained=is_pretrained, num_classes=class_count)
    for head in find_output_layers(body):
        nn.init.zeros_(head.weight)  # a random head would backpropagate noise into the pretrained layers
    return Pretrained(body, body.pretrained_cfg, shape[1:])


def find_output_layers(body: Any) -> list[nn.Linear | nn.Conv2d]:
    """The layers of a timm model that produce logits. A distilled model has two, and some wrap theirs in a module."""
    classifiers = body.get_classifier()
    modules = nn.ModuleList(classifiers if isinstance(classifiers, tuple) else [classifiers]).modules()
    return [
        layer for layer in modules if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == body.num_classes
    ]
