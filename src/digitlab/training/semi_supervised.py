"""Semi-supervised training: pseudo-labels from label propagation (Iscen et al., 2019), recomputed as training goes.

Unlike adaptation, it assumes no class prior for the unlabeled images.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.edge_features import compute_edge_features
from digitlab.data.image_view import Images, iterate_batches, select_images
from digitlab.training.pseudo_label_selection import mark_confident_rows, mark_inliers
from digitlab.training.pseudo_labels import (
    MAX_IMAGES,
    build_neighbor_graph,
    compute_embeddings,
    find_nearest_neighbors,
    predict_with_embeddings,
    propagate_labels,
)
from digitlab.training.train_step import MIN_UNCERTAINTY, TrainStep

MIN_ROUNDS, MAX_ROUNDS = 4, 12  # the first round trains on the labeled rows alone
IMAGES_PER_PREDICTION = 1.5  # training images for each image that relabeling predicts, which bounds its cost
MAX_ANCHOR_ROWS = 5000  # labeled rows in the graph
NEIGHBOR_COUNT = 7
PROPAGATION_STEPS = 100
# A network's embedding comes to agree with its own errors. Edge features are fixed, so they keep correcting them.
EDGE_WEIGHT = 0.6
MIN_ALPHA, MAX_ALPHA = 0.75, 0.99
# The curriculum: the most confident fraction of each class is trained on, and grows linearly.
INITIAL_FRACTION, FINAL_FRACTION = 0.7, 0.97
RELIABLE_AGREEMENT = 0.85  # among neighbors; below it, that fraction shrinks in proportion
MIN_LABELED_FRACTION, MAX_LABELED_FRACTION = 0.2, 0.8  # of the sampled rows; it follows the disagreement


class SemiSupervisedStep(TrainStep):
    """A `TrainStep` whose last rows are unlabeled. Every class keeps the weight that it has among the labeled rows."""

    def __init__(
        self,
        network: nn.Module,
        recipe: NetworkRecipe,
        images: Images,
        labels: np.ndarray,
        hardware: Hardware,
        balance: bool = False,
        *,
        unlabeled: Images,
    ) -> None:
        all_images = select_images([images, unlabeled])
        # The placeholders repeat the labels, so that class balancing sees the labeled rows' frequencies.
        super().__init__(network, recipe, all_images, np.resize(labels, len(all_images)), hardware, balance)
        self.labeled_count, self.unlabeled_count = len(labels), len(unlabeled)
        self.edge_features = _compute_edge_features(all_images).to(hardware.device)
        self.row_weights = torch.zeros(len(all_images), device=hardware.device)
        self.row_weights[: len(labels)] = 1 if self.sampling_weights is None else self.sampling_weights[: len(labels)]
        self.class_counts = torch.bincount(self.labels[: len(labels)], minlength=self._count_classes())
        self.class_weights = self._sum_by_class(self.row_weights)

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [*super().get_state_tensors(), self.row_weights]

    def get_epoch_metrics(self) -> dict[str, float]:
        return {"pseudo_labels": int(self.row_weights[self.labeled_count :].count_nonzero())}

    def get_relabel_interval(self, step_count: int) -> int:
        predicted_count = min(self.labeled_count, MAX_ANCHOR_ROWS) + min(self.unlabeled_count, MAX_IMAGES)
        affordable_count = step_count * self.batch_size / (IMAGES_PER_PREDICTION * predicted_count)
        return math.ceil(step_count / min(max(MIN_ROUNDS, int(affordable_count)), MAX_ROUNDS))

    def relabel(self, progress: float) -> None:
        """Each round draws its own sample of a large unlabeled set."""
        device = self.labels.device
        anchor_rows = torch.randperm(self.labeled_count, device=device)[:MAX_ANCHOR_ROWS]
        rows = self.labeled_count + torch.randperm(self.unlabeled_count, device=device)[:MAX_IMAGES]
        probabilities, is_inlier, disagreement = self._propagate_predictions(anchor_rows, rows)
        self.labels[rows] = probabilities.argmax(1)
        fraction = INITIAL_FRACTION + (FINAL_FRACTION - INITIAL_FRACTION) * progress
        fraction *= min(1, (1 - disagreement) / RELIABLE_AGREEMENT)
        is_selected = is_inlier.clone()
        is_selected[is_inlier] = mark_confident_rows(probabilities[is_inlier], fraction, self.class_counts)
        self._set_row_weights(rows[is_selected], max(MIN_LABELED_FRACTION, min(disagreement, MAX_LABELED_FRACTION)))

    def sample_batches(self, step_count: int, full_epoch_steps: int) -> torch.Tensor:
        """Hard-example sampling skips unlabeled rows, where it would favor wrong pseudo-labels."""
        weights, labeled = self.row_weights.clone(), slice(self.labeled_count)
        difficulty = self.uncertainty[labeled] + MIN_UNCERTAINTY
        weights[labeled] *= difficulty / difficulty.mean()
        return _sample_rows(weights, step_count, self.batch_size)

    def _sample_typical_rows(self, batch_count: int, batch_size: int) -> torch.Tensor:
        return _sample_rows(self.row_weights, batch_count, batch_size)

    def _propagate_predictions(
        self, anchor_rows: torch.Tensor, unlabeled_rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, float]:
        """Returns the probabilities of `unlabeled_rows`, which are inliers, and how often neighbors disagree.

        Disagreement is low in handwriting and high in photographs, where most pseudo-labels would be harmful.
        """
        rows, anchor_count = torch.cat([anchor_rows, unlabeled_rows]), len(anchor_rows)
        probabilities, embeddings = predict_with_embeddings(self.network, self.recipe, self.images, self.hardware, rows)
        self.network.train()
        probabilities[:anchor_count] = functional.one_hot(self.labels[anchor_rows], probabilities.shape[1])
        edge_embeddings = compute_embeddings(self.edge_features[rows].float())
        edge_neighbors = find_nearest_neighbors(edge_embeddings, NEIGHBOR_COUNT)
        predictions = probabilities.argmax(1)
        disagreement = float((predictions[edge_neighbors] != predictions[:, None]).float().mean())
        alpha = min(max(MIN_ALPHA, 1 - 3 * disagreement**2), MAX_ALPHA)
        combined = torch.cat([math.sqrt(1 - EDGE_WEIGHT) * embeddings, math.sqrt(EDGE_WEIGHT) * edge_embeddings], 1)
        graph = build_neighbor_graph(find_nearest_neighbors(combined, NEIGHBOR_COUNT))
        probabilities = propagate_labels(probabilities.nan_to_num(), graph, alpha, PROPAGATION_STEPS)
        return probabilities[anchor_count:], mark_inliers(edge_embeddings, edge_neighbors, anchor_count), disagreement

    def _set_row_weights(self, selected_rows: torch.Tensor, labeled_fraction: float) -> None:
        """A class that the unlabeled images lack gets its weight from its labeled rows."""
        weights = torch.zeros_like(self.row_weights).index_fill_(0, selected_rows, 1)
        labeled_ratio = labeled_fraction / (1 - labeled_fraction)
        weights[: self.labeled_count] = max(1, labeled_ratio * len(selected_rows) / self.labeled_count)
        totals = self._sum_by_class(weights)
        self.row_weights.copy_(weights * (self.class_weights / totals.clamp(min=1))[self.labels])

    def _sum_by_class(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.new_zeros(len(self.class_counts)).index_add_(0, self.labels, weights)


def _compute_edge_features(images: Images) -> torch.Tensor:
    """The square root keeps a few strong edges from dominating."""
    batches = (batch.reshape(*batch.shape[:3], -1).mean(3, dtype=np.float32) for batch in iterate_batches(images))
    return torch.cat([torch.from_numpy(compute_edge_features(batch)).sqrt().half() for batch in batches])


def _sample_rows(weights: torch.Tensor, batch_count: int, batch_size: int) -> torch.Tensor:
    return weights.multinomial(batch_count * batch_size, replacement=True).view(batch_count, batch_size)
