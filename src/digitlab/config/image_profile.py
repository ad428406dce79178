"""ImageProfile: the properties of the training images on which default recipes depend."""

from dataclasses import dataclass

# Marks are stroke images, scans are marks with often broken strokes, and objects are solid on a uniform background.
KINDS = "marks", "scans", "objects", "photographs"


@dataclass(frozen=True)
class ImageProfile:
    kind: str = "marks"
    ground: str = "black"  # the background: black, dark, light or none
    is_flip_sensitive: bool = True  # a horizontal flip does not preserve the class
    side_length: float = 28  # the square root of the image area, in pixels

    def __str__(self) -> str:
        background = "" if self.ground == "none" else f" on a {self.ground} background"
        return f"{self.kind}{background}" + ("" if self.is_flip_sensitive else ", flip-invariant")
