"""Reader contract for the layouts of public datasets and labeling tools: read correctly, or rejected for the cause."""

import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image
from sample_data import build_table_rows, load_source, write_rows

from digitlab.data.dataset import build_dataset
from digitlab.data.read_options import ReadOptions
from digitlab.errors import DigitlabError

NAMES = ["wren", "heron", "kite", "egret"]
ROWS = range(48)
# Each image's gray level identifies it, also after JPEG compression.
IMAGES = np.array([np.full((8, 8), 20 + 4 * row, np.uint8) for row in ROWS])
CODES = np.random.default_rng(0).permutation(48).reshape(4, 12).argsort(1).ravel() % 4
LABELS = [NAMES[code] for code in CODES]
ONE_SPLIT = {"train": ROWS}
TWO_SPLITS = {"train": ROWS[:36], "test": ROWS[36:]}
THREE_SPLITS = {"train": ROWS[:24], "valid": ROWS[24:36], "test": ROWS[36:]}
LAYOUTS = {}


def layout(splits=ONE_SPLIT, labels=LABELS, unlabeled=(), error=None, **options):
    """Registers a writer. `error` is expected without `options`, and `splits` and `labels` with them."""

    def register(write):
        LAYOUTS[write.__name__.removeprefix("write_")] = write, splits, labels, unlabeled, error, options
        return write

    return register


def format_row(pattern, row, split="train"):
    return pattern.format(row=row, name=LABELS[row], code=CODES[row], half=CODES[row] // 2, split=split)


def save_images(directory, pattern, splits=ONE_SPLIT):
    for split, rows in splits.items():
        for row in rows:
            (path := directory / format_row(pattern, row, split)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(IMAGES[row]).save(path)


def save_lines(path, pattern, rows=ROWS, header=None, split="train"):
    write_rows(path, [[line] for line in [header, *(format_row(pattern, row, split) for row in rows)] if line])


def save_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def save_label_studio_csv(directory, pattern, upload_pattern=None):
    """The task ids are a permutation of the numbers in the file names."""
    save_images(directory, f"images/{pattern}")
    rows = [["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time"]]
    for task_id, row in enumerate(reversed(ROWS)):
        url = f"/data/upload/3/{row * 77777777:08x}-{format_row(upload_pattern or pattern, row)}"
        rows.append([task_id, 1 + row % 2, LABELS[row], f"2025-03-01T10:{row:02}:00Z", task_id, url, 0.5 + row / 7])
    write_rows(directory / "project-3-at-2025-03-01.csv", rows)


@layout(label_column="choice")
def write_label_studio_csv_with_numbered_files(directory):
    save_label_studio_csv(directory, "{row}.png")


@layout()
def write_label_studio_csv(directory):
    save_label_studio_csv(directory, "bird ({row}).png", "bird_{row}.png")


@layout()
def write_label_studio_json(directory):
    def build_results(label):
        return [{"id": 1, "result": [{"from_name": "bird", "type": "choices", "value": {"choices": [label]}}]}]

    save_images(directory, "my scans/{row}.png")
    tasks = [
        {
            "id": 47 - row,
            "data": {"image": f"/data/local-files/?d=my%20scans/{row}.png"},
            "annotations": build_results(LABELS[row]),
            "predictions": build_results("wren"),
        }
        for row in ROWS
    ]
    save_json(directory / "project-3.json", tasks)


@layout()
def write_label_studio_minimal_json(directory):
    save_images(directory, "{row}.png")
    tasks = [{"image": f"https://host/b/{row}.png?key=1", "id": 47 - row, "choice": LABELS[row]} for row in ROWS]
    save_json(directory / "export.json", tasks)


@layout(THREE_SPLITS, CODES, error=r"train.txt: .* ambiguous .* 2 \(such as '\d'\), 3 ", label_column="2")
def write_lists_with_two_label_columns(directory):
    save_images(directory, "{split}/group{half}/{name}/{row}.png", THREE_SPLITS)
    for split, rows in THREE_SPLITS.items():
        save_lines(
            directory / f"{split}.txt", "{split}/group{half}/{name}/{row}.png, {code}, {half}", rows, None, split
        )


@layout(TWO_SPLITS, CODES, error="trainval.txt: .* choose among the columns 2, 3 with", label_column="2")
def write_images_next_to_masks(directory):
    save_images(directory, "images/{name}_{row}.jpg")
    save_images(directory, "annotations/trimaps/{name}_{row}.png")
    for name, rows in (("trainval", ROWS[:36]), ("test", ROWS[36:]), ("list", ROWS)):
        header = "#Image CLASS-ID SPECIES" if name == "list" else None
        save_lines(directory / "annotations" / f"{name}.txt", "{name}_{row} {code} {half}", rows, header)
    (directory / "images" / "wren_1.mat").write_bytes(b"MATLAB")


@layout(TWO_SPLITS, [f"{code:05}" for code in CODES])
def write_zero_padded_class_directories(directory):
    header = "Filename;Width;Height;ClassId"
    for code in range(4):
        rows = [row for row in ROWS[:36] if CODES[row] == code]
        (class_directory := directory / f"Training/Images/{code:05}").mkdir(parents=True)
        for number, row in enumerate(rows):  # the names repeat in every class
            Image.fromarray(IMAGES[row]).save(class_directory / f"{number}.ppm")
        write_rows(class_directory / f"GT-{code:05}.csv", [[header], *([f"{n}.ppm;8;8;{code}"] for n in range(9))])
    save_images(directory, "Test/Images/{row}.ppm", {"test": ROWS[36:]})
    save_lines(directory / "Test/GT-final_test.csv", "{row}.ppm;8;8;{code}", ROWS[36:], header)


@layout(THREE_SPLITS)
def write_parquet_with_class_label_metadata(directory):
    def encode_png(row):
        Image.fromarray(IMAGES[row]).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue()}

    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"_type": "ClassLabel", "names": NAMES}}}})}
    for split, rows in THREE_SPLITS.items():
        table = pa.table({"image": list(map(encode_png, rows)), "label": CODES[list(rows)]}, metadata=metadata)
        pyarrow.parquet.write_table(table, directory / f"{split}-00000-of-00001.parquet")


@layout()
def write_class_directories_with_readme(directory):
    save_images(directory, "{name}/{row}.png")
    (directory / "README.txt").write_text("Birds seen from the hide in spring and in autumn " * 12)
    (directory / "LICENSE.txt").write_bytes("\xa9 nobody".encode("latin-1"))


@layout(THREE_SPLITS, unlabeled=["test"])
def write_tiny_imagenet(directory):
    save_images(directory, "train/n0{code}/images/n0{code}_{row}.JPEG", {"train": ROWS[:24]})
    save_images(directory, "{split}/images/{split}_{row}.JPEG", {"val": ROWS[24:36], "test": ROWS[36:]})
    for code in range(4):
        rows = [row for row in ROWS[:24] if CODES[row] == code]
        save_lines(directory / f"train/n0{code}/n0{code}_boxes.txt", "n0{code}_{row}.JPEG\t{half}\t0\t7\t7", rows)
    save_lines(directory / "val/val_annotations.txt", "val_{row}.JPEG\tn0{code}\t{half}\t{code}\t7\t7", ROWS[24:36])
    write_rows(directory / "wnids.txt", [[f"n0{code}"] for code in range(4)])
    write_rows(directory / "words.txt", [[f"n0{code}", name] for code, name in enumerate([*NAMES, "a, b"])], "\t")


@layout(labels=[label.replace("kite", "train") for label in LABELS])
def write_one_array_for_each_class(directory):
    for code, name in enumerate(NAMES):
        np.save(directory / f"bitmap_{name.replace('kite', 'train')}.npy", IMAGES[code == CODES].reshape(-1, 64))


@layout(TWO_SPLITS, CODES, ["test"], "train.csv: .* choose among root, vowel with", label_column="root")
def write_parquet_shards_with_label_table(directory):
    frame = pd.DataFrame(IMAGES.reshape(48, -1)).rename(columns=str).assign(image_id=[f"i{row}" for row in ROWS])
    for name, rows in (("train_0", ROWS[:36:2]), ("train_1", ROWS[1:36:2]), ("test_0", ROWS[36:])):
        frame.iloc[list(rows)].to_parquet(directory / f"{name}.parquet", index=False)
    save_lines(directory / "train.csv", "i{row},{code},{half}", ROWS[:36], "image_id,root,vowel")
    save_lines(directory / "test.csv", "i{row},root", ROWS[36:], "image_id,component")


def save_one_hot_export(directory, classes):
    save_images(directory, "{split}/{row}_png.rf.9f.jpg", THREE_SPLITS)
    for split, rows in THREE_SPLITS.items():
        lines = [[f"{row}_png.rf.9f.jpg", *(int(name == LABELS[row]) for name in classes)] for row in rows]
        write_rows(directory / split / "_classes.csv", [["filename", *classes], *lines], ", ")


@layout(THREE_SPLITS)
def write_roboflow_one_hot(directory):
    save_one_hot_export(directory, NAMES)


@layout(THREE_SPLITS)
def write_roboflow_one_hot_with_many_classes(directory):
    save_one_hot_export(directory, [*NAMES, "target", "set", *(f"other{number}" for number in range(58))])


@layout(TWO_SPLITS)
def write_metadata_json_lines(directory):
    save_images(directory, "{split}/{row}.png", TWO_SPLITS)
    for split, rows in TWO_SPLITS.items():
        save_lines(directory / split / "metadata.jsonl", '{{"file_name": "{row}.png", "label": "{name}"}}', rows)


@layout(TWO_SPLITS, unlabeled=["test"], error="train/: has no labels", label_pattern=r"^(\w+?)(\.\d+)?$")
def write_labels_in_file_names(directory):
    save_images(directory, "train/{name}.{row}.jpg", {"train": ROWS[:36]})
    save_images(directory, "test1/{row}.jpg", {"test": ROWS[36:]})
    save_lines(directory / "sampleSubmission.csv", "{row},0", ROWS[36:], "id,label")


@layout(error="^heron/b.png: .*kite/a.jpg: the file is empty.*wren/c.jpg: .*--skip-unreadable", skip_unreadable=True)
def write_damaged_files(directory):
    save_images(directory, "{name}/{row}.png")
    Image.effect_noise((400, 400), 50).save(large := io.BytesIO(), "JPEG")
    for name, content in (("kite/a.jpg", b""), ("heron/b.png", b"\x89PNG"), ("wren/c.jpg", large.getvalue()[:-900])):
        (directory / name).write_bytes(content)


@layout(TWO_SPLITS)
def write_cifar_batches(directory):
    records = np.column_stack([CODES, IMAGES[:, 0, :1].repeat(3072, 1)]).astype(np.uint8)
    for name, rows in (("data_batch_1", slice(20)), ("data_batch_2", slice(20, 36)), ("test_batch", slice(36, 48))):
        (directory / f"{name}.bin").write_bytes(records[rows].tobytes())
    (directory / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")


@layout(labels=CODES)
def write_numbered_class_directories(directory):
    save_images(directory, "{code}/{row}.png")


@layout(TWO_SPLITS)
def write_tables_joined_by_image_number(directory):
    save_images(directory, "images/{name}/bird_{row}.png")
    save_lines(directory / "images.txt", "1{row} {name}/bird_{row}.png")
    save_lines(directory / "image_class_labels.txt", "1{row} {code}")
    save_lines(directory / "bounding_boxes.txt", "1{row} {code}.0 {half}.0 2.0 3.0")
    write_rows(directory / "classes.txt", enumerate(NAMES), " ")
    write_rows(directory / "train_test_split.txt", [[f"1{row}", int(row < 36)] for row in ROWS], " ")


@layout(TWO_SPLITS)
def write_split_lists_in_text_and_json(directory):
    save_images(directory, "images/{name}/{row}.png")
    for split, rows in TWO_SPLITS.items():
        save_lines(directory / f"meta/{split}.txt", "{name}/{row}", rows)
        files = {name: [f"{name}/{row}" for row in rows if LABELS[row] == name] for name in NAMES}
        save_json(directory / f"meta/{split}.json", files)


@layout(THREE_SPLITS)
def write_label_table_with_split_lists(directory):
    save_images(directory, "JPEGImages/p{row}.jpg")
    save_images(directory, "SegmentationClass/p{row}.png")
    save_lines(directory / "labels.csv", "p{row},{name}", header="image,bird")
    for name, rows in (THREE_SPLITS | {"trainval": ROWS[:36]}).items():
        save_lines(directory / f"ImageSets/{name}.txt", "p{row}", rows)


@layout(TWO_SPLITS)
def write_list_of_test_images_only(directory):
    save_images(directory, "{name}/my {row}.png")
    save_lines(directory / "test_list.txt", "{name}/my {row}.png", ROWS[36:])


@layout(TWO_SPLITS)
def write_coco(directory):
    save_images(directory, "{split}2017/{row}.png", TWO_SPLITS)
    for split, rows in TWO_SPLITS.items():
        document = {
            "images": [{"id": 99 - row, "file_name": f"{row}.png"} for row in rows],
            "annotations": [{"image_id": 99 - row, "category_id": int(CODES[row])} for row in [*rows, *rows]],
            "categories": [{"id": code, "name": name} for code, name in enumerate(NAMES)],
        }
        save_json(directory / f"annotations/instances_{split}2017.json", document)


@layout()
def write_class_map_in_json(directory):
    save_images(directory, "train/00{code}/{row}.png")
    save_json(directory / "cat_to_name.json", dict(enumerate(NAMES)))


@layout()
def write_class_map_whose_numbers_match_file_names(directory):
    save_images(directory, "{code}/{row}.png")
    write_rows(directory / "labels.csv", [["ClassId", "Name"], *enumerate(NAMES)])


@layout()
def write_class_map_next_to_pixel_table(directory):
    write_rows(directory / "train.csv", build_table_rows(IMAGES, CODES))
    write_rows(
        directory / "classmap.csv", [["index", "codepoint", "char"], *([n, f"U+{n}A", NAMES[n]] for n in range(4))]
    )


@layout()
def write_masks_within_each_class(directory):
    for pattern in ("{name}/images/{row}.png", "{name}/masks/{row}.png", "{name}/images/{row}_mask.png"):
        save_images(directory, pattern)


@layout(error="metadata.csv: the labels are ambiguous .* site", label_column="directory")
def write_table_that_contradicts_class_directories(directory):
    save_images(directory, "{name}/{row}.png")
    save_lines(directory / "metadata.csv", "{row}.png,site{half}", header="file,site")


@layout()
def write_table_that_confirms_class_directories(directory):
    save_images(directory, "{name}/{row}.png")
    save_lines(directory / "metadata.csv", "{row}.png,site{half},{code},8", header="file,site,species,width")
    save_lines(directory / "examples.csv", "{row}.png,{code}", ROWS[:6], "file,label")


@layout()
def write_table_in_each_shard_directory(directory):
    shards = {"a": ROWS[:20], "b": ROWS[20:]}
    save_images(directory, "batch_{split}/{row}.png", shards)
    for shard, rows in shards.items():
        save_lines(directory / f"batch_{shard}/index.csv", "{row}.png,{name},{half},1", rows, "file,class,x,y")


@layout(error="line 50: image file 'gone.png' was not found", skip_unreadable=True)
def write_table_that_lists_a_missing_file(directory):
    save_images(directory, "{name}/{row}.png")
    write_rows(
        directory / "a.csv", [["file", "label"], *([f"{row}.png", LABELS[row]] for row in ROWS), ["gone.png", "kite"]]
    )


@layout()
def write_identities_as_classes(directory):
    save_images(directory, "train/{row}.png")
    save_lines(directory / "train.csv", "{row}.png,{name}", header="Image,Id")


@layout(TWO_SPLITS)
def write_json_columns_and_json_of_splits(directory):
    save_images(directory, "images/{row}.png")
    pd.DataFrame({"file": [f"{row}.png" for row in ROWS], "label": LABELS}).to_json(directory / "birds.json")
    save_json(directory / "splits.json", {name: [f"{row}.png" for row in rows] for name, rows in TWO_SPLITS.items()})


@layout()
def write_class_index_in_json(directory):
    save_images(directory, "train/n0{code}/{row}.png")
    save_json(directory / "class_index.json", {code: [f"n0{code}", name] for code, name in enumerate(NAMES)})


@layout(labels=[f"{label} 737" for label in LABELS])
def write_list_with_spaces_in_class_names(directory):
    save_images(directory, "images/00{row}.png")
    save_lines(directory / "images_variant_train.txt", "00{row} {name} 737")


@layout(labels=[("masks", "no_masks")[code // 2] for code in CODES])
def write_classes_named_after_masks(directory):
    save_images(directory, "masks/{row}.png", {"train": np.flatnonzero(CODES < 2)})
    save_images(directory, "no_masks/{row}.png", {"train": np.flatnonzero(CODES >= 2)})


@layout()
def write_label_studio_json_with_counters(directory):
    save_images(directory, "{row}.png")
    counters = {"total_annotations": 1, "cancelled_annotations": 0, "total_predictions": 0}
    save_json(directory / "export.json", [{"image": f"{row}.png", "choice": LABELS[row]} | counters for row in ROWS])


@layout(error="a.csv: .* choose among the columns species, male, female", label_column="species")
def write_label_column_next_to_one_hot_attributes(directory):
    save_images(directory, "{row}.png")
    rows = [[f"{row}.png", LABELS[row], row % 2, 1 - row % 2] for row in ROWS]
    write_rows(directory / "a.csv", [["file", "species", "male", "female"], *rows])


@layout()
def write_fold_table_next_to_class_directories(directory):
    save_images(directory, "train/{name}/{row}.png")
    write_rows(directory / "train.csv", [["file", "fold"], *([f"{row}.png", row % 5] for row in ROWS)])


@layout()
def write_labels_with_annotator_confidence(directory):
    save_images(directory, "part{half}/{row}.png")
    save_lines(directory / "labels.csv", "{row}.png,{name},0.9", header="image,label,confidence")


@layout()
def write_predictions_next_to_class_directories(directory):
    save_images(directory, "{name}/{row}.png")
    save_lines(directory / "output.csv", "{row}.png,{half},0.9", header="image,label,confidence")


@layout()
def write_class_map_with_row_numbers(directory):
    save_images(directory, "{code}/bird{row}.png")
    pd.DataFrame({"class_id": [3, 2, 1, 0], "name": NAMES[::-1]}).to_csv(directory / "classes.csv")


@layout(labels=[("label", "no_label")[code // 2] for code in CODES])
def write_classes_named_after_labels(directory):
    save_images(directory, "label/{row}.png", {"train": np.flatnonzero(CODES < 2)})
    save_images(directory, "no_label/{row}.png", {"train": np.flatnonzero(CODES >= 2)})


@layout()
def write_class_map_with_ids(directory):
    save_images(directory, "{code}/bird{row}.png")
    write_rows(directory / "classes.csv", [["id", "label", "name"], *([3 - n, n, NAMES[n]] for n in range(4))])


@layout(error="meta.csv: .* choose among the columns species, site with", label_column="species")
def write_fold_table_next_to_ambiguous_table(directory):
    save_images(directory, "images/{row}.png")
    save_lines(directory / "meta.csv", "{row}.png,{name},{half}", header="image,species,site")
    save_lines(directory / "folds.csv", "{row}.png,{half}", header="image,fold")


@layout(TWO_SPLITS, unlabeled=["test"])
def write_test_table_with_only_metadata(directory):
    save_images(directory, "{split}/{row}.png", TWO_SPLITS)
    save_lines(directory / "train.csv", "{row},{name}", ROWS[:36], "id,label")
    save_lines(directory / "test.csv", "{row},{half}", ROWS[36:], "id,site")


@layout(error="scores.csv: the labels are ambiguous", label_column="directory")
def write_scores_that_contradict_class_directories(directory):
    save_images(directory, "{name}/{row}.png")
    save_lines(directory / "scores.csv", "{row}.png,{half},0.9", header="file,label,confidence")


@layout()
def write_authors_as_classes(directory):
    save_images(directory, "images/{row}.png")
    save_lines(directory / "data.csv", "{row}.png,{name}", header="file,author")


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_each_image_its_label_and_split(name, tmp_path):
    write, splits, labels, unlabeled, error, options = LAYOUTS[name]
    (directory := tmp_path / "data").mkdir()
    write(directory)
    if error:
        with pytest.raises(DigitlabError, match=error):
            build_dataset(load_source(directory))
    source = load_source(directory, ReadOptions(**options))
    actual = {}
    for split_name, split in source.splits.items():
        rows = np.round((split.images.reshape(len(split.images), -1).mean(1) - 20) / 4).astype(int).tolist()
        split_labels = [None] * len(rows) if split.labels is None else split.labels.tolist()
        key = "train" if split_name == source.raw.training_split else split_name
        actual[key] = sorted(zip(rows, split_labels, strict=True))
    assert actual == {
        split: [(row, None if split in unlabeled else str(labels[row])) for row in rows]
        for split, rows in splits.items()
    }


@pytest.mark.parametrize("mask_directory", ["masks", "mask"])
def test_masks_and_photographs_are_not_two_classes(mask_directory, tmp_path):
    save_images(tmp_path, "photos/{row}.png")
    save_images(tmp_path, mask_directory + "/{row}.png")
    (split,) = load_source(tmp_path).splits.values()
    assert (len(split.images), split.labels) == (48, None)


def test_json_of_unknown_structure_that_names_the_images_is_rejected(tmp_path):
    save_images(tmp_path, "part{half}/{row}.png")
    save_json(tmp_path / "export.json", {"project": {"files": [f"{row}.png" for row in ROWS], "tags": LABELS}})
    with pytest.raises(DigitlabError, match=r"export\.json: names the images, but has no record for each"):
        load_source(tmp_path)


def test_notes_state_the_splits_classes_label_source_and_unused_files(tmp_path):
    write_tiny_imagenet(tmp_path)
    train, valid, test, unread = load_source(tmp_path).raw.notes
    classes = "4 classes (egret, heron, kite, wren)"
    assert train == f"train: 24 images, {classes}, labels from the directory names, named by words.txt"
    assert valid == f"valid: 12 images, {classes}, labels from column 2 of val_annotations.txt, named by words.txt"
    assert test == "test: 12 images, no labels"
    assert unread.startswith("Not read: wnids.txt, n00_boxes.txt")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"masks/{row}.png": None}, "has no labels to train on"),
        ({"figures/{row}.png": None}, "images/ and figures/ are not classes"),
        ({"labels/{row}.txt": "0 0.5 0.5 0.1 0.1"}, "has an annotation file for each image, such as 0.txt"),
        ({"a.csv": "{row},/upload/other-{row}.png,{name}"}, "a.csv, line 1: image file '/upload/other-0.png' was not"),
        ({"a.jsonl": '{{"file": "{row}.png", "label": ["{name}", "bird"]}}'}, "a.jsonl: is multi-label"),
        ({"a.jsonl": '{{"file": "{row}.png", "label": "{name}"'}, "a.jsonl, line 1: is not valid JSON"),
        ({"a.csv": '{row}.png,"{{""choices"": [""{name}"", ""b""]}}"'}, "a.csv: is multi-label"),
        ({"a.csv": "{row}.png,{name}\n{row}.png,bird"}, "a.csv, line 2: .* multi-label"),
        ({"a.csv": "{row}.png,{name}", "b.csv": "{row}.png,{half}"}, "a.csv and b.csv give the same images different"),
    ],
)
def test_unclear_annotations_are_rejected_for_their_cause(files, message, tmp_path):
    save_images(tmp_path, "images/{row}.png")
    for name, line in files.items():
        if line is None:
            save_images(tmp_path, name)
        for path in {tmp_path / format_row(name, row) for row in ROWS if line}:
            save_lines(path, line)
    with pytest.raises(DigitlabError, match=message):
        build_dataset(load_source(tmp_path))


@pytest.mark.parametrize(
    ("classes", "is_multi_label"),
    [
        (["rust", "scab", "rust|scab", "healthy"], True),
        (["1", "2", "1 2", "2 1"], True),
        (["hot", "dog", "hot dog", "cat"], False),
        (["red apple", "red pear", "green apple", "green pear"], False),
    ],
)
def test_joined_labels_are_distinguished_from_class_names_with_spaces(classes, is_multi_label, tmp_path):
    path = write_rows(tmp_path / "train.csv", build_table_rows(IMAGES, np.array(classes)[CODES]))
    if is_multi_label:
        with pytest.raises(DigitlabError, match=r"train\.csv: is multi-label"):
            load_source(path)
    else:
        assert build_dataset(load_source(path)).classes == sorted(classes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n".join(format_row("{row}.png,{name}", row) for row in ROWS).encode("utf-16"), "is not UTF-8"),
        (b"file,label\n", "has a header but no rows"),
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a git-LFS pointer"),
    ],
    ids=["utf-16", "header only", "empty", "lfs"],
)
def test_unreadable_annotation_file_does_not_fall_back_to_directories(content, message, tmp_path):
    save_images(tmp_path, "part{half}/{row}.png")
    (tmp_path / "birds.csv").write_bytes(content)
    with pytest.raises(DigitlabError, match=f"birds.csv: {message}"):
        load_source(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(r"(z+)", "matches no image file's stem, such as '"), (r"(wren)", "its stem does not match label_pattern")],
)
def test_label_pattern_must_match_every_training_file(pattern, message, tmp_path):
    save_images(tmp_path, "{name}_{row}.png")
    with pytest.raises(DigitlabError, match=re.escape(message)):
        load_source(tmp_path, ReadOptions(label_pattern=pattern))


def test_column_number_selects_the_label_of_a_pixel_table_and_no_pixel_of_an_unlabeled_one(tmp_path):
    write_rows(tmp_path / "train.csv", np.column_stack([CODES, IMAGES.reshape(48, -1)]))
    write_rows(tmp_path / "test.csv", IMAGES.reshape(48, -1))
    splits = load_source(tmp_path, ReadOptions("1")).splits
    assert splits["train"].labels.astype(int).tolist() == CODES.tolist()
    assert splits["test"].labels is None
    assert np.array_equal(splits["test"].images, splits["train"].images)


def test_workbook_that_names_the_images_does_not_fall_back_to_directories(tmp_path):
    save_images(tmp_path, "part{half}/{row}.png")

    def write_workbook(cells):
        with zipfile.ZipFile(tmp_path / "birds.xlsx", "w") as workbook:
            workbook.writestr("xl/sharedStrings.xml", "".join(f"<si><t>{cell}</t></si>" for cell in cells))

    write_workbook(["notes about the birds"])
    assert load_source(tmp_path).splits
    write_workbook(path.name for path in tmp_path.rglob("*.png"))
    with pytest.raises(DigitlabError, match=r"birds\.xlsx: names the images"):
        load_source(tmp_path)
    assert load_source(tmp_path, ReadOptions("directory")).splits
