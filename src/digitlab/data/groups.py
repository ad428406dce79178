"""Reads `--groups`: a group id for each row, such as its writer. A group stays on one side of every split."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from digitlab.config.fields import InMemory
from digitlab.data.group_tables import (
    GroupTable,
    IdIndex,
    clear_missing_values,
    is_group_header,
    join_groups,
    normalize_group_name,
)
from digitlab.data.readers.in_memory import to_array
from digitlab.data.readers.label_files import read_cells
from digitlab.data.source import Split
from digitlab.errors import DigitlabError


def read_groups(value: str | InMemory, split: Split) -> np.ndarray:
    """Each row's group index. Groups are ordered by their images' hashes, so names and row order do not matter.

    A string `value` is a file path, or else the column that `split.groups` was read from.
    """
    if isinstance(value, InMemory):
        origin, names = "groups", _read_object(value.value, split)
    elif (path := Path(value).expanduser()).is_file():
        origin, names = path.name, _normalize_names(_read_file(path, split))
    elif split.groups is not None:
        origin = f"{split.origin}, column {value!r}"
        names = _normalize_names(split.groups.tolist())
    else:
        raise DigitlabError(f"{path}: no such groups file, and {split.origin} has no column of that name")
    _validate_names(origin, names, split)
    distinct_names, groups = np.unique(names, return_inverse=True)
    if len(distinct_names) in (1, len(names)):
        raise DigitlabError(
            f"{origin}: has {len(distinct_names):,} distinct ids for {len(names):,} rows; expected at least 2 groups "
            "and fewer groups than rows, such as each row's writer or source"
        )
    group_hashes = np.zeros(len(distinct_names), np.uint64)
    np.add.at(group_hashes, groups, split.hashes)
    return group_hashes.argsort(kind="stable").argsort().astype("<i8")[groups]


def _read_file(path: Path, split: Split) -> list[str]:
    table = GroupTable(path.name, "line", read_cells(path))
    filled_rows = {line_number: [cell for cell in row if cell] for line_number, row in table.rows.items()}
    if any(len(cells) > 1 for cells in filled_rows.values()):
        return _read_table(table, split)
    names = [cell for cells in filled_rows.values() for cell in cells]
    # A space may separate an id from its group, or be part of a group's name.
    if split.names is not None and any(" " in name for name in names):
        rows = {line_number: cells[0].rsplit(maxsplit=1) for line_number, cells in filled_rows.items() if cells}
        index = IdIndex(split.names.tolist())
        if any(index.count_matches(row[column] for row in rows.values()) > len(split.names) / 2 for column in (0, -1)):
            return join_groups(GroupTable(path.name, "line", rows), split)
    return _align_by_row_order(path.name, names, split)


def _read_table(table: GroupTable, split: Split) -> list[str]:
    rows = list(table.rows.values())
    # pandas writes a default index as an unnamed column, whose numbers can match ids by chance.
    if len(rows[0]) == 2 and [row[0] for row in rows] == ["", *map(str, range(len(split.images)))]:
        return _align_by_row_order(table.origin, [row[-1] if len(row) > 1 else "" for row in rows[1:]], split)
    return join_groups(table, split)


def _read_object(value: Any, split: Split) -> list[str]:
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
        value = value.iloc[:, 0]
    if isinstance(value, Mapping) or (isinstance(value, pd.Series) and _is_indexed_by_id(value, split)):
        rows = [_format_cells(np.fromiter(pair, object)) for pair in value.items()]
        return _normalize_names(
            join_groups(GroupTable("groups", "entry", dict(enumerate(rows, 1))), split, id_column=0)
        )
    if isinstance(value, pd.DataFrame):
        frame = value if value.index.name is None else value.reset_index(allow_duplicates=True)
        rows = [_format_cells(row) for row in frame.to_numpy(object)]
        header = [name if isinstance(name, str) else "" for name in frame.columns]
        return _normalize_names(join_groups(GroupTable("groups", "row", dict(enumerate([header, *rows]))), split))
    try:
        array = to_array(value)
    except ValueError as error:
        raise DigitlabError(f"groups: cannot be read as one value for each row ({error})") from None
    if array.ndim == 2 and array.shape[1] == 2 and len(array) > 1:
        return _read_object(pd.DataFrame(array), split)
    return _align_by_row_order("groups", _format_cells(array.ravel()), split)


def _is_indexed_by_id(series: pd.Series, split: Split) -> bool:
    """An unnamed index of row numbers, even a shuffled one, is what a column of the data's own DataFrame has."""
    if split.names is None:
        return False
    index = series.index
    if index.name is not None or set(index) != set(range(len(index))):
        return True
    if isinstance(index, pd.RangeIndex):
        return False
    return IdIndex(split.names.tolist()).count_matches(map(str, index)) == len(split.names)


def _format_cells(values: np.ndarray) -> list[str]:
    """A missing value becomes an empty string."""
    return ["" if is_missing else str(cell) for cell, is_missing in zip(values, pd.isna(values), strict=True)]


def _align_by_row_order(origin: str, names: list[str], split: Split) -> list[str]:
    if not split.has_row_order:
        assert split.names is not None
        raise DigitlabError(
            f"{origin}: has groups without file names, but images in directories have no row order; give each "
            f"image's path and group, as a line like '{split.names[0]},writer1' or as a dict from Python"
        )
    row_count = len(split.images)
    # A recognized header is never a row, or it would hide a missing one and shift all the others.
    if names and names[0] not in names[1:] and (len(names) == row_count + 1 or is_group_header(names[0])):
        names = names[1:]
    if len(names) != row_count:
        raise DigitlabError(
            f"{origin}: has {len(names):,} ids for {row_count:,} training rows; one header line is allowed"
        )
    return names


def _validate_names(origin: str, names: list[str], split: Split) -> None:
    names = clear_missing_values(names)
    if "" in names:
        row = names.index("")
        row_id = "" if split.names is None else f" ({str(split.names[row])!r})"
        raise DigitlabError(f"{origin}: training row {row + 1}{row_id} has no group")


def _normalize_names(names: list[str]) -> list[str]:
    return [normalize_group_name(name) for name in names]
