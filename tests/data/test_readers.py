"""Reader contract: the same images in any file format produce the same dataset."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sample_data import (
    build_table_rows,
    load_mnist_digits,
    load_small_digits,
    load_source,
    write_competition,
    write_idx,
    write_rows,
)

from digitlab.data.dataset import build_dataset
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.filename_patterns import infer_split_name

IMAGES, LABELS = (array[:60] for array in load_mnist_digits()["train"])
FLAT_IMAGES = IMAGES.reshape(60, -1)
ROWS = build_table_rows(IMAGES, LABELS)
FRAME = pd.DataFrame(ROWS[1:], columns=ROWS[0])
LABEL_LAST = [[*row[1:], row[0]] for row in ROWS]


def make_csv_writer(rows, name="train.csv", **options):
    return lambda directory: write_rows(directory / name, rows, **options)


def build_scaled_rows(function):
    return [
        ROWS[0],
        *([label, *function(pixels.astype(float))] for label, pixels in zip(LABELS, FLAT_IMAGES, strict=True)),
    ]


def make_idx_writer(images_name, labels_name):
    return lambda directory: (write_idx(directory / images_name, IMAGES), write_idx(directory / labels_name, LABELS))


def write_image_folder(directory, mode="L", subdirectory="train"):
    for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (class_directory := directory / subdirectory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert(mode).save(class_directory / f"{row}.png")
        (class_directory / "Thumbs.db").write_bytes(b"junk")
    (directory / subdirectory / ".DS_Store").write_bytes(b"junk")


def write_nested_zip(directory):
    write_rows(directory.with_name("source") / "digits" / "train.csv", ROWS)
    write_rows(directory.with_name("source") / "__MACOSX" / "digits" / "._train.csv", [["junk"]])
    shutil.make_archive(directory / "archive", "zip", directory.with_name("source"))


def write_torchvision_layout(directory):
    for suffix in ("", ".gz"):
        make_idx_writer(f"MNIST/raw/train-images-idx3-ubyte{suffix}", f"MNIST/raw/train-labels-idx1-ubyte{suffix}")(
            directory
        )


def write_with_unrelated_files(directory):
    write_rows(directory / "train.csv", ROWS)
    write_rows(directory / "train.csv.gz", ROWS)
    write_rows(directory / "train_writers.csv", [["writer"], *([row] for row in range(60))])
    (directory / "README.txt").write_text("These digits were written by many hands, " * 4)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, None if path.suffix in (".png", ".ppm", ".tif") else "PNG")


def make_image_writer(pattern, convert=lambda row, image: image):
    def write(directory):
        for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            save_image(directory / pattern.format(row=row, label=label, batch=row % 3), convert(row, image))

    return write


def make_annotation_writer(pattern, name, header, cells, **options):
    def write(directory):
        make_image_writer(pattern)(directory)
        rows = [
            [cell.format(row=row, label=LABELS[row], index=index, batch=row % 3) for cell in cells]
            for index, row in enumerate(np.random.default_rng(0).permutation(60))
        ]
        write_rows(directory / name, [*header, *rows], **options)

    return write


def combine_writers(*writers):
    return lambda directory: [write(directory) for write in writers]


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet_shards(directory):
    (directory / "data").mkdir()
    for shard, rows in enumerate((slice(25), slice(25, None))):
        cells = [{"bytes": encode_png(image), "path": ""} for image in IMAGES[rows]]
        table = pd.DataFrame({"image": cells, "label": LABELS[rows]})
        table.to_parquet(directory / "data" / f"train-0000{shard}-of-00002.parquet")


def make_archive_writer(write, archive_format, name="train"):
    def write_archive(directory):
        write(directory.with_name("source"))
        shutil.make_archive(directory / name, archive_format, directory.with_name("source"))

    return write_archive


ID_LABEL_COLUMNS = [["id", "label"]], ["{row}", "{label}"]
EXPECTED_NOTES = {
    "unrelated files": "Not read: README.txt, train_writers.csv",
    "a column of text": "columns not used: font",
    "a few images of another size": "3 of 60 images of 112x112 were resized to 28x28",
    "emnist": "column-major order",
    "class directories with a writer table": "Not read: writers.csv",
    "class directories and other files": "Not read: notes.xml",
    "annotations with more columns": "columns not used: writer",
}
FORMAT_WRITERS = {
    "annotations with file names": make_annotation_writer(
        "Images/train/{row}.png", "train.csv", [["filename", "label"]], ["{row}.png", "{label}"]
    ),
    "annotations without suffixes": make_annotation_writer("train/{row}.png", "trainLabels.csv", *ID_LABEL_COLUMNS),
    "annotations without leading zeros": make_annotation_writer("train/{row:04}.png", "labels.csv", *ID_LABEL_COLUMNS),
    "annotations from a spreadsheet": make_annotation_writer(
        "pics/a{row}.png",
        "Labels.csv",
        [["My pictures", ""], ["", ""], ["Digit", "File"]],
        ["{label},0", "C:\\scans\\pics\\A{row}.PNG "],
        delimiter=";",
        newline="\r\n",
        prefix="\ufeff",
    ),
    "annotations with no header": make_annotation_writer(
        "all/{row}.png", "train.txt", [], ["all/{row}.png", "{label}"], delimiter=" "
    ),
    "annotations with pandas's index": make_annotation_writer(
        "train/{row}.png", "train.csv", [["", *ID_LABEL_COLUMNS[0][0]]], ["{index}", *ID_LABEL_COLUMNS[1]]
    ),
    "annotations with more columns": make_annotation_writer(
        "x/{row}.png", "meta.csv", [["writer", *ID_LABEL_COLUMNS[0][0]]], ["{batch}", *ID_LABEL_COLUMNS[1]]
    ),
    "annotations over shard directories": make_annotation_writer(
        "part_{batch}/{row}.png", "metadata.csv", *ID_LABEL_COLUMNS
    ),
    "annotations inside the split": make_annotation_writer("train/{row}.png", "train/metadata.csv", *ID_LABEL_COLUMNS),
    "annotations without labels": make_annotation_writer("all/{label}/{row}.png", "train.txt", [], ["{label}/{row}"]),
    "annotations next to a zip": combine_writers(
        make_archive_writer(make_image_writer("{row}.png"), "zip"),
        make_csv_writer([["id", "label"], *enumerate(LABELS)], "labels.csv"),
    ),
    "class directories with a writer table": make_annotation_writer(
        "{label}/{row}.png", "writers.csv", [["file", "writer"]], ["{row}.png", "{batch}"]
    ),
    "class directories and other files": combine_writers(
        make_image_writer("{label}/{row}.png"), make_csv_writer([["<a/>"]], "3/notes.xml")
    ),
    "repeated directory name": make_image_writer("trainingSet/trainingSet/{label}/{row}.png"),
    "a directory inside each class": make_image_writer("train/{label}/images/{row}.png"),
    "sessions inside each class": make_image_writer("train/{label}/{label}-{batch}/{row}.png"),
    "the split inside each class": make_image_writer("{label}/train/{row}.png"),
    "tar": make_archive_writer(make_image_writer("train/{label}/{row}.png"), "xztar", "all"),
    "ppm": make_image_writer("{label}/{row}.ppm", lambda row, image: np.dstack([image] * 3)),
    "no suffix": make_image_writer("{label}/{row}"),
    "float tiff": make_image_writer("{label}/{row}.tif", lambda row, image: image / np.float32(255)),
    "12 bits": make_image_writer("{label}/{row}.png", lambda row, image: image.astype(np.uint16) * 16),
    "12 bits in full": make_image_writer(
        "{label}/{row}.png", lambda row, image: (image / 255 * 4095).round().astype(np.uint16)
    ),
    "8 and 16 bits": make_image_writer(
        "{label}/{row}.png", lambda row, image: image * np.uint16(257) if row % 2 else image
    ),
    "a few images of another size": make_image_writer(
        "{label}/{row}.png", lambda row, image: image if row % 20 else image.repeat(4, 0).repeat(4, 1)
    ),
    "emnist": make_csv_writer(
        np.column_stack([LABELS, IMAGES.transpose(0, 2, 1).reshape(60, -1)]), "emnist-digits-train.csv"
    ),
    "separate labels": combine_writers(
        make_csv_writer(FLAT_IMAGES, "csvTrainImages.csv"), make_csv_writer(LABELS[:, None], "csvTrainLabel.csv")
    ),
    "separate labels, by pandas": lambda directory: (
        pd.DataFrame(FLAT_IMAGES).to_csv(directory / "X_train.csv"),
        pd.Series(LABELS).to_csv(directory / "y_train.csv"),
    ),
    "separate labels, in one row": combine_writers(
        make_csv_writer(FLAT_IMAGES, "train_images.csv"), make_csv_writer([LABELS], "train_labels.csv")
    ),
    "separate labels, by id": combine_writers(
        make_csv_writer(build_table_rows(IMAGES, ids=range(60))),
        make_csv_writer([["id", "digit"], *list(enumerate(LABELS))[::-1]], "labels.csv"),
    ),
    "an npz for each array": lambda directory: (
        np.savez(directory / "k-train-imgs.npz", IMAGES),
        np.savez(directory / "k-train-labels.npz", LABELS),
    ),
    "one-hot array": lambda directory: np.savez(directory / "d.npz", x_train=IMAGES, y_train=np.eye(10)[LABELS]),
    "npz with no names": lambda directory: np.savez(directory / "digits.npz", IMAGES, LABELS),
    "npy": lambda directory: (
        np.save(directory / "images.npy", IMAGES[:, None]),
        np.save(directory / "labels.npy", LABELS),
    ),
    "a directory for each split": combine_writers(
        make_csv_writer(FLAT_IMAGES, "train/x.csv"), make_csv_writer(LABELS[:, None], "train/y.csv")
    ),
    "a column of text": make_csv_writer([["font", *ROWS[0]], *(["Arial", *row] for row in ROWS[1:])]),
    "shards": combine_writers(
        make_csv_writer(ROWS[:31], "train_1.csv"), make_csv_writer([ROWS[0], *ROWS[31:]], "train_2.csv")
    ),
    "images in parquet": write_parquet_shards,
    "lists in parquet": lambda directory: pd.DataFrame({"x": FLAT_IMAGES.tolist(), "y": LABELS}).to_parquet(
        directory / "a.parquet"
    ),
    "1x1 header sorted by name": lambda directory: (
        FRAME.set_axis(["label", *(f"{y}x{x}" for y in range(1, 29) for x in range(1, 29))], axis=1)
        .sort_index(axis=1)
        .to_csv(directory / "train.csv", index=False)
    ),
    "x before y in the header": make_csv_writer(
        [["label", *(f"x{x}y{y}" for y in range(28) for x in range(28))], *ROWS[1:]]
    ),
    "kaggle": make_csv_writer(ROWS),
    "split named inside the file name": make_csv_writer(ROWS, "fashion-mnist_train.csv"),
    "uppercase file name": make_csv_writer(ROWS, "Train.CSV"),
    "gzipped": make_csv_writer(ROWS, "train.csv.gz"),
    "no split in the name": make_csv_writer(ROWS, "digits.csv"),
    "zip": write_nested_zip,
    "unrelated files": write_with_unrelated_files,
    "rows reversed": make_csv_writer([ROWS[0], *ROWS[:0:-1]]),
    "no header": make_csv_writer(ROWS[1:]),
    "label last": make_csv_writer(LABEL_LAST),
    "label last, no header": make_csv_writer(LABEL_LAST[1:]),
    "pixels from 1": make_csv_writer([["Label", *(f"pixel{index}" for index in range(1, 785))], *ROWS[1:]]),
    "1x1 header": make_csv_writer([["class", *(f"{y}x{x}" for y in range(1, 29) for x in range(1, 29))], *ROWS[1:]]),
    "numbered header": make_csv_writer([[*range(784), "target"], *LABEL_LAST[1:]]),
    "fully numbered header": make_csv_writer([range(785), *ROWS[1:]]),
    "label under another name": make_csv_writer([["character", *ROWS[0][1:]], *ROWS[1:]]),
    "id column": make_csv_writer(
        [["ImageId", "y", *ROWS[0][1:]], *([index, *row] for index, row in enumerate(ROWS[1:]))]
    ),
    "pandas index": lambda directory: FRAME.to_csv(directory / "train.csv"),
    "columns sorted by name": lambda directory: FRAME.sort_index(axis=1).to_csv(directory / "train.csv", index=False),
    "full-width labels": make_csv_writer([ROWS[0], *([chr(0xFF10 + row[0]), *row[1:]] for row in ROWS[1:])]),
    "labels with exponents": make_csv_writer([ROWS[0], *([f"{row[0]:.0E}", *row[1:]] for row in ROWS[1:])]),
    "semicolons": make_csv_writer(ROWS, delimiter=";"),
    "tabs": make_csv_writer(ROWS, "train.tsv", delimiter="\t"),
    "commas and spaces": make_csv_writer(ROWS, delimiter=", "),
    "aligned spaces": make_csv_writer(
        [[f"{cell:>4}" for cell in row] for row in ROWS[1:]], "train.txt", delimiter=" ", newline=" \n"
    ),
    "windows": make_csv_writer(ROWS, newline="\r\n", prefix="\ufeff"),
    "bom and no header": make_csv_writer(ROWS[1:], prefix="\ufeff"),
    "bare cr": make_csv_writer(ROWS, newline="\r"),
    "quoted": make_csv_writer([[f'"{cell}"' for cell in row] for row in ROWS]),
    "blank rows": make_csv_writer([[], ROWS[0], [], *ROWS[1:30], [""] * 785, [" "], *ROWS[30:], [""] * 785, []]),
    "title": make_csv_writer([["Digits, as exported"], [], *ROWS]),
    "padded title": make_csv_writer([["Digits", *[""] * 784], *ROWS], newline="\r\n"),
    "separator line": make_csv_writer(ROWS, delimiter=";", prefix="sep=;\n"),
    "trailing delimiter": make_csv_writer(ROWS, newline=",\n"),
    "floats": make_csv_writer([ROWS[0], *([float(cell) for cell in row] for row in ROWS[1:])]),
    "0 to 1": make_csv_writer(build_scaled_rows(lambda pixels: (pixels / 255).round(4))),
    "-1 to 1": make_csv_writer(build_scaled_rows(lambda pixels: pixels / 127.5 - 1)),
    "decimal commas": make_csv_writer(
        build_scaled_rows(lambda pixels: [f"{value / 255:.4f}".replace(".", ",") for value in pixels]), delimiter=";"
    ),
    "savetxt": lambda directory: np.savetxt(directory / "train.txt", np.column_stack([LABELS, FLAT_IMAGES])),
    "parquet": lambda directory: FRAME.astype(int).to_parquet(directory / "train.parquet"),
    "parquet with an index": lambda directory: FRAME.sample(frac=1, random_state=0).to_parquet(
        directory / "train.parquet"
    ),
    "idx": make_idx_writer("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "idx with dots": make_idx_writer("train-images.idx3-ubyte.gz", "train-labels.idx1-ubyte.gz"),
    "idx of kannada": make_idx_writer("X_kannada_MNIST_train-idx3-ubyte.gz", "y_kannada_MNIST_train-idx1-ubyte.gz"),
    "idx in directories": make_idx_writer(
        "train-images-idx3-ubyte/train-images.idx3-ubyte", "train-labels-idx1-ubyte/train-labels.idx1-ubyte"
    ),
    "torchvision": write_torchvision_layout,
    "npz": lambda directory: np.savez(directory / "mnist.npz", x_train=IMAGES, y_train=LABELS),
    "npz of floats": lambda directory: np.savez_compressed(
        directory / "d.npz", X_train=IMAGES[..., None] / 255, Y_train=LABELS * 1.0
    ),
    "image files": write_image_folder,
    "images saved as RGBA": lambda directory: write_image_folder(directory, "RGBA"),
    "class directories at the root": lambda directory: write_image_folder(directory, subdirectory="."),
}


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_every_format_of_the_same_images_has_the_same_dataset_hash(file_format, tmp_path):
    (directory := tmp_path / "data").mkdir()
    FORMAT_WRITERS[file_format](directory)
    dataset = build_dataset(source := load_source(directory))
    assert dataset.identity == build_dataset(load_source(write_rows(tmp_path / "clean.csv", ROWS))).identity
    assert {(image.tobytes(), label) for image, label in zip(dataset.images, dataset.labels, strict=True)} == {
        (image.tobytes(), label) for image, label in zip(IMAGES, LABELS, strict=True)
    }
    assert dataset.classes == list(range(10))
    assert not dataset.evaluation_splits
    summary, *notes = *source.raw.notes, *source.describe_transforms()
    assert ": 60 images, 10 classes (0, 1, 2, 3, 4, ...), labels from " in summary
    assert [EXPECTED_NOTES[file_format] in note for note in notes] == ([True] if file_format in EXPECTED_NOTES else [])


@pytest.mark.parametrize("zipped", [False, True])
def test_kaggle_directory_provides_splits_ids_and_sample_submission(zipped, tmp_path):
    directory = write_competition(tmp_path / "Kannada-MNIST")
    if zipped:
        shutil.make_archive(directory, "zip", directory)
    dataset = build_dataset(source := load_source(directory.with_suffix(".zip") if zipped else directory))
    assert dataset.name == "kannada-mnist"
    assert {name: split.labels is not None for name, split in dataset.evaluation_splits.items()} == {
        "dig": True,
        "test": False,
    }
    assert dataset.evaluation_splits["test"].ids[7] == "0007"
    assert source.raw.sample_submission.rows[0] == ["id", "label"]


@pytest.mark.parametrize(
    ("file", "split"),
    [
        ("t10k-images-idx3-ubyte.gz", "test"),
        ("X_dig_MNIST-idx3-ubyte.gz", "dig"),
        ("Dig-MNIST.csv", "dig"),
        ("mnistTest.csv", "test"),
        ("latest_training.csv", "train"),
        ("val.csv", "valid"),
        ("optdigits.tes", "test"),
        ("it's $odd`.csv", "it_s_odd"),
    ],
)
def test_split_name_is_inferred_from_file_name(file, split):
    assert infer_split_name(file) == split


def test_optdigits_pixel_range_is_rescaled_to_uint8(tmp_path):
    images, labels = load_small_digits()
    rows = np.column_stack([(images.reshape(-1, 64) / (255 / 16)).round().astype(int), labels])
    source = load_source(write_rows(tmp_path / "optdigits.tra", rows))
    assert source.preprocessor.pixel_range == (0, 16)
    assert np.array_equal(source.splits["train"].images, images)


def test_low_intensity_split_uses_the_dataset_pixel_range(tmp_path):
    write_rows(tmp_path / "train.csv", ROWS)
    write_rows(tmp_path / "test.csv", build_table_rows(IMAGES[:1] // 8))
    assert load_source(tmp_path).splits["test"].images.max() == 31


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 10, 25], [1, 2, 3, 4, 5, 6, 7, 8, 10, 25]),
        (
            ["a", "A", "NA", "null", "$x$", "೧", "7", "+", "07", "true"],
            ["$x$", "+", "07", "7", "A", "NA", "a", "null", "true", "೧"],
        ),
    ],
)
def test_class_names_are_preserved(names, classes, tmp_path):
    rows = build_table_rows(IMAGES, np.array(names)[LABELS])
    assert build_dataset(load_source(write_rows(tmp_path / "train.csv", rows))).classes == classes


@pytest.mark.parametrize(
    "pattern", ["test/{row}.png", "testSet/testSet/{row}.png", "test/unknown/{row}.png", "test/0/{row}.png"]
)
@pytest.mark.parametrize("train_pattern", ["train/{label}/{row}.png", "{label}/{row}.png"])
def test_test_directory_without_classes_is_an_unlabeled_split(train_pattern, pattern, tmp_path):
    combine_writers(make_image_writer(train_pattern), make_image_writer(pattern))(tmp_path)
    dataset = build_dataset(load_source(tmp_path))
    assert dataset.classes == list(range(10))
    assert dataset.evaluation_splits["test"].labels is None
    assert np.array_equal(dataset.evaluation_splits["test"].images, IMAGES)


@pytest.mark.parametrize("subdirectory", [".", "train"])
def test_directory_named_train_among_classes_is_a_class(subdirectory, tmp_path):
    for row, image in enumerate(IMAGES):
        save_image(tmp_path / subdirectory / ("bus", "train", "test tube")[row % 3] / f"{row}.png", image)
    assert build_dataset(load_source(tmp_path)).classes == ["bus", "test tube", "train"]


def test_annotations_apply_to_one_split_and_sample_submission_defines_test_split(tmp_path):
    make_annotation_writer("train/{row}.png", "labels.csv", *ID_LABEL_COLUMNS)(tmp_path)
    make_image_writer("test/{row}.png", lambda row, image: 255 - image)(tmp_path)
    splits = load_source(tmp_path).splits
    assert splits["train"].images.mean() < 100 < splits["test"].images.mean()

    make_image_writer("flat/images/{row}.png")(tmp_path)
    write_rows(tmp_path / "flat/train.csv", [["id", "label"], *enumerate(LABELS[:50])])
    write_rows(tmp_path / "flat/sample_submission.csv", [["id", "label"], *([row, 0] for row in range(50, 60))])
    test = load_source(tmp_path / "flat").splits["test"]
    assert test.labels is None
    assert np.array_equal(test.images, IMAGES[50:])


def test_split_column_partitions_a_table(tmp_path):
    FRAME.assign(Usage=["Training"] * 50 + ["PublicTest"] * 10).to_csv(tmp_path / "all.csv", index=False)
    assert np.array_equal(load_source(tmp_path).splits["test"].images, IMAGES[50:])


def test_images_with_duplicate_names_use_paths_as_ids(tmp_path):
    for label in (3, 4):
        save_image(tmp_path / "train" / str(label) / "0.png", IMAGES[label])
    assert load_source(tmp_path).splits["train"].ids.tolist() == ["train/3/0.png", "train/4/0.png"]


def test_transpose_option_applies_to_image_files_and_overrides_emnist_default(tmp_path):
    make_image_writer("a/{label}/{row}.png", lambda row, image: image.T)(tmp_path)
    make_csv_writer(ROWS, "b/emnist-digits-train.csv")(tmp_path)
    transposed, untransposed = (load_source(tmp_path / name, ReadOptions(transpose=name == "a")) for name in "ab")
    assert build_dataset(transposed).identity == build_dataset(untransposed).identity


def test_labels_are_unicode_normalized_and_similar_classes_are_reported(tmp_path):
    labels = np.array(["caf\u00e9", "cafe\u0301", "Cat", "cat."])[LABELS % 4]
    source = load_source(write_rows(tmp_path / "train.csv", build_table_rows(IMAGES, labels)))
    assert build_dataset(source).classes == ["Cat", "caf\u00e9", "cat."]
    assert "'Cat' and 'cat.' are two classes" in source.raw.notes[1]


def test_unlabeled_test_images_use_file_names_in_natural_order(tmp_path):
    write_image_folder(tmp_path)
    (tmp_path / "test").mkdir()
    for number in (10, 2):
        Image.fromarray(IMAGES[number]).save(tmp_path / "test" / f"{number}.png")
    assert load_source(tmp_path).splits["test"].ids.tolist() == ["2.png", "10.png"]
