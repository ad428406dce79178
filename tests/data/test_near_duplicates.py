"""Near-duplicates stay on one side of the hold-out and of every fold."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from digits import load_source, small_digits
from scipy import ndimage

from digitlab.analysis.duplicates import NearCopies
from digitlab.config.declaration import InMemory
from digitlab.data.clustering import join_by_copies
from digitlab.data.dataset import make_dataset
from digitlab.data.folds import assign_folds
from digitlab.data.hashing import image_hashes
from digitlab.data.holdout import Precedent, choose_holdout
from digitlab.data.near_duplicates import compute_cluster_keys
from digitlab.data.neighbor_search import find_neighbors, quantize_vectors

SIDE = 32


def build_dataset(images, labels):
    return make_dataset(load_source(InMemory((images, labels))))


def generate_scene(random, width=SIDE + 12):
    noise = random.normal(size=(SIDE + 12, width))
    scene = ndimage.gaussian_filter(noise, 1.5) + 2 * ndimage.gaussian_filter(noise, 4)
    return 128 + 35 * (scene - scene.mean()) / scene.std()


def capture_frame(random, scene, x=0):
    """Adds camera shake, rotation, zoom, an exposure change and sensor noise."""
    angle, zoom = random.uniform(-0.05, 0.05), random.uniform(0.97, 1.03)
    matrix = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = np.array([6, 6 + x]) + random.uniform(-2, 2, 2)
    frame = ndimage.affine_transform(scene, matrix, offset, (SIDE, SIDE), order=1, mode="nearest")
    return (frame * random.uniform(0.8, 1.2) + random.normal(0, 4, frame.shape)).clip(0, 255).astype(np.uint8)


@cache
def generate_bursts(scene_count=120):
    """Images, labels and scene indices of bursts of 2 to 9 frames."""
    random = np.random.default_rng(0)
    scenes = [generate_scene(random) for _ in range(scene_count)]
    scene_indices = np.arange(scene_count).repeat(random.integers(2, 10, scene_count))
    images = np.array([capture_frame(random, scenes[index]) for index in scene_indices])
    return images, scene_indices % 3, scene_indices


@cache
def get_burst_dataset():
    images, labels, scene_indices = generate_bursts()
    dataset = build_dataset(images, labels)
    return dataset, scene_indices[dataset.file_rows]


def generate_clips(clip_count, frame_count):
    """Pans in which the first and last frames share no pixel."""
    random = np.random.default_rng(1)
    scenes = [generate_scene(random, SIDE + 12 + frame_count) for _ in range(clip_count)]
    return np.array([capture_frame(random, scene, x) for scene in scenes for x in range(frame_count)])


def count_straddling(ids, is_val):
    return len(np.intersect1d(ids[is_val], ids[~is_val]))


def compute_class_fractions(dataset):
    return np.bincount(dataset.labels, dataset.is_val) / np.bincount(dataset.labels)


def test_each_burst_is_a_cluster_keyed_by_its_smallest_hash():
    dataset, scenes = get_burst_dataset()
    expected = [dataset.hashes[scenes == scene].min() for scene in scenes]
    assert np.mean(dataset.cluster_keys == expected) > 0.95


def test_bursts_stay_on_one_side_of_a_holdout_balanced_by_rows():
    dataset, scenes = get_burst_dataset()
    assert count_straddling(scenes, choose_holdout(dataset.hashes, dataset.labels, None, None)) > 30
    assert count_straddling(scenes, dataset.is_val) == 0
    assert compute_class_fractions(dataset) == pytest.approx(0.1, abs=0.04)


def test_bursts_stay_in_one_fold_and_folds_are_balanced_by_rows():
    dataset, scenes = get_burst_dataset()
    masks = [dataset.is_in_fold(fold, 5) for fold in range(5)]
    assert [count_straddling(scenes, mask) for mask in masks] == [0] * 5
    assert np.ptp([np.bincount(dataset.labels[mask]) for mask in masks], axis=0).max() <= 3


def test_keys_do_not_depend_on_row_order():
    images, labels, _ = generate_bursts()
    dataset, _ = get_burst_dataset()
    keys = compute_cluster_keys(images, image_hashes(images), labels)
    assert np.array_equal(keys[dataset.file_rows], dataset.cluster_keys)


def test_adding_bursts_moves_few_rows():
    images, labels, scenes = generate_bursts()
    before, (after, _) = build_dataset(images[scenes < 110], labels[scenes < 110]), get_burst_dataset()
    assert np.mean(after.is_val[np.isin(after.hashes, before.hashes)] != before.is_val) < 0.04


def test_a_drifting_clip_is_one_cluster():
    clips = np.arange(12).repeat(50)
    dataset = build_dataset(generate_clips(12, 50), clips % 2)
    assert len(np.unique(dataset.cluster_keys)) == 12
    assert count_straddling(clips[dataset.file_rows], dataset.is_val) == 0


def test_a_class_of_one_clip_holds_out_contiguous_frames():
    dataset = build_dataset(generate_clips(3, 150), np.arange(3).repeat(150))
    assert compute_class_fractions(dataset) == pytest.approx(0.1, abs=0.06)
    is_val = dataset.is_val[np.argsort(dataset.file_rows)].reshape(3, 150)
    assert np.count_nonzero(np.diff(is_val), axis=1).max() <= 6  # a random tenth has about 27 boundaries


def test_more_folds_than_clusters_leaves_no_fold_empty():
    dataset = build_dataset(generate_clips(6, 20), np.arange(2).repeat(60))
    assert len(np.unique(dataset.cluster_keys)) == 6
    masks = np.array([dataset.is_in_fold(fold, 10) for fold in range(10)])
    assert masks.any(1).all()
    assert (masks.sum(0) == 1).all()


def test_views_of_one_scene_that_share_only_colors_are_one_cluster():
    random = np.random.default_rng(2)
    images = []
    for _ in range(24):
        scene = np.stack([generate_scene(random) + random.uniform(-70, 70) for _ in range(3)], axis=-1)
        view = scene[:SIDE, :SIDE].clip(0, 255).astype(np.uint8)
        images += [view, np.roll(view, 2, axis=1), view[::-1], np.rot90(view)]
    scenes = np.arange(24).repeat(4)
    dataset = build_dataset(np.array(images), scenes % 2)
    keys = dataset.cluster_keys[np.argsort(dataset.file_rows)].reshape(24, 4)
    assert (keys == keys[:, :1]).all()
    assert len(np.unique(keys)) >= 18


def test_bursts_of_an_object_on_a_plain_background_stay_on_one_side():
    random = np.random.default_rng(5)
    is_object = np.hypot(*(np.indices((SIDE + 12, SIDE + 12)) - 21.5)) < 11
    scenes = [np.where(is_object, generate_scene(random), 100) for _ in range(80)]
    scene_indices = np.arange(80).repeat(4)
    dataset = build_dataset(np.array([capture_frame(random, scenes[i]) for i in scene_indices]), scene_indices % 2)
    assert count_straddling(scene_indices[dataset.file_rows], dataset.is_val) == 0
    assert compute_class_fractions(dataset) == pytest.approx(0.1, abs=0.04)


def test_handwriting_and_exact_copies_keep_their_hashes_as_keys():
    images, labels = small_digits()
    dataset = build_dataset(np.concatenate([images, images[:300]]), np.concatenate([labels, labels[:300]]))
    assert np.array_equal(dataset.cluster_keys, dataset.hashes)


def test_folds_of_exact_copies_are_assigned_round_robin_by_image():
    """Format 1's hold-out is recomputed this way."""
    hashes = np.array([1, 1, 1, 2, 3, 4, 5], np.uint64)
    assert assign_folds(hashes, np.zeros(7, int), None, 2).tolist() == [0, 0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("label_offset", [0, 1], ids=["same label", "other label"])
def test_reencoded_copies_follow_their_original_and_move_few_other_rows(label_offset):
    images, labels = small_digits()
    copies = np.minimum(images[:60], 254) + 1
    before = build_dataset(images, labels)
    after = build_dataset(np.concatenate([images, copies]), np.append(labels, (labels[:60] + label_offset) % 10))
    is_val = after.is_val[np.argsort(after.file_rows)]
    assert np.array_equal(is_val[:60], is_val[-60:])
    assert np.count_nonzero(is_val[60:-60] != before.is_val[np.argsort(before.file_rows)][60:]) <= 5


@pytest.mark.parametrize("row_count", [2, 5, 200])
@pytest.mark.parametrize("blank_class_count", [1, 2])
def test_classes_of_nearly_blank_images_are_on_both_sides(row_count, blank_class_count):
    images = np.random.default_rng(3).integers(0, 2, (2 * row_count, 8, 8), np.uint8)
    if blank_class_count == 1:
        images[:row_count] = small_digits()[0][:row_count]
    dataset = build_dataset(images, np.arange(2).repeat(row_count))
    fractions = compute_class_fractions(dataset)
    assert (fractions > 0).all()
    assert (fractions <= (0.2 if row_count == 200 else 0.5)).all()
    assert len(np.unique(dataset.labels[~dataset.is_in_fold(0, 2)])) == 2


def test_a_binding_precedent_keeps_known_rows_and_new_rows_follow_their_cluster():
    dataset, _ = get_burst_dataset()
    keys, is_known = dataset.cluster_keys, dataset.file_rows % 3 > 0
    was_val = is_known & (np.isin(keys, np.unique(keys)[:8]) | (dataset.file_rows % 30 == 1))
    is_val = replace(dataset, precedent=Precedent(dataset.hashes[is_known], dataset.hashes[was_val])).is_val
    assert np.array_equal(is_val[is_known], was_val[is_known])
    assert np.array_equal(is_val[~is_known], ~np.isin(keys, keys[is_known & ~was_val])[~is_known])


def test_a_binding_precedent_that_trained_on_every_cluster_holds_out_only_new_rows():
    dataset, _ = get_burst_dataset()
    is_known = dataset.hashes == dataset.cluster_keys
    is_val = replace(dataset, precedent=Precedent(dataset.hashes[is_known], dataset.hashes[:0])).is_val
    assert not is_val[is_known].any()
    assert len(np.unique(dataset.labels[is_val])) == 3


def test_a_nonbinding_precedent_moves_straddling_clusters_to_training():
    dataset, _ = get_burst_dataset()
    was_val = dataset.is_val | (dataset.file_rows % 20 == 0)
    precedent = Precedent(dataset.hashes, dataset.hashes[was_val], is_binding=False)
    assert np.array_equal(replace(dataset, precedent=precedent).is_val, dataset.is_val)


def test_a_nonbinding_precedent_is_topped_up_once():
    dataset, scenes = get_burst_dataset()
    was_val = choose_holdout(dataset.hashes, dataset.labels, None, None)
    first = replace(dataset, precedent=Precedent(dataset.hashes, dataset.hashes[was_val], is_binding=False))
    assert count_straddling(scenes, first.is_val) == 0
    assert compute_class_fractions(first) == pytest.approx(0.1, abs=0.05)
    second = replace(dataset, precedent=Precedent(dataset.hashes, dataset.hashes[first.is_val], is_binding=False))
    assert np.array_equal(first.is_val, second.is_val)


def test_clusters_join_groups_unless_they_merge_most_groups():
    groups, hashes = np.arange(40) // 2, np.arange(40, dtype=np.uint64)
    keys = np.where(hashes == 2, 0, hashes)
    assert join_by_copies(groups, hashes, keys).tolist() == [0, 0, *(groups[2:] - 1)]
    chained_keys = np.where(hashes % 2, hashes, np.maximum(hashes, 1) - 1)
    assert np.array_equal(join_by_copies(groups, hashes, chained_keys), groups)


@pytest.mark.parametrize("is_binding", [True, False])
def test_groups_that_a_cluster_joins_across_the_previous_split(is_binding):
    hashes, labels = np.arange(80, dtype=np.uint64), np.arange(80) % 2
    keys = np.where(hashes == 8, 0, hashes)  # joins held-out group 0 to trained group 2
    groups = join_by_copies(np.arange(80) // 4, hashes, keys)
    is_val = choose_holdout(hashes, labels, groups, Precedent(hashes, hashes[:8], is_binding), keys)
    assert np.flatnonzero(is_val).tolist() == list(range(0 if is_binding else 4, 8))


def test_near_copies_marks_frames_of_known_scenes_only():
    images, _, scenes = generate_bursts()
    is_reference = (scenes < 60) & (np.diff(scenes, prepend=-1) != 0)
    near_copies = NearCopies(images[is_reference], image_hashes(images[is_reference]))
    is_marked = near_copies.have_one(images)
    assert is_marked[(scenes < 60) & ~is_reference].mean() > 0.98
    assert not near_copies.have_one(images[scenes >= 60]).any()


def test_the_pivot_tree_finds_close_vectors_and_terminates_on_equal_ones():
    random = np.random.default_rng(4)
    centers = random.normal(size=(1500, 36))
    vectors = quantize_vectors(np.vstack([centers, centers + random.normal(0, 0.01, centers.shape), 0 * centers]))
    ids = np.arange(len(vectors))
    first, second = find_neighbors(vectors, ids, vectors, ids, 1, leaf_size=64)
    assert np.mean((second - first)[first < 1500] == 1500) > 0.9
    assert (first != second).all()
