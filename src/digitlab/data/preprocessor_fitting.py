"""Fits a Preprocessor to the training split: its pixel range, and the default size and color."""

from dataclasses import replace

import numpy as np
from PIL import Image

from digitlab.data.image_loader import ImageLoader
from digitlab.data.image_ops import get_image_formats, infer_deep_range
from digitlab.data.preprocessor import BYTE_RANGE, MAX_FULLY_DECODED_PIXELS, RANGE_TOLERANCE, PixelRange, Preprocessor
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.image_decoding import Size
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

_DEFAULT_SIDE_LENGTH = 64  # large images are reduced to the area of this square
_MIN_VISIBLE_CHROMA = 12  # levels between a pixel's channels; JPEG and scanners tint gray by less
_MIN_COLOR_FRACTION = 0.01  # of the images; a few outliers do not make a color dataset
_SAMPLE_ROW_COUNT = 100


def fit_preprocessor(loader: ImageLoader, read_options: ReadOptions) -> Preprocessor:
    """Fits on the first split, and validates the other splits against it.

    The shape ignores `--size` and `--colour`. Stored hashes are computed at this shape, so it must never change.
    """
    train_name, train = next(iter(loader.splits.items()))
    has_files = any(split.is_files for split in loader.splits.values())
    sizes = {name: loader.get_stored_sizes(name) for name in loader.splits}
    preprocessor = Preprocessor(
        Shape(1, 1, 1),
        is_range_fixed=True,
        is_from_files=train.is_files,
        transposes_arrays=bool(read_options.transpose),
        transposes_files=bool(read_options.transpose) and has_files,
        is_planar=train.is_planar,
        source_sizes=tuple(dict.fromkeys(map(find_most_common_size, sizes.values()))),
        file_formats=_find_file_formats(loader),
        has_mixed_sizes=any(np.ptp(split_sizes, axis=0).any() for split_sizes in sizes.values()),
    )
    is_transposed = loader.is_transposed(train_name, preprocessor)
    preprocessor = replace(preprocessor, transposes_arrays=is_transposed)
    preprocessor = preprocessor.with_shape(Shape(1, *choose_size(loader, preprocessor, _DEFAULT_SIDE_LENGTH)))
    if not (train.is_files or read_options.image_size):
        _validate_array_sizes(loader)
    preprocessor = _fit_pixel_range(loader, preprocessor, read_options)

    color_preprocessor = preprocessor.with_shape(preprocessor.shape._replace(channels=3))
    is_color = loader.has_channels(train_name, color_preprocessor) and has_color(
        loader.load(train_name, color_preprocessor)
    )
    return color_preprocessor if is_color else preprocessor


def choose_size(loader: ImageLoader, preprocessor: Preprocessor, max_side_length: int) -> Size:
    """A common small size is kept. Any other is rounded, so that adding similar images does not change it."""
    name = next(iter(loader.splits))
    sizes = get_upright_sizes(loader, name, preprocessor)
    sample = loader.get_stored_images(name)[:_SAMPLE_ROW_COUNT]
    has_channels = any(isinstance(image, np.ndarray) and image.ndim == 3 and np.diff(image).any() for image in sample)
    height, width = find_most_common_size(sizes)
    max_area = max(MAX_FULLY_DECODED_PIXELS // (3 if has_channels else 1), max_side_length**2)
    if (sizes == (height, width)).all(1).mean() > 0.5 and height * width <= max_area:
        return height, width
    heights, widths = sizes.T
    side_lengths, aspect_roots = np.sqrt(heights * widths), np.sqrt(widths / heights)
    side_length, aspect_root = min(float(np.median(side_lengths)), max_side_length), float(np.median(aspect_roots))
    height, width = (max(8, 8 * round(length / 8)) for length in (side_length / aspect_root, side_length * aspect_root))
    return height, width


def get_upright_sizes(loader: ImageLoader, name: str, preprocessor: Preprocessor) -> np.ndarray:
    sizes = loader.get_stored_sizes(name)
    return sizes[:, ::-1] if loader.is_transposed(name, preprocessor) else sizes


def find_most_common_size(sizes: np.ndarray) -> Size:
    distinct_sizes, counts = np.unique(sizes, axis=0, return_counts=True)
    height, width = distinct_sizes[counts.argmax()].tolist()
    return height, width


def has_color(images: np.ndarray, min_fraction: float = _MIN_COLOR_FRACTION) -> bool:
    if images.ndim == 3:
        return False
    color_count = 0
    for batch in np.array_split(images, images.size // 2**22 + 1):
        red, green, blue = np.moveaxis(batch.astype(np.int16), 3, 0)
        color_count += int((np.maximum(abs(red - green), abs(blue - green)) > _MIN_VISIBLE_CHROMA).any((1, 2)).sum())
        if color_count > min_fraction * len(images):
            return True
    return False


def find_standard_range(low: float, high: float) -> PixelRange | None:
    """The standard pixel range for a split with minimum `low` and maximum `high`, if there is one."""
    if low < -RANGE_TOLERANCE:
        return (-1, 1) if low >= -1 - RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE else None
    if high <= 1 + RANGE_TOLERANCE:
        return 0, 1
    if high == 16:
        return 0, 16
    return BYTE_RANGE if 16 < high <= 255 + RANGE_TOLERANCE else None


def _find_file_formats(loader: ImageLoader) -> tuple[str, ...]:
    paths = [path for split in loader.splits.values() if split.paths is not None for path in split.paths.tolist()]
    suffixes = {"." + path.rpartition(".")[2].lower() for path in paths}
    formats = {Image.registered_extensions().get(suffix) for suffix in suffixes}
    return tuple(name for name in get_image_formats() if name in formats) if paths else ()


def _validate_array_sizes(loader: ImageLoader) -> None:
    train, *other_splits = loader.splits.values()
    for split in other_splits:
        if not split.is_files and split.pixels.shape[1:3] != train.pixels.shape[1:3]:
            actual, expected = Shape.from_images(split.pixels), Shape.from_images(train.pixels)
            raise DigitlabError(f"{split.origin}: has {actual} images, but {train.origin} has {expected}; give --size")


def _fit_pixel_range(loader: ImageLoader, preprocessor: Preprocessor, read_options: ReadOptions) -> Preprocessor:
    """Ranges come from a whole split, because one dark image does not identify its range."""
    requested_range = (read_options.pixel_range[0], read_options.pixel_range[1]) if read_options.pixel_range else None
    deep_range: PixelRange | None = None
    extremes = {}
    for name, split in loader.splits.items():
        batches = loader.get_unscaled_batches(name, preprocessor)
        deep_batches = [batch for batch in batches if split.is_files and batch.dtype != np.uint8]
        if deep_batches:
            deep_range = deep_range or requested_range or infer_deep_range(*_find_extremes(split.origin, deep_batches))
        else:
            extremes[name] = _find_extremes(split.origin, batches)

    train_name, train = next(iter(loader.splits.items()))
    is_deep = train_name not in extremes
    pixel_range = deep_range if is_deep else requested_range or find_standard_range(*extremes[train_name])
    if pixel_range is None:
        raise DigitlabError(
            "{}: pixel values range from {:g} to {:g}, which is none of 0-255, 0-1, -1..1 and 0-16; "
            "set the black and white levels with --pixel-range LOW,HIGH".format(train.origin, *extremes[train_name])
        )
    file_range = pixel_range if train.is_files and not is_deep else BYTE_RANGE
    for name, (low, high) in extremes.items():
        split = loader.splits[name]
        black, white = file_range if split.is_files else pixel_range
        tolerance = RANGE_TOLERANCE * (white - black)
        is_smaller_scale = not requested_range and 0 < high <= white / 15
        if low < black - tolerance or high > white + tolerance or is_smaller_scale:
            raise DigitlabError(
                f"{split.origin}: pixel values range from {low:g} to {high:g}, "
                f"but the dataset's pixel range is {black:g} to {white:g}"
            )
    sample = loader.get_unscaled_batches(train_name, preprocessor)[0][:_SAMPLE_ROW_COUNT]
    has_fractions = is_deep or (sample.dtype.kind == "f" and bool((sample % 1).any()))
    return replace(
        preprocessor, pixel_range=pixel_range, file_range=file_range, deep_range=deep_range, has_fractions=has_fractions
    )


def _find_extremes(origin: str, batches: list[np.ndarray]) -> tuple[float, float]:
    low, high = float(min(map(np.min, batches))), float(max(map(np.max, batches)))
    if not np.isfinite(low + high):
        index = np.flatnonzero(~np.isfinite(batches[0].reshape(len(batches[0]), -1)).all(1))[0]
        raise DigitlabError(f"{origin}: image {index + 1} has a pixel that is empty or not a finite number")
    return low, high
