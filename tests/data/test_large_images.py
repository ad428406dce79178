"""Tiled conversion and per-channel resizing of large images give identical pixels with lower peak memory."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

from digitlab.data import image_ops
from digitlab.data.image_ops import decode_image, open_image, resize_image

NOISE = np.random.default_rng(0).integers(0, 256, (30, 50, 4), np.uint8)


@pytest.fixture(params=[32, 200], ids=["tiles within a row", "tiles of several rows"])
def small_tiles(request, monkeypatch):
    monkeypatch.setattr(image_ops, "_TILE_PIXELS", request.param)


@pytest.mark.parametrize(
    ("mode", "transparency", "orientation"),
    [("RGBA", None, 6), ("LA", None, 7), ("P", 3, 2), ("L", 9, 8), ("1", None, 5), ("I;16", None, 3)],
)
def test_tiled_conversion_matches_full_conversion(mode, transparency, orientation, small_tiles):
    image = Image.fromarray(NOISE[..., 0] * np.uint16(200)) if mode == "I;16" else Image.fromarray(NOISE).convert(mode)
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    image.save(buffer, "PNG", exif=exif, **({"transparency": transparency} if transparency else {}))
    expected = ImageOps.exif_transpose(Image.open(buffer))
    if expected.has_transparency_data:
        white = Image.new("RGBA", expected.size, "white")
        expected = Image.alpha_composite(white, expected.convert("RGBA")).convert("RGB")
    expected = expected.convert("L") if mode == "1" else expected
    assert np.array_equal(decode_image(open_image(buffer.getvalue())), expected)


@pytest.mark.parametrize(("dark_count", "expected"), [(0, 0), (3, 0), (4, 255)])
def test_the_background_is_black_behind_a_light_foreground(dark_count, expected, small_tiles):
    """Of 600 opaque pixels, the 0.5th percentile lies just below the fourth darkest."""
    pixels = np.zeros((30, 50, 4), np.uint8)
    pixels[:12] = 255
    pixels[:dark_count, 0, :3] = 0
    assert (decode_image(Image.fromarray(pixels))[12:] == expected).all()


@pytest.mark.parametrize("shape", [(30, 50), (400, 3), (3, 400)])
@pytest.mark.parametrize("has_uniform_border", [False, True])
def test_per_channel_resize_matches_full_resize(shape, has_uniform_border, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    if has_uniform_border:
        pixels[[0, -1]] = pixels[:, [0, -1]] = 200, 100, 50
    expected = resize_image(pixels, (12, 12))
    monkeypatch.setattr(image_ops, "_TILE_PIXELS", 1)
    assert np.array_equal(resize_image(pixels, (12, 12)), expected)
    assert (expected[0, 0].tolist() == [200, 100, 50]) == has_uniform_border


def measure_peak_bytes(function, *arguments):
    """Counts only NumPy arrays and Python objects, because tracemalloc does not trace Pillow's allocations."""
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("mode", "result_bytes"), [("RGBA", 3), ("RGB", 3), ("I;16", 4)])
def test_decoding_allocates_little_more_than_its_result(mode, result_bytes):
    assert measure_peak_bytes(decode_image, Image.new(mode, (2000, 2000))) < (result_bytes + 1) * 2000**2


def test_padding_a_narrow_image_allocates_one_padded_channel():
    assert measure_peak_bytes(resize_image, np.zeros((20, 2000, 3), np.uint8), (28, 28)) < 1.5 * 2000**2
