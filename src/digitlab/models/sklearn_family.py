"""The scikit-learn model family: KNN, SVM and random forest, each tuned by a grid search."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from digitlab.config.baseline_recipe import BaselineRecipe
from digitlab.config.hardware import Hardware
from digitlab.data.dataset import Dataset
from digitlab.inference.onnx_graph import ModelComponent, OnnxRunner
from digitlab.models.family import ExportedModel, FitRequest, FitResult, ModelFamily, SearchSpace


@dataclass(frozen=True)
class SklearnFamily(ModelFamily):
    uses_torch = False

    recipe: BaselineRecipe

    def fit(self, request: FitRequest) -> FitResult:
        from digitlab.models.sklearn_fitting import GRID_FOLDS, fit_baseline

        dataset = request.dataset
        images, labels = dataset.get_training_rows(request.is_train)
        folds = dataset.assign_folds(request.is_train, GRID_FOLDS)
        folds = np.append(folds, np.arange(len(labels) - len(folds)) % GRID_FOLDS)  # for extra rows
        fitted = fit_baseline(
            self.name, self.recipe, images, labels, folds, request.seed, request.hardware.threads, dataset.is_balanced
        )
        run_tags = {"device": "cpu", **{f"chosen.{name}": str(value) for name, value in fitted.best_params.items()}}
        return FitResult(fitted, {"train_seconds": fitted.seconds}, run_tags, {"grid_search.csv": fitted.grid})

    def export(self, model: Any, dataset: Dataset, hardware: Hardware, seed: int) -> ExportedModel:
        from digitlab.models.sklearn_onnx import export_baseline

        graph = export_baseline(model, dataset.shape, dataset.polarity, dataset.is_balanced)
        return ExportedModel(ModelComponent(graph, shape=dataset.shape), OnnxRunner(graph, hardware.threads))

    def estimate_cost(self, row_count: int) -> float:
        return 10 * row_count

    def get_search_space(self) -> SearchSpace:
        return self.recipe.get_grid(self.name)
