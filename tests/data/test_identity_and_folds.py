"""Rules 1 and 9: the dataset hash, holdout and folds depend only on content, and are stable as rows change."""

from dataclasses import replace

import numpy as np
import pytest
from sample_data import load_small_digits, load_source

from digitlab.config.fields import InMemory
from digitlab.data.dataset import build_dataset
from digitlab.data.holdout import PreviousSplit
from digitlab.errors import DigitlabError

IMAGES, LABELS = load_small_digits()
WRITERS = np.arange(len(LABELS)) // 60


def build_digit_dataset(images=IMAGES, labels=LABELS, groups=None, **other_splits):
    return build_dataset(load_source(InMemory({"train": (images, labels), **other_splits})), groups and str(groups))


def write_groups_file(path, ids):
    path.write_text("\n".join(map(str, ids)))
    return path


def test_row_order_changes_neither_the_identity_nor_the_held_out_images():
    order = np.random.default_rng(0).permutation(len(LABELS))
    first, second = build_digit_dataset(), build_digit_dataset(IMAGES[order], LABELS[order])
    assert first.identity == second.identity
    assert np.array_equal(first.images[first.is_val], second.images[second.is_val])
    assert np.array_equal(IMAGES[order][second.file_rows], second.images)


def test_one_pixel_or_one_label_in_the_last_row_changes_the_identity():
    images, labels = IMAGES.copy(), LABELS.copy()
    images[-1, 4, 4] ^= 1
    labels[-1] = 0
    assert (
        len(
            {
                build_digit_dataset().identity,
                build_digit_dataset(images).identity,
                build_digit_dataset(labels=labels).identity,
            }
        )
        == 3
    )


def test_other_splits_have_separate_digests():
    first, second = (build_digit_dataset(test=IMAGES[:count]) for count in (5, 6))
    assert first.identity == second.identity == build_digit_dataset().identity
    assert first.evaluation_splits["test"].digest != second.evaluation_splits["test"].digest


def get_holdout_hashes(dataset):
    return set(dataset.hashes[dataset.is_val].tolist())


def test_the_holdout_is_about_10_percent_and_includes_every_class():
    dataset = build_digit_dataset()
    assert dataset.is_val.mean() == pytest.approx(0.1, abs=0.015)
    assert (np.bincount(dataset.labels[dataset.is_val]) >= np.bincount(LABELS) // 20).all()


@pytest.mark.parametrize("start", range(0, 200, 20))
def test_a_class_of_two_images_has_one_on_each_side(start):
    dataset = build_digit_dataset(IMAGES[start : start + 20], np.arange(20) // 2)
    assert np.bincount(dataset.labels[dataset.is_val]).tolist() == [1] * 10


def test_adding_removing_and_relabeling_rows_moves_no_other_row():
    """Rule 9."""
    relabeled = LABELS.copy()
    relabeled[::40] = 3
    before, after = (
        build_digit_dataset(IMAGES[:1500], LABELS[:1500]),
        build_digit_dataset(IMAGES[100:], relabeled[100:]),
    )
    shared_hashes = set(before.hashes.tolist()) & set(after.hashes.tolist())
    assert len((get_holdout_hashes(before) ^ get_holdout_hashes(after)) & shared_hashes) <= 2


@pytest.mark.parametrize("is_grouped", [False, True])
def test_rows_of_a_previous_split_stay_on_their_side(is_grouped, tmp_path):
    groups = np.arange(len(LABELS)) % 30
    dataset = build_digit_dataset(groups=write_groups_file(tmp_path / "writers", groups) if is_grouped else None)
    is_known = dataset.file_rows < 1400
    was_held_out = is_known & (groups[dataset.file_rows] < 3)
    inherited = replace(dataset, previous_split=PreviousSplit(dataset.hashes[is_known], dataset.hashes[was_held_out]))
    assert np.array_equal(inherited.is_val[is_known], was_held_out[is_known])
    assert inherited.is_val[~is_known].mean() == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("has_blank", [False, True], ids=["copied writers", "a blank image in every group"])
def test_copies_of_an_image_stay_on_one_side_across_groups(has_blank, tmp_path):
    images, labels = np.tile(IMAGES[:900], (2, 1, 1)), np.tile(LABELS[:900], 2)
    writers = np.arange(1800) // 45
    if has_blank:
        images[::45] = 0
    dataset = build_digit_dataset(images, labels, write_groups_file(tmp_path / "writers", writers))
    for is_val in (dataset.is_val, dataset.get_fold_mask(1, 4)):
        assert not np.isin(dataset.hashes[is_val], dataset.hashes[~is_val]).any()
        is_nonblank = dataset.images.any((1, 2))
        assert not set(writers[dataset.file_rows][is_val & is_nonblank]) & set(
            writers[dataset.file_rows][~is_val & is_nonblank]
        )
    assert dataset.is_val.mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("start", [0, 300, 890])
def test_one_very_large_group_does_not_become_the_holdout(start, tmp_path):
    writers = WRITERS.copy()
    writers[start : start + 900] = 99
    assert build_digit_dataset(groups=write_groups_file(tmp_path / "writers", writers)).is_val.mean() == pytest.approx(
        0.1, abs=0.02
    )


def test_ids_that_differ_only_in_case_spacing_or_punctuation_are_one_group(tmp_path):
    spellings = [
        [f"Zoë {writer}", f"zoe\u0308 {writer}.", f'" ZOË  {writer}",'][row % 3] for row, writer in enumerate(WRITERS)
    ]
    assert build_digit_dataset(groups=write_groups_file(tmp_path / "a", spellings)).grouping == (
        build_digit_dataset(groups=write_groups_file(tmp_path / "b", WRITERS)).grouping
    )


@pytest.mark.parametrize("fold_count", [2, 5, 10])
def test_folds_hold_every_row_out_once(fold_count):
    dataset = build_digit_dataset()
    masks = np.array([dataset.get_fold_mask(fold, fold_count) for fold in range(fold_count)])
    assert (masks.sum(0) == 1).all()
    assert np.ptp(masks.sum(1)) <= 10


def test_copies_of_an_image_stay_on_one_side():
    dataset = build_digit_dataset(np.tile(IMAGES, (3, 1, 1)), np.tile(LABELS, 3))
    assert not np.isin(dataset.hashes[dataset.is_val], dataset.hashes[~dataset.is_val]).any()


@pytest.mark.parametrize("fold_count", [1, 4])
def test_a_writer_stays_on_one_side(fold_count, tmp_path):
    dataset = build_digit_dataset(groups=write_groups_file(tmp_path / "writers", WRITERS))
    writers, is_val = WRITERS[dataset.file_rows], dataset.get_fold_mask(0, fold_count)
    assert not set(writers[is_val]) & set(writers[~is_val])
    assert is_val.mean() == pytest.approx(0.1 if fold_count == 1 else 0.25, abs=0.03)


def test_a_grouping_depends_on_neither_names_nor_order_nor_a_header(tmp_path):
    renamed = ["writer", *(f"w{97 - writer}" for writer in WRITERS[::-1])]
    first = build_digit_dataset(groups=write_groups_file(tmp_path / "a", WRITERS))
    second = build_digit_dataset(IMAGES[::-1], LABELS[::-1], write_groups_file(tmp_path / "b", renamed))
    third = build_digit_dataset(groups=write_groups_file(tmp_path / "c", WRITERS // 2))
    assert first.grouping == second.grouping
    assert np.array_equal(first.is_val, second.is_val)
    assert len({first.grouping, third.grouping, build_digit_dataset().grouping}) == 3


@pytest.mark.parametrize(
    ("ids", "fold_count", "message"),
    [
        (WRITERS[5:], 1, "1,792 ids for 1,797"),
        (WRITERS % 3, 5, "at least 5 groups"),
        ([f"{writer},{label}" for writer, label in zip(WRITERS, LABELS, strict=True)], 1, "has 2 columns.*no ids"),
        (LABELS, 1, "leaves that class without training rows"),
    ],
)
def test_invalid_groups_are_rejected(ids, fold_count, message, tmp_path):
    with pytest.raises(DigitlabError, match=message):
        build_digit_dataset(groups=write_groups_file(tmp_path / "writers", ids)).get_fold_mask(0, fold_count)


def test_a_class_too_small_for_the_folds_is_rejected():
    with pytest.raises(DigitlabError, match="class 0 has 3 distinct images, too few for 5 folds"):
        build_digit_dataset(IMAGES[:30], LABELS[:30]).get_fold_mask(0, 5)
