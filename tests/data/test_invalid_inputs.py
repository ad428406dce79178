"""Invalid input raises a one-line error that names the file, the location and the cause."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image
from sample_data import build_table_rows, encode_idx, load_small_digits, load_source, write_idx, write_rows

from digitlab.data.dataset import build_dataset
from digitlab.data.raw_data import resolve_location
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import files
from digitlab.errors import DigitlabError

IMAGES, LABELS = (array[:50] for array in load_small_digits())
ROWS = build_table_rows(IMAGES, LABELS)
VALID_CSV = "".join(",".join(map(str, row)) + "\n" for row in ROWS).encode()
IDX_NAME = "train-images-idx3-ubyte"


def replace_cell(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row - 1][column - 1] = value
    return rows


def encode_npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


CASES = {
    "empty": ("train.csv", b"", "train.csv: the file is empty"),
    "header only": ("train.csv", ROWS[:1], "train.csv: has a header but no rows"),
    "truncated": ("train.csv", VALID_CSV[:-40], r"train.csv: row 51 has \d+ cells, expected 65"),
    "truncated gzip": ("train.csv.gz", gzip.compress(VALID_CSV)[:-200], "train.csv.gz: is truncated"),
    "lfs": ("train.csv", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "train.csv: is a git-LFS"),
    "html": (IDX_NAME, b"\n<!DOCTYPE html><html></html>", f"{IDX_NAME}: is a web page"),
    "utf-16": ("train.csv", VALID_CSV.decode().encode("utf-16"), "train.csv: is not UTF-8"),
    "short row": ("train.csv", [*ROWS[:5], ROWS[5][:-1], *ROWS[6:]], "train.csv: row 6 has 64 cells"),
    "long row": ("train.csv", [*ROWS[:5], [*ROWS[5], 0], *ROWS[6:]], "train.csv: row 6 has 66 cells"),
    "empty pixel": ("train.csv", replace_cell(4, 9, ""), "train.csv: row 4, column 9: the pixel is empty"),
    "non-numeric pixel": ("train.csv", replace_cell(4, 9, "ink"), "train.csv: row 4, column 9: 'ink' is not a number"),
    "infinite pixel": ("train.csv", replace_cell(4, 9, "inf"), "train.csv: image 3 has a pixel that is empty or not"),
    "empty label": ("train.csv", replace_cell(4, 1, ""), "train.csv: image 3 has no label"),
    "label of NA": ("train.csv", replace_cell(4, 1, "NA"), "train.csv: image 3 has no label"),
    "not square": ("train.csv", [row[:-1] for row in ROWS], "train.csv: 63 pixel columns do not form a square"),
    "unknown pixel range": (
        "train.csv",
        replace_cell(4, 9, 4000),
        "train.csv: pixel values range from 0 to 4000.*--pixel-range",
    ),
    "two labels": (
        "train.csv",
        [["class", *ROWS[0]], *([1, *row] for row in ROWS[1:])],
        "'class' and 'label'.*--label-column",
    ),
    "ambiguous label position": (
        "train.csv",
        [
            [*row[:-1], index * 7 % 3]
            for index, row in enumerate(build_table_rows(IMAGES * 0 + np.eye(8, k=3, dtype=np.uint8) * 255, LABELS)[1:])
        ],
        "ambiguous between the first and the last",
    ),
    "no labels": ("train.csv", build_table_rows(IMAGES), "train.csv: has no labels"),
    "one class": ("train.csv", build_table_rows(IMAGES, LABELS * 0), "train.csv: has 1 distinct labels"),
    "tiny class": ("train.csv", replace_cell(4, 1, 99), "class 99 has 1 distinct images, too few"),
    "truncated idx": (IDX_NAME, encode_idx(IMAGES)[:-5], f"{IDX_NAME}: is truncated: 5 bytes"),
    "oversized idx header": (IDX_NAME, struct.pack(">4I", 0x803, 2**31, 28, 28), f"{IDX_NAME}: .* over the limit"),
    "not idx": (IDX_NAME, b"hello, world", f"{IDX_NAME}: does not start with an IDX header"),
    "pickle": ("d.npz", encode_npz(x_train=np.array([{}]), y_train=[1]), "d.npz, array x_train: Object arrays"),
    "lengths": ("d.npz", encode_npz(x_train=IMAGES, y_train=LABELS[1:]), "50 images but 49 labels"),
    "five channels": (
        "d.npz",
        encode_npz(x_train=np.zeros((50, 8, 8, 5)), y_train=LABELS),
        "expected a batch of grayscale, RGB",
    ),
    "multi-hot array": (
        "d.npz",
        encode_npz(x_train=IMAGES, y_train=np.eye(10)[LABELS] + np.eye(10)[LABELS - 1]),
        "is multi-label",
    ),
    "multi-hot columns": (
        "train.csv",
        [["a", "b", "c", *ROWS[0][1:]], *([1, 0, row[0] % 2, *row[1:]] for row in ROWS[1:])],
        "train.csv: is multi-label.*image 2 has the labels 'a' and 'c'",
    ),
    "truncated cifar batch": ("data_batch_1.bin", bytes(3000), "data_batch_1.bin: is truncated"),
    "other binary data": ("train_X.bin", bytes(3000), "train_X.bin: is raw binary data"),
    "pixels in one cell": (
        "faces.csv",
        [["emotion", "pixels"], *([row[0], " ".join(map(str, row[1:]))] for row in ROWS[1:])],
        "faces.csv: has all pixels of an image in one cell",
    ),
    "annotations without images": (
        "train.csv",
        [["file", "label"], ["a.png", 1], ["b.png", 2]],
        "line 2: image file 'a.png' was not found",
    ),
    "labels and no images": ("train_labels.csv", LABELS[:, None], "contains labels, but its directory has no images"),
    "matlab": ("train_32x32.mat", b"MATLAB 5.0\xff", "is a MATLAB file"),
    "hdf5": ("usps.h5", b"\x89HDF", "is an HDF5 file"),
    "heic": ("IMG_1.HEIC", b"ftypheic", "is a HEIC image"),
    "a missing shard": ("train-00000-of-00002.csv", ROWS, "is one of 2 shards, but 1 were found"),
    "damaged zip": ("d.zip", b"PK\x03\x04 and no more", "d.zip: is truncated or damaged"),
    "damaged parquet": ("train.parquet", b"PAR1 and no more", "train.parquet: "),
    "no data files": ("notes.md", b"hello", "contains no pixel tables"),
}


@pytest.mark.parametrize("case", CASES)
def test_invalid_file_raises_one_line_error(case, tmp_path):
    name, content, message = CASES[case]
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else write_rows(tmp_path / name, content)
    with pytest.raises(DigitlabError, match=message) as raised:
        _ = build_dataset(load_source(tmp_path)).is_val
    assert "\n" not in str(raised.value)


def test_missing_path_error_names_the_path():
    with pytest.raises(DigitlabError, match="no/such/path: no such file"):
        resolve_location("no/such/path")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("mnist_train.csv", ROWS, "both match the train split"),
        ("test.csv", build_table_rows(IMAGES[:, :4, :4]), "test.csv: has 4x4 images, but train.csv has 8x8"),
        (
            "test.csv",
            build_table_rows(IMAGES / 255),
            "test.csv: pixel values range from 0 to 1, but the dataset's pixel range is 0 to 255",
        ),
        (
            "test.csv",
            build_table_rows(IMAGES // 128),
            "test.csv: pixel values range from 0 to 1, but the dataset's pixel range is 0 to 255",
        ),
    ],
)
def test_inconsistent_files_are_rejected(name, rows, message, tmp_path):
    write_rows(tmp_path / "train.csv", ROWS)
    write_rows(tmp_path / name, rows)
    with pytest.raises(DigitlabError, match=message):
        load_source(tmp_path)


def test_label_column_and_pixel_range_options_resolve_ambiguity(tmp_path):
    _, rows, _ = CASES["ambiguous label position"]
    assert load_source(write_rows(tmp_path / "a.csv", rows), ReadOptions("last")).splits["a"].labels[:3].tolist() == [
        "0",
        "1",
        "2",
    ]
    path_16_bit = write_rows(tmp_path / "b.csv", build_table_rows(IMAGES.astype(int) * 257, LABELS))
    assert np.array_equal(load_source(path_16_bit, ReadOptions(None, (0, 65535))).splits["b"].images, IMAGES)


def test_idx_images_and_labels_of_different_lengths_are_rejected(tmp_path):
    write_idx(tmp_path / IDX_NAME, IMAGES)
    write_idx(tmp_path / "train-labels-idx1-ubyte", LABELS[:40])
    with pytest.raises(DigitlabError, match="50 images but 40 labels"):
        load_source(tmp_path)


def test_archive_is_rejected_by_declared_size_before_extraction(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w") as archive:
        archive.writestr("train.csv", VALID_CSV)
        archive.infolist()[0].file_size = 2**40
    with pytest.raises(DigitlabError, match=r"big\.zip: contains 1,099,511,627,776 bytes, over the limit"):
        load_source(tmp_path / "big.zip")


def test_gzipped_table_over_the_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PIXELS", 1000)
    with pytest.raises(DigitlabError, match="over the limit of 1,000"):
        load_source(write_rows(tmp_path / "train.csv.gz", ROWS))


ANNOTATION_ROWS = [["id", "label"], *enumerate(LABELS)]


@pytest.mark.parametrize(
    ("pattern", "rows", "message"),
    [
        (
            "train/id_{row}_label_{label}.png",
            [],
            "has no labels to train on; labels are read from one directory per class",
        ),
        ("writer{odd}/{label}/{row}.png", [], "the class level is ambiguous"),
        ("train/{row}.png", [*ANNOTATION_ROWS, [77, 1]], "labels.csv, line 52: image file '77' was not found"),
        ("train/{row}.png", [*ANNOTATION_ROWS, [3, 9]], "line 52: lists '3' again with a different label"),
        ("train/{row}.png", [*ANNOTATION_ROWS[:9], [8, ""], *ANNOTATION_ROWS[10:]], "train/8.png has no label"),
        ("train/{row}.png", [["id", "a", "b"], *([row, row % 2, 1] for row in range(50))], "multi-label"),
        (
            "train/{row}.png",
            [["id", "a", "b"], *([row, 3, 4] for row in range(50))],
            "columns a, b with --label-column",
        ),
        (
            "train/img_{row}.png",
            ANNOTATION_ROWS,
            "labels.csv: cannot join the labels, because no column has file names like img_0",
        ),
    ],
)
def test_images_with_missing_or_ambiguous_labels_are_rejected(pattern, rows, message, tmp_path):
    for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (path := tmp_path / pattern.format(row=row, label=label, odd=row // 25)).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(path)
    if rows:
        write_rows(tmp_path / "labels.csv", rows)
    with pytest.raises(DigitlabError, match=message):
        build_dataset(load_source(tmp_path))
