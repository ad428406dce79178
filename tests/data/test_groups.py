"""`--groups` gives each image its own group, in whatever form and order the groups are listed."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from digits import load_source, small_digits, table_rows, write_rows
from PIL import Image

from digitlab.config.declaration import InMemory
from digitlab.config.shared import Grouped
from digitlab.data.dataset import make_dataset
from digitlab.data.raw_data import locate
from digitlab.data.reading import Reading
from digitlab.errors import DigitlabError
from digitlab.runtime.reading import filled_from, reading_of

IMAGES, LABELS = (array[:40] for array in small_digits())
LABELS = LABELS % 2
WRITERS = np.arange(40) % 7
IDS = np.arange(40) * 3 + 100
PATHS = [f"train/{label}/{row:03}.png" for row, label in enumerate(LABELS)]
ORDER = np.random.default_rng(0).permutation(40)


def load_dataset(data, groups):
    options = Grouped(data=data, groups=groups)
    return make_dataset(load_source(locate(options.data), reading_of(options)), options.groups)


def assert_grouped_by_writer(data, groups):
    dataset, expected = load_dataset(data, groups), load_dataset((IMAGES, LABELS), WRITERS)
    assert (dataset.identity, dataset.grouping) == (expected.identity, expected.grouping)


def write_images(directory, paths, images=IMAGES):
    for path, image in zip(paths, images, strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / path)
    return directory


def shuffle_pairs(ids, groups=WRITERS):
    return [[ids[row], groups[row]] for row in ORDER]


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), PATHS)


@pytest.fixture(scope="module")
def pixel_table(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("table") / "train.csv", table_rows(IMAGES, LABELS, IDS))


def test_group_numbers_are_those_of_stored_runs():
    assert load_dataset((IMAGES, LABELS), WRITERS).grouping == "8540af902e942e8657bb4df299db1f51"


@pytest.mark.parametrize("header", [None, ["filename", "writer"], ["scan", "author"], [0, 1]])
@pytest.mark.parametrize("step", [1, -1], ids=["id first", "group first"])
@pytest.mark.parametrize(
    "pattern", ["{row:03}.png", "{row}", "train/{label}/{row:03}.png", r"C:\x\{label}\{row:03}.PNG"]
)
def test_a_file_is_joined_by_file_name(header, step, pattern, class_directories, tmp_path):
    rows = shuffle_pairs([pattern.format(row=row, label=label) for row, label in enumerate(LABELS)])
    rows = ([header[::step] if header[0] else header] if header else []) + [row[::step] for row in rows]
    assert_grouped_by_writer(class_directories, write_rows(tmp_path / "groups.csv", rows))


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_a_file_is_joined_by_id_and_may_list_other_ids(delimiter, pixel_table, tmp_path):
    rows = [["id", "group"], [5, 1], *shuffle_pairs(IDS)]
    assert_grouped_by_writer(pixel_table, write_rows(tmp_path / "groups.txt", rows, delimiter))


@pytest.mark.parametrize("first", [0, 1])
def test_ids_may_count_the_rows_of_data_without_ids(first, tmp_path):
    assert_grouped_by_writer((IMAGES, LABELS), write_rows(tmp_path / "a.csv", shuffle_pairs(range(first, 40 + first))))


def test_a_wider_table_gives_the_column_that_has_no_other_role(class_directories, tmp_path):
    frame = pd.DataFrame({"filename": PATHS, "label": LABELS, "patient": WRITERS}).iloc[ORDER]
    frame.reset_index(drop=True).to_csv(tmp_path / "groups.csv")
    assert_grouped_by_writer(class_directories, tmp_path / "groups.csv")


@pytest.mark.parametrize("subdirectory", ["", "train"])
def test_a_test_image_with_the_same_name_does_not_give_its_group(subdirectory, class_directories, tmp_path):
    rows = [[path.replace("train", "test"), "other"] for path in PATHS] + shuffle_pairs(PATHS)
    assert_grouped_by_writer(class_directories / subdirectory, write_rows(tmp_path / "groups.csv", rows))


def test_names_that_repeat_across_classes_need_their_directory(tmp_path):
    paths = [f"{label}/{np.sum(LABELS[:row] == label)}.png" for row, label in enumerate(LABELS)]
    data = write_images(tmp_path / "data", paths)
    assert_grouped_by_writer(data, write_rows(data / "groups.csv", shuffle_pairs(paths)))
    with pytest.raises(DigitlabError, match=r"line 1: '\d+.png' could be 0/\d+.png or 1/\d+.png"):
        load_dataset(data, write_rows(data / "groups.csv", shuffle_pairs([Path(path).name for path in paths])))


@pytest.mark.parametrize(
    "groups",
    [
        dict(shuffle_pairs(IDS)),
        pd.Series(WRITERS, IDS).iloc[ORDER],
        pd.Series(WRITERS, pd.Index(IDS.astype(str), name="id")).iloc[ORDER],
        pd.DataFrame({"writer": WRITERS, "id": IDS}).iloc[ORDER],
        shuffle_pairs(IDS),
        pd.Series(WRITERS),
        WRITERS.tolist(),
    ],
    ids=["dict", "Series", "named Series", "DataFrame", "pairs", "default index", "list"],
)
def test_objects_are_joined_by_id_if_they_have_ids(groups, pixel_table):
    assert_grouped_by_writer(pixel_table, groups)


def test_a_dict_may_have_paths_as_keys(class_directories):
    assert_grouped_by_writer(class_directories, dict(shuffle_pairs([class_directories / path for path in PATHS])))


def test_a_column_of_a_shuffled_frame_is_in_that_frames_order():
    header, *rows = table_rows(IMAGES, LABELS, range(1, 41))
    frame = pd.DataFrame(rows, columns=header).assign(writer=WRITERS).iloc[ORDER]
    assert_grouped_by_writer(frame, frame["writer"])


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "frame of images", "annotations", "label file"])
def test_a_column_of_the_datas_table_gives_groups_and_is_not_the_label(form, tmp_path):
    annotations = pd.DataFrame({"Writer": WRITERS, "digit": LABELS})
    frame = annotations.join(pd.DataFrame(IMAGES.reshape(40, -1)).add_prefix("pixel"))
    data = tmp_path
    match form:
        case "csv":
            frame.to_csv(data / "train.csv", index=False)
        case "parquet":
            frame.to_parquet(data / "train.parquet")
        case "frame":
            data = frame
        case "frame of images":
            data = annotations.assign(image=list(IMAGES))
        case "annotations":
            names = [f"{row}.png" for row in range(40)]
            annotations.assign(file=names).iloc[ORDER].to_csv(write_images(data, names) / "train.csv", index=False)
        case "label file":
            write_rows(data / "train.csv", table_rows(IMAGES, ids=IDS))
            annotations.assign(id=IDS).iloc[ORDER].to_csv(data / "train_labels.csv", index=False)
    assert_grouped_by_writer(data, "writer")


def test_a_group_column_is_not_the_label_even_if_there_is_no_other(tmp_path):
    with pytest.raises(DigitlabError, match="has no labels"):
        load_dataset(pd.DataFrame({"writer": WRITERS, "image": list(IMAGES)}), "writer")


def test_an_annotation_file_gives_a_row_order_and_wins_over_a_groups_file_beside_it(tmp_path):
    names = [f"{row}.png" for row in range(40)]
    data = write_images(tmp_path / "data", names)
    write_rows(data / "annotations.csv", [["file", "digit"], *shuffle_pairs(names, LABELS)])
    assert_grouped_by_writer(data, write_rows(tmp_path / "bare.txt", [[f"by {name}"] for name in WRITERS[ORDER]]))
    assert_grouped_by_writer(data, write_rows(data / "authors.csv", [["file", "author"], *shuffle_pairs(names)]))


@pytest.mark.parametrize("form", ["column", "column with index", "array", "Series"])
def test_class_directories_refuse_groups_without_file_names(form, class_directories, tmp_path):
    pd.Series(WRITERS, name="writer").to_csv(tmp_path / "a.csv", index=form == "column with index")
    groups = {"array": WRITERS, "Series": pd.Series(WRITERS)}.get(form, tmp_path / "a.csv")
    with pytest.raises(DigitlabError, match=re.escape("'train/0/000.png,writer1'")):
        load_dataset(class_directories, groups)


PAIRS = [[path, f"w{writer}"] for path, writer in zip(PATHS, WRITERS, strict=True)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (PAIRS[1:], "a.csv: has no group for 'train/0/000.png' (1 of 40"),
        ([["000x.png", "w0"], *PAIRS[1:]], "line 1 has '000x.png', which matches none"),
        ([["test/0/000.png", "w0"], *PAIRS[1:]], "has no group for 'train/0/000.png'"),
        ([*PAIRS, ["000.png", "w3"]], "a.csv, line 41: gives '000.png' the group 'w3', but line 1 gives it 'w0'"),
        ([*PAIRS[1:], ["000.png", ""]], "a.csv, line 40: '000.png' has no group"),
        ([[*pair, "x"] for pair in PAIRS], "columns 2 and 3 could each hold the groups"),
        ([[f"x{row}", "w"] for row in range(40)], "no column holds the file names or ids"),
    ],
)
def test_a_missing_or_conflicting_id_is_named(rows, message, class_directories, tmp_path):
    with pytest.raises(DigitlabError, match=re.escape(message)):
        load_dataset(class_directories, write_rows(tmp_path / "a.csv", rows))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([None, *WRITERS[1:]], "training row 1 ('100') has no group"),
        (["NA", *WRITERS[1:]], "training row 1 ('100') has no group"),
        (dict(zip(IDS, [*WRITERS[1:], "#REF!"], strict=True)), "groups, entry 40: '217' has no group"),
        (["writer", *WRITERS[1:]], "has 39 ids for 40 training rows"),
        (pd.Series(WRITERS, IDS + 3), "has no group for '100'"),
        (InMemory({}), "has ids but no groups"),
        ("author", "train.csv has no column of that name"),
    ],
)
def test_incomplete_groups_of_a_table_are_refused(groups, message, pixel_table):
    with pytest.raises(DigitlabError, match=re.escape(message)):
        load_dataset(pixel_table, groups)


def test_typographic_variants_of_a_name_are_one_group(pixel_table, tmp_path):
    spellings = ["O'Neil-{}", "o\u2019neil\u2013{}", "O'Neil-{}\u200b"]
    names = [spellings[row % 3].format(writer) for row, writer in enumerate(WRITERS)]
    assert_grouped_by_writer(pixel_table, write_rows(tmp_path / "groups.csv", shuffle_pairs(IDS, names)))


def test_a_later_command_reads_the_group_column_as_training_did():
    frame = pd.DataFrame({"writer": WRITERS, "digit": LABELS, "image": list(IMAGES)})
    run = SimpleNamespace(settings={"groups": "writer", "size": "8x8"})
    dataset = make_dataset(load_source(InMemory(frame), filled_from(Reading(), run)))
    assert dataset.identity == load_dataset(frame, "writer").identity
