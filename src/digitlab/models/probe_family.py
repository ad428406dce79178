"""The linear probe family: a pretrained backbone, frozen or fine-tuned, and a linear head on its embeddings."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from digitlab.config.hardware import Hardware
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.data.dataset import Dataset
from digitlab.inference.onnx_graph import GraphBuilder, ModelComponent, OnnxRunner, describe_tensor
from digitlab.models.backbone import Backbone, compute_weights_key, load_backbone
from digitlab.models.family import ExportedModel, FitRequest, FitResult, ModelFamily, SearchSpace
from digitlab.models.linear_head import FOLD_COUNT, FittedHead, LinearHead, fit_head

_COST_PER_PIXEL = 0.01  # the default backbone takes as long for an image as a small network for a hundred


@dataclass(frozen=True)
class Probe:
    backbone: Backbone
    head: LinearHead


@dataclass(frozen=True)
class ProbeFamily(ModelFamily):
    recipe: ProbeRecipe

    @property
    def is_cross_validated(self) -> bool:
        return not self.recipe.epochs

    def get_weights_key(self) -> str:
        return compute_weights_key(self.recipe.backbone)

    def fit(self, request: FitRequest) -> FitResult:
        from digitlab.training.device import get_device_name

        recipe, start_time = self.recipe, time.perf_counter()
        backbone = load_backbone(recipe.backbone, recipe.resolution, request.dataset)
        fitted = fit_probe_head(backbone, recipe, request.dataset, request.is_train, request.hardware)
        result = FitResult(Probe(backbone, fitted.head), {}, {}, out_of_fold=fitted.out_of_fold)
        if recipe.epochs:
            from digitlab.models.fine_tuning import fine_tune_probe

            result = fine_tune_probe(result.model, recipe, request)
        return replace(
            result,
            metrics=result.metrics | {"train_seconds": time.perf_counter() - start_time},
            tags={"device": get_device_name(request.hardware), "chosen.shrinkage": str(fitted.shrinkage)},
            tables={"grid_search.csv": fitted.grid},
        )

    def export(self, model: Any, dataset: Dataset, hardware: Hardware, seed: int) -> ExportedModel:
        backbone, head, graph = model.backbone, model.head, GraphBuilder(dataset.shape)
        x = graph.op("Softmax", graph.op("Gemm", "embeddings", head.weight, head.bias, transB=1), axis=1)
        class_count, feature_count = head.weight.shape
        head_graph = graph.serialize(
            x, describe_tensor("embeddings", feature_count), describe_tensor("probabilities", class_count)
        )
        component = ModelComponent(
            head_graph, shape=dataset.shape, feature_graphs=backbone.feature_graphs, pretrained=str(backbone.info)
        )
        run_head = OnnxRunner(head_graph, 1)
        return ExportedModel(component, lambda images: run_head(backbone.embed(images, hardware)))

    def estimate_cost(self, row_count: int) -> float:
        return _COST_PER_PIXEL * self.recipe.resolution**2 * row_count * (1 + 3 * self.recipe.epochs)

    def get_search_space(self) -> SearchSpace:
        return {"shrinkage": self.recipe.shrinkage}


def fit_probe_head(
    backbone: Backbone, recipe: ProbeRecipe, dataset: Dataset, is_train: np.ndarray, hardware: Hardware
) -> FittedHead:
    embeddings, labels = backbone.embed(dataset.images[is_train], hardware), dataset.labels[is_train]
    if dataset.extra:
        embeddings = np.concatenate([embeddings, backbone.embed(dataset.extra.images, hardware)])
        labels = np.concatenate([labels, dataset.extra.labels])
    folds = dataset.assign_folds(is_train, FOLD_COUNT)
    return fit_head(embeddings, labels, folds, len(dataset.classes), recipe.shrinkage, dataset.is_balanced)
