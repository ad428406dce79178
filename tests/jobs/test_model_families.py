"""The contract of `ModelFamily`, checked against every implementation."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sample_data import load_small_digits, load_source, write_tiny_backbone
from torch import nn

from digitlab.config.fields import InMemory
from digitlab.config.probe_recipe import ProbeRecipe
from digitlab.config.recipes import BASELINE_RECIPES, NETWORK_RECIPES, apply_overrides
from digitlab.data.dataset import build_dataset
from digitlab.inference.component_prediction import predict_components
from digitlab.models.family import FitRequest, ModelFamily
from digitlab.models.model_factory import load_model_factory
from digitlab.models.network_families import NetworkFamily, create_network_family
from digitlab.models.probe_family import ProbeFamily
from digitlab.models.sklearn_family import SklearnFamily
from digitlab.training.device import resolve_hardware

RECIPE = apply_overrides(NETWORK_RECIPES["default"], {"epochs": 5, "batch_size": 16, "width": 0.5, "augment": False})


def build_linear_network(shape, class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, class_count))


FAMILIES = {
    "convnet": lambda: create_network_family(RECIPE),
    "custom": lambda: create_network_family(
        replace(RECIPE, layers="", made_by="linear"), load_model_factory(InMemory(build_linear_network))
    ),
    # `has_weights` leaves the weights random, so that nothing is downloaded.
    "pretrained": lambda: create_network_family(
        replace(
            RECIPE, layers="", made_by="timm:test_resnet", optimizer="adamw", learning_rate=3e-3, focus=0, epochs=3
        ),
        has_weights=True,
    ),
    "probe": lambda: ProbeFamily("probe", ProbeRecipe(backbone=write_tiny_backbone(), resolution=32)),
    **{name: lambda name=name: SklearnFamily(name, BASELINE_RECIPES["default"]) for name in ("knn", "svm", "forest")},
}


@pytest.fixture(scope="module")
def dataset():
    images, labels = load_small_digits()
    return build_dataset(load_source(InMemory((images[labels < 2][:160], labels[labels < 2][:160]))))


@pytest.mark.parametrize("name", FAMILIES)
def test_model_family_contract(name, dataset):
    family = pickle.loads(pickle.dumps(FAMILIES[name]()))  # as a worker receives it
    hardware = resolve_hardware("cpu", "fp32", 1)
    result = family.fit(FitRequest(dataset, ~dataset.is_val, dataset.is_val, hardware, seed=0))
    assert result.metrics["train_seconds"] > 0

    exported = family.export(result.model, dataset, hardware, seed=0)
    images, labels = dataset.images[dataset.is_val], dataset.labels[dataset.is_val]
    probabilities = exported.predict(images)
    assert probabilities.shape == (len(images), len(dataset.classes))
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-4)
    np.testing.assert_allclose(
        predict_components([exported.component], lambda shape: images, 1), probabilities, atol=1e-4
    )
    assert np.mean(probabilities.argmax(1) == labels) > 0.8
    assert exported.component.shape == dataset.shape
    assert exported.component.is_network == isinstance(family, NetworkFamily)

    assert 0 < family.estimate_cost(1_000) < family.estimate_cost(1_000_000)
    assert family.estimate_gpu_memory(64, 10**6) > 10**6
    assert family.get_search_space()


def test_the_contract_covers_every_model_family():
    implementations = {*ModelFamily.__subclasses__(), *NetworkFamily.__subclasses__()} - {NetworkFamily}
    assert {type(create_family()) for create_family in FAMILIES.values()} == implementations
