"""Per-image data augmentation (geometric, stroke, color and cutout), applied in batches on the images' device."""

import math

import numpy as np
import torch
from torch.nn import functional

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.training.tensors import to_tensor

EROSION_GRID_SIZE = 14  # makes an erosion patch about as wide as a pen stroke
MAX_EROSION = 0.95  # at 1, the contrast rescaling would divide by zero
Scale = torch.Tensor | float


class Augmentation:
    """Samples and applies one recipe's augmentations to images of one shape."""

    def __init__(self, recipe: NetworkRecipe, shape: Shape, device: torch.device) -> None:
        self.recipe, self.shape = recipe, shape
        centers = [(torch.arange(length, device=device) * 2 + 1) / length - 1 for length in shape.image_size]
        y, x = (axis.flatten() for axis in torch.meshgrid(*centers, indexing="ij"))
        cosine_fields = [
            torch.cos(x_frequency * math.pi * (x + 1) / 2) * torch.cos(y_frequency * math.pi * (y + 1) / 2)
            for x_frequency in range(4)
            for y_frequency in range(4)
            if recipe.bend and x_frequency + y_frequency > 1
        ]
        # Every sampling grid is a linear combination of these basis fields, so one matmul gives a batch's grids.
        self.basis = torch.stack([x, y, torch.ones_like(x), *cosine_fields])
        max_angle, max_shift = math.radians(recipe.rotate), 2 * recipe.shift
        limits = [max_angle, recipe.zoom, recipe.stretch, recipe.stretch, recipe.shear, max_shift, max_shift]
        self._limits = torch.tensor(limits, device=device)[:, None] * recipe.augment_strength
        aspect = shape.width / shape.height  # grid coordinates span [-1, 1] on both axes
        self._aspects = torch.tensor([[1, 1 / aspect], [aspect, 1]], device=device)

    def sample_grids(self, count: int, scale: Scale = 1.0) -> torch.Tensor:
        """Returns `count` random sampling grids in the format of `grid_sample`."""
        recipe = self.recipe
        samples = self.basis.new_empty(7, count).uniform_(-1, 1).mul_(self._limits * scale)
        angle, zoom, stretches, shear, shifts = samples[0], samples[1], samples[2:4], samples[4], samples[5:]
        cos, sin = angle.cos(), angle.sin()
        matrices = torch.stack([cos, shear * cos - sin, sin, cos.addcmul(shear, sin)], 1).view(count, 2, 2)
        weights = [matrices * (zoom + stretches).exp().T[:, :, None] * self._aspects, shifts.T[:, :, None]]
        if recipe.bend:
            elastic_weights = self.basis.new_empty(count, 2, len(self.basis) - 3)
            weights.append(elastic_weights.normal_(0, recipe.bend * recipe.augment_strength) * scale)
        coefficients = torch.cat(weights, 2)
        return (coefficients @ self.basis).view(count, 2, *self.shape.image_size).permute(0, 2, 3, 1)

    def __call__(self, images: torch.Tensor, scale: Scale = 1.0) -> torch.Tensor:
        """`scale` applies to geometric transforms and jitter: robustness to the others is lost soon after they stop."""
        background_type = self.recipe.ground
        if background_type == "none":
            images = self._apply_geometric_transforms(images, scale, "reflection")
            return self._apply_jitter_and_cutout(images, scale, has_background=False)
        if background_type == "black":
            return self._apply_all_transforms(images, scale)
        background = torch.cat([images[:, :, 0], images[:, :, -1]], 2).sort().values[:, :, self.shape.width, None, None]
        sign = -1 if background_type == "light" else 1
        return (background + sign * self._apply_all_transforms(sign * (images - background), scale)).clamp(0, 1)

    def _apply_geometric_transforms(self, images: torch.Tensor, scale: Scale, padding_mode: str) -> torch.Tensor:
        recipe = self.recipe
        grids = self.sample_grids(len(images), scale)
        if recipe.flip:
            grids[::2, :, :, 0] *= -1  # every other image; the batch is shuffled
        # Pure translations use nearest-neighbor, because bilinear interpolation adds blur that test images lack.
        is_translation_only = not (recipe.rotate or recipe.zoom or recipe.stretch or recipe.shear or recipe.bend)
        return functional.grid_sample(
            images, grids, "nearest" if is_translation_only else "bilinear", padding_mode, False
        )

    def _apply_all_transforms(self, images: torch.Tensor, scale: Scale) -> torch.Tensor:
        """Applies geometric and stroke transforms to images with a bright foreground on a zero background."""
        recipe, strength = self.recipe, self.recipe.augment_strength
        if recipe.cut:
            images = self._erase_edge(images, recipe.cut * strength)
        images = self._apply_geometric_transforms(images, scale, "zeros")
        if recipe.stroke:
            images = _dilate_or_erode(images, min(1, recipe.stroke * strength))
        if recipe.crumble:
            images = _apply_patch_erosion(images, min(MAX_EROSION, recipe.crumble * strength))
        if recipe.scratch:
            images = self._draw_line(images, recipe.scratch * strength)
        return self._apply_jitter_and_cutout(images, scale, has_background=True)

    def _apply_jitter_and_cutout(self, images: torch.Tensor, scale: Scale, has_background: bool) -> torch.Tensor:
        """Both are relative to the zero background, which they preserve, or else to each image's mean color."""
        recipe, strength = self.recipe, self.recipe.augment_strength
        if not (recipe.jitter or recipe.cutout):
            return images
        fill = images.new_zeros(()) if has_background else images.mean((2, 3), keepdim=True)
        if recipe.cutout:
            images = torch.where(self._sample_squares(len(images), recipe.cutout * strength), fill, images)
        if recipe.jitter:
            log_factors = images.new_empty(2, len(images), 1, 1, 1).uniform_(-1, 1) * (recipe.jitter * strength)
            brightness, contrast = (log_factors * scale).exp()
            min_value = -1 if has_background else 0  # a pixel may be darker than the background that was subtracted
            images = (fill * brightness).addcmul(images - fill, contrast).clamp(min_value, 1)
        return images

    def _sample_squares(self, count: int, side_fraction: float) -> torch.Tensor:
        """Returns masks of shape (`count`, 1, height, width). A square's center is uniform, so it may cross an edge."""
        centers = self.basis.new_empty(count, 2, 1).uniform_(-1, 1)
        return (self.basis[:2] - centers).abs().lt(side_fraction).all(1).view(count, 1, *self.shape.image_size)

    def _erase_edge(self, images: torch.Tensor, max_fraction: float) -> torch.Tensor:
        """Erases a strip along one edge, to simulate a character that is cropped by its box on a form."""
        edge, depth = torch.rand(2, len(images), 1, device=images.device)
        angle = (edge * 4).floor() * (math.pi / 2)
        edge_coordinates = torch.cat([angle.cos(), angle.sin()], 1) @ self.basis[:2]
        return images * (edge_coordinates < 1 - 2 * max_fraction * depth).view(-1, 1, *self.shape.image_size)

    def _draw_line(self, images: torch.Tensor, probability: float) -> torch.Tensor:
        """Draws a random line in the background color (a broken stroke) or the foreground color (a ruled line)."""
        angle, offset, uniform, color = torch.rand(4, len(images), 1, device=images.device)
        line = torch.cat([(angle * 2 * math.pi).cos(), (angle * 2 * math.pi).sin(), offset], 1)
        alpha = (1 - (line @ self.basis[:3]).abs() * (self.shape.width / 2)).relu() * (uniform < probability)
        return images.flatten(2).lerp(color.round()[:, None], alpha[:, None]).view_as(images)


def _dilate_or_erode(images: torch.Tensor, max_pixels: float) -> torch.Tensor:
    """Interpolates each pixel toward a brighter neighbor (dilation) or a darker one (erosion)."""
    # Erosion has half the range of dilation, because a full pixel would erase a thin stroke.
    amount = (torch.rand(len(images), 1, 1, 1, device=images.device) * 1.5 - 0.5) * max_pixels
    for axis in (2, 3):
        images = images + amount * ((images.roll(1, axis) - images) * amount.sign()).relu()
    return images


def _apply_patch_erosion(images: torch.Tensor, max_erosion: float) -> torch.Tensor:
    """Subtracts patchwise noise and rescales the contrast, so that faint strokes break up as in a thresholded scan."""
    count, _, height, width = images.shape
    erosion = torch.rand(count, 1, 1, 1, device=images.device) * max_erosion
    noise = torch.rand(count, 1, EROSION_GRID_SIZE, EROSION_GRID_SIZE, device=images.device)
    eroded = images - erosion * functional.interpolate(noise, (height, width))
    return (eroded / (1 - erosion)).clamp(0, 1)


def preview_augmentation(recipe: NetworkRecipe, images: np.ndarray, copies: int) -> list[np.ndarray]:
    augmentation = Augmentation(recipe, Shape.from_images(images), torch.device("cpu"))
    pixels = to_tensor(images) / 255
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        # The roll varies which rows are flipped.
        augmented = [augmentation(pixels.roll(offset, 0)).roll(-offset, 0) for offset in range(copies)]
        return [(255 * batch).permute(0, 2, 3, 1).reshape(images.shape).numpy() for batch in augmented]
