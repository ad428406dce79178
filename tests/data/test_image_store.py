"""The image store: files are decoded once, never served stale, and memory-mapped if they are large."""

import contextlib
import errno
import gc
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from digitlab.cache import get_cache_directory
from digitlab.data import chunked_decoding, image_loader, image_store, image_view
from digitlab.data.dataset import build_dataset
from digitlab.data.image_file_format import find_mapped_range
from digitlab.data.image_loader import ImageLoader
from digitlab.data.image_view import ImageView, select_images
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.raw_data import open_raw_data
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import image_decoding
from digitlab.data.readers.files import RawSplit
from digitlab.data.shape import Shape
from digitlab.data.source import Source
from digitlab.errors import DigitlabError
from digitlab.execution.shared_pickle import dump_shared, load_shared

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def store_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DIGITLAB_CACHE", str(tmp_path / "cache"))
    return get_cache_directory("images")


@pytest.fixture
def decoded_sources(monkeypatch):
    sources, open_source = [], image_decoding.open_image_source
    monkeypatch.setattr(
        image_decoding, "open_image_source", lambda source: sources.append(source) or open_source(source)
    )
    return sources


@pytest.fixture
def data(tmp_path):
    """BMP files, whose length does not depend on their pixels."""
    for index, pixels in enumerate(NOISE):
        path = tmp_path / "data" / "ab"[index % 2] / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return tmp_path / "data"


def lower_limits(monkeypatch):
    """The test's images then count as large, and are processed in several chunks."""
    monkeypatch.setattr(image_view, "MAX_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr(image_view, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(image_loader, "_TRANSFORM_BATCH_VALUES", 10_000)
    for name, value in {"_CHUNK_BYTES": 10_000, "_SAMPLE_COUNT": 2, "_MIN_SMALL_IMAGE_COUNT": 5}.items():
        monkeypatch.setattr(chunked_decoding, name, value)


def load_dataset(location, shape=None):
    with open_raw_data(Path(location), ReadOptions()) as raw:
        source = Source.from_raw_data(raw)
        return build_dataset(source.with_shape(shape or source.shape))


def assert_same_dataset(actual, expected):
    assert (actual.identity, actual.holdout_digest) == (expected.identity, expected.holdout_digest)
    assert (actual.profile, actual.polarity) == (expected.profile, expected.polarity)
    np.testing.assert_array_equal(np.asarray(actual.images), expected.images)
    np.testing.assert_array_equal(actual.input_hashes, expected.input_hashes)


@pytest.mark.parametrize("shape", [None, Shape(3, 40, 48), Shape(1, 32, 32)])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["uniform", "mixed sizes and depths"])
def test_a_large_dataset_equals_the_one_in_memory_and_is_decoded_once(
    data, shape, is_mixed, decoded_sources, store_directory, monkeypatch
):
    if is_mixed:
        Image.fromarray(NOISE[0, :7, :9, 0]).save(data / "a" / "gray.png")
        Image.fromarray(NOISE[1, ..., 0] * np.uint16(200)).save(data / "a" / "deep.png")
        for index in range(4):
            Image.fromarray(NOISE[index]).resize((150, 140)).save(data / "b" / f"large-{index}.jpg")
    expected = load_dataset(data, shape)
    shutil.rmtree(store_directory)
    lower_limits(monkeypatch)
    for is_stored in (False, True):
        decoded_sources.clear()
        dataset = load_dataset(data, shape)
        assert isinstance(dataset.images, ImageView)
        assert find_mapped_range(dataset.images.arrays[0])[0].parent == store_directory
        assert_same_dataset(dataset, expected)
        assert bool(decoded_sources) != is_stored


@pytest.mark.parametrize("is_archive", [False, True])
def test_an_edited_or_added_file_is_never_served_stale(data, is_archive, decoded_sources):
    def load_images():
        decoded_sources.clear()
        location = shutil.make_archive(data, "zip", data) if is_archive else data
        return {image.tobytes() for image in load_dataset(location).images}

    assert load_images() == load_images() == {image.tobytes() for image in NOISE}
    assert not decoded_sources
    status = (path := data / "a" / "0.bmp").stat()
    Image.fromarray(255 - NOISE[0]).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_images() == {image.tobytes() for image in [255 - NOISE[0], *NOISE[1:]]}
    Image.fromarray(NOISE[0]).save(data / "b" / "new.bmp")
    assert load_images() == {image.tobytes() for image in [255 - NOISE[0], *NOISE]}


def test_a_file_that_changes_during_decoding_is_not_stored_under_its_old_content(data, monkeypatch):
    expected, path = {image.tobytes() for image in NOISE}, data / "a" / "0.bmp"
    content, decode = path.read_bytes(), chunked_decoding.decode_small_images

    def edit_and_decode(*arguments):
        Image.fromarray(255 - NOISE[0]).save(path)
        os.utime(path, (0, 0))
        return decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(chunked_decoding, "decode_small_images", edit_and_decode)
        load_dataset(data)
    path.write_bytes(content)
    assert {image.tobytes() for image in load_dataset(data).images} == expected


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5], lambda data: bytes(50) + data[50:]])
def test_a_damaged_store_file_is_replaced(data, damage, store_directory):
    expected = load_dataset(data)
    (path,) = store_directory.iterdir()
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(content))
    assert_same_dataset(load_dataset(data), expected)
    assert path.read_bytes() == content


def test_eviction_deletes_unused_and_abandoned_files_but_none_in_use(data, store_directory, monkeypatch):
    lower_limits(monkeypatch)
    dataset = load_dataset(data)
    (used_path,) = store_directory.iterdir()
    (abandoned_path := store_directory / "killed.part").touch()
    os.utime(abandoned_path, (abandoned_path.stat().st_mtime - 600,) * 2)
    monkeypatch.setattr(image_store, "MAX_STORE_BYTES", 1)
    for is_in_use in (True, False):
        next((data / "a").iterdir()).unlink()
        load_dataset(data)
        assert (used_path.exists(), abandoned_path.exists()) == (is_in_use, False)
        dataset = None
        gc.collect()
    assert (dataset, len(list(store_directory.iterdir()))) == (None, 1)


def test_without_a_usable_cache_images_stay_in_memory_if_they_fit(data, monkeypatch):
    expected = load_dataset(data)
    monkeypatch.setenv("DIGITLAB_CACHE", str(data / "a" / "0.bmp"))
    assert_same_dataset(load_dataset(data), expected)
    lower_limits(monkeypatch)
    assert_same_dataset(load_dataset(data), expected)
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(DigitlabError, match=r"GB in the cache directory.*set DIGITLAB_CACHE"):
        load_dataset(data)


def test_a_disk_that_fills_up_leaves_no_file_and_fails_only_large_data(data, store_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(image_store, "write_images", raise_disk_full)
    assert len(load_dataset(data).images) == len(NOISE)
    lower_limits(monkeypatch)
    with pytest.raises(DigitlabError, match=r"No space left.*set DIGITLAB_CACHE"):
        load_dataset(data)
    assert not list(store_directory.iterdir())


def test_large_arrays_are_transformed_in_batches_into_a_temporary_file(store_directory, monkeypatch):
    preprocessor = Preprocessor(Shape(3, 40, 40), pixel_range=(0, 1), is_range_fixed=True)
    split = RawSplit("x.npy", NOISE / 255)
    expected = preprocessor.transform_arrays(split.pixels)
    lower_limits(monkeypatch)
    images = ImageLoader({"train": split}, False).load("train", preprocessor)
    np.testing.assert_array_equal(images, expected)
    assert find_mapped_range(images)[0].exists()
    del images
    gc.collect()
    assert not list(store_directory.iterdir())
    split.pixels[20, 0, 0] = np.nan
    with pytest.raises(DigitlabError, match=r"x\.npy: image 21: a pixel is missing"):
        ImageLoader({"train": split}, False).load("train", preprocessor)


def test_loading_and_splitting_allocate_a_fraction_of_the_images(data, monkeypatch):
    lower_limits(monkeypatch)
    load_dataset(data)  # imports the codecs
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        dataset = load_dataset(data, Shape(3, 512, 512))
        images, _ = dataset.get_training_rows(~dataset.is_val)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 2


def test_workers_map_the_store_instead_of_a_copy(data, tmp_path, monkeypatch):
    lower_limits(monkeypatch)
    dataset = load_dataset(data)
    (directory := tmp_path / "workers").mkdir()
    dump_shared(dataset, directory / "dataset")
    assert sum(path.stat().st_size for path in directory.iterdir()) < dataset.images.nbytes / 4
    loaded = load_shared(directory / "dataset")
    np.testing.assert_array_equal(np.asarray(loaded.images), np.asarray(dataset.images))
    assert loaded.labels.flags.writeable


@pytest.mark.parametrize(
    "key",
    [3, -1, slice(2), slice(None, None, 2), [5, 0, 5], [], np.arange(24) % 3 > 0, np.s_[:, 4], np.s_[[1, 9], ::2, 3]],
    ids=str,
)
def test_a_view_is_indexed_like_an_array(key, monkeypatch):
    lower_limits(monkeypatch)
    rows = np.random.default_rng(0).permutation(24)
    view = select_images([NOISE[:5], select_images([NOISE], slice(5, None))], rows)
    expected = NOISE[rows][key]
    assert isinstance(view[key], ImageView) == (expected.nbytes > image_view.MAX_IN_MEMORY_BYTES)
    assert (len(view), view[key].shape) == (24, expected.shape)
    np.testing.assert_array_equal(np.asarray(view[key]), expected)
