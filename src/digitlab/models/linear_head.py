"""A probe's linear head: discriminant analysis with a cross-validated covariance shrinkage.

On few rows it is as accurate as logistic regression, and one eigendecomposition serves every shrinkage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from digitlab.data.near_duplicates.embedding_matches import find_embedding_matches
from digitlab.evaluation.calibration import fit_temperature
from digitlab.evaluation.metrics import Accuracy, LogLoss

FOLD_COUNT = 5
_LOGIT_RANGE = 10  # keeps the probabilities that the temperature is fitted to above their floor


@dataclass(frozen=True)
class LinearHead:
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray

    def compute_logits(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weight.T + self.bias


@dataclass(frozen=True)
class FittedHead:
    head: LinearHead
    shrinkage: float
    out_of_fold: np.ndarray  # probabilities of the rows that have a fold
    grid: pd.DataFrame


def fit_head(
    embeddings: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    class_count: int,
    shrinkages: Sequence[float],
    is_balanced: bool,
) -> FittedHead:
    """`embeddings` have unit length. Rows beyond the length of `folds` are always in the training part."""
    scored_labels = labels[: len(folds)]
    logits = np.empty((len(shrinkages), len(folds), class_count), np.float32)
    for fold in np.unique(folds):
        held_out = embeddings[: len(folds)][folds == fold]
        is_train = np.append(folds != fold, np.ones(len(labels) - len(folds), bool))
        is_train[is_train] = _mark_independent_rows(embeddings[is_train], labels[is_train], held_out)
        heads = _fit_discriminants(embeddings[is_train], labels[is_train], class_count, shrinkages)
        logits[:, folds == fold] = [head.compute_logits(held_out) for head in heads]

    # Discriminant scores are overconfident, so the head includes their temperature. The prior is not tempered.
    log_prior = np.log(np.bincount(labels, minlength=class_count) + 0.5, dtype=np.float32) * (not is_balanced)
    scales = [_fit_scale(values, scored_labels) for values in logits]
    probabilities = [softmax(scale * values + log_prior, 1) for scale, values in zip(scales, logits, strict=True)]
    grid = pd.DataFrame(
        {
            "shrinkage": shrinkages,
            "accuracy": [Accuracy().score(values, scored_labels) for values in probabilities],
            "log_loss": [LogLoss(is_balanced).score(values, scored_labels) for values in probabilities],
        }
    )
    best = int(grid["log_loss"].argmin())
    (head,) = _fit_discriminants(embeddings, labels, class_count, [shrinkages[best]])
    head = LinearHead(scales[best] * head.weight, scales[best] * head.bias + log_prior)
    return FittedHead(head, shrinkages[best], probabilities[best], grid)


def _mark_independent_rows(embeddings: np.ndarray, labels: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Excludes the near-duplicates of held-out rows, unless their class would have no other rows."""
    is_independent = ~find_embedding_matches(embeddings, labels, held_out).is_reference_matched
    return is_independent | ~np.isin(labels, labels[is_independent])


def _fit_discriminants(
    embeddings: np.ndarray, labels: np.ndarray, class_count: int, shrinkages: Sequence[float]
) -> list[LinearHead]:
    center = embeddings.sum(0) / max(1, len(labels))
    centered = embeddings - center
    means = np.zeros((class_count, embeddings.shape[1]), np.float32)
    for label in np.unique(labels):
        means[label] = centered[labels == label].mean(0)
    residuals = centered - means[labels]
    variances, axes = np.linalg.eigh(residuals.T @ residuals / max(1, len(labels)))
    mean_variance = np.square(centered).sum() / max(1, centered.size) + 1e-12
    weights = [(means @ axes / (variances.clip(0) + value * mean_variance)) @ axes.T for value in shrinkages]
    return [LinearHead(weight, -(weight * (means / 2 + center)).sum(1)) for weight in weights]


def _fit_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    initial_scale = _LOGIT_RANGE / max(float(np.ptp(logits, axis=1).mean()), 1e-6)
    return initial_scale / fit_temperature(softmax(initial_scale * logits, 1), labels, balance=True)
