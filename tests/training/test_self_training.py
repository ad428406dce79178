"""Pseudo-label refinement and self-training."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits

from digitlab.adaptation import self_training
from digitlab.adaptation.self_training import Teacher, adapt_network, compute_pseudo_labels
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.models.network_fitting import fit_network
from digitlab.training.device import resolve_hardware
from digitlab.training.pseudo_labels import compute_embeddings, normalize_smoothing, refine_pseudo_labels

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:1000], LABELS[:1000]), (IMAGES[1000:1100], LABELS[1000:1100])
IN_DISTRIBUTION, TARGET_LABELS = IMAGES[1100:], LABELS[1100:]
SHIFTED = (0.55 * IN_DISTRIBUTION + 0.45 * np.roll(IN_DISTRIBUTION, 1, axis=2)).astype(np.uint8)
UNIFORM_PRIOR = np.full(10, 0.1)
CPU = resolve_hardware("cpu", "fp32", 1)
CNN = NetworkRecipe(
    layers="c16 bn relu pool c32 bn relu d64 bn relu",
    epochs=6,
    batch_size=64,
    optimizer="muon",
    learning_rate=5e-3,
    muon_rate=0.08,
    momentum=0.7,
    label_smoothing=0.05,
    schedule="linear",
)
MLP = NetworkRecipe(layers="d64 relu", epochs=15, batch_size=64, learning_rate=0.01, patience=3)
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@functools.cache
def train_teacher(recipe=CNN):
    return Teacher(fit_network(recipe, TRAIN, VALIDATION, 10, CPU, seed=0).network, recipe)


def adapt_teacher(images, class_prior, recipe=CNN, is_shifted=True, validation=VALIDATION, hardware=CPU, seed=0):
    pseudo_labels = compute_pseudo_labels([train_teacher(recipe)], images, is_shifted, class_prior, hardware, seed)
    return adapt_network(
        train_teacher(recipe).network, recipe, TRAIN, validation, images, pseudo_labels, hardware, seed
    ).network


def count_errors(network, images, labels):
    with torch.no_grad():
        return int((network(torch.from_numpy(images)[:, None] / 255).argmax(1).numpy() != labels).sum())


def flatten_weights(network):
    return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])


def generate_clusters(sizes):
    """Returns embeddings with one tight cluster for each class, and their labels."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.normalize(torch.eye(8)[labels] + 0.05 * noise), labels


@pytest.mark.parametrize("recipe", [CNN, MLP], ids=["cnn", "mlp"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_adaptation_reduces_errors_on_shifted_images(device, recipe):
    network = adapt_teacher(SHIFTED, UNIFORM_PRIOR, recipe, hardware=resolve_hardware(device, "auto", 1))
    assert count_errors(network, SHIFTED, TARGET_LABELS) < 0.7 * count_errors(
        train_teacher(recipe).network, SHIFTED, TARGET_LABELS
    )


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize(
    "is_kept",
    [
        TARGET_LABELS >= 3,
        (TARGET_LABELS == 3) | (np.arange(len(TARGET_LABELS)) % 5 == 0),
        np.arange(len(TARGET_LABELS)) < 200,
    ],
    ids=["three absent", "one oversampled", "200 images"],
)
def test_label_shift_and_small_splits_do_not_increase_errors(is_kept, is_shifted):
    images, labels = (SHIFTED if is_shifted else IN_DISTRIBUTION)[is_kept], TARGET_LABELS[is_kept]
    network = adapt_teacher(images, None, is_shifted=is_shifted)
    assert count_errors(network, images, labels) <= count_errors(train_teacher().network, images, labels) + 2


def test_the_weights_depend_on_the_seed_and_not_on_the_validation_set():
    expected = flatten_weights(adapt_teacher(SHIFTED[:200], UNIFORM_PRIOR, MLP))
    other_validation = 255 - VALIDATION[0], np.roll(VALIDATION[1], 1)
    assert torch.equal(
        expected, flatten_weights(adapt_teacher(SHIFTED[:200], UNIFORM_PRIOR, MLP, validation=other_validation))
    )
    assert not torch.equal(expected, flatten_weights(adapt_teacher(SHIFTED[:200], UNIFORM_PRIOR, MLP, seed=1)))


def test_the_input_network_is_not_modified():
    expected = flatten_weights(train_teacher().network)
    adapt_teacher(SHIFTED[:200], UNIFORM_PRIOR)
    assert torch.equal(expected, flatten_weights(train_teacher().network))


def test_pseudo_labels_are_the_weighted_mean_of_the_teachers():
    def compute_probabilities(*teachers):
        return compute_pseudo_labels(teachers, SHIFTED, False, None, CPU, seed=0).probabilities

    blended = compute_probabilities(replace(train_teacher(CNN), weight=0.6), replace(train_teacher(MLP), weight=0.2))
    assert np.allclose(
        blended,
        0.75 * compute_probabilities(train_teacher(CNN)) + 0.25 * compute_probabilities(train_teacher(MLP)),
        atol=1e-5,
    )


def test_a_large_split_is_subsampled(monkeypatch):
    monkeypatch.setattr(self_training, "MAX_IMAGES", 400)
    assert len(compute_pseudo_labels([train_teacher()], SHIFTED, True, UNIFORM_PRIOR, CPU, seed=0).probabilities) == 400
    assert count_errors(adapt_teacher(SHIFTED, UNIFORM_PRIOR), SHIFTED, TARGET_LABELS) < count_errors(
        train_teacher().network, SHIFTED, TARGET_LABELS
    )


def test_identical_images_give_a_finite_network():
    assert flatten_weights(adapt_teacher(np.zeros_like(IN_DISTRIBUTION[:3]), None)).isfinite().all()


def test_label_propagation_corrects_confident_errors_and_preserves_a_rare_class():
    embeddings, labels = generate_clusters([40, 40, 2])
    predictions = labels.clone()
    predictions[:4] = 1
    assert torch.equal(
        refine_pseudo_labels(normalize_smoothing(torch.eye(3)[predictions]), embeddings, None).argmax(1), labels
    )


@pytest.mark.parametrize(("confidence", "expected_class"), [(0.6, 1), (0.99, 0)])
def test_a_known_prior_relabels_only_a_low_confidence_cluster(confidence, expected_class):
    embeddings, cluster_indices = generate_clusters([50, 30, 20])
    probabilities = torch.tensor([[0.99, 0.01], [0.01, 0.99], [confidence, 1 - confidence]])[cluster_indices]
    assert refine_pseudo_labels(probabilities, embeddings, None).argmax(1)[80:].tolist() == [0] * 20
    assert (
        refine_pseudo_labels(probabilities, embeddings, torch.tensor([0.5, 0.5])).argmax(1).tolist()
        == [0] * 50 + [1] * 30 + [expected_class] * 20
    )


def test_normalized_probabilities_are_independent_of_label_smoothing():
    unsmoothed = torch.tensor([[0.7, 0.3, 0.0, 0.0]])
    assert torch.allclose(
        normalize_smoothing(0.8 * unsmoothed + 0.2 / 4, current_smoothing=0.2), normalize_smoothing(unsmoothed)
    )


def test_dead_units_do_not_affect_nearest_neighbors():
    features, labels = generate_clusters([30, 30])
    embeddings = compute_embeddings(torch.cat([features, torch.zeros(60, 20)], 1))
    assert torch.equal(labels[(embeddings @ embeddings.T).topk(2).indices[:, 1]], labels)
