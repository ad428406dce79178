"""Approximate nearest neighbors in O(n log n), with no random numbers and no dependence on BLAS rounding."""

from collections.abc import Iterator

import numpy as np

# Dot products of integer vectors of this norm stay below 2**24, so float32 sums them exactly in any order.
_VECTOR_NORM = 2048
_MAX_PIVOT_COUNT = 16
_SIMILARITY_BATCH_SIZE = 2**20  # matrix entries
_ROW_BATCH_SIZE = 2**12
_EXCLUDED = -(2.0**30)


def quantize_vectors(vectors: np.ndarray, norm: int = _VECTOR_NORM) -> np.ndarray:
    """Scales each row to `norm` and rounds it to int16. A row of zeros stays zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return np.rint(vectors * (norm / (lengths + 1e-6))[:, None]).astype(np.int16)


def compute_cosine_distances(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of indices into quantized `vectors`."""
    products = np.empty(len(first))
    for start in range(0, len(first), _ROW_BATCH_SIZE):
        batch = slice(start, start + _ROW_BATCH_SIZE)
        products[batch] = np.einsum("ij,ij->i", vectors[first[batch]], vectors[second[batch]], dtype=np.int32)
    return 1 - products / _VECTOR_NORM**2


def find_neighbors(
    queries: np.ndarray,
    query_ids: np.ndarray,
    references: np.ndarray,
    reference_ids: np.ndarray,
    neighbor_count: int,
    leaf_size: int,
    tree_index: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Index pairs of each query and the `neighbor_count` references with another id and the largest dot products.

    A query is compared only with the references in its leaf of a pivot tree. Each `tree_index` gives other leaves.
    """
    neighbors = np.full((len(queries), neighbor_count), -1)
    for query_rows, reference_rows in _partition(queries, references, leaf_size, tree_index):
        leaf = references.take(reference_rows, 0).astype(np.float32).T
        leaf_ids = reference_ids[reference_rows]
        batch_size = max(32, _SIMILARITY_BATCH_SIZE // len(reference_rows))
        for start in range(0, len(query_rows), batch_size):
            batch = query_rows[start : start + batch_size]
            similarities = queries.take(batch, 0).astype(np.float32) @ leaf
            similarities[query_ids[batch, None] == leaf_ids] = _EXCLUDED
            rows = np.arange(len(batch))
            for rank in range(neighbor_count):
                columns = similarities.argmax(1)
                neighbors[batch, rank] = np.where(similarities[rows, columns] > _EXCLUDED, reference_rows[columns], -1)
                similarities[rows, columns] = _EXCLUDED
    return np.nonzero(neighbors >= 0)[0], neighbors[neighbors >= 0]


def _partition(
    queries: np.ndarray, references: np.ndarray, leaf_size: int, tree_index: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the query indices and reference indices of each leaf. A row descends to its most similar pivot."""
    stack = [(np.arange(len(queries)), np.arange(len(references)))]
    while stack:
        query_rows, rows = stack.pop()
        if not len(query_rows) or not len(rows):
            continue
        if len(rows) <= leaf_size or len(query_rows) <= leaf_size // 8:
            yield query_rows, rows
            continue
        # Rows come in hash order, so any slice is a uniform sample, and adding rows changes few pivots.
        pivot_count = min(_MAX_PIVOT_COUNT, 1 + 2 * len(rows) // leaf_size)
        pivot_rows = rows[(tree_index * _MAX_PIVOT_COUNT + np.arange(pivot_count)) % len(rows)]
        pivots = references[pivot_rows].astype(np.float32).T
        branches = _find_nearest_pivots(references, rows, pivots)
        if np.bincount(branches).max() > 0.95 * len(rows):
            # No pivot separates equal vectors; splitting them by index bounds the depth.
            branches, query_branches = np.arange(len(rows)) % pivot_count, np.arange(len(query_rows)) % pivot_count
        else:
            query_branches = branches if queries is references else _find_nearest_pivots(queries, query_rows, pivots)
        stack += [(query_rows[query_branches == branch], rows[branches == branch]) for branch in range(pivot_count)]


def _find_nearest_pivots(vectors: np.ndarray, rows: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    batches = (rows[start : start + _ROW_BATCH_SIZE] for start in range(0, len(rows), _ROW_BATCH_SIZE))
    return np.concatenate([(vectors.take(batch, 0).astype(np.float32) @ pivots).argmax(1) for batch in batches])
