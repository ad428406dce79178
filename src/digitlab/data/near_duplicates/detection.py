"""Finds near-duplicates: re-encoded copies, photographs of one burst and frames of one video.

Two images are linked if their pixels nearly match, or if their aligned distance is below a threshold that is estimated
from the data. In color photographs with many such links, close color histograms link the remaining views of a scene.
"""

from functools import cached_property

import numpy as np

from digitlab.data.near_duplicates.clustering import (
    Links,
    cluster_class,
    concatenate_links,
    merge_across_classes,
    merge_components,
    merge_up_to_size,
)
from digitlab.data.near_duplicates.descriptors import (
    ImageDescriptors,
    compute_aligned_distances,
    compute_color_histograms,
    compute_pixel_distances,
)
from digitlab.data.near_duplicates.neighbor_search import compute_cosine_distances, find_neighbors
from digitlab.data.near_duplicates.threshold import estimate_threshold

_MAX_PIXEL_DISTANCE = 2.0  # RMS gray levels between an image and itself rounded, rescaled or re-encoded
_COPY_LEAF_SIZE = 512
_COPY_ROUND_COUNT = 2  # over all rows

_BURST_LEAF_SIZE = 2048
_BURST_ROUND_COUNT = 3
_BURST_NEIGHBOR_COUNT = 4
_MAX_ROUND_COUNT = 9

_MIN_CLUSTERED_FRACTION = 0.1
_COLOR_SAMPLE_SIZE = 4096
_MAX_COLOR_DISTANCE = 0.1
_MAX_UNALIGNED_SIZE = 3  # larger clusters are complete bursts, which color alone does not merge
_MAX_COLOR_CLUSTER_FRACTION = 0.5
_MAX_COLOR_CLUSTER_SIZE = 64


def compute_cluster_keys(images: np.ndarray, hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the smallest hash in its cluster of near-duplicates. No cluster holds a whole class."""
    order = np.lexsort((labels, hashes))  # an image with several labels takes the smallest
    distinct_hashes, first_indices = np.unique(hashes[order], return_index=True)
    descriptors = ImageDescriptors(images, order[first_indices])
    labels = labels[descriptors.rows]
    components = np.arange(len(descriptors))
    threshold = estimate_threshold(descriptors, components, descriptors, components)
    copy_links = _link_copies(descriptors)
    is_same_class = labels[copy_links.first] == labels[copy_links.second]
    class_links = copy_links.select(is_same_class)
    # Bursts are searched within each class, because a similar image with another label does not inflate a score.
    for label in np.unique(labels if threshold else labels[class_links.first]):
        members = np.flatnonzero(labels == label)
        first, second, distances = class_links.select(labels[class_links.first] == label)
        links = Links(np.searchsorted(members, first), np.searchsorted(members, second), distances)
        if threshold:
            links = _add_burst_links(descriptors.select(members), links, threshold)
        components[members] = members[cluster_class(len(members), links)]
    is_color = images.ndim == 4
    if threshold and is_color and np.mean(np.bincount(components)[components] > 1) > _MIN_CLUSTERED_FRACTION:
        components = _merge_by_color(descriptors, labels, components)
    if not is_same_class.all():
        components = merge_across_classes(components, labels, copy_links.select(~is_same_class))
    return distinct_hashes[components][np.searchsorted(distinct_hashes, hashes)]


class NearDuplicateIndex:
    """Reference images in which to look up near-duplicates of other images."""

    def __init__(self, images: np.ndarray, hashes: np.ndarray) -> None:
        self._hashes, rows = np.unique(hashes, return_index=True)
        self._references = ImageDescriptors(images, rows)

    def mark_matches(self, images: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """A mask of the `images` that have a near-duplicate with another hash among the references."""
        if not len(images) or not len(self._references):
            return np.zeros(len(images), bool)
        hashes, rows, image_of_row = np.unique(hashes, return_index=True, return_inverse=True)
        queries = ImageDescriptors(images, rows), hashes
        references = self._references, self._hashes
        is_marked = np.zeros(len(rows), bool)
        for round_index in range(_COPY_ROUND_COUNT):
            is_marked[_find_copies(*queries, *references, round_index).first] = True
            if not is_marked.any():
                break
        threshold = max(self._reference_threshold, estimate_threshold(*queries, *references))
        if len(self._references) < len(rows):  # matches that are rare among the queries may cover most references
            threshold = max(threshold, estimate_threshold(*references, *queries))
        for round_index in range(_BURST_ROUND_COUNT if threshold else 0):
            links = _find_burst_candidates(*queries, *references, round_index)
            is_marked[links.first[links.distances < threshold]] = True
        return is_marked[image_of_row]

    @cached_property
    def _reference_threshold(self) -> float:
        """Bursts among the references show that the aligned distance is usable, however few queries match.

        It is halved, because a false link only enlarges a cluster, whereas a false match raises a warning.
        """
        return estimate_threshold(self._references, self._hashes, self._references, self._hashes) / 2


def _link_copies(descriptors: ImageDescriptors) -> Links:
    components = np.arange(len(descriptors))
    links = []
    for round_index in range(_MAX_ROUND_COUNT):
        if round_index < _COPY_ROUND_COUNT:
            new_links = _find_copies(descriptors, components, descriptors, components, round_index)
        else:
            # Copies that are each other's nearest neighbors hide further copies, until their component is excluded.
            indices = np.flatnonzero(np.bincount(components)[components] > 1)
            linked, ids = descriptors.select(indices), components[indices]
            first, second, distances = _find_copies(linked, ids, linked, ids, round_index)
            new_links = Links(indices[first], indices[second], distances)
        links.append(new_links)
        # One tree finds about 97% of the copies, so data in which it finds none is not searched again.
        if not len(new_links.first) and not 0 < round_index < _COPY_ROUND_COUNT:
            break
        components = merge_components(components, new_links.first, new_links.second)
    return concatenate_links(links)


def _add_burst_links(descriptors: ImageDescriptors, copy_links: Links, threshold: float) -> Links:
    """Each round searches outside a row's component, so that the dense parts of one clip become connected."""
    components = merge_components(np.arange(len(descriptors)), copy_links.first, copy_links.second)
    distances = compute_aligned_distances(descriptors, copy_links.first, descriptors, copy_links.second)
    links = [copy_links._replace(distances=distances)]
    for round_index in range(_MAX_ROUND_COUNT):
        candidates = _find_burst_candidates(descriptors, components, descriptors, components, round_index)
        links.append(candidates.select(candidates.distances < threshold))
        previous_count = len(np.unique(components))
        components = merge_components(components, links[-1].first, links[-1].second)
        count = len(np.unique(components))
        if count == 1 or (count > 0.98 * previous_count and round_index >= _BURST_ROUND_COUNT - 1):
            break
    return concatenate_links(links)


def _merge_by_color(descriptors: ImageDescriptors, labels: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Merges views of one scene that no shift aligns, if their colors match more closely than other classes' do."""
    sample = compute_color_histograms(descriptors.images, descriptors.rows[:_COLOR_SAMPLE_SIZE])
    sample_labels = labels[: len(sample)]
    first, second = find_neighbors(sample[:512], sample_labels[:512], sample, sample_labels, 1, len(sample))
    distances = compute_cosine_distances(sample, first, second)
    threshold = min(_MAX_COLOR_DISTANCE, np.median(distances)) if len(distances) else 0
    components = components.copy()
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        histograms = compute_color_histograms(descriptors.images, descriptors.rows[members])
        ids = np.searchsorted(members, components[members])
        first, second = find_neighbors(histograms, ids, histograms, ids, 2 * _BURST_NEIGHBOR_COUNT, _BURST_LEAF_SIZE)
        distances = compute_cosine_distances(histograms, first, second)
        max_size = min(_MAX_COLOR_CLUSTER_SIZE, int(_MAX_COLOR_CLUSTER_FRACTION * len(members)))
        is_unaligned = np.bincount(ids)[ids[first]] <= _MAX_UNALIGNED_SIZE
        links = Links(first, second, distances).select(is_unaligned & (distances < threshold))
        components[members] = members[merge_up_to_size(ids, links, max_size)]
    return components


def _find_copies(
    queries: ImageDescriptors,
    query_ids: np.ndarray,
    references: ImageDescriptors,
    reference_ids: np.ndarray,
    round_index: int,
) -> Links:
    """Pairs within `_MAX_PIXEL_DISTANCE`. Their distances are scaled to the range of small aligned distances."""
    first, second = find_neighbors(
        queries.layouts, query_ids, references.layouts, reference_ids, 1, _COPY_LEAF_SIZE, round_index
    )
    distances = compute_pixel_distances(queries, first, references, second, _MAX_PIXEL_DISTANCE)
    return Links(first, second, distances / 100).select(distances <= _MAX_PIXEL_DISTANCE)


def _find_burst_candidates(
    queries: ImageDescriptors,
    query_ids: np.ndarray,
    references: ImageDescriptors,
    reference_ids: np.ndarray,
    round_index: int,
) -> Links:
    query_vectors = queries.get_search_vectors(round_index)
    reference_vectors = query_vectors if references is queries else references.get_search_vectors(round_index)
    first, second = find_neighbors(
        query_vectors, query_ids, reference_vectors, reference_ids, _BURST_NEIGHBOR_COUNT, _BURST_LEAF_SIZE, round_index
    )
    return Links(first, second, compute_aligned_distances(queries, first, references, second))
