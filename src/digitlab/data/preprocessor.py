"""Preprocessor: converts images to model inputs, identically in training and inference. Bundled into logged models."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from digitlab.data.character_crop import WORKING_SIDE_LENGTH, CropParameters, crop_and_center, matches_training_geometry
from digitlab.data.hashing import hash_images
from digitlab.data.image_ops import convert_channels, decode_image, infer_deep_range, resize_image, scale_to_bytes
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

type PixelRange = tuple[float, float]

BYTE_RANGE: PixelRange = 0, 255
MAX_FULLY_DECODED_PIXELS = 128 * 128  # a larger JPEG is decoded at a reduced scale
RANGE_TOLERANCE = 1e-3  # of the range, for values that were rounded on their way into a file
_UNIT_OVERSHOOT = 0.25  # resampling and noise push 0-1 pixels this far past 1
_MAX_BATCH_VALUES = 1 << 22
_MAX_CONCURRENT_DECODE_PIXELS = 8_000_000
_LARGE_DECODE_LOCK = threading.Lock()


@dataclass(frozen=True)
class Preprocessor:
    """Fitted on the training split. Transposes, rescales, resizes and converts each image independently of others.

    Two steps depart from the training transform: assuming another pixel range, and cropping. Neither applies to an
    image in `known_hashes`, so that the model's own dataset always gets the probabilities that were scored.
    """

    shape: Shape
    pixel_range: PixelRange = BYTE_RANGE  # of arrays and table rows
    file_range: PixelRange = BYTE_RANGE  # of image files with 8 bits
    deep_range: PixelRange | None = None  # of image files with more than 8 bits
    is_range_fixed: bool = False  # no other range is considered
    is_from_files: bool = False  # the training images were image files, not arrays or table rows
    min_peak: float = 1  # the lowest maximum of a non-black training image, as a fraction of the range
    has_fractions: bool = False  # some training pixels are not integers
    transposes_arrays: bool = False
    transposes_files: bool = False
    is_planar: bool = False  # a flat row stores its colors plane by plane
    source_sizes: tuple[tuple[int, int], ...] = ()  # each split's most common stored height and width
    has_mixed_sizes: bool = False
    file_formats: tuple[str, ...] = ()  # Pillow's names for those of the dataset's files
    crop: CropParameters | None = None
    known_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64), compare=False, repr=False)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], known_hashes: np.ndarray) -> Self:
        stored = {name: _to_tuples(value) for name, value in manifest["framing"].items()}

        def select_fields(dataclass_type: type) -> dict[str, Any]:
            return {entry.name: stored[entry.name] for entry in fields(dataclass_type) if entry.name in stored}

        crop = CropParameters(**select_fields(CropParameters)) if stored["plain_background"] else None
        shape, pixel_range = Shape(*manifest["shape"]), _to_tuples(manifest["pixel_range"])
        return cls(shape, pixel_range, crop=crop, known_hashes=known_hashes, **select_fields(cls))

    def to_manifest(self) -> dict[str, Any]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}
        shape, pixel_range, crop = (values.pop(name) for name in ("shape", "pixel_range", "crop"))
        values |= {"plain_background": crop is not None, **(asdict(crop) if crop else {})}
        return {"shape": shape, "pixel_range": pixel_range, "framing": values}

    def with_shape(self, shape: Shape) -> Self:
        """`crop` is in pixels of one shape, so it is dropped."""
        return replace(self, shape=shape, crop=None)

    def with_pixel_range(self, pixel_range: PixelRange) -> Self:
        """Fixes the pixel range to the user's `--pixel-range`."""
        ranges: dict[str, Any] = dict.fromkeys(("pixel_range", "file_range", "deep_range"), pixel_range)
        return replace(self, is_range_fixed=True, **ranges)

    def accepts_array_size(self, size: tuple[int, ...]) -> bool:
        """Other sizes are rejected, not resized, because such an array is probably meant for another model."""
        return self.has_mixed_sizes or size in self.get_array_sizes()

    def get_array_sizes(self) -> list[tuple[int, int]]:
        height, width = self.shape.image_size
        return [*self.source_sizes, (width, height) if self.transposes_arrays else (height, width)]

    def transform_arrays(self, pixels: np.ndarray) -> np.ndarray:
        """From (rows, height, width[, 3]) of any numeric type to uint8 images of `shape`."""
        if not len(pixels):
            return np.empty((0, *self.shape.axes), np.uint8)
        pixels = pixels.swapaxes(1, 2) if self.transposes_arrays else pixels
        if self.is_from_files and self.pixel_range != BYTE_RANGE and pixels.shape[1:3] != self.shape.image_size:
            # Files are resized before they are rescaled, and the order changes the rounding.
            images = [self._resize_like_file(image) for image in pixels]
            return np.concatenate([self._convert(image[None], self.pixel_range) for image in images])
        return self._convert(pixels, self.pixel_range)

    def decode_file(self, image: Image.Image) -> np.ndarray:
        """The first stage for an image file: upright and resized, with its own pixel range and channels."""
        is_small = image.width * image.height <= MAX_FULLY_DECODED_PIXELS
        with _limit_concurrency(image):
            return self.resize_decoded(decode_image(image, None if is_small else 2 * max(self.shape.image_size)))

    def resize_decoded(self, pixels: np.ndarray) -> np.ndarray:
        return resize_image(pixels.swapaxes(0, 1) if self.transposes_files else pixels, self.shape.image_size)

    def transform_decoded(
        self,
        decoded: np.ndarray | Sequence[np.ndarray],
        map_files: Callable[[Callable[[Image.Image], np.ndarray], list[int]], Iterable[np.ndarray]],
    ) -> np.ndarray:
        """The second stage. `map_files(function, indices)` opens the files that need cropping, and applies it."""
        batches = [decoded] if isinstance(decoded, np.ndarray) else [image[None] for image in decoded]
        images = _concatenate([self._convert_decoded(batch) for batch in batches])
        if self.crop is None:
            return images
        matches = [matches_training_geometry(batch, self.crop) for batch in _split_batches(images)]
        indices = np.flatnonzero(~np.concatenate(matches))
        indices = indices[~self.is_known(images[indices])]
        if len(indices):
            images = images.copy()
            images[indices] = list(map_files(self._crop_file, indices.tolist()))
        return images

    def is_known(self, images: np.ndarray) -> np.ndarray:
        """A mask of the model inputs that are in the model's own dataset. `known_hashes` is sorted."""
        if not len(images) or not len(self.known_hashes):
            return np.zeros(len(images), bool)
        hashes = hash_images(images)
        return np.asarray(self.known_hashes.take(self.known_hashes.searchsorted(hashes), mode="clip") == hashes)

    def _crop_file(self, image: Image.Image) -> np.ndarray:
        assert self.crop
        with _limit_concurrency(image):
            pixels = decode_image(image, 2 * WORKING_SIDE_LENGTH)
            pixels = pixels.swapaxes(0, 1) if self.transposes_files else pixels
            if pixels.dtype != np.uint8:
                pixels = scale_to_bytes(pixels, *self.deep_range or infer_deep_range(pixels.min(), pixels.max()))
            elif pixels.max() == 1:
                pixels = pixels * np.uint8(255)
            return crop_and_center(pixels, self.crop, self.shape)

    def _resize_like_file(self, image: np.ndarray) -> np.ndarray:
        if self.pixel_range == self.deep_range and image.ndim == 2:
            return resize_image(image.astype(np.float32), self.shape.image_size)
        is_bytes = image.min() >= 0 and image.max() <= 255 and not (image % 1).any()
        return resize_image(image.astype(np.uint8), self.shape.image_size) if is_bytes else image

    def _convert_decoded(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8:
            return self._convert(pixels, self.file_range)
        images = [
            scale_to_bytes(image, *self.deep_range or infer_deep_range(image.min(), image.max())) for image in pixels
        ]
        return convert_channels(np.array(images), self.shape.channels)

    def _convert(self, pixels: np.ndarray, default_range: PixelRange) -> np.ndarray:
        """Rescales each image from `default_range`, or from the standard range that its values imply."""
        if self.is_range_fixed and pixels.dtype == np.uint8 and default_range == BYTE_RANGE:
            return self._resize_to_shape(pixels)
        axes = tuple(range(1, pixels.ndim))
        low, high = pixels.min(axes).astype(float), pixels.max(axes).astype(float)
        if len(invalid_indices := np.flatnonzero(~np.isfinite(low + high))):
            raise DigitlabError(f"image {invalid_indices[0] + 1}: a pixel is missing or not a finite number")
        images = self._resize_to_shape(_rescale(pixels, default_range))
        is_resolved = _fits_range(low, high, default_range)
        for other_range in () if self.is_range_fixed else (BYTE_RANGE, (0, 1)):
            is_in_range = _fits_range(low, high, other_range)
            indices = np.flatnonzero(is_in_range & (high > 0) & is_resolved)
            indices = indices[self._excludes_default_range(pixels, indices, other_range, default_range)]
            indices = np.append(indices[~self.is_known(images[indices])], np.flatnonzero(is_in_range & ~is_resolved))
            if len(indices):
                images = images.copy()
                images[indices] = self._resize_to_shape(_rescale(pixels[indices], other_range))
            is_resolved |= is_in_range
        if len(invalid_indices := np.flatnonzero(~is_resolved)):
            index, (black, white) = invalid_indices[0], default_range
            raise DigitlabError(
                f"image {index + 1}: pixel values range from {low[index]:g} to {high[index]:g}, but the model expects "
                f"{black:g} to {white:g}" + ("" if self.is_range_fixed else ", or 0 to 1")
            )
        return images

    def _excludes_default_range(
        self, pixels: np.ndarray, indices: np.ndarray, other_range: PixelRange, default_range: PixelRange
    ) -> np.ndarray:
        """For images that fit both ranges: whether no training image has such values in `default_range`."""
        black, white = default_range
        peak = (_get_upper_limit(other_range) - black) / (white - black)
        if peak >= 0.5 or not len(indices):
            return np.zeros(len(indices), bool)
        if peak < self.min_peak:
            return np.ones(len(indices), bool)
        has_fractions = (pixels[indices] % 1).reshape(len(indices), -1).any(1)
        return np.asarray(has_fractions & (not self.has_fractions))

    def _resize_to_shape(self, images: np.ndarray) -> np.ndarray:
        if images.shape[1:3] != self.shape.image_size:
            images = np.array([resize_image(image, self.shape.image_size) for image in images])
        return np.require(convert_channels(images, self.shape.channels), None, ["C", "W"])


def _fits_range(low: np.ndarray, high: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    return np.asarray((low >= pixel_range[0] - _get_tolerance(pixel_range)) & (high <= _get_upper_limit(pixel_range)))


def _get_tolerance(pixel_range: PixelRange) -> float:
    """A deep range ends half a gray level inside its extreme values."""
    return (pixel_range[1] - pixel_range[0]) / 500


def _get_upper_limit(pixel_range: PixelRange) -> float:
    return pixel_range[1] + (_UNIT_OVERSHOOT if pixel_range[1] == 1 else _get_tolerance(pixel_range))


def _rescale(pixels: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    if pixels.dtype.kind in "iu" and pixel_range == BYTE_RANGE:
        return pixels.astype(np.uint8, copy=False)  # values out of range are rejected or replaced by the caller
    return _concatenate([scale_to_bytes(batch, *pixel_range) for batch in _split_batches(pixels)])


def _split_batches(pixels: np.ndarray) -> list[np.ndarray]:
    return np.array_split(pixels, min(len(pixels), pixels.size // _MAX_BATCH_VALUES + 1))


def _concatenate(batches: list[np.ndarray]) -> np.ndarray:
    return batches[0] if len(batches) == 1 else np.concatenate(batches)


def _limit_concurrency(image: Image.Image) -> contextlib.AbstractContextManager[Any]:
    """Large images are decoded one at a time, which bounds a server's memory. JPEGs decode at a reduced scale."""
    is_large = image.width * image.height > _MAX_CONCURRENT_DECODE_PIXELS and image.format not in ("JPEG", "MPO")
    return _LARGE_DECODE_LOCK if is_large else contextlib.nullcontext()


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list | tuple) else value
