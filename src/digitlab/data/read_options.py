"""User options for reading a dataset. A value of None is inferred from the data."""

from dataclasses import dataclass

DIRECTORY_LABELS = "directory"  # the `label_column` that selects class directories instead of a table's column


@dataclass(frozen=True)
class ReadOptions:
    label_column: str | None = None
    pixel_range: tuple[float, ...] = ()
    image_size: tuple[int, int] | None = None
    colour: bool | None = None
    transpose: bool | None = None
    is_planar: bool | None = None  # flat rows are channels-first
    group_column: str | None = None  # the column of group ids, which is excluded from labels and pixels
    label_pattern: str | None = None
    skip_unreadable: bool | None = None
    is_extra: bool = False  # an annotation file is one split, and may leave rows without a label
