"""Pseudo-labels: a network's predictions, refined by label propagation on a k-NN graph and by the class prior.

Errors on a new domain form clusters, such as one writer's 0 predicted as 1. Confidence does not detect them, but
correctly predicted neighbors of the cluster and the excess of 1s do.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.training.device import use_fast_kernels
from digitlab.training.device_images import DeviceImages, split_batches
from digitlab.training.introspection import capture_last_layer
from digitlab.training.train_step import EVAL_BATCH_SIZE

MAX_IMAGES = 20_000  # the neighbor search is quadratic, so more images are subsampled
MAX_FEATURES = 1024  # whitening is cubic, so a wider last layer is pooled
# All probabilities are converted to this label smoothing, so that one set of constants works for all recipes.
SMOOTHING = 0.05
NEIGHBOR_COUNT = 5  # more neighbors connect clusters of different classes
INITIAL_ALPHA, BALANCING_ALPHA = 0.95, 0.9  # high, because an error cluster is corrected only from outside
PROPAGATION_STEPS = 30  # enough to propagate across a cluster
MIN_CLASS_SUPPORT = 2 * NEIGHBOR_COUNT  # a rarer class would be overwritten by neighbors of other classes
COMPONENT_COUNT = 64  # PCA dimensions; more do not improve the neighbors
# Training shrinks within-class variance. Whitening restores it, but the full exponent (0.5) also amplifies noise.
WHITENING_EXPONENT = 0.3
SEARCH_BATCH_SIZE = 512  # bounds the memory of the similarity matrix
BALANCING_ROUNDS = 2  # a large cluster is relabeled over several rounds
SCALING_STEPS = 200  # sharp distributions converge slowly
MAX_SCALE = 9.0  # can change a low-confidence prediction, but not a confident one


class NeighborGraph(NamedTuple):
    indices: torch.Tensor  # the concatenated adjacency lists (CSR format)
    offsets: torch.Tensor  # the start of each row's list in `indices`


@torch.no_grad()
def predict_with_embeddings(
    network: nn.Module,
    recipe: NetworkRecipe,
    images: DeviceImages,
    hardware: Hardware,
    rows: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the probabilities and the last layer's embeddings of `rows`, or of all `images`. Sets eval mode."""
    network.eval()
    logits, features = [], []
    for batch in split_batches(images, EVAL_BATCH_SIZE, rows):
        with use_fast_kernels(hardware), capture_last_layer(network) as captured:
            logits.append(network(batch.contiguous() / 255).float())
        hidden = captured[0][1].flatten(1) if captured and len(captured[0][1]) == len(batch) else logits[-1]
        features.append(functional.adaptive_avg_pool1d(hidden.float(), min(hidden.shape[1], MAX_FEATURES)))
    if hardware.precision == "fp16" and not torch.cat(logits).isfinite().all():
        return predict_with_embeddings(network, recipe, images, replace(hardware, precision="fp32"), rows)
    probabilities = normalize_smoothing(torch.cat(logits).softmax(1), recipe.label_smoothing)
    # `eigh` would raise on a diverged network, which the training loop reports itself.
    return probabilities, compute_embeddings(torch.cat(features).nan_to_num(0, 0, 0))


def normalize_smoothing(probabilities: torch.Tensor, current_smoothing: float = 0.0) -> torch.Tensor:
    """Converts `probabilities` from a label smoothing of `current_smoothing` to `SMOOTHING`."""
    class_count = probabilities.shape[-1]
    unsmoothed = (probabilities - current_smoothing / class_count) / (1 - current_smoothing)
    epsilon = SMOOTHING / class_count
    return functional.normalize(((1 - SMOOTHING) * unsmoothed + epsilon).clamp(min=epsilon / 10), p=1, dim=-1)


def compute_embeddings(features: torch.Tensor) -> torch.Tensor:
    """Partially whitened PCA projections with unit norm, so that dot products are cosine similarities."""
    centered = features - features.mean(0)
    # On the CPU, because not every device implements `eigh` and the matrix is small.
    variances, eigenvectors = torch.linalg.eigh((centered.T @ centered).cpu().double())
    variances = variances.clamp(min=1e-6 * variances[-1] + 1e-12)  # dead units have zero variance
    projection = (eigenvectors / variances**WHITENING_EXPONENT)[:, -COMPONENT_COUNT:]
    return functional.normalize(centered @ projection.to(centered))


def refine_pseudo_labels(
    probabilities: torch.Tensor, embeddings: torch.Tensor, class_prior: torch.Tensor | None
) -> torch.Tensor:
    """Propagates `probabilities` among neighbors and, if `class_prior` is given, aligns them to it.

    Alignment changes the least confident predictions, whether or not they are wrong. Propagation runs last, because it
    completes the relabeling of a cluster and reverts that of an isolated image.
    """
    graph = build_neighbor_graph(find_nearest_neighbors(embeddings))
    probabilities = propagate_labels(probabilities, graph, INITIAL_ALPHA)
    if class_prior is None:
        return probabilities
    for _ in range(BALANCING_ROUNDS):
        # Without squaring, the small probabilities alone would match the prior, and no argmax would change.
        probabilities = propagate_labels(_scale_to_prior(probabilities.square(), class_prior), graph, BALANCING_ALPHA)
    return probabilities


def propagate_labels(
    probabilities: torch.Tensor, graph: NeighborGraph, alpha: float, step_count: int = PROPAGATION_STEPS
) -> torch.Tensor:
    """Label spreading (Zhou et al., 2004). `alpha` is the weight of the neighbors' mean in each row."""
    predictions = functional.one_hot(probabilities.argmax(1), probabilities.shape[1]).to(probabilities)
    has_min_support = predictions @ predictions.sum(0) >= MIN_CLASS_SUPPORT
    return functional.normalize(diffuse_values(probabilities, graph, alpha * has_min_support[:, None], step_count), p=1)


def diffuse_values(
    values: torch.Tensor, graph: NeighborGraph, alphas: torch.Tensor | float, step_count: int = PROPAGATION_STEPS
) -> torch.Tensor:
    """Repeatedly mixes each row of `values` with the mean of its neighbors' results, which gets the weight `alphas`."""
    result = values
    for _ in range(step_count):
        result = functional.embedding_bag(graph.indices, result, graph.offsets, mode="mean").lerp_(values, 1 - alphas)
    return result


def _scale_to_prior(probabilities: torch.Tensor, class_prior: torch.Tensor) -> torch.Tensor:
    """Bounded Sinkhorn scaling: one factor for each class, so that the mean probabilities approach `class_prior`."""
    scales = torch.ones_like(class_prior)
    for _ in range(SCALING_STEPS):
        means = (probabilities @ scales).reciprocal() @ probabilities / len(probabilities)
        scales = (class_prior / means).clamp(1 / MAX_SCALE, MAX_SCALE)
    return functional.normalize(probabilities * scales, p=1)


def find_nearest_neighbors(embeddings: torch.Tensor, neighbor_count: int = NEIGHBOR_COUNT) -> torch.Tensor:
    """The indices of each row's nearest neighbors, excluding the top match, which is the row itself."""
    match_count = min(neighbor_count + 1, len(embeddings))
    return torch.cat(
        [(batch @ embeddings.T).topk(match_count).indices[:, 1:] for batch in embeddings.split(SEARCH_BATCH_SIZE)]
    )


def build_neighbor_graph(neighbors: torch.Tensor) -> NeighborGraph:
    """Symmetrizes the k-NN graph, so that labels propagate into isolated clusters."""
    rows = torch.arange(len(neighbors), device=neighbors.device)
    sources = rows.repeat_interleave(neighbors.shape[1])
    targets = neighbors.flatten()
    sorted_sources, order = torch.cat([sources, targets]).sort(stable=True)
    return NeighborGraph(torch.cat([targets, sources])[order], torch.searchsorted(sorted_sources, rows))
