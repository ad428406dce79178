"""Finds a character in a photograph or scan, then crops, scales and centers it like the training images.

Bundled into logged models.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from digitlab.data.image_ops import get_border_pixels
from digitlab.data.shape import Shape

WORKING_SIDE_LENGTH = 320
_MAX_UPSCALING = 4  # more adds time and no detail
_MIN_FOREGROUND_CONTRAST = 12  # gray levels; anything weaker is paper texture or JPEG noise
_STROKE_THRESHOLD = 0.3  # fraction of the peak foreground intensity above which a pixel belongs to a stroke
_MIN_BACKGROUND_SPREAD = 0.02


@dataclass(frozen=True)
class CropParameters:
    """The geometry of the training images' characters. Lengths are in pixels, and intensities are from 0 to 1.

    The field names are manifest keys.
    """

    dark_ink: bool
    extent: float  # the longer side of a character's bounding box
    smallest_extent: float
    centre: tuple[float, float]
    centre_spread: float
    centred_by_mass: bool
    ink: float  # mean foreground intensity of an image, above the background
    peak: float
    background: float = 0  # measured in the foreground's direction: 0 is pure black, or pure white for `dark_ink`
    background_spread: float = _MIN_BACKGROUND_SPREAD


def fit_crop_parameters(images: np.ndarray, dark_ink: bool) -> CropParameters | None:
    """`images` are grayscale characters on a plain background. Returns None if all are blank."""
    intensities = _to_intensities(images, dark_ink)
    backgrounds = _estimate_backgrounds(intensities)
    background = float(np.median(backgrounds))
    foreground = (intensities - background).clip(0)
    foreground = foreground[foreground.max((1, 2)) > 0]
    if not len(foreground):
        return None
    boxes, mass_centers = compute_bounding_boxes(foreground), compute_centers_of_mass(foreground)
    is_centered_by_mass = bool(mass_centers.std(0).sum() < boxes.mean(2).std(0).sum())
    centers = mass_centers if is_centered_by_mass else boxes.mean(2)
    extents = np.diff(boxes).max((1, 2))
    center_y, center_x = centers.mean(0).tolist()
    return CropParameters(
        dark_ink=dark_ink,
        extent=float(np.median(extents)),
        smallest_extent=float(np.percentile(extents, 0.5)),
        centre=(center_y, center_x),
        centre_spread=float(np.percentile(np.abs(centers - (center_y, center_x)).max(1), 99.5)),
        centred_by_mass=is_centered_by_mass,
        ink=float(np.median(foreground.mean((1, 2)))),
        peak=float(np.median(foreground.max((1, 2)))),
        background=background,
        background_spread=max(_MIN_BACKGROUND_SPREAD, float(np.percentile(np.abs(backgrounds - background), 99))),
    )


def matches_training_geometry(images: np.ndarray, parameters: CropParameters) -> np.ndarray:
    """A mask of the grayscale images whose background, contrast, size and position are in the training range."""
    intensities = _to_intensities(images, parameters.dark_ink)
    foreground = (intensities - parameters.background).clip(1e-9)
    boxes = compute_bounding_boxes(foreground)
    centers = compute_centers_of_mass(foreground) if parameters.centred_by_mass else boxes.mean(2)
    extents = np.diff(boxes).max((1, 2))
    return np.asarray(
        (np.abs(_estimate_backgrounds(intensities) - parameters.background) < parameters.background_spread)
        & (foreground.max((1, 2)) > parameters.peak / 2)
        & (extents >= parameters.smallest_extent)
        & (extents <= 1.25 * parameters.extent)
        & (np.abs(centers - parameters.centre).max(1) <= parameters.centre_spread + 0.5)
    )


def crop_and_center(pixels: np.ndarray, parameters: CropParameters, shape: Shape) -> np.ndarray:
    """Converts a uint8 image of any size to a grayscale one of `shape`. Without foreground, the result is blank."""
    image = Image.fromarray(pixels).convert("L")
    image.thumbnail((2 * WORKING_SIDE_LENGTH, 2 * WORKING_SIDE_LENGTH), Image.Resampling.BOX)
    foreground = np.zeros(shape.image_size)
    if (character := _extract_foreground(np.asarray(image))) is not None:
        foreground = _resize_and_center(_dilate_strokes(character, parameters, shape), parameters, shape)
        foreground *= parameters.peak / foreground.max()
    intensities = foreground + parameters.background
    return (255 * (1 - intensities if parameters.dark_ink else intensities)).round().astype(np.uint8)


def compute_bounding_boxes(foreground: np.ndarray) -> np.ndarray:
    """For each image, [[top, bottom], [left, right]], with the ends exclusive."""
    strokes = foreground > _STROKE_THRESHOLD * foreground.max((1, 2), keepdims=True)
    spans = [
        (is_occupied.argmax(1), is_occupied.shape[1] - is_occupied[:, ::-1].argmax(1))
        for is_occupied in (strokes.any(2), strokes.any(1))
    ]
    return np.array(spans).transpose(2, 0, 1)


def compute_centers_of_mass(foreground: np.ndarray) -> np.ndarray:
    projections = foreground.sum(2), foreground.sum(1)
    return np.stack(
        [projection @ (np.arange(projection.shape[1]) + 0.5) / projection.sum(1) for projection in projections], 1
    )


def _to_intensities(images: np.ndarray, dark_ink: bool) -> np.ndarray:
    return (255 - images if dark_ink else images) / np.float32(255)


def _estimate_backgrounds(intensities: np.ndarray) -> np.ndarray:
    """A low percentile of each border, which strokes that touch the edge do not raise."""
    return np.asarray(np.percentile(get_border_pixels(intensities), 25, axis=1))


def _extract_foreground(grayscale: np.ndarray) -> np.ndarray | None:
    """Foreground intensities from 0 to 1, cropped to the character's bounding box. None for a blank image."""
    from scipy import ndimage

    if np.ptp(grayscale) < _MIN_FOREGROUND_CONTRAST:
        return None
    scale = min(WORKING_SIDE_LENGTH / max(grayscale.shape), _MAX_UPSCALING)
    size = max(1, round(grayscale.shape[1] * scale)), max(1, round(grayscale.shape[0] * scale))
    smoothed = np.asarray(Image.fromarray(grayscale).resize(size, Image.Resampling.BICUBIC), np.float32)
    smoothed = ndimage.gaussian_filter(smoothed, 0.8)
    # Morphology removes strokes narrower than the window, which leaves the background, including its shadows.
    window_size = max(3, min(smoothed.shape) // 3)
    medians = ndimage.median_filter(
        smoothed[::16, ::16], max(3, window_size // 8)
    )  # coarse, since a wide median is slow
    is_dark = np.sum((smoothed - medians.repeat(16, 0).repeat(16, 1)[: size[1], : size[0]]) ** 3) < 0
    background = (ndimage.grey_closing if is_dark else ndimage.grey_opening)(smoothed, window_size, mode="nearest")
    foreground = np.abs(background - smoothed)
    if is_dark:
        foreground *= np.median(background) / np.maximum(background, 16)  # shadows are multiplicative
    foreground -= np.median(foreground)
    noise_level = 1.5 * np.median(np.abs(foreground))
    peak = np.partition(foreground.ravel(), -min(30, foreground.size))[-min(30, foreground.size)]
    if peak < max(_MIN_FOREGROUND_CONTRAST, 6 * noise_level):
        return None
    threshold = min(max(3 * noise_level, 0.12 * peak), 0.4 * peak)
    foreground = ((foreground - threshold) / (0.85 * peak - threshold)).clip(0, 1)
    foreground = _remove_form_box(foreground)
    foreground *= _select_character_components(foreground)
    (top, bottom), (left, right) = compute_bounding_boxes(foreground[None])[0]
    return foreground[top:bottom, left:right]


def _remove_form_box(foreground: np.ndarray) -> np.ndarray:
    """Erases a form's printed box: four thin, straight, unbroken lines that enclose some foreground."""
    ((top, bottom), (left, right)) = compute_bounding_boxes(foreground[None])[0]
    side_lengths = bottom - top, right - left
    border_width = max(2, round(0.07 * min(side_lengths)))
    if min(side_lengths) < max(0.6 * max(side_lengths), 8 * border_width):
        return foreground
    strokes = foreground[top:bottom, left:right] > _STROKE_THRESHOLD
    for rotated in (np.rot90(strokes, quarter_turns) for quarter_turns in range(4)):
        if rotated[:border_width].any(0).mean() < 0.95 or rotated[border_width].mean() > 0.5:
            return foreground
    interior = np.zeros_like(foreground)
    interior_slices = slice(top + border_width, bottom - border_width), slice(left + border_width, right - border_width)
    interior[interior_slices] = foreground[interior_slices]
    return interior if interior.sum() > 0.1 * foreground.sum() else foreground


def _select_character_components(foreground: np.ndarray) -> np.ndarray:
    """A mask of the largest connected component and the large ones near it, without specks and page edges."""
    from scipy import ndimage

    components, component_count = ndimage.label(foreground > 0.15, np.ones((3, 3)))
    masses = ndimage.sum_labels(foreground**2, components, np.arange(1, component_count + 1))
    boxes = np.array([[(axis.start, axis.stop) for axis in box] for box in ndimage.find_objects(components)])
    is_at_edge = (boxes[:, :, 0] == 0).any(1) | (boxes[:, :, 1] == foreground.shape).any(1)
    masses = np.where(is_at_edge, masses / 4, masses)
    is_kept = np.arange(component_count) == masses.argmax()
    for _ in range(6):
        start, stop = boxes[is_kept, :, 0].min(0), boxes[is_kept, :, 1].max(0)
        gaps = np.maximum(boxes[:, :, 0] - stop, start - boxes[:, :, 1]).max(1) / (stop - start).max()
        mass_ratios = masses / masses.max()
        # Neighboring characters are kept too, or a row of characters would be classified as a single one.
        is_kept |= (
            ((mass_ratios > 0.03) & (gaps < 0.15))
            | ((mass_ratios > 0.2) & (gaps < 0.6))
            | ((mass_ratios > 0.3) & (gaps < 2))
        )
    return ndimage.binary_dilation(np.append(False, is_kept)[components], iterations=2)


def _dilate_strokes(foreground: np.ndarray, parameters: CropParameters, shape: Shape) -> np.ndarray:
    """Widens thin strokes, which would otherwise vanish in downscaling."""
    from scipy import ndimage

    # The training stroke width is the foreground area divided by a typical path length of 2.5 extents.
    area = shape.height * shape.width
    target_width = 0.8 * parameters.ink / parameters.peak * area / (2.5 * parameters.extent**2) * max(foreground.shape)
    strokes = np.pad(foreground > 0.5, 1)
    perimeter = np.count_nonzero(np.diff(strokes, axis=0)) + np.count_nonzero(np.diff(strokes, axis=1))
    stroke_width = 2.5 * strokes.sum() / max(int(perimeter), 1)
    radius = int((target_width - stroke_width) / 2 + 0.5)
    if radius < 1:
        return foreground
    squared_offsets = np.arange(-radius, radius + 1) ** 2
    return ndimage.grey_dilation(
        np.pad(foreground, radius), footprint=squared_offsets[:, None] + squared_offsets <= radius**2 + 1
    )


def _resize_and_center(foreground: np.ndarray, parameters: CropParameters, shape: Shape) -> np.ndarray:
    scale = max(foreground.shape) / parameters.extent
    center = (
        compute_centers_of_mass(foreground[None])[0] if parameters.centred_by_mass else np.array(foreground.shape) / 2
    )
    margin = int(np.ceil(max(shape.image_size) * scale))
    top, left = center + margin - np.array(parameters.centre) * scale
    padded = Image.fromarray(np.pad(foreground, margin).astype(np.float32))
    box = left, top, left + shape.width * scale, top + shape.height * scale
    return np.asarray(padded.resize((shape.width, shape.height), Image.Resampling.LANCZOS, box)).clip(0, 1)
