"""Reads Parquet files and Arrow tables with one column per pixel, or one column of images."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrays import build_raw_split
from digitlab.data.readers.arrow_batches import read_arrow_batches, to_text_array
from digitlab.data.readers.columns import infer_column_roles, infer_pixel_table_layout
from digitlab.data.readers.files import RawSplit, open_data_file, to_object_array, validate_pixel_count
from digitlab.errors import DigitlabError

MIN_PIXEL_COLUMNS = 16  # a table with fewer columns contains labels or other metadata


def read_parquet(path: Path, read_options: ReadOptions) -> RawSplit:
    with _open_parquet(path) as file:
        validate_pixel_count(path.name, file.metadata.num_rows * file.metadata.num_columns)
        split = read_arrow(path.name, file.schema_arrow, file.iter_batches(8192), read_options)
        return _apply_class_label_names(split, file.schema_arrow)


def _apply_class_label_names(split: RawSplit, schema: pa.Schema) -> RawSplit:
    """Hugging Face stores a ClassLabel column as indices, and its names in the schema's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        names = {str(index): str(name) for index, name in enumerate(features[split.label_aliases[0]]["names"])}
    except (LookupError, TypeError, ValueError):
        return split
    assert split.labels is not None
    labels = np.array([names.get(label, label) for label in split.labels.tolist()])
    codes = {name: code for code, name in names.items()}
    return replace(split, labels=labels, class_codes=codes, label_source=f"{split.label_source}, named by its metadata")


def is_image_parquet(path: Path) -> bool:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
    numeric_count = sum(map(pa.types.is_primitive, schema.types))
    is_metadata = "file_name" in schema.names and not any(map(_is_encoded, schema.types))
    return numeric_count >= MIN_PIXEL_COLUMNS or (bool(_find_image_columns(schema)) and not is_metadata)


def read_parquet_rows(path: Path) -> list[list[str]]:
    """Reads a small table as text, including the header."""
    with _open_parquet(path) as file:
        table = file.read([field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)])
        return [table.column_names, *np.transpose([to_text_array(column) for column in table.columns]).tolist()]


def read_arrow(
    origin: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], read_options: ReadOptions
) -> RawSplit:
    image_indices = _find_image_columns(schema)
    if not image_indices:
        return read_arrow_batches(
            origin, batches, infer_pixel_table_layout(origin, schema.names, len(schema), read_options), 0
        )
    if len(image_indices) > 1:
        column_names = " and ".join(repr(schema.names[index]) for index in image_indices)
        raise DigitlabError(f"{origin}: columns {column_names} each contain images; keep one")
    layout = infer_column_roles(origin, image_indices, schema.names, len(schema), read_options)
    if any(_is_list(schema.types[index]) for index in layout.text_indices if index == layout.label):
        raise DigitlabError(f"{origin}: is multi-label, which is not supported: its label column contains lists")
    layout = replace(layout, unused=[index for index in layout.unused if not pa.types.is_nested(schema.types[index])])
    table = pa.Table.from_batches(batches, schema)
    if not len(table):
        raise DigitlabError(f"{origin}: has no rows")
    text_columns = {index: to_text_array(table.column(index)) for index in layout.text_indices}
    return layout.attach_metadata(
        _read_image_column(origin, table.column(image_indices[0]), read_options), text_columns
    )


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with open_data_file(path) as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DigitlabError(f"{path.name}: {str(error).splitlines()[0][:200]}") from None


def _find_image_columns(schema: pa.Schema) -> list[int]:
    if len(schema) >= 4 * MIN_PIXEL_COLUMNS:
        return []
    encoded_indices = [index for index, data_type in enumerate(schema.types) if _is_encoded(data_type)]
    return encoded_indices or [index for index, data_type in enumerate(schema.types) if _is_list(data_type)]


def _is_encoded(data_type: pa.DataType) -> bool:
    """Whether `data_type` is binary, or a struct with a `bytes` field, the image format of Hugging Face datasets."""
    is_struct = pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0
    return bool(is_struct or pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def _read_image_column(origin: str, column: pa.ChunkedArray, read_options: ReadOptions) -> RawSplit:
    if pa.types.is_struct(column.type):
        column = column.flatten()[column.type.get_field_index("bytes")]
    if column.null_count:
        raise DigitlabError(f"{origin}: row {column.is_null().to_pylist().index(True) + 1} has no image")
    if _is_encoded(column.type):
        return RawSplit(origin, to_object_array(column.to_pylist()))
    values, shape = column.combine_chunks(), [len(column)]
    while _is_list(values.type):
        distinct_lengths = values.value_lengths().unique().to_pylist()
        if len(distinct_lengths) > 1:
            raise DigitlabError(f"{origin}: pixel lists have different lengths")
        values, shape = values.flatten(), shape + distinct_lengths
    return build_raw_split(origin, values.to_numpy(False).reshape(shape), read_options)
