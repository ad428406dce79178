"""Small real datasets for tests, and writers for the supported file formats."""

import functools
import gzip
import struct

import numpy as np
from sklearn.datasets import load_digits, load_sample_images


@functools.cache
def load_small_digits():
    """Returns scikit-learn's 1,797 digits of 8x8, scaled to 0-255."""
    digits = load_digits()
    return (digits.images * (255 / 16)).round().astype(np.uint8), digits.target


def load_source(location, read_options=None):
    """Loads every split at the input shape that a new model would use."""
    from digitlab.data.input_shape import choose_input_shape
    from digitlab.data.raw_data import open_raw_data
    from digitlab.data.read_options import ReadOptions
    from digitlab.data.source import Source

    with open_raw_data(location, read_options or ReadOptions()) as raw:
        source = Source.from_raw_data(raw)
        source = source.with_shape(choose_input_shape(source))
        assert source.splits
        return source


@functools.cache
def load_mnist_digits():
    """Returns 4,000 training and 1,000 test digits of 28x28, shuffled."""
    splits = load_source("sample").splits
    orders = {name: np.random.default_rng(0).permutation(len(split.images)) for name, split in splits.items()}
    return {
        name: (split.images[orders[name]], split.labels[orders[name]].astype(int)) for name, split in splits.items()
    }


def build_table_rows(images, labels=None, ids=None):
    """Returns rows in Kaggle's CSV layout, including the header."""
    metadata_columns = {name: values for name, values in (("id", ids), ("label", labels)) if values is not None}
    header = [*metadata_columns, *(f"pixel{index}" for index in range(images[0].size))]
    return [
        header,
        *([*(values[row] for values in metadata_columns.values()), *image.ravel()] for row, image in enumerate(images)),
    ]


def write_rows(path, rows, delimiter=",", newline="\n", prefix=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = (prefix + "".join(delimiter.join(map(str, row)) + newline for row in rows)).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def encode_idx(array):
    type_code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encode_idx(np.asarray(array, np.uint8))
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_competition(directory, rows=slice(0, 1000), names=None):
    """Writes a Kaggle dataset of 8x8 digits: `train`, an unlabeled `test` and a labeled `dig` split."""
    images, labels = load_small_digits()
    labels = labels if names is None else np.array(names)[labels]
    write_rows(directory / "train.csv", build_table_rows(images[rows], labels[rows]))
    write_rows(directory / "test.csv", build_table_rows(images[1300:1500], ids=[f"{row:04}" for row in range(200)]))
    write_rows(directory / "Dig-MNIST.csv", build_table_rows(images[1500:], labels[1500:]))
    write_rows(directory / "sample_submission.csv", [["id", "label"], *([f"{row:04}", 0] for row in range(200))])
    return directory


def write_validation_split(directory):
    images, labels = load_small_digits()
    write_rows(directory / "valid.csv", build_table_rows(images[1000:1150], labels[1000:1150]))


def write_evaluation_labels(directory, shuffled):
    """Rewrites the `test` and `dig` splits with labels. If `shuffled`, the labels are randomly permuted."""
    images, labels = load_small_digits()
    permute = np.random.default_rng(1).permutation if shuffled else np.asarray
    ids = [f"{row:04}" for row in range(200)]
    write_rows(directory / "test.csv", build_table_rows(images[1300:1500], permute(labels[1300:1500]), ids))
    write_rows(directory / "Dig-MNIST.csv", build_table_rows(images[1500:], permute(labels[1500:])))
    return directory


@functools.cache
def load_small_photographs(count=300, image_size=(16, 24)):
    """Returns random crops of scikit-learn's two sample images, labeled by their source image."""
    rng = np.random.default_rng(0)
    photographs = [image[::4, ::4] for image in load_sample_images().images]
    labels = np.arange(count) % 2
    corners = rng.integers(0, np.subtract(photographs[0].shape[:2], image_size), (count, 2))
    patches = [
        photographs[label][top : top + image_size[0], left : left + image_size[1]]
        for label, (top, left) in zip(labels, corners, strict=True)
    ]
    return np.array([patch[:, :: rng.choice((-1, 1))] for patch in patches]), labels


@functools.cache
def write_tiny_backbone(architecture="test_vit"):
    """Returns a directory that holds a small timm model with random weights, as a downloaded one is laid out."""
    import timm
    import torch

    from digitlab.cache import get_cache_directory

    torch.manual_seed(0)
    options = {"depth": 2, "init_values": 0.5, "reg_tokens": 1} if architecture == "test_vit" else {}
    model = timm.create_model(architecture, **options)
    directory = get_cache_directory(architecture)
    timm.models.save_for_hf(model, directory, model_args=options, safe_serialization=True)
    return str(directory)
