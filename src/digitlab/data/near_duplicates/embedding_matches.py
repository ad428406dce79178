"""Near-duplicates by embedding distance, which also finds the mirror images and some crops that pixels miss."""

from typing import NamedTuple

import numpy as np

# Of the mean cosine distance within a class, so that a uniform class, such as a texture, has a smaller radius.
_MAX_RELATIVE_DISTANCE = 0.15
_MAX_BATCH_PAIRS = 1 << 24


class EmbeddingMatches(NamedTuple):
    is_reference_matched: np.ndarray
    is_query_matched: np.ndarray


def find_embedding_matches(references: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> EmbeddingMatches:
    """All embeddings have unit length. `labels` are those of the `references`."""
    min_similarities = np.empty(len(labels), np.float32)
    for label in np.unique(labels):
        members = references[labels == label]
        mean_distance = (1 - np.square(members.mean(0)).sum()) * len(members) / max(1, len(members) - 1)
        min_similarities[labels == label] = 1 - _MAX_RELATIVE_DISTANCE * mean_distance
    is_reference_matched, is_query_matched = np.zeros(len(references), bool), []
    for batch in np.array_split(queries, len(queries) * len(references) // _MAX_BATCH_PAIRS + 1):
        is_match = batch @ references.T > min_similarities
        is_reference_matched |= is_match.any(0)
        is_query_matched.append(is_match.any(1))
    return EmbeddingMatches(is_reference_matched, np.concatenate(is_query_matched))
