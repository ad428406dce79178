"""`Workload`: the sizes of a dataset that determine how long a job takes, and estimates of its fixed costs."""

import math
from dataclasses import dataclass

from digitlab.config.image_profile import ImageProfile
from digitlab.data.shape import Shape

_MNIST_ROW_COUNT, _MNIST_PIXEL_COUNT = 54_000, 28 * 28


@dataclass(frozen=True)
class Workload:
    profile: ImageProfile
    shape: Shape
    class_count: int
    row_count: int  # training rows
    val_row_count: int
    scored_row_count: int  # of all evaluation splits together
    adapted_row_count: int = 0  # unlabeled images that each network will then be adapted to
    has_unlabeled_rows: bool = False  # among the training rows

    @property
    def image_count(self) -> int:
        return self.row_count + self.val_row_count + self.scored_row_count

    @property
    def logging_seconds(self) -> float:
        """To package one model, draw its reports and upload both. Measured on two laptop cores, as are the others."""
        return 4 + 3e-8 * self.image_count * math.prod(self.shape) + 0.02 * self.class_count

    def estimate_baseline_seconds(self, max_row_count: float = math.inf) -> float:
        """For all three baselines. The SVM's time is superlinear in the row count."""
        row_ratio = min(self.row_count, max_row_count) / _MNIST_ROW_COUNT
        pixel_ratio = math.prod(self.shape) / _MNIST_PIXEL_COUNT
        return 2 * self.logging_seconds + 50 * row_ratio**1.5 * pixel_ratio**0.75 * math.sqrt(self.class_count / 10)
