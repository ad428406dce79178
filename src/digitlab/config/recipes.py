"""The named recipes (hyperparameter presets), and the resolution of a recipe name or YAML file."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from digitlab.config.baseline_recipe import BaselineRecipe
from digitlab.config.fields import Settings, validate_names
from digitlab.config.image_profile import ImageProfile
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.errors import DigitlabError

# Early pooling and unpadded convolutions keep the feature maps small, which accounts for most of the speed.
# Pooling comes before batch norm and ReLU, which cuts their cost to a quarter.
_BASE = NetworkRecipe(
    layers="c16k5 pool bn relu c32u bn relu c64u pool bn relu c128u bn relu d256 bn relu",
    epochs=9,
    min_steps=400,
    batch_size=256,
    focus=0.6,
    optimizer="muon",
    learning_rate=5e-3,
    muon_rate=0.08,
    momentum=0.7,
    label_smoothing=0.05,
    schedule="linear",
    warmup=0.05,
    augment=True,
    rotate=12,
    shift=0.1,
    zoom=0.12,
    stretch=0.12,
    shear=0.15,
    fade=0.3,
    settle_steps=16,
)
_DEFAULT = replace(_BASE, focus=0.75)
_ROUGH = replace(_BASE, epochs=15, rotate=15, shift=0.2, zoom=0.25, stretch=0.35)
_SCRATCHED = replace(_ROUGH, stroke=0.6, scratch=0.2, fade=0.15)
# fade=0: without geometric transforms, the network could detect an edge cutout from the digit being off center.
_FRAYED = replace(_SCRATCHED, cut=0.35, crumble=0.7, fade=0)
_WORN = replace(
    _FRAYED, layers="c16k5 pool bn relu c32 bn relu c64 pool bn relu res c128 bn relu gmean", epochs=10, min_steps=250
)
_SHIFTED = replace(_BASE, muon_rate=0.12, rotate=0, zoom=0, stretch=0, shear=0, fade=0.5)
_SOLID = replace(
    _SHIFTED,
    layers="c16 pool bn relu c32u bn relu c64u pool bn relu c128u bn relu d256 bn relu",
    epochs=6,
    focus=0.5,
    shift=0.04,
)
_PHOTO = replace(
    _SHIFTED,
    layers="white relu c64 pool bn relu res1 c128 pool bn relu c256u bn relu gmean",
    epochs=7,
    min_steps=300,
    focus=0,
    learning_rate=0.02,
    label_smoothing=0.2,
    shift=0.07,
)
_DEEP_PHOTO = replace(
    _PHOTO,
    layers="white relu c96 pool bn relu res c192 pool bn relu c384u bn relu gmean",
    epochs=14,
    min_steps=600,
    muon_rate=0.08,
    shift=0.1,
    fade=0.1,
)
_SPRINT = replace(
    _BASE,
    layers="c16k5s2u relu c32u pool bn relu c64u bn relu d128 bn relu",
    epochs=0.47,
    min_steps=95,
    focus=0,
    learning_rate=0.01,
    muon_rate=0.15,
    momentum=0.6,
    label_smoothing=0.1,
    settle_steps=0,
    augment=False,
    augment_strength=0.4,
)
# Students have under 200,000 weights on 28x28 images.
_STUDENT = replace(
    _BASE,
    layers="c16k5s2u bn relu c32u bn relu c48u pool bn relu c128u bn relu d192 bn relu",
    epochs=40,
    min_steps=1500,
    muon_rate=0.06,
    shift=0.12,
    zoom=0.15,
    stretch=0.2,
)
_OBJECT_STUDENT = replace(
    _SOLID, layers="c24 pool bn relu c48u bn relu c64u pool bn relu c96u bn relu d96 bn relu", epochs=16, min_steps=800
)
_PHOTO_STUDENT = replace(
    _PHOTO,
    layers="white relu c48 pool bn relu res1 c96 pool bn relu c128u bn relu gmean",
    epochs=16,
    min_steps=800,
    muon_rate=0.08,
)

CNN_RECIPES = {
    "default": _DEFAULT,
    "sprint": _SPRINT,
    # Ensemble members. None outperforms `default` alone, but their errors are diverse.
    "rough": _ROUGH,
    "scratched": _SCRATCHED,
    "fine": replace(
        _SCRATCHED, layers="c16u pool bn relu c32u bn relu c64u pool bn relu c96u bn relu c128u bn relu d256 bn relu"
    ),
    "broad": replace(_BASE, layers="c16k7 pool bn relu c48k5u bn relu c96u pool bn relu c192u bn relu", epochs=10),
    "elastic": replace(_BASE, epochs=10, stretch=0.25, bend=0.04),
    "residual": replace(_WORN, shift=0.12, zoom=0.15, stretch=0.2, cut=0, scratch=0, fade=0.3),
    # These members lose a little accuracy on clean images, and halve the error rate on corrupted ones.
    "frayed": _FRAYED,
    "worn": _WORN,
    "chipped": replace(
        _WORN, layers="c16k5 pool bn relu c32u bn relu c64 pool bn relu res c128 bn relu gmax", cut=0.28
    ),
    # For objects and photographs.
    "solid": _SOLID,
    "photo": _PHOTO,
    "deep-photo": _DEEP_PHOTO,
    # The rest reproduce public Kaggle notebooks, with their authors' training settings.
    "one-block": NetworkRecipe(
        layers="c32u relu pool d128 relu",
        epochs=50,
        batch_size=32,
        monitor="loss",
        patience=5,
        schedule="plateau",
        decay_factor=0.2,
        decay_epochs=3,
        min_rate=1e-5,
    ),
    "two-block": NetworkRecipe(
        layers="c16 relu pool c32 relu pool d128 relu", epochs=10, batch_size=64, optimizer="sgd"
    ),
    "three-block": NetworkRecipe(
        layers="c32 bn relu c32 bn relu pool cdrop0.15 c64 bn relu c64 bn relu pool cdrop0.15 "
        "c128 bn relu pool cdrop0.15 d256 bn relu drop",
        dropout=0.3,
        epochs=50,
        weight_decay=1e-4,
        schedule="cosine",
        patience=8,
        augment=True,
    ),
    "double-conv": NetworkRecipe(
        layers="c64 relu bn c64 relu bn pool drop0.25 c128 relu bn c128 relu bn pool drop0.25 d256 relu bn drop",
        dropout=0.5,
        epochs=40,
        label_smoothing=0.1,
        patience=5,
        schedule="plateau",
        decay_epochs=3,
        min_rate=1e-6,
        augment=True,
        tta=5,
    ),
    "deep-5x5": NetworkRecipe(
        layers="c64k5 bn relu pool c128k5 bn relu pool c256k5 bn relu pool c256k5 bn relu pool drop d256 relu drop",
        dropout=0.2,
        standardize=True,
        epochs=10,
        batch_size=64,
        optimizer="adamw",
        weight_decay=1e-4,
        schedule="cosine",
        keep_best=True,
        augment=True,
        zoom=0,
    ),
}

MLP_RECIPES = {
    "default": replace(_BASE, layers="d512 bn relu d256 bn relu", augment_strength=0.5, batch_size=512),
    "funnel": NetworkRecipe(
        layers="d512 bn relu drop d256 bn relu drop d128 bn relu drop",
        dropout=0.3,
        epochs=40,
        batch_size=256,
        weight_decay=1e-4,
        schedule="step",
        patience=7,
    ),
}

# For the jobs that accept both CNNs and MLPs.
NETWORK_RECIPES = {**CNN_RECIPES, "mlp": MLP_RECIPES["default"], "funnel": MLP_RECIPES["funnel"]}
STUDENT_RECIPES = CNN_RECIPES | {"default": _STUDENT}
_NOTEBOOK_RECIPES = "one-block", "two-block", "three-block", "double-conv", "deep-5x5", "funnel"

# Ensemble members by image kind. On photographs, two long runs outperform many short ones.
MEMBER_RECIPES = {
    "marks": ("residual", "rough", "chipped", "broad", "worn"),
    # The validation set shares its writers with the training set, so it favors members that generalize poorly to
    # new writers. Those members are excluded for scans.
    "scans": ("worn", "chipped", "frayed"),
    "objects": ("deep-photo",),
    "photographs": ("deep-photo",),
}
MEMBER_COUNTS = {"marks": 8, "scans": 8, "objects": 2, "photographs": 2}
# The recipes that replace `default` and `sprint` for image kinds without strokes.
_REPLACEMENTS = {
    "objects": {_DEFAULT: _SOLID, _STUDENT: _OBJECT_STUDENT},
    "photographs": {
        _DEFAULT: _PHOTO,
        _STUDENT: _PHOTO_STUDENT,
        _SPRINT: replace(_PHOTO, epochs=1, min_steps=100, width=0.5),
    },
}

PROBE_RECIPES = {"default": ProbeRecipe()}

BASELINE_RECIPES = {
    "default": BaselineRecipe(
        components=48,
        forest_components=0,
        blur=0.02,
        grid_rows=6000,
        max_rows=100_000,
        neighbors=(3, 5, 9),
        votes="distance",
        svm_c=(3, 10),
        svm_gamma=("scale", "1.5"),
        trees=(100,),
        depths=(0, 20),
    ),
    "pca95": BaselineRecipe(),
}

_CNN_DESCRIPTIONS = {
    "default": "Small CNN, Muon, affine augmentation, hard-example sampling",
    "sprint": "Fastest: a fraction of one epoch, without augmentation",
    "rough": "Strong affine augmentation, 15 epochs",
    "scratched": "rough, plus stroke dilation/erosion and line occlusion",
    "fine": "scratched, with a deeper network of 3x3 convolutions",
    "broad": "Large kernels (7x7, 5x5) and no hidden dense layer",
    "elastic": "Elastic distortion and anisotropic scaling",
    "residual": "Residual network with stroke and patch erosion",
    "frayed": "scratched, plus edge cutout and patch erosion",
    "worn": "Residual network with the augmentation of frayed",
    "chipped": "worn, with global max pooling and a smaller edge cutout",
    "solid": "Default for objects: translation augmentation only",
    "photo": "Default for photographs: whitening and a residual block",
    "deep-photo": "photo, but wider, deeper and trained for longer",
    "one-block": "Kaggle notebook: one convolution, Adam, early stopping",
    "two-block": "Kaggle notebook: two convolutions, SGD",
    "three-block": "Kaggle notebook: three blocks, batch norm, cosine schedule",
    "double-conv": "Kaggle notebook: two VGG-style blocks, test-time augmentation",
    "deep-5x5": "Kaggle notebook: four 5x5 convolutions, AdamW",
}
_MLP_DESCRIPTIONS = {
    "default": "Two-layer MLP, Muon, mild affine augmentation",
    "funnel": "Kaggle notebook: three-layer MLP, dropout, early stopping",
}
_BASELINE_DESCRIPTIONS = {
    "default": "Blur and 48 PCA components; raw pixels for the forest",
    "pca95": "Kaggle notebook: PCA that keeps 95% of the variance",
}


def get_recipe_descriptions(job_name: str) -> dict[str, str]:
    """Returns the line that `--help` shows for each recipe of a job that has recipes."""
    descriptions = {
        "cnn": _CNN_DESCRIPTIONS,
        "mlp": _MLP_DESCRIPTIONS,
        "baseline": _BASELINE_DESCRIPTIONS,
        "distill": _CNN_DESCRIPTIONS | {"default": "Under 200,000 weights at 28x28; long training"},
        "probe": {"default": "Frozen DINOv2-small and a linear discriminant head"},
    }
    network_descriptions = {
        **_CNN_DESCRIPTIONS,
        "mlp": _MLP_DESCRIPTIONS["default"],
        "funnel": _MLP_DESCRIPTIONS["funnel"],
    }
    return descriptions.get(job_name, network_descriptions)


def adjust_recipes(
    recipes: Mapping[str, Any], profile: ImageProfile, is_semi_supervised: bool = False
) -> dict[str, Any]:
    """Returns the named recipes, adjusted to the image profile."""
    if is_semi_supervised and recipes.get("default") is _DEFAULT and profile.kind not in _REPLACEMENTS:
        recipes = {**recipes, "default": _SCRATCHED}  # pseudo-labels teach only through strong augmentation
    return {
        name: _adjust_recipe(name, recipe, profile) if isinstance(recipe, NetworkRecipe) else recipe
        for name, recipe in recipes.items()
    }


@functools.cache
def _adjust_recipe(name: str, recipe: NetworkRecipe, profile: ImageProfile) -> NetworkRecipe:
    if name in _NOTEBOOK_RECIPES:
        return replace(recipe, ground=profile.ground)
    if profile.kind in _REPLACEMENTS:
        recipe = replace(_REPLACEMENTS[profile.kind].get(recipe, recipe), stroke=0, scratch=0, cut=0, crumble=0)
    return apply_profile(recipe, profile)


def apply_profile(recipe: NetworkRecipe, profile: ImageProfile) -> NetworkRecipe:
    """Sets the background fill and the flip, and downsamples a large image in the first layers."""
    return replace(
        recipe,
        ground=profile.ground,
        flip=not profile.is_flip_sensitive,
        layers=_add_downsampling(recipe.layers, profile.side_length),
    )


def _add_downsampling(layers: str, side_length: float) -> str:
    """Prepends cheap stride-2 layers, which reduce a large image to the size that `layers` was designed for."""
    if layers.startswith("white"):
        whitening, activation, other_layers = layers.split(maxsplit=2)
        whitening = "white" if side_length > 48 else whitening
        downsampling = f"c32s2 bn {activation} " * math.ceil(math.log2(side_length / 72))
        return f"{whitening} {activation} {downsampling}{other_layers}"
    if layers.startswith("d"):
        return "pool " * math.ceil(math.log2(side_length / 72)) + layers
    return "c8s2 bn relu " * math.ceil(math.log2(side_length / 48)) + layers


def resolve_recipe[Recipe: Settings](name: str, recipes: Mapping[str, Recipe], overrides: Mapping[str, Any]) -> Recipe:
    """`name` is a key of `recipes`, or a YAML file whose settings override the recipe named by its `base` key."""
    if name in recipes:
        return apply_overrides(recipes[name], overrides)
    path = Path(name).expanduser()
    if not path.is_file():
        raise DigitlabError(
            f"recipe: {name!r} is neither a file nor a recipe name; expected a YAML file or one of {', '.join(recipes)}"
        )
    import yaml

    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise DigitlabError(f"{path.name}: is not valid YAML ({' '.join(str(error).split())})") from None
    if not isinstance(values, dict):
        raise DigitlabError(f"{path.name}: is not a YAML mapping; expected lines of 'setting: value'")
    base = str(values.pop("base", "default"))
    if base not in recipes:
        raise DigitlabError(f"{path.name}: base {base!r} is not a recipe name; expected one of {', '.join(recipes)}")
    validate_names(values, recipes[base].get_declared_fields(), path.name)
    return apply_overrides(apply_overrides(recipes[base], values), overrides)


def apply_overrides[Recipe: Settings](recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    # An explicit `epochs` is exact, so `min_steps` must not lengthen it.
    implied: dict[str, Any] = {"min_steps": 0} if "epochs" in values and isinstance(recipe, NetworkRecipe) else {}
    return replace(recipe, **{**implied, **values})


def format_recipe_yaml(recipe: Settings) -> str:
    import yaml

    return yaml.safe_dump(recipe.values(), sort_keys=False, width=200)


def parse_recipe_yaml[Recipe: Settings](recipe_class: type[Recipe], text: str) -> Recipe:
    """Parses a run's logged recipe. A setting added in a later release gets its default, which is a no-op."""
    import yaml

    return recipe_class(**yaml.safe_load(text))
