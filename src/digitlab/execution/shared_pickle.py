"""Pickles an object for local worker processes, which memory-map its arrays and so share one copy of them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from digitlab.data.image_file_format import find_mapped_range

_ALIGNMENT = 64


def dump_shared(value: object, path: Path) -> None:
    """An array that is in the image store is not copied. It must outlive the readers, so that it is not evicted."""
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    ranges = []
    with (array_path := path.with_suffix(".arrays")).open("wb") as file:
        for buffer in buffers:
            location = find_mapped_range(memoryview(buffer).obj)
            if location is None:
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
                location = array_path, file.tell()
                file.write(buffer.raw())
            ranges.append((*location, buffer.raw().nbytes))
    path.write_bytes(pickle.dumps((content, ranges)))


def load_shared(path: Path) -> Any:
    content, ranges = pickle.loads(path.read_bytes())
    # Copy-on-write needs swap space for the whole file, which a file of the image store may exceed.
    files = {
        file: np.memmap(file, mode="c" if file == path.with_suffix(".arrays") else "r")
        for file in {file for file, _, _ in ranges}
    }
    return pickle.loads(content, buffers=[files[file][offset : offset + size] for file, offset, size in ranges])
