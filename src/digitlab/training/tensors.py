"""Conversion of NumPy images to tensors, and pixel statistics."""

import numpy as np
import torch

from digitlab.data.image_view import Images, iterate_batches


def to_tensor(images: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
    """Returns a uint8 tensor of shape (N, C, H, W). Copies a read-only array, which a tensor cannot share."""
    return move_channels_first(torch.from_numpy(np.require(images, requirements="W")).to(device))


def move_channels_first(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)


def compute_mean_and_std(images: Images) -> tuple[float, float]:
    """Mean and standard deviation of pixels scaled to [0, 1]. A histogram avoids a float copy of `images`."""
    counts = [torch.tensor(batch).flatten().bincount(minlength=256) for batch in iterate_batches(images)]
    frequencies = torch.stack(counts).sum(0) / images.size
    levels = torch.linspace(0, 1, 256)
    mean = frequencies @ levels
    return mean.item(), max((frequencies @ (levels - mean) ** 2).sqrt().item(), 1e-3)
