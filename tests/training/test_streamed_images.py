"""Training on images that are read one batch at a time equals training on images that are on the device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_resume import CPU, IMAGES, RECIPE, TRAIN, VALIDATION
from test_train_step import trace_step

from digitlab.adaptation.self_training import Teacher, adapt_network, compute_pseudo_labels
from digitlab.data import image_view
from digitlab.data.image_view import ImageView
from digitlab.models.network_fitting import fit_network
from digitlab.training import device_images, trainer
from digitlab.training.tensors import to_tensor

needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
COLOR_RECIPE = replace(RECIPE, layers="white relu c16 bn relu gmean", standardize=True)


def build_view(images, labels):
    array = images[::-1].copy()
    array.flags.writeable = False
    return ImageView([array], np.arange(len(images))[::-1]), labels


def assert_same_training(actual, expected):
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
    assert actual.history[-1] == pytest.approx(expected.history[-1], 1e-5)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_streaming_gives_the_same_weights(is_replayed, monkeypatch):
    splits = [(np.stack([images, 255 - images, images // 2], 3), labels) for images, labels in (TRAIN, VALIDATION)]
    expected = fit_network(COLOR_RECIPE, *splits, 10, CPU, 0)
    monkeypatch.setattr(trainer, "capture_cuda_graph", trace_step)
    hardware = replace(CPU, cuda_graph=is_replayed)
    views = [build_view(*split) for split in splits]
    assert_same_training(fit_network(COLOR_RECIPE, *views, 10, hardware, 0), expected)


def test_self_training_streams_large_splits(monkeypatch):
    recipe = replace(RECIPE, layers="d32 bn relu")
    network, images = fit_network(recipe, TRAIN, VALIDATION, 10, CPU, 0).network, IMAGES[400:600]

    def adapt():
        pseudo_labels = compute_pseudo_labels([Teacher(network, recipe)], images, True, None, CPU, 0)
        return adapt_network(network, recipe, TRAIN, VALIDATION, images, pseudo_labels, CPU, 0)

    expected = adapt()
    monkeypatch.setattr(image_view, "MAX_IN_MEMORY_BYTES", 1000)
    assert_same_training(adapt(), expected)


def test_uploading_a_view_gives_the_tensor_of_its_array():
    assert torch.equal(device_images.upload_images(build_view(*TRAIN)[0], "cpu"), to_tensor(TRAIN[0]))


@pytest.mark.parametrize("memory_fraction", [pytest.param(value, marks=needs_cuda) for value in (0, 0.5)])
def test_a_cuda_graph_trains_on_a_streamed_or_uploaded_view(memory_fraction, monkeypatch):
    monkeypatch.setattr(device_images, "_MAX_GPU_MEMORY_FRACTION", memory_fraction)
    hardware = replace(CPU, device="cuda", cuda_graph=True)
    expected, actual = (
        fit_network(RECIPE, train, VALIDATION, 10, hardware, 0) for train in (TRAIN, build_view(*TRAIN))
    )
    assert actual.history[-1]["train_loss"] == pytest.approx(expected.history[-1]["train_loss"], 0.02)
