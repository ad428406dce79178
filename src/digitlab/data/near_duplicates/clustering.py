"""Turns links between rows into clusters that can stay on one side of a split."""

from typing import NamedTuple

import numpy as np

# All fractions are of one class's images.
_MAX_CHAINED_FRACTION = 0.4  # a larger cluster is split at links much longer than those on either side
_MAX_CLUSTER_FRACTION = 0.4  # holding out a larger cluster would cost the model too much, so it is always split
_MIN_SEGMENT_FRACTION = 0.05
_TARGET_SEGMENT_FRACTION = 0.12
_MAX_SEGMENT_FRACTION = 0.25
_MAX_SEGMENT_BASE = 2000  # larger classes get more segments, so that one segment is not the whole holdout
_MAX_SHARED_FRACTION = 0.25  # limits a cluster that spans several classes


class Links(NamedTuple):
    """Edges between row indices."""

    first: np.ndarray
    second: np.ndarray
    distances: np.ndarray

    def select(self, is_selected: np.ndarray) -> "Links":
        return Links(*(array[is_selected] for array in self))


def concatenate_links(links: list[Links]) -> Links:
    return Links(*map(np.concatenate, zip(*links, strict=True)))


def merge_components(components: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Connects rows `first` to rows `second`. `components` and the result hold each component's smallest index.

    SciPy's `csgraph` takes longer to import than this takes to run.
    """
    components = components.copy()
    while (is_unmerged := components[first] != components[second]).any():
        first, second = first[is_unmerged], second[is_unmerged]
        roots = np.sort([components[first], components[second]], axis=0)
        np.minimum.at(components, roots[1], roots[0])
        while not np.array_equal(grandparents := components[components], components):
            components = grandparents
    return components


def cluster_class(image_count: int, links: Links) -> np.ndarray:
    """Connected components of one class, where a dominant component is split at its weakest links."""
    components = merge_components(np.arange(image_count), links.first, links.second)
    for max_fraction, is_forced in ((_MAX_CHAINED_FRACTION, False), (_MAX_CLUSTER_FRACTION, True)):
        sizes = np.bincount(components)
        if sizes.max() > max(1, max_fraction * image_count):
            is_member = components == sizes.argmax()
            tree = _build_spanning_tree(image_count, links.select(is_member[links.first] & is_member[links.second]))
            components[is_member] = _segment_tree(image_count, tree, is_forced)[is_member]
    return components


def merge_up_to_size(components: np.ndarray, links: Links, max_size: int) -> np.ndarray:
    """Applies `links`, shortest first, except where a cluster would exceed `max_size`."""
    parents, sizes = components.tolist(), np.bincount(components).tolist()
    order = np.lexsort((links.second, links.first, links.distances))
    for first, second in zip(links.first[order].tolist(), links.second[order].tolist(), strict=True):
        root, other_root = sorted((_find_root(parents, first), _find_root(parents, second)))
        if root != other_root and sizes[root] + sizes[other_root] <= max_size:
            parents[other_root] = root
            sizes[root] += sizes[other_root]
    return np.array([_find_root(parents, index) for index in range(len(parents))])


def merge_across_classes(components: np.ndarray, labels: np.ndarray, links: Links) -> np.ndarray:
    """Applies links between classes, except where the merged cluster would hold much of some class."""
    merged = merge_components(components, links.first, links.second)
    class_sizes = np.bincount(labels)
    _, cell_of_row, cell_sizes = np.unique(merged * len(class_sizes) + labels, return_inverse=True, return_counts=True)
    is_excessive = cell_sizes[cell_of_row] > _MAX_SHARED_FRACTION * class_sizes[labels]
    return np.where(np.isin(merged, merged[is_excessive]), components, merged)


def merge_groups_by_duplicates(groups: np.ndarray, hashes: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Merges groups that share an image or a cluster key, so that no group, image or cluster is split.

    An image that every group has, such as a blank, would merge them all; then each copy goes with its first group.
    Clusters that would merge the groups wholesale are ignored, because the user's groups take priority.
    """
    merged = _merge_groups(groups, hashes)
    if np.bincount(merged).max() > max(len(groups) / 2, int(np.bincount(groups).max())):
        merged = _get_first_groups(groups, hashes)
    if keys is not None:
        merged_by_cluster = _merge_groups(merged, keys)
        max_size = max(len(groups) / 4, int(np.bincount(merged).max()))
        if np.bincount(merged_by_cluster).max() <= max_size and 2 * len(np.unique(merged_by_cluster)) >= len(
            np.unique(merged)
        ):
            merged = merged_by_cluster
    return np.unique(merged, return_inverse=True)[1]


def _merge_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return merge_components(np.arange(groups.max() + 1), groups, _get_first_groups(groups, keys))[groups]


def _get_first_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each row, the group of the first row with its key."""
    _, first_rows, key_of_row = np.unique(keys, return_index=True, return_inverse=True)
    return groups[first_rows][key_of_row]


def _build_spanning_tree(image_count: int, links: Links) -> Links:
    """The links of the minimum spanning tree, shortest first."""
    from scipy.sparse import coo_array, csgraph

    links = links.select(np.lexsort((links.second, links.first, links.distances)))
    # Ranks are distinct weights, so the tree is unique whichever way SciPy breaks ties.
    ranks = np.unique(links.first * image_count + links.second, return_index=True)[1]
    graph = coo_array((ranks + 1.0, (links.first[ranks], links.second[ranks])), (image_count, image_count))
    return links.select(np.sort(csgraph.minimum_spanning_tree(graph).data).astype(int) - 1)


def _segment_tree(image_count: int, tree: Links, is_forced: bool) -> np.ndarray:
    """Single-linkage clustering that omits some links between large segments.

    It omits those that are much longer than the segments' own or, if `is_forced`, those that exceed the target size.
    """
    base_size = min(image_count, _MAX_SEGMENT_BASE)
    min_size = max(2, _MIN_SEGMENT_FRACTION * base_size)
    parents, sizes, distance_sums = list(range(image_count)), [1] * image_count, [0.0] * image_count
    for first, second, distance in zip(*(array.tolist() for array in tree), strict=True):
        root, other_root = sorted((_find_root(parents, first), _find_root(parents, second)))
        size = sizes[root] + sizes[other_root]
        are_large = min(sizes[root], sizes[other_root]) >= min_size
        if is_forced:
            is_omitted = size > _MAX_SEGMENT_FRACTION * image_count or (
                are_large and size > _TARGET_SEGMENT_FRACTION * base_size
            )
        else:
            mean_distance = max(distance_sums[root] / sizes[root], distance_sums[other_root] / sizes[other_root])
            is_omitted = are_large and distance > 3 * mean_distance + 0.02
        if not is_omitted:
            parents[other_root], sizes[root] = root, size
            distance_sums[root] += distance_sums[other_root] + distance
    return np.array([_find_root(parents, index) for index in range(image_count)])


def _find_root(parents: list[int], index: int) -> int:
    """Union-find lookup with path halving."""
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index
