"""Converts the Arrow record batches of a pixel table (CSV, Parquet or DataFrame) to images."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from digitlab.data.readers.arrays import build_raw_split
from digitlab.data.readers.columns import ColumnLayout, is_label_first, to_numbers
from digitlab.data.readers.files import RawSplit, validate_pixel_count
from digitlab.errors import DigitlabError


def read_arrow_batches(
    origin: str, batches: Iterable[pa.RecordBatch], layout: ColumnLayout, row_offset: int
) -> RawSplit:
    blocks: list[np.ndarray] = []
    text_chunks: dict[int, list[np.ndarray]] = {index: [] for index in layout.text_indices}
    row_count = 0
    for batch in batches:
        block, row_mask = _extract_pixels(origin, batch, layout, row_offset + row_count)
        row_count += len(batch)
        validate_pixel_count(origin, row_count * len(layout.pixels))
        blocks.append(block)
        for index, chunks in text_chunks.items():
            chunks.append(to_text_array(batch.column(index))[row_mask])
    if not sum(map(len, blocks)):
        raise DigitlabError(f"{origin}: has a header but no rows")
    pixels = np.concatenate(blocks)
    text_columns = {index: np.concatenate(chunks) for index, chunks in text_chunks.items()}
    label_index = layout.label
    if layout.is_label_position_unknown:
        first_index, last_index = layout.pixels[0], layout.pixels[-1]
        if is_label_first(origin, text_columns[first_index], pixels, text_columns[last_index]):
            label_index = first_index
            pixels = np.column_stack([pixels, _downcast(to_numbers(text_columns[last_index]))])
        else:
            label_index = last_index
            pixels = np.column_stack([_downcast(to_numbers(text_columns[first_index])), pixels])
    return replace(layout, label=label_index).attach_metadata(
        build_raw_split(origin, pixels, layout.read_options), text_columns
    )


def to_text_array(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(column.cast(pa.string()).fill_null("").to_numpy(False).astype(str))


def _extract_pixels(
    origin: str, batch: pa.RecordBatch, layout: ColumnLayout, row_offset: int
) -> tuple[np.ndarray, np.ndarray | slice]:
    """Returns the pixels of `batch` and the mask of the rows that they come from. Drops blank rows."""
    numeric_columns = batch.select(layout.numeric_indices)
    if all(column.type == pa.uint8() and not column.null_count for column in numeric_columns.columns):
        return numeric_columns.to_tensor().to_numpy(), slice(None)
    numeric_columns = numeric_columns.cast(
        pa.schema([(name, pa.float32()) for name in numeric_columns.schema.names]), safe=False
    )
    block = numeric_columns.to_tensor(null_to_nan=True).to_numpy()
    is_missing = np.isnan(block)
    is_blank = is_missing.all(1)
    for index in layout.text_indices:
        is_blank &= to_text_array(batch.column(index)) == ""
    if len(empty_cells := np.argwhere(is_missing & ~is_blank[:, None])):
        row, column = row_offset + empty_cells[0][0] + 1, layout.numeric_indices[empty_cells[0][1]] + 1
        raise DigitlabError(f"{origin}: row {row}, column {column}: the pixel is empty")
    return _downcast(block[~is_blank]), ~is_blank


def _downcast(values: np.ndarray) -> np.ndarray:
    """Casts `values` to uint8 if that is lossless, else to float32."""
    with np.errstate(invalid="ignore"):
        as_uint8 = values.astype(np.uint8)
    return as_uint8 if np.array_equal(as_uint8, values) else values.astype(np.float32, copy=False)
