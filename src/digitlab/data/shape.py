"""Shape: an image's channel count, height and width. Bundled into logged models."""

from typing import NamedTuple, Self

import numpy as np


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @classmethod
    def from_images(cls, images: np.ndarray) -> Self:
        _, height, width, *channels = images.shape
        return cls(channels[0] if channels else 1, height, width)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def axes(self) -> tuple[int, ...]:
        """One image's array shape: channels last, with no channel axis for grayscale."""
        return self.image_size if self.channels == 1 else (*self.image_size, self.channels)

    def __str__(self) -> str:
        """Also the value of the `shape` column in the output of `explore`."""
        return f"{self.height}x{self.width}" + ("" if self.channels == 1 else " colour")
