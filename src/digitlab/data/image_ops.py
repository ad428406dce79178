"""Image decoding, resizing and channel conversion. Bundled into logged models, so inference matches training."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image

from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

MAX_IMAGE_PIXELS = 120_000_000
# Pillow only identifies these formats, or decodes them with an external program.
_UNSUPPORTED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_PLAIN_BORDER_TOLERANCE = 24  # gray levels within which a border counts as one color
_TILE_PIXELS = 1 << 18
# For each EXIF orientation, the steps along y and x that make the pixels upright. From 5 on, a transpose follows.
_ORIENTATION_STEPS = {1: (1, 1), 2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}


@functools.cache
def get_image_formats() -> list[str]:
    Image.init()
    return sorted(
        set(Image.OPEN) - _UNSUPPORTED_FORMATS, key=lambda name: (name not in ("JPEG", "PNG"), Image.ID.index(name))
    )


def open_image(content: bytes, formats: list[str] | None = None) -> Image.Image:
    """Reads only the header, so that an oversized image is rejected before its pixels are allocated."""
    with _wrap_decoder_errors(), warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(content), formats=formats or get_image_formats())
        if image.format == "TIFF":
            getattr(image, "n_frames", 1)  # parses every page's header now, and caches the count for callers
        return image


@contextlib.contextmanager
def _wrap_decoder_errors() -> Iterator[None]:
    """Pillow's plugins raise nearly any type on damaged input, such as RuntimeError, TypeError and struct.error."""
    try:
        yield
    except DigitlabError:
        raise
    except Image.DecompressionBombError:
        raise DigitlabError(f"is too large, far over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise DigitlabError(f"cannot be read as an image ({cause or type(error).__name__})") from None


def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. Damaged metadata gives 1, because the pixels are still usable."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _ORIENTATION_STEPS else 1
    except Exception:
        return 1


def validate_image_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise DigitlabError(f"is {image.height}x{image.width}, over the limit of {max_pixels:,} pixels")


def decode_image(image: Image.Image, min_side_length: int | None = None) -> np.ndarray:
    """Applies the EXIF orientation and removes transparency. Returns uint8, or float32 for grayscale above 8 bits.

    A JPEG is decoded at a reduced scale if both sides stay at least `min_side_length`.
    """
    validate_image_size(image, MAX_IMAGE_PIXELS)
    with _wrap_decoder_errors():
        if min_side_length:
            image.draft(None, (min_side_length, min_side_length))
        image.load()
        return _convert_pixels(image, read_orientation(image))


def _convert_pixels(image: Image.Image, orientation: int) -> np.ndarray:
    """Tile by tile, so that the result is the only full-size array besides Pillow's own."""
    is_deep = image.mode.startswith(("I", "F"))
    background = _choose_background(image) if not is_deep and image.has_transparency_data else None
    is_gray = is_deep or (image.mode in ("1", "L") and background is None)
    is_transposed = orientation >= 5
    size = image.size if is_transposed else image.size[::-1]
    pixels = np.empty(size if is_gray else (*size, 3), np.float32 if is_deep else np.uint8)
    y_step, x_step = _ORIENTATION_STEPS[orientation]
    stored_view = (pixels.swapaxes(0, 1) if is_transposed else pixels)[::y_step, ::x_step]
    mode = "L" if is_gray else "RGB"
    for top, left, tile in _iterate_tiles(image):
        if background:
            tile = Image.alpha_composite(Image.new("RGBA", tile.size, background), tile.convert("RGBA"))
        if not is_deep and tile.mode != mode:
            tile = tile.convert(mode)
        values = _validate_finite(np.asarray(tile, np.float32)) if is_deep else np.asarray(tile)
        stored_view[top : top + tile.height, left : left + tile.width] = values
    return pixels


def _iterate_tiles(image: Image.Image) -> Iterator[tuple[int, int, Image.Image]]:
    """Each tile's top, left and pixels."""
    width, height = image.size
    if width * height <= _TILE_PIXELS:
        yield 0, 0, image
        return
    tile_height = max(1, _TILE_PIXELS // width)
    for top in range(0, height, tile_height):
        for left in range(0, width, _TILE_PIXELS):
            yield top, left, image.crop((left, top, min(left + _TILE_PIXELS, width), min(top + tile_height, height)))


def _validate_finite(pixels: np.ndarray) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise DigitlabError("has a pixel that is not a finite number")
    return pixels


def _choose_background(image: Image.Image) -> str:
    """White, unless the opaque pixels are few and nearly all light, which implies a dark background."""
    histogram = np.zeros(256, np.int64)
    for _, _, tile in _iterate_tiles(image):
        tile = tile.convert("RGBA")
        histogram += np.bincount(np.asarray(tile.convert("L"))[np.asarray(tile.getchannel("A")) > 127], minlength=256)
    opaque_count = int(histogram.sum())
    if not 0 < opaque_count < image.width * image.height / 2:
        return "white"
    # The 0.5th percentile, interpolated between two ranks exactly as np.percentile does.
    rank, fraction = divmod((opaque_count - 1) * 0.005, 1)
    levels = histogram.cumsum().searchsorted([rank, min(rank + 1, opaque_count - 1)], "right")
    return "black" if np.quantile(levels, fraction) > 160 else "white"


def infer_deep_range(low: float, high: float) -> tuple[float, float]:
    """Black and white levels for images above 8 bits. A 16-bit file often holds a sensor's 10 or 12 bits."""
    if low < 0:
        return (-1, 1) if low >= -1 and high <= 1 else (low, max(high, 0))
    for white in (1, 255):
        if high <= white:
            return 0, white
    for step in (4, 16, 64):
        if high < 256 * step:
            return (step - 1) / 2, 255 * step + (step - 1) / 2  # so that rounding just drops the low bits
    return 0, max(high, 65535)


def scale_to_bytes(pixels: np.ndarray, black: float | np.ndarray, white: float | np.ndarray) -> np.ndarray:
    scaled: np.ndarray = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def to_grayscale(pixels: np.ndarray) -> np.ndarray:
    """`pixels` is uint8 RGB with channels last."""
    rows = pixels.reshape(-1, *pixels.shape[-2:])
    return np.asarray(Image.fromarray(rows).convert("L")).reshape(pixels.shape[:-1])


def resize_image(pixels: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Never crops. An image with a plain border is padded to the new aspect ratio, and any other is stretched."""
    if pixels.shape[:2] == image_size:
        return pixels
    padded_size, background = _plan_padding(pixels, image_size)
    is_downscaling = padded_size[0] >= image_size[0] and padded_size[1] >= image_size[1]
    method = Image.Resampling.BOX if is_downscaling else Image.Resampling.BILINEAR
    if pixels.shape[2:] != (3,) or padded_size[0] * padded_size[1] <= _TILE_PIXELS:
        return _resize_array(_pad_image(pixels, padded_size, background), image_size, method)
    # Pillow copies an RGB array at four bytes a pixel, but shares the memory of a single channel.
    levels = [None] * 3 if background is None else list(background)
    channels = [
        _resize_array(_pad_image(pixels[..., index], padded_size, levels[index]), image_size, method)
        for index in range(3)
    ]
    return np.stack(channels, 2)


def _resize_array(pixels: np.ndarray, image_size: tuple[int, int], method: Image.Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize(image_size[::-1], method))


def _plan_padding(pixels: np.ndarray, image_size: tuple[int, int]) -> tuple[tuple[int, int], np.ndarray | None]:
    """The padded size and the padding's color; or the image's own size and None, if it is to be stretched."""
    height, width = pixels.shape[:2]
    scale = max(height / image_size[0], width / image_size[1])
    padded_height, padded_width = round(image_size[0] * scale), round(image_size[1] * scale)
    if (
        pixels.dtype != np.uint8
        or (padded_height, padded_width) == (height, width)
        or padded_height * padded_width > MAX_IMAGE_PIXELS
    ):
        return (height, width), None
    (border,) = get_border_pixels(pixels[None])
    background = np.asarray(np.median(border, 0))
    if np.mean(np.abs(border - background) < _PLAIN_BORDER_TOLERANCE) < 0.8:
        return (height, width), None
    return (padded_height, padded_width), background


def _pad_image(pixels: np.ndarray, size: tuple[int, int], background: np.ndarray | None) -> np.ndarray:
    if background is None:
        return np.ascontiguousarray(pixels)
    height, width = pixels.shape[:2]
    padded = np.full((*size, *pixels.shape[2:]), background, np.uint8)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    padded[top : top + height, left : left + width] = pixels
    return padded


def get_border_pixels(images: np.ndarray) -> np.ndarray:
    return np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1)


def unflatten_rows(rows: np.ndarray, shape: Shape, is_planar: bool) -> np.ndarray:
    """Reshapes flat rows to images. Channels are interleaved, or stored one after another if `is_planar`."""
    planar = np.moveaxis(rows.reshape(-1, *shape), 1, -1) if is_planar else rows
    return planar.reshape(-1, *shape.axes)


def convert_channels(images: np.ndarray, channels: int) -> np.ndarray:
    if Shape.from_images(images).channels == channels:
        return images
    return to_grayscale(images) if channels == 1 else np.repeat(images[..., None], 3, 3)
