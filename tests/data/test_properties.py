"""Property-based tests of the IDX and CSV readers."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sample_data import encode_idx, write_rows

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.arrays import read_idx
from digitlab.data.readers.text_tables import read_table
from digitlab.errors import DigitlabError

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=80)
idx_arrays = arrays(st.sampled_from(["u1", "i1", "i2", "i4", "f4", "f8"]), array_shapes(max_dims=4, max_side=4))


def read_idx_bytes(content):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "file")).write_bytes(content)
        return read_idx(path)


@deterministic_settings
@given(idx_arrays, st.booleans())
def test_any_idx_array_round_trips(array, is_gzipped):
    content = encode_idx(array)
    np.testing.assert_array_equal(read_idx_bytes(gzip.compress(content) if is_gzipped else content), array)


@deterministic_settings
@given(idx_arrays, st.booleans(), st.data())
def test_idx_file_truncated_at_any_offset_is_rejected(array, is_gzipped, data):
    content = gzip.compress(encode_idx(array), mtime=0) if is_gzipped else encode_idx(array)
    with pytest.raises(DigitlabError):
        read_idx_bytes(content[: data.draw(st.integers(0, len(content) - 1))])


@deterministic_settings
@given(st.sampled_from([b"", b"\0\0\x08\x01", b"\0\0\x0d\x03", b"\x1f\x8b"]), st.binary(max_size=40))
def test_arbitrary_bytes_round_trip_or_are_rejected(prefix, payload):
    try:
        array = read_idx_bytes(prefix + payload)
    except DigitlabError:
        return
    assert encode_idx(array) == prefix + payload


@deterministic_settings
@given(
    side_length=st.integers(4, 9),
    seed=st.integers(0, 1000),
    header=st.sampled_from([None, "pixel{}", "{}"]),
    label=st.sampled_from([None, "first", "last"]),
    label_name=st.sampled_from(["label", "Label", "class", "target", "y"]),
    id_name=st.sampled_from([None, "id", "ImageId", ""]),
    delimiter=st.sampled_from([",", ";", "\t", " "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    prefix=st.sampled_from(["", "\ufeff", "My digits\n", "\n\n"]),
)
def test_any_csv_layout_round_trips_pixels_labels_and_ids(
    side_length, seed, header, label, label_name, id_name, delimiter, newline, prefix
):
    rng = np.random.default_rng(seed)
    images = np.pad(rng.integers(0, 256, (20, side_length - 2, side_length - 2)), ((0, 0), (1, 1), (1, 1)))
    labels, has_ids = rng.permutation(20) % 5, header and id_name is not None and (id_name or delimiter != " ")
    columns = [((header or "").format(index), column) for index, column in enumerate(images.reshape(20, -1).T)]
    if label:
        columns.insert(0 if label == "first" else len(columns), (label_name, labels))
    if has_ids:
        columns.insert(0, (id_name, [f"0{row}" for row in range(20)]))
    names, values = zip(*columns, strict=True)
    rows = [*([names] if header else []), *zip(*values, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        table = read_table(write_rows(Path(directory, "t.csv"), rows, delimiter, newline, prefix), ReadOptions())
    assert np.array_equal(table.pixels, images)
    assert (None if table.labels is None else table.labels.astype(int).tolist()) == (labels.tolist() if label else None)
    assert (None if table.ids is None else table.ids[3]) == ("03" if has_ids else None)
