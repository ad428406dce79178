"""For each image kind, the architectures and augmentation levels among which a compute budget selects.

docs/networks.md gives the measurements and the published recipes behind the values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import CNN_RECIPES


@dataclass(frozen=True)
class ModelSize:
    min_image_count: int  # the training images that the budget must buy at this size, for 50,000 rows
    width: float
    layer_variants: tuple[str, ...]  # ensemble members cycle through them
    settings: Mapping[str, Any] = field(default_factory=dict)  # override the base recipe


@dataclass(frozen=True)
class ScalingTable:
    base_recipes: tuple[NetworkRecipe, ...]  # ensemble members cycle through them; rates are for 1,000 steps of 256
    sizes: tuple[ModelSize, ...]  # ascending
    settings_by_passes: Mapping[float, Mapping[str, Any]]  # cumulative; a key is the minimum of images per row
    ensemble_fraction: float  # the fraction of the maximum budget at which two members equal one of twice the cost


def _get_layers(*recipe_names: str) -> tuple[str, ...]:
    return tuple(CNN_RECIPES[name].layers for name in recipe_names)


def _get_stroke_recipes(*names: str) -> tuple[NetworkRecipe, ...]:
    # Above 0.6, the number of steps would depend on the training error.
    return tuple(replace(CNN_RECIPES[name], focus=0.6) for name in names)


_MEDIUM_STROKE_LAYERS = (
    *_get_layers("worn", "chipped"),
    "c24k5 pool bn relu c48u bn relu c96u pool bn relu c192u bn relu d384 bn relu",
)
# Three blocks of three padded convolutions, as in the strongest entries to Kaggle's Kannada competition.
_LARGE_STROKE_LAYERS = tuple(
    f"c64 bn relu res pool c128 bn relu res pool c256 bn relu res {pooling}" for pooling in ("gmean", "gmax")
)
_STROKE_SIZES = (
    ModelSize(0, 1, _get_layers("sprint")),
    ModelSize(40_000, 1.5, _get_layers("sprint")),
    ModelSize(55_000, 1, _get_layers("default")),
    ModelSize(170_000, 1, _MEDIUM_STROKE_LAYERS),
    ModelSize(350_000, 1.5, _MEDIUM_STROKE_LAYERS),
    ModelSize(600_000, 0.5, _LARGE_STROKE_LAYERS),
    ModelSize(900_000, 0.75, _LARGE_STROKE_LAYERS),
    ModelSize(1_400_000, 1, _LARGE_STROKE_LAYERS),
)

# The blocks of airbench94 and airbench96, with residual connections and the mean pooling that suits an AdamW head.
_AIRBENCH94_LAYERS = ("whites1 gelu c64 pool bn gelu res1g c192 pool bn gelu res1g c256 pool bn gelu res1g gmean",)
_AIRBENCH96_LAYERS = ("whites1 gelu c128 pool bn gelu resg c384 pool bn gelu resg c512 pool bn gelu resg gmean",)
_AIRBENCH_SIZES = (
    ModelSize(420_000, 1, _AIRBENCH94_LAYERS),
    ModelSize(650_000, 1.5, _AIRBENCH94_LAYERS),
    ModelSize(1_000_000, 1, _AIRBENCH96_LAYERS),
    ModelSize(1_800_000, 1.5, _AIRBENCH96_LAYERS),
)
_SMALL_PHOTO_LAYERS = ("white gelu c64 pool bn gelu res1g c128 pool bn gelu c256u bn gelu gmean",)
_MEDIUM_PHOTO_LAYERS = ("white gelu c64 pool bn gelu resg c128 pool bn gelu c256u bn gelu gmean",)
# A smaller size, whose stem halves the resolution, gained nothing from these.
_LARGE_PHOTO_SETTINGS = {"focus": 0.4, "low_resolution": 0.5}
_PHOTO_SIZES = (
    ModelSize(0, 0.25, _SMALL_PHOTO_LAYERS),
    ModelSize(45_000, 0.375, _SMALL_PHOTO_LAYERS),
    ModelSize(70_000, 0.5, _SMALL_PHOTO_LAYERS),
    ModelSize(115_000, 0.75, _SMALL_PHOTO_LAYERS),
    ModelSize(170_000, 1, _SMALL_PHOTO_LAYERS),
    ModelSize(280_000, 1.5, _MEDIUM_PHOTO_LAYERS),
    ModelSize(280_000, 0.75, _AIRBENCH94_LAYERS, _LARGE_PHOTO_SETTINGS),
    ModelSize(300_000, 1, _AIRBENCH94_LAYERS, _LARGE_PHOTO_SETTINGS),
    *(replace(size, settings=_LARGE_PHOTO_SETTINGS) for size in _AIRBENCH_SIZES[1:]),
)
_SMALL_OBJECT_LAYERS = ("c16 pool bn gelu c32 pool bn gelu res1g c64u bn gelu c96u bn gelu gmean",)
_MEDIUM_OBJECT_LAYERS = ("c32 pool bn gelu res1g c64 pool bn gelu res1g c128u bn gelu gmean",)
_OBJECT_SIZES = (
    ModelSize(0, 0.5, _SMALL_OBJECT_LAYERS),
    ModelSize(45_000, 1, _SMALL_OBJECT_LAYERS),
    ModelSize(110_000, 1, _get_layers("solid"), {"learning_rate": 0.0046, "muon_rate": 0.11, "label_smoothing": 0.05}),
    ModelSize(300_000, 1, _MEDIUM_OBJECT_LAYERS),
    ModelSize(500_000, 1.5, _MEDIUM_OBJECT_LAYERS),
    ModelSize(750_000, 2, _MEDIUM_OBJECT_LAYERS),
    *(replace(size, min_image_count=2 * size.min_image_count) for size in _AIRBENCH_SIZES[:3]),
)

_PHOTO_RECIPE = replace(
    CNN_RECIPES["photo"], identity_init=True, muon_rate=0.105, learning_rate=0.03, label_smoothing=0.15
)
_OBJECT_RECIPE = replace(_PHOTO_RECIPE, identity_init=False, focus=0.5, learning_rate=0.02, label_smoothing=0.1)

SCALING_TABLES = {
    "marks": ScalingTable(
        _get_stroke_recipes("default", "residual", "rough", "chipped", "elastic", "worn", "scratched"),
        _STROKE_SIZES,
        {
            0: {"augment": False},
            0.8: {"augment": True, "augment_strength": 0.5},
            2: {"augment_strength": 1},
            30: {"rotate": 20, "shift": 0.2},  # as in the MNIST records
        },
        ensemble_fraction=0.001,
    ),
    # Augmentation simulates new writers here, so it is at full strength long before the network could overfit.
    "scans": ScalingTable(
        _get_stroke_recipes("worn", "chipped", "frayed"),
        _STROKE_SIZES,
        {0: {"augment_strength": 0.6}, 0.8: {"augment_strength": 1}},
        ensemble_fraction=0.005,
    ),
    "objects": ScalingTable(
        (_OBJECT_RECIPE,),
        _OBJECT_SIZES,
        {
            0: {"shift": 0.04},
            6: {"shift": 0.07, "cutout": 0.25, "fade": 0.3},
            15: {"cutout": 0.4, "fade": 0.15},
            60: {"shift": 0.1, "zoom": 0.1, "rotate": 5, "jitter": 0.14},
        },
        ensemble_fraction=0.003,
    ),
    "photographs": ScalingTable(
        (_PHOTO_RECIPE,),
        _PHOTO_SIZES,
        {
            2: {"tta_shift": 1},
            10: {"shift": 0.1, "jitter": 0.14, "fade": 0.15},
            20: {"shift": 0.125, "cutout": 0.375},  # as in airbench96
            60: {"zoom": 0.2, "stretch": 0.1, "rotate": 10, "jitter": 0.3},
        },
        ensemble_fraction=0.1,
    ),
}
