"""NetworkRecipe: the architecture, optimization and augmentation settings of a neural network."""

from dataclasses import dataclass

import click

from digitlab.config.fields import (
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Condition,
    Group,
    Settings,
    choice,
    declare_setting,
)
from digitlab.config.layers import parse_layers


def _require_choice(name: str, *choices: str) -> Condition:
    """Matches unless the setting `name` is one of `choices`."""
    return Condition(lambda recipe: getattr(recipe, name) not in choices, f"the {name} is {{{name}}}")


def _require_layer(kinds: set[str], reason: str) -> Condition:
    """Matches if `layers` has none of `kinds`. Never matches a custom network, whose layers are unknown."""
    return Condition(
        lambda recipe: not recipe.made_by and all(layer.kind not in kinds for layer in parse_layers(recipe.layers)),
        reason,
    )


_CUSTOM_NETWORK = Condition(lambda recipe: recipe.made_by, "--network defines the architecture")
_NO_SIZED_LAYER = Condition(
    lambda recipe: not any(layer.size for layer in parse_layers(recipe.layers)), "no layer has a size"
)
_NO_DEFAULT_DROPOUT = Condition(
    lambda recipe: (
        not any(layer.kind.endswith("dropout") and layer.rate is None for layer in parse_layers(recipe.layers))
    ),
    "no layer is a 'drop' or 'cdrop' without a rate; add one to layers",
)
_NO_HIDDEN_LAYER = _require_layer({"convolution", "residual", "dense"}, "there is no hidden layer")
_NO_BATCH_NORM = _require_layer({"norm", "residual"}, "no layer is 'bn'")
_NO_GLOBAL_POOLING = _require_layer({"global_max", "global_mean"}, "no layer is 'gmean' or 'gmax'")
_NO_STEP_DECAY = _require_choice("schedule", "step", "plateau")
_NOT_MONITORED = Condition(
    lambda recipe: not recipe.monitors_epochs, "no metric is monitored; set patience or keep_best"
)
_NO_AUGMENT = Condition(lambda recipe: not recipe.augment, "augment is false")
_NO_AUGMENT_OR_TTA = Condition(lambda recipe: not (recipe.augment or recipe.tta), "augment is false")
_ZERO_STRENGTH = Condition(lambda recipe: not recipe.augment_strength, "augment_strength is 0")
_NO_BACKGROUND = Condition(lambda recipe: recipe.ground == "none", "the images have no uniform background; see --kind")
_UNUSED_GEOMETRIC = _NO_AUGMENT_OR_TTA, _ZERO_STRENGTH
_UNUSED_STROKE = _NO_BACKGROUND, _NO_AUGMENT, _ZERO_STRENGTH


@dataclass(frozen=True, kw_only=True)
class NetworkRecipe(Settings):
    layers: str = declare_setting(
        Group.MODEL,
        "",
        click.STRING,
        "Architecture: the hidden layers, such as 'c32 bn relu pool d128 relu drop'.",
        unused_if=[_CUSTOM_NETWORK],
    )
    made_by: str = declare_setting(
        Group.MODEL,
        "",
        click.STRING,
        "Model factory: identifies the --network used instead of layers. Recorded, never executed.",
    )
    width: float = declare_setting(
        Group.MODEL,
        1.0,
        click.FloatRange(0, 64, min_open=True),
        "Width multiplier: scales the size of every hidden layer.",
        unused_if=[_CUSTOM_NETWORK, _NO_SIZED_LAYER],
    )
    dropout: float = declare_setting(
        Group.MODEL,
        0.0,
        FRACTION,
        "Dropout rate: for each 'drop' or 'cdrop' layer without a rate of its own.",
        unused_if=[_CUSTOM_NETWORK, _NO_DEFAULT_DROPOUT],
    )
    standardize: bool = declare_setting(
        Group.MODEL,
        False,
        click.BOOL,
        "Input standardization: by the training set's mean and standard deviation.",
        unused_if=[_CUSTOM_NETWORK],
    )
    identity_init: bool = declare_setting(
        Group.MODEL,
        False,
        click.BOOL,
        "Identity initialization: the first filters of each convolution start as copies of its input channels.",
        unused_if=[_CUSTOM_NETWORK, _require_layer({"convolution", "residual"}, "there is no convolution")],
    )

    epochs: float = declare_setting(
        Group.OPTIMIZATION,
        10.0,
        click.FloatRange(0, 1_000_000, min_open=True),
        "Epoch count: passes over the training set; may be fractional.",
    )
    min_steps: int = declare_setting(
        Group.OPTIMIZATION,
        0,
        click.IntRange(0, 10**7),
        "Minimum step count: lengthens the epochs to reach this total. Setting epochs disables it.",
    )
    batch_size: int = declare_setting(
        Group.OPTIMIZATION, 128, click.IntRange(2, 65_536), "Batch size: images per optimizer step."
    )
    focus: float = declare_setting(
        Group.OPTIMIZATION,
        0.0,
        FRACTION,
        "Hard-example sampling: the fraction of rows, mostly easy ones, skipped in each epoch after the first. At "
        "most 0.6 on hard data.",
        unused_if=[Condition(lambda recipe: recipe.epochs <= 1, "there is only one epoch")],
    )
    low_resolution: float = declare_setting(
        Group.OPTIMIZATION,
        0.0,
        click.FloatRange(0, 0.9),
        "Progressive resizing: the initial fraction of steps that train on images of 3/4 the side length, or the "
        "nearest length that the layers accept.",
        unused_if=[_CUSTOM_NETWORK, _NO_GLOBAL_POOLING],
    )
    optimizer: str = declare_setting(
        Group.OPTIMIZATION,
        "adam",
        choice("muon", "adam", "adamw", "sgd"),
        "Optimizer: muon uses AdamW for the output layer, biases and normalization layers.",
    )
    learning_rate: float = declare_setting(
        Group.OPTIMIZATION, 1e-3, POSITIVE, "Learning rate: the peak value for Adam, AdamW or SGD."
    )
    muon_rate: float = declare_setting(
        Group.OPTIMIZATION,
        0.1,
        POSITIVE,
        "Muon learning rate: the peak value.",
        unused_if=[_require_choice("optimizer", "muon"), _NO_HIDDEN_LAYER],
    )
    momentum: float = declare_setting(
        Group.OPTIMIZATION,
        0.9,
        FRACTION,
        "Momentum: for SGD or Muon.",
        unused_if=[_require_choice("optimizer", "muon", "sgd")],
    )
    weight_decay: float = declare_setting(
        Group.OPTIMIZATION, 0.0, NON_NEGATIVE, "Weight decay: for Adam, AdamW or SGD."
    )
    label_smoothing: float = declare_setting(
        Group.OPTIMIZATION, 0.0, FRACTION, "Label smoothing: the probability mass spread over all classes."
    )

    schedule: str = declare_setting(
        Group.OPTIMIZATION,
        "constant",
        choice("constant", "linear", "cosine", "step", "plateau"),
        "Learning rate schedule: the decay after warmup.",
    )
    warmup: float = declare_setting(
        Group.OPTIMIZATION, 0.0, FRACTION, "Learning rate warmup: as a fraction of the steps."
    )
    decay_factor: float = declare_setting(
        Group.OPTIMIZATION,
        0.5,
        click.FloatRange(0, 1),
        "Learning rate decay factor: for the step and plateau schedules.",
        unused_if=[_NO_STEP_DECAY],
    )
    decay_epochs: int = declare_setting(
        Group.OPTIMIZATION,
        10,
        click.IntRange(1),
        "Decay interval: epochs (step) or epochs without improvement (plateau) before each decay.",
        unused_if=[_NO_STEP_DECAY],
    )
    min_rate: float = declare_setting(
        Group.OPTIMIZATION,
        0.0,
        NON_NEGATIVE,
        "Minimum learning rate: for the step and plateau schedules.",
        unused_if=[_NO_STEP_DECAY],
    )
    monitor: str = declare_setting(
        Group.OPTIMIZATION,
        "accuracy",
        choice("accuracy", "loss"),
        "Monitored metric: for early stopping, keep_best and the plateau schedule.",
        unused_if=[_NOT_MONITORED],
    )
    patience: int = declare_setting(
        Group.OPTIMIZATION,
        0,
        COUNT,
        "Early stopping: after this many epochs without improvement, restores the best epoch. 0 disables it.",
    )
    keep_best: bool = declare_setting(
        Group.OPTIMIZATION,
        False,
        click.BOOL,
        "Best checkpoint: restores the best epoch's weights even without early stopping.",
        unused_if=[Condition(lambda recipe: recipe.patience > 0, "patience already restores the best epoch")],
    )

    augment: bool = declare_setting(
        Group.AUGMENTATION,
        False,
        click.BOOL,
        "Data augmentation: an independent random transform for each training image.",
    )
    augment_strength: float = declare_setting(
        Group.AUGMENTATION,
        1.0,
        click.FloatRange(0, 3),
        "Augmentation strength: multiplies the magnitude of every transform below.",
        unused_if=[_NO_AUGMENT_OR_TTA],
    )
    ground: str = declare_setting(
        Group.AUGMENTATION,
        "black",
        choice("black", "dark", "light", "none"),
        "Background fill: for pixels that a transform exposes. none, for photographs, is reflection padding.",
    )
    flip: bool = declare_setting(
        Group.AUGMENTATION,
        False,
        click.BOOL,
        "Horizontal flip: of half the augmented images. Predictions average both orientations.",
        unused_if=[_NO_AUGMENT],
    )
    rotate: float = declare_setting(
        Group.AUGMENTATION,
        10.0,
        click.FloatRange(0, 180),
        "Random rotation: the maximum angle, in degrees.",
        unused_if=_UNUSED_GEOMETRIC,
    )
    shift: float = declare_setting(
        Group.AUGMENTATION,
        0.1,
        FRACTION,
        "Random translation: the maximum, as a fraction of the side length.",
        unused_if=_UNUSED_GEOMETRIC,
    )
    zoom: float = declare_setting(
        Group.AUGMENTATION,
        0.1,
        FRACTION,
        "Random scaling: the maximum relative change in size.",
        unused_if=_UNUSED_GEOMETRIC,
    )
    stretch: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Anisotropic scaling: the maximum additional change along each axis.",
        unused_if=_UNUSED_GEOMETRIC,
    )
    shear: float = declare_setting(
        Group.AUGMENTATION, 0.0, FRACTION, "Random shear: the maximum shear factor.", unused_if=_UNUSED_GEOMETRIC
    )
    bend: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Elastic distortion: the magnitude, as a fraction of the side length.",
        unused_if=_UNUSED_GEOMETRIC,
    )
    stroke: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        click.FloatRange(0, 1),
        "Stroke dilation and erosion: the maximum dilation, in pixels; erosion is half of it.",
        unused_if=_UNUSED_STROKE,
    )
    crumble: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Patch erosion: the maximum fraction of full intensity removed from the foreground.",
        unused_if=_UNUSED_STROKE,
    )
    cut: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Edge cutout: the maximum strip erased along one edge, as a fraction of the side length.",
        unused_if=_UNUSED_STROKE,
    )
    scratch: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Line occlusion: the probability of a random line in the foreground or background color.",
        unused_if=_UNUSED_STROKE,
    )
    cutout: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Cutout: the side of a square erased at a random position, as a fraction of the side length.",
        unused_if=[_NO_AUGMENT, _ZERO_STRENGTH],
    )
    jitter: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Color jitter: the maximum relative change in brightness and in contrast.",
        unused_if=[_NO_AUGMENT, _ZERO_STRENGTH],
    )
    fade: float = declare_setting(
        Group.AUGMENTATION,
        0.0,
        FRACTION,
        "Augmentation annealing: the final fraction of steps over which geometric transforms and jitter decay to 0.",
        unused_if=[_NO_AUGMENT, _ZERO_STRENGTH],
    )
    settle_steps: int = declare_setting(
        Group.AUGMENTATION,
        0,
        click.IntRange(0, 10_000),
        "Batch norm recalibration: unaugmented batches used to re-estimate the statistics after training.",
        unused_if=[_NO_BATCH_NORM],
    )
    tta: int = declare_setting(
        Group.AUGMENTATION,
        0,
        click.IntRange(0, 64),
        "Test-time augmentation: averages predictions over this many fixed transforms of each image.",
        unused_if=[_ZERO_STRENGTH],
    )
    tta_shift: int = declare_setting(
        Group.AUGMENTATION,
        0,
        click.IntRange(0, 64),
        "Test-time translation: averages predictions over each image and its two diagonal shifts by this many pixels.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_layers(self.layers)

    @property
    def monitors_epochs(self) -> bool:
        return bool(self.patience or self.keep_best or self.schedule == "plateau")
