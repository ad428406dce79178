"""Selects the pseudo-labels that are safe to train on, given outliers and an unknown class prior."""

import torch

from digitlab.training.pseudo_labels import SEARCH_BATCH_SIZE, build_neighbor_graph, diffuse_values

RARE_CLASS_RATIO = 0.6  # of its expected count; the predictions of a rarer class are largely other classes' errors
# A class with far more distinct images than the others would take over their regions, whatever its sampling weight.
# So it may exceed the lower quartile of the classes only by this factor, or add half to its labeled rows.
MAX_IMBALANCE = 3.0
OUTLIER_QUANTILE, OUTLIER_ALPHA = 0.05, 0.9


def mark_confident_rows(probabilities: torch.Tensor, fraction: float, labeled_counts: torch.Tensor) -> torch.Tensor:
    """Marks the `fraction` of each predicted class with the widest margins, within the class's limit."""
    top = probabilities.topk(2)
    labels, margins = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
    order = (2 * labels - margins).argsort(stable=True)  # by class, and then by descending margin
    counts = torch.bincount(labels, minlength=len(labeled_counts))
    ranks = order.argsort() - (counts.cumsum(0) - counts)[labels]
    return ranks + 1 <= fraction * _limit_class_counts(counts, labeled_counts)[labels]


def _limit_class_counts(predicted_counts: torch.Tensor, labeled_counts: torch.Tensor) -> torch.Tensor:
    """The usable rows of each class, which is all of them unless the class prior differs from the labeled rows'."""
    expected_counts = (labeled_counts / labeled_counts.sum() * predicted_counts.sum()).clamp(min=1e-6)
    counts = predicted_counts * (predicted_counts / expected_counts / RARE_CLASS_RATIO).clamp(max=1).square()
    ratios = (counts / expected_counts)[labeled_counts > 0].sort().values
    return counts.minimum((MAX_IMBALANCE * ratios[len(ratios) // 4] * expected_counts).maximum(labeled_counts / 2))


def mark_inliers(embeddings: torch.Tensor, neighbors: torch.Tensor, anchor_count: int) -> torch.Tensor:
    """Marks the other rows whose neighborhood is about as near to an anchor as anchors are to each other."""
    anchors = embeddings[:anchor_count]
    top = torch.cat([(batch @ anchors.T).topk(2).values for batch in embeddings.split(SEARCH_BATCH_SIZE)])
    similarities = torch.cat([top[:anchor_count, 1:], top[anchor_count:, :1]])  # an anchor's top match is itself
    smoothed = diffuse_values(similarities, build_neighbor_graph(neighbors), OUTLIER_ALPHA)
    return smoothed[anchor_count:, 0] >= similarities[:anchor_count].quantile(OUTLIER_QUANTILE)
