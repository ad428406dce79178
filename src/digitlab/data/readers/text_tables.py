"""Reads pixel tables from CSV, TSV and whitespace-delimited text files."""

import contextlib
import csv
import io
import itertools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrow_batches import read_arrow_batches
from digitlab.data.readers.columns import ColumnLayout, infer_pixel_table_layout, is_header, to_numbers
from digitlab.data.readers.files import RawSplit, open_data_file, validate_byte_count
from digitlab.errors import DigitlabError

_PREVIEW_LINE_COUNT = 40
_MAX_LINE_LENGTH = 1 << 22
_BLOCK_BYTES = 1 << 23


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    decimal_point: str
    names: list[str] | None
    skipped_line_count: int
    cell_count: int  # per line, including the trailing empty cells that spreadsheets write
    column_count: int
    first_row: list[str]


def read_table(path: Path, read_options: ReadOptions) -> RawSplit:
    try:
        layout = infer_text_layout(path)
        column_layout = infer_pixel_table_layout(path.name, layout.names, layout.column_count, read_options)
        # Tries uint8 first: most tables fit it, and it parses twice as fast as float32 in a quarter of the memory.
        with contextlib.suppress(pa.ArrowInvalid):
            batches = _iterate_batches(path, layout, column_layout, pa.uint8())
            return read_arrow_batches(path.name, batches, column_layout, layout.skipped_line_count)
        batches = _iterate_batches(path, layout, column_layout, pa.float32())
        return read_arrow_batches(path.name, batches, column_layout, layout.skipped_line_count)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DigitlabError(f"{path.name}: {_format_arrow_error(str(error))}") from None


def infer_text_layout(path: Path) -> TextLayout:
    """Infers the delimiter, the header and any title lines from the first `_PREVIEW_LINE_COUNT` lines."""
    with open_data_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig")
        lines = list(itertools.islice(iter(lambda: text.readline(_MAX_LINE_LENGTH), ""), _PREVIEW_LINE_COUNT))
    longest_line = max(lines, key=len, default="")
    # The comma has the lowest priority, because it may be a decimal separator. Spaces may be padding.
    delimiter = next(
        (candidate for candidate in "\t;," if longest_line.count(candidate) > max(longest_line.count(" ") / 4, 0)), " "
    )
    try:
        rows = [line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter)) for line in lines]
    except csv.Error as error:
        raise DigitlabError(f"{path.name}: is not a table ({error})") from None
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled_counts):
        raise DigitlabError(f"{path.name}: the file is empty")
    start_index = next(
        index for index, row in enumerate(rows) if _is_table_start(row, filled_counts[index], max(filled_counts))
    )
    start_row = rows[start_index]
    column_count = max(index for index, cell in enumerate(start_row) if cell.strip()) + 1
    names = start_row[:column_count] if is_header(start_row[:column_count]) else None
    has_decimal_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[start_index:])
    cell_count = (
        len(rows[start_index + 1])
        if names and len(rows) > start_index + 1 and filled_counts[start_index + 1]
        else len(start_row)
    )
    if not column_count <= cell_count <= len(start_row) + 1:
        cell_count = len(start_row)
    skipped_line_count = start_index + bool(names)
    first_row = next((row for row in rows[skipped_line_count:] if "".join(row).strip()), [])
    return TextLayout(
        delimiter, "," if has_decimal_commas else ".", names, skipped_line_count, cell_count, column_count, first_row
    )


def _is_table_start(row: list[str], filled_count: int, max_filled_count: int) -> bool:
    """A title row is short and non-numeric. A short numeric row is data, and fails later as a ragged row."""
    return filled_count > max_filled_count / 2 or (
        filled_count > 2 and not np.isnan(to_numbers([cell for cell in row if cell])).any()
    )


def _iterate_batches(
    path: Path, layout: TextLayout, column_layout: ColumnLayout, pixel_type: pa.DataType
) -> Iterator[pa.RecordBatch]:
    types = {str(index): pa.string() for index in range(layout.cell_count)}
    types |= {str(index): pixel_type for index in column_layout.numeric_indices}
    with open_data_file(path) as file, _collapse_spaces(file, path) if layout.delimiter == " " else file as source:
        # `skip_rows` counts blank lines, as `infer_text_layout` does.
        reader = pyarrow.csv.open_csv(
            source,
            pyarrow.csv.ReadOptions(
                column_names=list(types),
                skip_rows=layout.skipped_line_count,
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, invalid_row_handler=_skip_if_blank),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], decimal_point=layout.decimal_point),
        )
        for batch in reader:
            if any(set(column.unique().to_pylist()) - {""} for column in batch.columns[layout.column_count :]):
                raise DigitlabError(f"{path.name}: has values beyond its {layout.column_count} columns")
            yield batch


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip(' \t,;"\x1a') else "skip"


@contextlib.contextmanager
def _collapse_spaces(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Yields a copy of `file` with runs of spaces collapsed, because Arrow treats each space as a delimiter."""
    with tempfile.TemporaryFile() as temporary_file:
        for line in io.TextIOWrapper(file, "utf-8-sig"):
            temporary_file.write(" ".join(line.split()).encode() + b"\n")
            validate_byte_count(path.name, temporary_file.tell())
        temporary_file.seek(0)
        yield temporary_file


def _format_arrow_error(message: str) -> str:
    if match := re.search(r"column #(\d+): Row #(\d+): .*invalid value '(.{0,40})", message):
        return f"row {match[2]}, column {int(match[1]) + 1}: '{match[3]} is not a number"
    if match := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", message):
        return f"row {match[1]} has {match[3]} cells, expected {match[2]}; the file is ragged or truncated"
    if "invalid UTF8" in message:
        return "is not UTF-8 text; save it as 'CSV UTF-8'"
    return "has a header but no rows" if "Empty CSV" in message else message.splitlines()[0][:200]
