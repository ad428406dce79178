"""A random forest whose memory does not grow with nodes times classes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

_MAX_DENSE_BYTES = 2**28  # for one batch of trees


@dataclass(frozen=True)
class SparseTree:
    """scikit-learn's node arrays. `probabilities` has a row for each node, which is empty unless it is a leaf."""

    children_left: np.ndarray
    children_right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    probabilities: csr_array

    @classmethod
    def from_estimator(cls, estimator: DecisionTreeClassifier) -> Self:
        tree = estimator.tree_
        values = tree.value[:, 0]
        nodes, classes = np.nonzero((values > 0) & (tree.children_left < 0)[:, None])
        probabilities = csr_array((values[nodes, classes], (nodes, classes)), shape=values.shape)
        # Copied, because a view would keep the dense tree alive.
        arrays = tree.children_left, tree.children_right, tree.feature, tree.threshold
        children_left, children_right, feature, threshold = (array.copy() for array in arrays)
        return cls(children_left, children_right, feature, threshold, probabilities)

    def find_leaves(self, features: np.ndarray) -> np.ndarray:
        nodes, rows = np.zeros(len(features), int), np.arange(len(features))
        while len(rows := rows[self.children_left[nodes[rows]] >= 0]):
            splits = nodes[rows]
            goes_left = features[rows, self.feature[splits]] <= self.threshold[splits]
            nodes[rows] = np.where(goes_left, self.children_left[splits], self.children_right[splits])
        return nodes


class SparseForestClassifier(ClassifierMixin, BaseEstimator):
    """Fits the same trees as `RandomForestClassifier` in batches, and stores only their nonzero probabilities."""

    def __init__(self, n_estimators: int = 100, max_depth: int | None = None, random_state: int = 0) -> None:
        self.n_estimators, self.max_depth, self.random_state = n_estimators, max_depth, random_state

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Self:
        self.classes_ = np.unique(labels)
        self.trees_: list[SparseTree] = []
        random_state = np.random.RandomState(self.random_state)  # shared, so that each batch continues the seeds
        batch_size = max(1, _MAX_DENSE_BYTES // estimate_tree_bytes(len(labels), len(self.classes_)))
        while remaining_count := self.n_estimators - len(self.trees_):
            tree_count = min(batch_size, remaining_count)
            forest = RandomForestClassifier(tree_count, max_depth=self.max_depth, random_state=random_state)
            self.trees_ += map(SparseTree.from_estimator, forest.fit(features, labels).estimators_)
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        features = features.astype(np.float32)  # as scikit-learn's trees do
        totals = np.zeros((len(features), len(self.classes_)))
        for tree in self.trees_:
            totals += tree.probabilities[tree.find_leaves(features)].toarray()
        predictions: np.ndarray = self.classes_[(totals / len(self.trees_)).argmax(1)]
        return predictions


def estimate_tree_bytes(row_count: int, class_count: int) -> int:
    """scikit-learn stores a float64 for each node and class, and a tree has up to about one node for each row."""
    return 8 * row_count * class_count
