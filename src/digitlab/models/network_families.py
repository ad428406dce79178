"""The neural network families: built from `layers`, custom (`--network`) and pretrained (timm)."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from digitlab.config.hardware import Hardware
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.config.layers import parse_layers
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.config.recipes import parse_recipe_yaml
from digitlab.data.dataset import Dataset
from digitlab.data.early_stopping_split import select_early_stopping_rows
from digitlab.data.image_view import Images, select_images
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.inference.onnx_graph import ModelComponent
from digitlab.models.backbone import format_weights_notice
from digitlab.models.family import ExportedModel, FitRequest, FitResult, ModelFamily, Range, SearchSpace

if TYPE_CHECKING:
    from torch import nn

    from digitlab.models.model_factory import ModelFactory
    from digitlab.training.train_step import TrainStep

_CUDA_CONTEXT_BYTES = 2**30
_TENSORS_PER_LAYER = 4  # the layer's output, batch norm's output, and their gradients
_OPTIMIZATION_SPACE = {
    "learning_rate": Range(0.25, 4.0, log=True),
    "muon_rate": Range(0.4, 3.0, log=True),
    "augment_strength": Range(0.3, 1.6),
}


@dataclass(frozen=True)
class NetworkFamily(ModelFamily):
    """The base class of all networks: the training loop and the ONNX export."""

    uses_unlabeled_images = True

    recipe: NetworkRecipe
    factory: "ModelFactory | None" = None  # if None, the network is built from the recipe's `layers`

    def fit(self, request: FitRequest) -> FitResult:
        from digitlab.models.network_fitting import fit_network
        from digitlab.training.device import get_device_name
        from digitlab.training.trainer import LoopOptions

        dataset, recipe, is_train = request.dataset, self.recipe, request.is_train
        early_stopping = None
        if recipe.monitors_epochs and (is_monitored := select_early_stopping_rows(dataset, is_train)).any():
            early_stopping = dataset.images[is_monitored], dataset.labels[is_monitored]
            is_train = is_train & ~is_monitored
        train, create_step = _prepare_training(request, is_train)
        with self.factory.wrap_user_errors("failed in training") if self.factory else contextlib.nullcontext():
            result = fit_network(
                recipe,
                train,
                (dataset.images[request.is_val], dataset.labels[request.is_val]),
                len(dataset.classes),
                request.hardware,
                request.seed,
                request.on_step,
                dataset.is_balanced,
                self.factory,
                request.checkpoint,
                LoopOptions(request.deadline, request.resume_checkpoint, request.score_validation),
                early_stopping,
                create_step,
            )
        metrics = {
            "train_seconds": result.seconds,
            "images_per_second": result.images_seen / result.seconds,
            "kept_epoch": result.kept_epoch,
            "parameters": sum(parameter.numel() for parameter in result.network.parameters()),
            "steps": result.step_count,
            "passes": result.images_seen / (len(dataset.extra_hashes) + len(dataset.unlabeled_hashes) + is_train.sum()),
        }
        if result.is_shortened:
            metrics["shortened"] = 1
        return FitResult(
            result.network, metrics, {"device": get_device_name(request.hardware)}, step_metrics=result.step_metrics
        )

    def export(self, model: Any, dataset: Dataset, hardware: Hardware, seed: int) -> ExportedModel:
        from digitlab.models.exported_network import ExportedNetwork

        exported = ExportedNetwork(model, self.recipe, dataset.shape, dataset.polarity, seed)
        pretrained = self.describe_weights(model)
        component = ModelComponent(exported.graph, exported.weights, shape=dataset.shape, pretrained=pretrained)
        return ExportedModel(component, partial(exported.score, hardware=hardware))

    def describe_weights(self, network: Any) -> str | None:
        """The name and license of the pretrained weights that `network` started from."""
        return None

    def load_network(self, weights: bytes, shape: Shape, class_count: int) -> "nn.Module":
        from digitlab.models.checkpoint import Checkpoint, rebuild_network

        return rebuild_network(self.recipe, shape, Checkpoint(weights, class_count), self.factory)

    def estimate_cost(self, row_count: int) -> float:
        return max(self.recipe.epochs * row_count, self.recipe.min_steps * self.recipe.batch_size)

    def get_search_space(self) -> SearchSpace:
        return _OPTIMIZATION_SPACE


class ConvNetFamily(NetworkFamily):
    """A CNN or MLP built from `layers`. Its step has no data-dependent control flow, and its size is known."""

    supports_cuda_graph = True

    def get_search_space(self) -> SearchSpace:
        # `step=0.5` keeps channel counts at multiples of 8, for which CPU and GPU kernels are fastest.
        return {"extra_layers": Range(0, 2), "width": Range(0.5, 1.5, step=0.5), **_OPTIMIZATION_SPACE}

    def estimate_gpu_memory(self, pixel_count: int, data_bytes: int) -> float:
        """Assumes that every convolution runs at the full image size."""
        recipe, layers = self.recipe, parse_layers(self.recipe.layers)
        filter_count = recipe.width * sum(layer.size for layer in layers if layer.kind == "convolution")
        if depth := sum(layer.depth for layer in layers if layer.kind == "residual"):  # at most the widest layer each
            filter_count += depth * recipe.width * max(layer.size for layer in layers if layer.kind != "dense")
        dense_sizes = [recipe.width * layer.size for layer in layers if layer.kind == "dense"]
        activation_count = recipe.batch_size * pixel_count * filter_count
        weight_count = sum(dense_sizes) * max([pixel_count, *dense_sizes])
        return _CUDA_CONTEXT_BYTES + data_bytes + 4 * _TENSORS_PER_LAYER * (activation_count + weight_count)


class CustomNetworkFamily(NetworkFamily):
    """A network defined by the user's code (`--network`)."""

    def get_sources(self) -> dict[str, str]:
        return self.factory.sources if self.factory else {}


class PretrainedFamily(NetworkFamily):
    """A timm model. It needs no user code, so a stored recipe is enough to rebuild it."""

    def describe_weights(self, network: Any) -> str:
        return format_weights_notice(self.recipe.made_by, network.body.pretrained_cfg.get("license"))


def _prepare_training(
    request: FitRequest, is_train: np.ndarray
) -> tuple[tuple[Images, np.ndarray], Callable[..., "TrainStep"]]:
    """Returns the labeled rows, and the constructor of a supervised, semi-supervised or distillation step."""
    from digitlab.training.distillation import DistillationStep
    from digitlab.training.semi_supervised import SemiSupervisedStep
    from digitlab.training.train_step import TrainStep

    unlabeled, probabilities = request.dataset.unlabeled, request.teacher_probabilities
    images, labels = request.dataset.get_training_rows(is_train)
    if probabilities is None:
        return (images, labels), partial(SemiSupervisedStep, unlabeled=unlabeled.images) if unlabeled else TrainStep
    probabilities = np.delete(probabilities, np.flatnonzero(~is_train[request.is_train]), 0)  # early-stopping rows
    if unlabeled:
        images = select_images([images, unlabeled.images])
        labels = np.concatenate([labels, probabilities[len(labels) :].argmax(1)])
    return (images, labels), partial(DistillationStep, teacher_probabilities=probabilities)


def create_network_family(
    recipe: NetworkRecipe, factory: "ModelFactory | None" = None, has_weights: bool = False, name: str | None = None
) -> NetworkFamily:
    """`factory` comes from the current call's `network`. With `has_weights`, timm weights are not downloaded."""
    if not recipe.made_by:
        is_convolutional = any(layer.kind in ("convolution", "residual") for layer in parse_layers(recipe.layers))
        return ConvNetFamily(name or ("cnn" if is_convolutional else "mlp"), recipe)
    if recipe.made_by.startswith(PRETRAINED_PREFIX):
        from digitlab.models.model_factory import load_model_factory

        return PretrainedFamily(
            name or "cnn", recipe, load_model_factory(recipe.made_by, is_pretrained=not has_weights)
        )
    if factory is None:
        raise DigitlabError(
            f"network: the model was trained with {recipe.made_by.rpartition(' ')[0]}, and stored code is never run; "
            "pass it again with --network. Its source is in that run's artifacts, under network/"
        )
    return CustomNetworkFamily(name or "cnn", recipe, factory)


def load_component(
    component: ModelComponent, class_count: int, factory: "ModelFactory | None"
) -> tuple[NetworkFamily, "nn.Module"]:
    """Rebuilds a stored network and loads its weights."""
    assert component.torch_weights
    if not component.recipe:
        raise DigitlabError("the model is from digitlab 0.1.0, and the runs that stored its recipes were purged")
    family = create_network_family(parse_recipe_yaml(NetworkRecipe, component.recipe), factory, has_weights=True)
    return family, family.load_network(component.torch_weights, component.shape, class_count)
