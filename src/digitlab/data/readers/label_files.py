"""Joins a separate label file to the rows of a pixel table or array."""

import re
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from digitlab.data.column_names import get_column_role
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrays import attach_labels, is_one_hot
from digitlab.data.readers.columns import infer_column_roles, to_numbers
from digitlab.data.readers.file_classification import LabelFile
from digitlab.data.readers.filename_patterns import JSON
from digitlab.data.readers.files import RawSplit, read_rows
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.json_tables import read_json_rows
from digitlab.data.readers.parquet import read_parquet_rows
from digitlab.errors import DigitlabError

RowsByLine = dict[int, list[str]]  # non-blank rows by line number
_ESCAPED_FORMULA = "'=", "'+", "'@", "'-"  # as digitlab writes text that a spreadsheet would evaluate


def read_cells(path: Path) -> RowsByLine:
    if JSON.search(path.name):
        return {number: row for number, row in read_json_rows(path).items() if row}
    rows = read_parquet_rows(path) if path.suffix.lower() == ".parquet" else read_rows(path)
    return {
        line_number: [(cell[1:] if cell.startswith(_ESCAPED_FORMULA) else cell).strip() for cell in row]
        for line_number, row in enumerate(rows, 1)
        if row
    }


def read_lines(label_file: LabelFile, is_filename: Callable[[str], bool] = lambda line: False) -> RowsByLine:
    """Returns the rows of `label_file`, padded to the same number of cells. A file name is not split at spaces."""
    lines = read_cells(label_file.path)
    if label_file.path.suffix.lower() == ".txt":
        lines = {line_number: row for line_number, row in lines.items() if not re.match(r"#.* \D", row[0])}
        is_one_column = lines and all(len(row) == 1 for row in lines.values())
        if is_one_column and not is_filename(lines[max(lines)][0]):
            lines = dict(zip(lines, _split_at_spaces([row[0] for row in lines.values()]), strict=True))
    column_count = max(map(len, lines.values()), default=0)
    return {line_number: row + [""] * (column_count - len(row)) for line_number, row in lines.items()}


def _split_at_spaces(lines: list[str]) -> list[list[str]]:
    """File and class names may contain spaces, so splits only after a file extension and before trailing numbers."""
    number_count = statistics.mode(len(re.findall(r" -?[\d.]+(?=(?: +-?[\d.]+)*$)", line)) for line in lines[:200])
    rows = [line.rsplit(maxsplit=number_count) for line in lines]
    matches = [re.fullmatch(r"(.*?\.\w{3,4}) +(.*)", row[0]) for row in rows]
    is_split = [match is not None and has_image_suffix(match[1]) for match in matches]
    if sum(is_split) > len(rows) / 2:
        return [
            [*match.groups(), *row[1:]] if match and flag else line.split()
            for line, row, match, flag in zip(lines, rows, matches, is_split, strict=True)
        ]
    has_numeric_ids = all(re.match(r"\d+ ", row[0]) for row in rows)
    has_two_cells = has_numeric_ids or (not number_count and all(" " in line for line in lines))
    return [line.split(maxsplit=1) for line in lines] if has_two_cells else rows


def join_label_file(split: RawSplit, label_file: LabelFile, read_options: ReadOptions) -> RawSplit:
    """Joins by id if both `split` and `label_file` have ids, else by row index."""
    origin = label_file.path.name
    if label_file.read_array:
        return attach_labels(split, label_file.read_array(), origin)
    rows = list(read_lines(label_file).values())
    if len(rows) == 1 and len(rows[0]) == len(split.pixels):
        return attach_labels(split, np.array(rows[0]), origin)
    names, rows = _separate_header(rows, len(split.pixels))
    if not rows:
        raise DigitlabError(f"{origin}: has a header but no rows")
    if names is None and len(rows[0]) > 1:
        if is_one_hot(columns := np.transpose([to_numbers(column) for column in zip(*rows, strict=True)])):
            return attach_labels(split, columns, origin)
        if len({row[0] for row in rows}) == len(rows):
            names = ["id", *(str(number + 1) for number in range(1, len(rows[0])))]
    layout = infer_column_roles(origin, [], names, len(rows[0]), read_options)
    if (id_column := find_id_column(split, rows, layout.id)) not in (None, layout.id):
        layout = replace(infer_column_roles(origin, [id_column], names, len(rows[0]), read_options), id=id_column)
    annotated_split = layout.attach_metadata(replace(split, origin=origin), dict(enumerate(np.array(rows, str).T)))
    if annotated_split.labels is None:
        choices = ", ".join(annotated_split.unused_columns[:10]) or "its columns"
        raise DigitlabError(f"{origin}: cannot infer the label column; choose among {choices} with --label-column")
    order = _align_rows(split, annotated_split, origin)
    groups = split.groups if annotated_split.groups is None else annotated_split.groups[order]
    return replace(
        attach_labels(split, annotated_split.labels[order], origin),
        label_aliases=annotated_split.label_aliases,
        label_source=annotated_split.label_source,
        groups=groups,
    )


def find_id_column(split: RawSplit, rows: list[list[str]], preferred: int | None = None) -> int | None:
    """Returns the index of a column that lists each id of `split` exactly once."""
    ids = set() if split.ids is None else set(np.char.strip(split.ids).tolist())
    matches = [
        index
        for index, cells in enumerate(zip(*rows, strict=True))
        if ids and len(set(cells)) == len(cells) and ids <= set(cells)
    ]
    return preferred if preferred in matches else next(iter(matches), None)


def _separate_header(rows: list[list[str]], image_count: int) -> tuple[list[str] | None, list[list[str]]]:
    """The header is the first row that names a column role, or else the first of `image_count + 1` rows."""
    for index, row in enumerate(rows[:10]):
        is_unique = not any(row == other for other in rows[index + 1 :])
        if is_unique and any(cell and get_column_role(cell) for cell in row) and row != ["y"]:
            return row, rows[index + 1 :]
    if len(rows) == image_count + 1 and (rows[0][-1] == "0" or all(rows[0][-1] != row[-1] for row in rows[1:])):
        return rows[0], rows[1:]  # pandas names the column of an unnamed Series "0"
    return None, rows


def _align_rows(split: RawSplit, annotated_split: RawSplit, origin: str) -> np.ndarray | slice:
    """Returns the row index in `annotated_split` of each image of `split`."""
    if annotated_split.ids is None:
        return slice(None)
    row_by_id = {row_id: row for row, row_id in enumerate(annotated_split.ids.tolist())}
    if len(row_by_id) < len(annotated_split.ids):
        raise DigitlabError(f"{origin}: has duplicate ids; each id must occur once")
    if split.ids is not None:
        ids = np.char.strip(split.ids).tolist()
        if missing_ids := [row_id for row_id in ids if row_id not in row_by_id]:
            raise DigitlabError(f"{origin}: has no label for the id {missing_ids[0]!r} of {split.origin}")
        return np.array([row_by_id[row_id] for row_id in ids])
    numbers = to_numbers(annotated_split.ids)
    are_row_numbers = numbers.min() in (0, 1) and np.ptp(numbers) == len(numbers) - 1
    if are_row_numbers and (np.diff(numbers) != 1).any():
        raise DigitlabError(f"{origin}: its ids are out of order, and {split.origin} has none; sort it, or remove them")
    return slice(None)
