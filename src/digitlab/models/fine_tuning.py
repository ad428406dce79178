"""Fine-tunes a probe from its fitted head, with layer-wise learning rate decay (LP-FT; Kumar et al., 2022)."""

import copy
from dataclasses import replace

import torch
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.nn import functional

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.models.backbone_module import export_at_size, export_transformer, round_weights
from digitlab.models.family import FitRequest, FitResult
from digitlab.models.linear_head import LinearHead
from digitlab.models.model_factory import ModelFactory
from digitlab.models.network_families import NetworkFamily
from digitlab.models.probe_family import Probe

_BATCH_SIZE = 32


class ProbeNetwork(nn.Module):
    """Computes what the probe's ONNX graphs do, from images in [0, 1]."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, probe: Probe, layer_decay: float) -> None:
        super().__init__()
        self.size, self.body = probe.backbone.size, probe.backbone.load_module()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(probe.backbone.info, name))[:, None, None])
        self.head = nn.Linear(*reversed(probe.head.weight.shape))
        self.head.load_state_dict({name: torch.from_numpy(array) for name, array in vars(probe.head).items()})
        groups = param_groups_layer_decay(self.body, layer_decay=layer_decay)
        self.lr_scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}

    def train(self, mode: bool = True) -> "ProbeNetwork":
        """The body stays in eval mode, so that batch statistics do not move the features away from the head."""
        super().train(mode)
        self.body.eval()
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=True)
        features = self.body((images - self.mean) / self.std)
        with torch.autocast(images.device.type, enabled=False):  # the head's weights are too large for bf16
            logits: torch.Tensor = self.head(functional.normalize(features.float()))
        return logits


def fine_tune_probe(probe: Probe, recipe: ProbeRecipe, request: FitRequest) -> FitResult:
    profile = request.dataset.profile
    network_recipe = NetworkRecipe(
        made_by=recipe.backbone,
        epochs=recipe.epochs,
        batch_size=_BATCH_SIZE,
        optimizer="adamw",
        learning_rate=recipe.learning_rate,
        weight_decay=0.05,
        schedule="cosine",
        warmup=0.1,
        augment=True,
        ground=profile.ground,
        flip=not profile.is_flip_sensitive,
        zoom=0.2,
        fade=0.2,
    )
    factory = ModelFactory(recipe.backbone, b"", function=lambda *_: ProbeNetwork(probe, recipe.layer_decay))
    result = NetworkFamily("probe", network_recipe, factory).fit(request)
    body = round_weights(result.model.body)
    graph = export_transformer(body) or export_at_size(body, probe.backbone.size)
    backbone = replace(probe.backbone, graph=graph, load_module=lambda: copy.deepcopy(body))
    head = LinearHead(*(parameter.detach().numpy() for parameter in result.model.head.parameters()))
    return replace(result, model=Probe(backbone, head))
