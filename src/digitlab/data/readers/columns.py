"""Infers which columns of a table contain the pixels, label, id, split and group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from digitlab.data.column_names import find_pixel_columns, get_column_role, parse_numbers
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrays import decode_one_hot, infer_row_shape, is_binary_matrix
from digitlab.data.readers.filename_patterns import mentions_split
from digitlab.data.readers.files import RawSplit
from digitlab.errors import DigitlabError


@dataclass(frozen=True)
class ColumnLayout:
    """Column indices by role.

    If `is_label_position_unknown`, the label is the first or last entry of `pixels`; see `is_label_first`.
    """

    pixels: list[int]
    names: Sequence[str] | None
    label: int | None = None
    id: int | None = None
    split: int | None = None
    unused: Sequence[int] = ()
    read_options: ReadOptions = field(default_factory=ReadOptions)  # includes any image size from the header
    is_label_position_unknown: bool = False
    group: int | None = None
    decodes_one_hot: bool = True  # without a label column, unused columns of 0 and 1 are the classes

    @classmethod
    def from_roles(
        cls, pixels: list[int], names: Sequence[str] | None, roles: Mapping[int, str | None], label: int | None
    ) -> "ColumnLayout":
        indices = {role: index for index, role in reversed(list(roles.items())) if index != label}
        unused = [index for index, role in roles.items() if role in (None, "label") and index != label]
        row_id = indices.get("id", indices.get("index"))
        return cls(pixels, names, label, row_id, indices.get("split"), unused, group=indices.get("group"))

    @property
    def text_indices(self) -> list[int]:
        edge_indices = [self.pixels[0], self.pixels[-1]] if self.is_label_position_unknown else []
        unused = self.unused if self.label is None else ()
        indices = self.label, self.id, self.split, self.group, *edge_indices, *unused
        return [index for index in indices if index is not None]

    @property
    def numeric_indices(self) -> list[int]:
        return self.pixels[1:-1] if self.is_label_position_unknown else self.pixels

    def attach_metadata(self, images: RawSplit, text_columns: Mapping[int, np.ndarray]) -> RawSplit:
        """Returns `images` with the labels, ids, splits and groups from `text_columns`."""
        labels, ids, splits = (
            None if index is None else text_columns[index] for index in (self.label, self.id, self.split)
        )
        unused, source = list(self.unused), ""
        aliases = () if self.label is None else self._get_label_aliases(self.label)
        if self.label is not None:
            name = aliases[0] if self.names else str(self.label + 1)
            source = f"column {name if name.isdecimal() else repr(name)} of {images.origin}"
        elif len(unused) > 1 and self.names and self.decodes_one_hot:
            columns = np.transpose([to_numbers(text_columns[index]) for index in unused])
            if is_binary_matrix(columns) and columns.any():
                labels = decode_one_hot(images.origin, columns, [self.names[index].strip() for index in unused])
                unused, source = [], f"the one-hot columns of {images.origin}"
        if splits is not None and not any(map(mentions_split, np.unique(splits))):
            splits = None
            unused += [self.split] if self.split is not None else []
        unused_names = tuple(self.names[index].strip() for index in unused) if self.names else ()
        groups = None if self.group is None else text_columns[self.group]
        return replace(
            images,
            labels=labels,
            ids=ids,
            splits=splits,
            groups=groups,
            label_aliases=aliases,
            label_source=source,
            unused_columns=unused_names,
        )

    def _get_label_aliases(self, label_index: int) -> tuple[str, ...]:
        """Returns the values of `--label-column` that select the column `label_index`."""
        aliases = [self.names[label_index].strip()] if self.names else []
        if label_index <= min(self.pixels, default=label_index):
            aliases.append("first")
        if label_index >= max(self.pixels, default=label_index):
            aliases.append("last")
        return (*aliases, str(label_index + 1))


def is_header(cells: Sequence[str]) -> bool:
    """Whether `cells` are mostly non-numeric, or are the consecutive column numbers that pandas writes."""
    numbers = to_numbers(cells)
    numbers = numbers[~np.isnan(numbers)]
    return len(numbers) < len(cells) / 2 or np.count_nonzero(np.diff(numbers) != 1) == 0


def to_numbers(cells: Sequence[str] | np.ndarray) -> np.ndarray:
    text = pd.Series(cells, dtype=str).str.strip().str.replace(",", ".")
    return pd.to_numeric(text, errors="coerce").to_numpy(float)


def infer_pixel_table_layout(
    origin: str, names: Sequence[str] | None, column_count: int, read_options: ReadOptions
) -> ColumnLayout:
    """Infers the layout of a table with one column per pixel. `names` is None if there is no header."""
    pixels = list(range(column_count))
    if names:
        group = _find_group_column(names, read_options)
        pixels = [
            index
            for index in find_pixel_columns(tuple(names))
            if names[index].strip() != read_options.label_column and index != group
        ]
    image_size = _infer_image_size([names[index] for index in pixels] if names else []) or read_options.image_size
    if not infer_row_shape(len(pixels), image_size):  # otherwise a column number selects a pixel of an unlabeled table
        requested = _find_requested_column(names, column_count, read_options.label_column)
        pixels = [index for index in pixels if index != requested]
    layout = replace(
        infer_column_roles(origin, pixels, names, column_count, read_options),
        read_options=replace(read_options, image_size=image_size),
    )
    if infer_row_shape(len(pixels), image_size):
        return layout
    if layout.label is not None or not infer_row_shape(len(pixels) - 1, image_size):
        raise DigitlabError(
            f"{origin}: {len(pixels)} pixel columns do not form a square image; set the height and width with --size"
        )
    if read_options.label_column == "first":
        return replace(layout, label=pixels[0], pixels=pixels[1:])
    if read_options.label_column == "last":
        return replace(layout, label=pixels[-1], pixels=pixels[:-1])
    return replace(layout, is_label_position_unknown=True)


def infer_column_roles(
    origin: str, image_indices: list[int], names: Sequence[str] | None, column_count: int, read_options: ReadOptions
) -> ColumnLayout:
    """Infers the roles of all columns but `image_indices`, which contain pixels, encoded images or file names."""
    roles = get_column_roles(image_indices, names, column_count, read_options)
    requested, named, others = (select_columns(roles, role) for role in ("requested", "label", None))
    labels = requested or named or (others if len(others) == 1 else [])
    if len(labels) > 1 and names:
        candidate_names = " and ".join(repr(names[index]) for index in labels)
        raise DigitlabError(f"{origin}: the label column is ambiguous between {candidate_names}; set --label-column")
    layout = ColumnLayout.from_roles(image_indices, names, roles, next(iter(labels), None))
    return replace(layout, decodes_one_hot=not read_options.label_column)


def get_column_roles(
    image_indices: list[int], names: Sequence[str] | None, column_count: int, read_options: ReadOptions
) -> dict[int, str | None]:
    """Returns the role of each other column: that of its name, or "requested" or "group" if an option selects it."""
    label_column, group = read_options.label_column, _find_group_column(names, read_options)
    indices = sorted(set(range(column_count)).difference(image_indices))
    roles = {index: get_column_role(names[index]) if names else None for index in indices}
    indices_by_name = {names[index].strip().lower(): index for index in indices} if names else {}
    if indices_by_name.keys() >= {"x", "y"}:  # coordinates, or letters as one-hot classes
        roles[indices_by_name["y"]] = None
    if read_options.is_extra and "label" in indices_by_name:
        label_column = label_column or str(indices_by_name["label"] + 1)
    if group in roles and roles[group] in (None, "label"):
        roles[group] = "group"
    requested = _find_requested_column(names, column_count, label_column)
    if requested in roles and (roles[requested] in (None, "label") or not str(label_column).isdecimal()):
        roles[requested] = "requested"
    elif label_column in ("first", "last") and "label" not in roles.values():
        others = select_columns(roles, None)
        roles |= dict.fromkeys(others[-1:] if label_column == "last" else others[:1], "requested")
    return roles


def select_columns(roles: Mapping[int, str | None], role: str | None) -> list[int]:
    return [index for index in roles if roles[index] == role]


def _find_requested_column(names: Sequence[str] | None, column_count: int, label_column: str | None) -> int | None:
    """A column's name takes precedence over its number, which counts from 1."""
    stripped_names = [name.strip() for name in names or ()]
    if label_column in stripped_names:
        return stripped_names.index(label_column)
    is_number = label_column and label_column.isdecimal() and 1 <= int(label_column) <= column_count
    return int(str(label_column)) - 1 if is_number else None


def _find_group_column(names: Sequence[str] | None, read_options: ReadOptions) -> int | None:
    """Returns the index of `read_options.group_column`. An exact match takes precedence over a case-insensitive one."""
    if not names or not read_options.group_column:
        return None
    expected = read_options.group_column.strip()
    matches = [index for index, name in enumerate(names) if name.strip().casefold() == expected.casefold()]
    return min(matches, key=lambda index: names[index].strip() != expected, default=None)


def _infer_image_size(names: Sequence[str]) -> tuple[int, int] | None:
    """Returns the height and width implied by column names such as `1x1` to `32x48`."""
    coordinates = [parse_numbers(name) for name in names]
    if len(names) < 2 or any(len(values) != 2 for values in coordinates):
        return None
    first_size, second_size = (len(set(values)) for values in zip(*coordinates, strict=True))
    return (first_size, second_size) if coordinates[0][0] == coordinates[1][0] else (second_size, first_size)


def is_label_first(origin: str, first_column: np.ndarray, inner_pixels: np.ndarray, last_column: np.ndarray) -> bool:
    """Unlike a label, a corner pixel is almost always 0, or else correlates with its neighbor."""
    is_first_candidate = _is_label_candidate(first_column, inner_pixels[:, 0])
    is_last_candidate = _is_label_candidate(last_column, inner_pixels[:, -1])
    if is_first_candidate == is_last_candidate:
        raise DigitlabError(
            f"{origin}: the label column is ambiguous between the first and the last; set --label-column first or last"
        )
    return is_first_candidate


def _is_label_candidate(cells: np.ndarray, neighbor_pixels: np.ndarray) -> bool:
    values = to_numbers(cells)
    if np.isnan(values).mean() > 0.5:
        return True
    values = np.nan_to_num(values)
    if (values % 1).any() or np.mean((values != neighbor_pixels) & (values != 0)) < 0.05:
        return False
    return bool(not values.std() or not neighbor_pixels.std() or np.corrcoef(values, neighbor_pixels)[0, 1] < 0.5)
