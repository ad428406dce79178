"""Channels, image sizes, in-memory inputs and image profile inference."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from sample_data import (
    build_table_rows,
    load_mnist_digits,
    load_small_digits,
    load_small_photographs,
    load_source,
    write_rows,
)
from scipy import ndimage

from digitlab.config.fields import InMemory
from digitlab.data.dataset import build_dataset
from digitlab.data.profiling import infer_image_profile
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import image_decoding
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

DIGITS, DIGIT_LABELS = (array[:400] for array in load_mnist_digits()["train"])
PHOTOS, LABELS = load_small_photographs(40)


def build_in_memory_dataset(data, **read_options):
    return build_dataset(load_source(InMemory(data), ReadOptions(**read_options)))


def write_image_folder(images, directory, suffix="png", **options):
    for row, image in enumerate(images):
        (directory / str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(row % 2) / f"{row}.{suffix}", **options)
    return directory


IN_MEMORY_INPUTS = {
    "arrays": (PHOTOS, LABELS),
    "a list of images and labels": [PHOTOS, LABELS.tolist()],
    "splits": {"train": (PHOTOS, LABELS), "test": PHOTOS[:3]},
    "tensors": (torch.tensor(PHOTOS / 255, requires_grad=True).permute(0, 3, 1, 2), torch.tensor(LABELS)),
    "a tensor dataset": torch.utils.data.TensorDataset(torch.tensor(PHOTOS), torch.tensor(LABELS)),
    "opaque RGBA": (np.concatenate([PHOTOS, np.full_like(PHOTOS[..., :1], 255)], 3), LABELS),
    "PIL images": ([Image.fromarray(image) for image in PHOTOS], pd.Series(LABELS, dtype="category")),
    "a frame of arrays": pd.DataFrame({"image": list(PHOTOS), "label": LABELS}),
    "a frame of pixels": pd.DataFrame(PHOTOS.reshape(40, -1)).assign(label=LABELS).sample(frac=1),
    "channels-first rows": (
        pd.DataFrame(PHOTOS.transpose(0, 3, 1, 2).reshape(40, -1)),
        LABELS.astype(str).astype(object),
    ),
}


@pytest.mark.parametrize("input_type", IN_MEMORY_INPUTS)
def test_in_memory_data_has_the_same_dataset_hash_as_its_files(input_type, tmp_path):
    from_files = build_dataset(load_source(write_image_folder(PHOTOS, tmp_path)))
    assert from_files.shape == Shape(3, 16, 24)
    is_flat = "pixels" in input_type or "row" in input_type
    assert (
        build_in_memory_dataset(IN_MEMORY_INPUTS[input_type], image_size=(16, 24) if is_flat else None).identity
        == from_files.identity
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PHOTOS, "has no labels"),
        ((PHOTOS, LABELS[1:]), "40 images but 39 labels"),
        ((PHOTOS, [None, *LABELS[1:]]), "image 1 has no label"),
        ((DIGITS / 99 - 0.4, DIGIT_LABELS), "--pixel-range"),
        (iter(PHOTOS), "has type iterator; expected"),
        ({}, "is empty"),
    ],
)
def test_invalid_in_memory_data_is_rejected(data, message):
    with pytest.raises(DigitlabError, match=message):
        build_in_memory_dataset(data)


def test_grayscale_dataset_hash_is_stable_and_depends_on_shape():
    images, labels = load_small_digits()
    assert build_in_memory_dataset((images, labels)).identity == "ebee9f6d5b22a9161b2d66cb8539d800"
    assert build_in_memory_dataset((images.reshape(-1, 4, 16), labels)).identity != "ebee9f6d5b22a9161b2d66cb8539d800"


def test_channel_count_follows_training_images_unless_overridden():
    tinted = np.repeat(DIGITS[..., None], 3, 3)
    tinted[0, ..., 0] = 0
    assert build_in_memory_dataset((tinted, DIGIT_LABELS)).shape.channels == 1
    assert build_in_memory_dataset((DIGITS, DIGIT_LABELS), colour=True).shape.channels == 3
    grayscale = load_source(InMemory((PHOTOS, LABELS)), ReadOptions(colour=False))
    assert np.array_equal(grayscale.splits["train"].images[5], Image.fromarray(PHOTOS[5]).convert("L"))
    assert "converted to grayscale" in grayscale.describe_transforms()[0]


def test_large_images_are_oriented_and_downscaled_with_their_aspect_ratio(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    large = [
        np.rot90(np.kron(image, np.ones((20 + row, 20 + row, 1), np.uint8))) for row, image in enumerate(PHOTOS[:6])
    ]
    source = load_source(write_image_folder(large, tmp_path / "train", "jpg", exif=exif))
    assert source.shape == Shape(3, 56, 80)
    assert "of mixed sizes were resized to 56x80" in source.describe_transforms()[0]
    resized = load_source(tmp_path / "train", ReadOptions(image_size=(16, 24))).splits["train"].images
    assert np.abs(resized[:3].astype(int) - PHOTOS[:6:2]).mean() < 4


def test_narrow_image_is_padded_with_its_background_color():
    narrow_image = 255 - DIGITS[DIGIT_LABELS == 1][0][:, 7:21]
    (image, *_) = load_source(InMemory([narrow_image, *(255 - DIGITS[:4])])).splits["train"].images
    assert np.array_equal(image[:, 7:21], narrow_image)
    assert (image[:, :7] == 255).all()


def test_non_square_size_comes_from_option_or_column_names(tmp_path):
    non_square = DIGITS[:40, :, 4:24]
    header, *rows = build_table_rows(non_square, LABELS)
    by_size = load_source(write_rows(tmp_path / "a.csv", [header, *rows]), ReadOptions(image_size=(28, 20)))
    header = ["label", *(f"{y}x{x}" for y in range(28) for x in range(20))]
    by_names = load_source(write_rows(tmp_path / "a.csv", [header, *rows]))
    assert np.array_equal(by_size.splits["a"].images, non_square)
    assert np.array_equal(by_names.splits["a"].images, non_square)


def test_multiprocess_decoding_preserves_order_and_names_a_corrupt_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DIGITLAB_CACHE", str(tmp_path / ".cache"))  # so that the files are decoded again
    monkeypatch.setattr(image_decoding, "_MIN_IMAGES_FOR_PROCESSES", 10)
    assert np.array_equal(
        load_source(write_image_folder(PHOTOS, tmp_path / "train")).splits["train"].images[:20], PHOTOS[::2]
    )
    assert "Reading 40 images" in capsys.readouterr().out
    (tmp_path / "train/1/7.png").write_bytes(b"")
    with pytest.raises(DigitlabError, match=r"^1/7\.png: the file is empty"):
        load_source(tmp_path / "train")


def generate_house_numbers():
    rng = np.random.default_rng(0)
    backgrounds = load_small_photographs(400, (28, 28))[0] // 2
    return (
        (backgrounds + rng.choice((-1, 1), (400, 1, 1, 1)) * (DIGITS[..., None] / 3) + 85).clip(0, 255).astype(np.uint8)
    )


NOISE = np.random.default_rng(0).normal(0, 6, DIGITS.shape)
PROFILE_CASES = {
    "marks on a black background": (DIGITS, DIGIT_LABELS),
    "marks on a light background": ((200 - 0.6 * DIGITS + NOISE).astype(np.uint8), DIGIT_LABELS),
    "marks on a dark background": ((50 + 0.6 * DIGITS + NOISE).astype(np.uint8), DIGIT_LABELS),
    "scans on a black background": (DIGITS * (NOISE < 0), DIGIT_LABELS),
    "objects on a black background": (ndimage.maximum_filter(DIGITS, (1, 7, 7)), DIGIT_LABELS),
    "photographs, flip-invariant": load_small_photographs(),
    "photographs": (generate_house_numbers(), DIGIT_LABELS),
}


@pytest.mark.parametrize("description", PROFILE_CASES)
def test_image_profile_is_inferred_and_digits_are_never_flipped(description):
    assert str(infer_image_profile(*PROFILE_CASES[description])) == description


def test_requested_kind_overrides_the_inferred_kind():
    assert str(infer_image_profile(255 - DIGITS, DIGIT_LABELS, "scans")) == "scans on a light background"
    assert str(infer_image_profile(DIGITS, DIGIT_LABELS, "photographs")) == "photographs"
