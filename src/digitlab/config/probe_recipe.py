"""ProbeRecipe: the backbone, head and fine-tuning settings of a linear probe."""

from dataclasses import dataclass

import click

from digitlab.config.fields import NON_NEGATIVE, POSITIVE, Condition, Group, Settings, declare_setting
from digitlab.errors import DigitlabError

# All three have the Apache-2.0 license.
DINOV2_SMALL = "timm:vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "timm:vit_base_patch14_dinov2.lvd142m"
MOBILENET = "timm:mobilenetv3_large_100.ra_in1k"
_FROZEN = Condition(lambda recipe: not recipe.epochs, "epochs is 0, so the backbone is frozen")


@dataclass(frozen=True, kw_only=True)
class ProbeRecipe(Settings):
    backbone: str = declare_setting(
        Group.MODEL,
        DINOV2_SMALL,
        click.STRING,
        "Pretrained backbone: timm:NAME, or a directory with a timm model's config.json and model.safetensors.",
    )
    resolution: int = declare_setting(
        Group.MODEL,
        0,
        click.IntRange(0, 1024),
        "Backbone resolution: the side length of a square with the area of its input. 0 chooses by the image count.",
    )
    shrinkage: tuple[float, ...] = declare_setting(
        Group.MODEL,
        (0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
        POSITIVE,
        "Head regularization: the covariance shrinkages to cross-validate, in units of the mean feature variance.",
        separator=",",
    )
    epochs: float = declare_setting(
        Group.OPTIMIZATION, 0.0, NON_NEGATIVE, "Fine-tuning epochs: start from the fitted head. 0 freezes the backbone."
    )
    learning_rate: float = declare_setting(
        Group.OPTIMIZATION, 4e-5, POSITIVE, "Learning rate: the peak value for the last layer.", unused_if=[_FROZEN]
    )
    layer_decay: float = declare_setting(
        Group.OPTIMIZATION,
        0.8,
        click.FloatRange(0, 1, min_open=True),
        "Layer-wise learning rate decay: the ratio of each layer's learning rate to that of the next.",
        unused_if=[_FROZEN],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shrinkage:
            raise DigitlabError("shrinkage: needs at least one value")
