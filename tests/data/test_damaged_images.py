"""A damaged image file is read, or gives a DigitlabError."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from synthetic_images import sample_patches

from digitlab.data.forms.files import as_pictures
from digitlab.data.forms.pictures import is_picture, map_pictures, survey_pictures
from digitlab.data.picture import decode_picture, open_picture, resize_picture
from digitlab.errors import DigitlabError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
PIXELS = sample_patches(1)[0, :16]


def encode_image(image_format, exif, pixels=PIXELS):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, exif=exif)
    return buffer.getvalue()


def decode_and_resize(image_file):
    return resize_picture(decode_picture(image_file), (8, 8))


def build_exif(orientation, *entries):
    """Each entry is a tag, a type, a count and a value of four bytes."""
    entries = [(274, 3, 1, struct.pack("<I", orientation)), *entries]
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_as_pillow_applies_it(image_format, orientation):
    content = encode_image(image_format, build_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(decode_picture(open_picture(content)), expected)


@pytest.mark.parametrize("tag", [282, 296, 34665], ids=["XResolution", "ResolutionUnit", "ExifOffset"])
def test_a_mistyped_tag_does_not_prevent_the_orientation(tag):
    damaged = encode_image("JPEG", build_exif(6, (tag, 2, 4, b"abc\0")))
    expected = decode_picture(open_picture(encode_image("JPEG", build_exif(6))))
    assert np.array_equal(decode_picture(open_picture(damaged)), expected)


@pytest.mark.parametrize("exif", [b"II*\0", b"II*\0\x08", b"not a TIFF header"])
def test_a_png_with_truncated_exif_is_read_at_any_size(exif):
    large = np.tile(PIXELS, (10, 10, 1))
    contents = as_pictures([encode_image("PNG", exif), encode_image("PNG", exif, large)])
    small_pixels, large_size = survey_pictures(contents, ["small.png", "large.png"])
    assert np.array_equal(small_pixels, PIXELS)
    assert large_size == large.shape[:2]


@pytest.mark.parametrize("image_format", ["AVIF", "JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "QOI"])
def test_truncations_and_byte_flips_are_read_or_name_the_file(image_format, tmp_path):
    Image.init()
    if image_format not in Image.SAVE:
        pytest.skip(f"this Pillow does not write {image_format}")
    rng = np.random.default_rng(0)
    content = encode_image(image_format, build_exif(6))
    variants = [content[:length] for length in range(1, len(content), len(content) // 20)]
    for index in rng.integers(0, min(len(content), 400), 40):
        variants.append(content[:index] + bytes([content[index] ^ 1 << rng.integers(8)]) + content[index + 1 :])
    outcomes = set()
    for variant in variants:
        (tmp_path / "file").write_bytes(variant)
        is_recognized = is_picture(str(tmp_path / "file"))
        try:
            (pixels,) = map_pictures(decode_and_resize, as_pictures([variant]), ["scan"], "Resizing")
            outcomes.add((is_recognized, pixels.shape[:2]))
        except DigitlabError as error:
            outcomes.add(str(error).partition(":")[0])
    assert outcomes == {(True, (8, 8)), "scan"}
