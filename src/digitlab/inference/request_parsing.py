"""Parses a request to a model into image files or pixel arrays, and preprocesses them. Bundled into logged models."""

import base64
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from digitlab.data.column_names import find_pixel_columns
from digitlab.data.image_ops import open_image, unflatten_rows, validate_image_size
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError

MAX_REQUEST_PIXELS = 64_000_000  # per image
_REQUEST_FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "GIF"]
_MIN_BASE64_LENGTH = 64  # a shorter string is an id or a label
_MIN_ARRAY_SIDE_LENGTH = 4


def preprocess_request(request: Any, preprocessors: Sequence[Preprocessor]) -> dict[Shape, np.ndarray]:
    request = _unwrap_request(request)
    is_table = isinstance(request, pd.DataFrame)
    if is_table:
        request = _extract_table_images(request)
    if _is_file_input(request):
        request = [request]
    if isinstance(request, list | tuple) and request and _is_file_input(request[0]):
        return {preprocessor.shape: _transform_files(request, preprocessor) for preprocessor in preprocessors}
    batches = _parse_arrays(request, preprocessors[0], is_flat=is_table and isinstance(request, np.ndarray))
    return {
        preprocessor.shape: np.concatenate([preprocessor.transform_arrays(batch) for batch in batches])
        for preprocessor in preprocessors
    }


def _transform_files(files: Sequence[Any], preprocessor: Preprocessor) -> np.ndarray:
    def map_files(function: Callable[[Image.Image], np.ndarray], indices: Sequence[int]) -> Iterator[np.ndarray]:
        for index in indices:
            try:
                yield function(_open_file(files[index], [*_REQUEST_FORMATS, *preprocessor.file_formats]))
            except DigitlabError as error:
                raise DigitlabError(f"image {index + 1} {error}") from None

    return preprocessor.transform_decoded(list(map_files(preprocessor.decode_file, range(len(files)))), map_files)


def _open_file(file: Any, formats: list[str]) -> Image.Image:
    if not isinstance(file, Image.Image):
        image = open_image(_get_file_bytes(file), formats)
        validate_image_size(image, MAX_REQUEST_PIXELS)
        return image
    validate_image_size(file, MAX_REQUEST_PIXELS)
    # A JPEG that is not loaded yet is decoded from its bytes, at the same reduced scale as a training file.
    if file.format in ("JPEG", "MPO") and file.tell() == 0 and (stream := getattr(file, "fp", None)):
        stream.seek(0)
        return open_image(stream.read())
    return file.copy()


def _parse_arrays(request: Any, preprocessor: Preprocessor, is_flat: bool) -> list[np.ndarray]:
    """Batches of shape (rows, height, width[, 3]): one, unless the images differ in size."""
    try:
        pixels = np.asarray(request)
        pixels = pixels if pixels.dtype.kind in "biuf" else np.array(pixels.tolist(), np.float32)
    except (TypeError, ValueError) as error:
        is_ragged = isinstance(request, list | tuple | np.ndarray) and all(map(_is_nested, request))
        if is_ragged and not is_flat:
            return [batch for image in request for batch in _parse_arrays(image, preprocessor, is_flat)]
        raise DigitlabError(f"pixels must be numbers, in rows of equal length: {error}") from None
    return [_to_image_batch(pixels, preprocessor, is_flat)]


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) > 0 and isinstance(value[0], list | np.ndarray)


def _to_image_batch(pixels: np.ndarray, primary: Preprocessor, is_flat: bool) -> np.ndarray:
    """Accepts a batch or one image: flat, or with channels first, last or absent."""
    sizes = primary.get_array_sizes()
    if primary.has_mixed_sizes and not is_flat:
        lengths = [length for length in pixels.shape if length >= _MIN_ARRAY_SIDE_LENGTH]
        sizes += [(lengths[-2], lengths[-1])] if len(lengths) > 1 else []
    for shape in (Shape(channels, *size) for size in sizes for channels in (primary.shape.channels, 1, 3)):
        for axes in (pixels.shape[1:], *([] if is_flat else [pixels.shape])):
            if axes in (shape.axes, (*shape.image_size, shape.channels)):
                return pixels.reshape(-1, *shape.axes)
            if axes == shape:
                return unflatten_rows(pixels, shape, is_planar=True)
            if axes == (math.prod(shape),):
                return unflatten_rows(pixels, shape, primary.is_planar)
    raise DigitlabError(
        f"the model expects rows of {math.prod(primary.shape)} pixels, {primary.shape} arrays or image files, "
        f"not shape {pixels.shape}"
    )


def _unwrap_request(value: Any) -> Any:
    """MLflow passes JSON as mappings, lists of mappings, and string arrays."""
    if isinstance(value, Mapping):
        value = {name: _unwrap_request(values) for name, values in value.items()}
        if len(value) == 1:
            return next(iter(value.values()))
        return pd.DataFrame({name: pd.Series(list(np.atleast_1d(values))) for name, values in value.items()})
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return pd.DataFrame(value)
    if isinstance(value, pd.Series | np.ndarray) and value.ndim < 2 and value.dtype.kind in "OUS":
        return value.tolist()
    return value


def _is_file_input(value: Any) -> bool:
    is_text = isinstance(value, str) and not re.fullmatch(r"\s*[-+.\deE]{1,30}\s*", value)
    return is_text or isinstance(value, bytes | bytearray | memoryview | Image.Image)


def _get_file_bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        value = bytes(value)
        if not value[:200].isascii():
            return value
        value = value.decode("latin-1")  # base64 passed as bytes
    if isinstance(value, str):
        text = "".join(re.sub(r"^data:[\w/+.;=-]*,", "", value).split())
        try:
            if len(text) >= _MIN_BASE64_LENGTH:
                return base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
        except ValueError:  # includes binascii.Error
            pass
    raise DigitlabError("is not a PNG or JPEG as bytes or base64; file paths and URLs are not accepted")


def _extract_table_images(table: pd.DataFrame) -> Any:
    """The single column that holds images; or else the pixel columns, ordered by their names."""
    if table.shape[1] < 16 and len(table):
        cells = table.iloc[0].tolist()
        image_columns = [index for index, cell in enumerate(cells) if _is_file_input(cell) or np.ndim(cell)]
        if len(image_columns) > 1:
            image_columns = [
                index
                for index in image_columns
                if not isinstance(cells[index], str) or len(cells[index]) >= _MIN_BASE64_LENGTH
            ]
        if len(image_columns) == 1 and (
            table.shape[1] < 4 or not isinstance(cells[image_columns[0]], str) or len(cells[image_columns[0]]) > 32
        ):
            return table.iloc[:, image_columns[0]].tolist()
    if table.columns.equals(pd.RangeIndex(table.shape[1])):
        return table.to_numpy()
    names = tuple(str(name) for name in table.columns.tolist())
    if sum(bool(re.fullmatch(r"-?\d+(\.\d+)+", name)) for name in names[:16]) > 1:
        raise DigitlabError("the CSV's first row has pixel values but was parsed as the header; add a header row")
    pixel_columns = find_pixel_columns(names)
    return table.to_numpy() if pixel_columns == list(range(len(names))) else table.iloc[:, pixel_columns].to_numpy()
