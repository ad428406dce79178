"""A logged model's input example. It is synthetic, so that a shared model reveals no training image."""

import base64
import io

import numpy as np
from PIL import Image

from digitlab.data.preprocessor import BYTE_RANGE, Preprocessor

_MAX_ARRAY_SIZE = 4096  # MLflow stores an array twice, as JSON of about 20 bytes per value


def build_input_example(preprocessor: Preprocessor) -> np.ndarray | list[str]:
    """A batch of one image of a ring: an array in the training pixel range or, for a large input, a base64 PNG."""
    height, width = preprocessor.get_array_sizes()[-1]
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    is_ring = abs(np.hypot(1.4 * x, y) - 0.6) < 0.15
    channel_count = preprocessor.shape.channels
    if is_ring.size * channel_count > _MAX_ARRAY_SIZE and preprocessor.file_range == BYTE_RANGE:
        Image.fromarray(is_ring * np.uint8(255)).save(stream := io.BytesIO(), "PNG")
        return [base64.b64encode(stream.getvalue()).decode()]
    black, white = (int(value) if value == int(value) else value for value in preprocessor.pixel_range)
    pixels = np.where(is_ring, white, black)
    return (pixels if channel_count == 1 else np.dstack([pixels] * channel_count))[None]
