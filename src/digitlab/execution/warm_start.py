"""Warm start (`--init`): loads a logged network for fine-tuning, and excludes its training rows from validation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.data.dataset import Classes, Dataset
from digitlab.data.labels import encode_labels
from digitlab.data.read_options import ReadOptions
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.execution.trained_rows import hold_out_untrained_rows, read_inherited_hashes
from digitlab.tracking.loading import load_model
from digitlab.tracking.models import Manifest, TrainingHashes, read_components_with_recipes
from digitlab.tracking.registry import find_source_run_id
from digitlab.tracking.store import Store

if TYPE_CHECKING:
    from digitlab.models.checkpoint import Checkpoint

_ARCHITECTURE_SETTINGS = "layers", "made_by", "width", "standardize", "ground"


@dataclass(frozen=True)
class WarmStart:
    uri: str
    manifest: Manifest
    recipe: NetworkRecipe
    tensors: bytes
    training_hashes: TrainingHashes

    @property
    def architecture(self) -> dict[str, Any]:
        return {name: getattr(self.recipe, name) for name in _ARCHITECTURE_SETTINGS}

    def get_input_shape(self, read_options: ReadOptions) -> Shape:
        """The network's input shape. Raises if `--size` or `--colour` conflicts with it."""
        shape = self.manifest.shape
        is_color = shape.channels > 1 if read_options.colour is None else read_options.colour
        if (requested := Shape(3 if is_color else 1, *read_options.image_size or shape.image_size)) != shape:
            raise DigitlabError(f"init: {self.uri} takes {shape} images, but --size and --colour specify {requested}")
        return shape

    def get_checkpoint(self, classes: Classes) -> "Checkpoint":
        from digitlab.models.checkpoint import Checkpoint

        class_indices = encode_labels(np.array(classes, str), self.manifest.classes)
        return Checkpoint(self.tensors, len(self.manifest.classes), class_indices.tolist())


def read_warm_start(store: Store, name: str) -> WarmStart:
    model = load_model(store, name)
    run_id = find_source_run_id(store, model.uri)
    component, *other_components = read_components_with_recipes(store, model.uri, run_id)
    if other_components or not component.torch_weights:
        reason = (
            f"has {len(other_components) + 1} components; pass the run of one member or fold"
            if other_components
            else "is not a neural network"
        )
        raise DigitlabError(f"init: {model.uri} {reason}")
    if not component.recipe:
        raise DigitlabError(f"init: {model.uri} is from 0.1.0, and the run that stored its recipe was purged")
    return WarmStart(
        model.uri,
        model.manifest,
        parse_recipe_yaml(NetworkRecipe, component.recipe),
        component.torch_weights,
        read_inherited_hashes(model, run_id),
    )


def exclude_trained_rows(warm_start: WarmStart, dataset: Dataset, fold_count: int) -> Dataset:
    """Returns `dataset` with a validation set that `warm_start` was not trained on."""
    dataset, leaked_count = hold_out_untrained_rows(
        dataset, warm_start.manifest, warm_start.training_hashes.labeled, fold_count
    )
    if leaked_count:
        remedy = "add new images of each class" if fold_count == 1 else "omit --folds"
        raise DigitlabError(
            f"init: {warm_start.uri} was trained on {leaked_count:,} rows that are needed for validation, "
            f"which would bias the score; {remedy}, or train from scratch"
        )
    return dataset
