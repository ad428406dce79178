"""Applies a Preprocessor to whole splits. Decoded files, and all large results, are kept in the image store."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from PIL import Image

from digitlab.data import image_view
from digitlab.data.chunked_decoding import iterate_resized_images, iterate_stored_images
from digitlab.data.file_fingerprint import FileFingerprint
from digitlab.data.hashing import hash_images
from digitlab.data.image_file_format import DecodedImage, DecodedImages
from digitlab.data.image_store import ImageStore
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.readers.files import RawSplit
from digitlab.data.readers.image_decoding import Size, map_image_files
from digitlab.errors import DigitlabError

_EMNIST_FILE = re.compile(r"(?i)emnist-.*(\.csv|ubyte)")
_TRANSFORM_BATCH_VALUES = 2**24

type Decoded = np.ndarray | list[np.ndarray]  # a list only if the images differ in channels or depth


def is_emnist_file(split: RawSplit) -> bool:
    """EMNIST's own tables and IDX files store images column by column."""
    return not split.is_files and bool(_EMNIST_FILE.match(split.origin))


class ImageLoader:
    def __init__(self, splits: dict[str, RawSplit], transposes_emnist: bool, store: ImageStore | None = None) -> None:
        self.splits = splits
        self._transposes_emnist = transposes_emnist
        self._store = store or ImageStore()
        self._fingerprints: dict[str, FileFingerprint] = {}
        self._decoded: dict[tuple[str, Size, bool], Decoded] = {}
        self._images: dict[tuple[str, Preprocessor], np.ndarray] = {}
        self._hashes: dict[tuple[str, Preprocessor], np.ndarray] = {}

    def load(self, name: str, preprocessor: Preprocessor) -> np.ndarray:
        """The split's model inputs, in file order. A large array is memory-mapped and read-only."""
        if (name, preprocessor) not in self._images:
            self._images[name, preprocessor] = self._transform(name, preprocessor)
        return self._images[name, preprocessor]

    def load_hashes(self, name: str, preprocessor: Preprocessor) -> np.ndarray:
        if (name, preprocessor) not in self._hashes:
            self._hashes[name, preprocessor] = hash_images(self.load(name, preprocessor))
        return self._hashes[name, preprocessor]

    def load_sample(self, name: str, indices: np.ndarray, preprocessor: Preprocessor) -> np.ndarray:
        """Reads only the rows at `indices`."""
        if (name, preprocessor) in self._images:
            return self._images[name, preprocessor][indices]
        splits = {name: self.splits[name].select_rows(indices)}
        return ImageLoader(splits, self._transposes_emnist, self._store).load(name, preprocessor)

    def is_transposed(self, name: str, preprocessor: Preprocessor) -> bool:
        split = self.splits[name]
        if split.is_files:
            return preprocessor.transposes_files
        return preprocessor.transposes_arrays or (self._transposes_emnist and is_emnist_file(split))

    def has_channels(self, name: str, preprocessor: Preprocessor) -> bool:
        """Whether any image is stored as RGB."""
        return any(batch.ndim == 4 for batch in self.get_unscaled_batches(name, preprocessor))

    def get_unscaled_batches(self, name: str, preprocessor: Preprocessor) -> list[np.ndarray]:
        split = self.splits[name]
        pixels = self._get_decoded(name, preprocessor) if split.is_files else split.pixels
        return [pixels] if isinstance(pixels, np.ndarray) else [image[None] for image in pixels]

    def get_stored_sizes(self, name: str) -> np.ndarray:
        """Heights and widths: of each image, or one row for a split whose images all have one size."""
        images = self.get_stored_images(name)
        if isinstance(images, np.ndarray):
            return np.array([images.shape[1:3]])
        return np.array([image.shape[:2] if isinstance(image, np.ndarray) else image for image in images])

    def get_stored_images(self, name: str) -> np.ndarray | list[np.ndarray | Size]:
        """Before any transform. A large image file is not decoded yet, and is represented by its size."""
        return self._stored_images[name] if self.splits[name].is_files else self.splits[name].pixels

    def _get_decoded(self, name: str, preprocessor: Preprocessor) -> Decoded:
        """A split of image files after `Preprocessor.decode_file`, which depends on no fitted pixel range."""
        key = name, preprocessor.shape.image_size, preprocessor.transposes_files
        if key not in self._decoded:
            self._decoded[key] = self._decode(name, preprocessor)
        return self._decoded[key]

    @cached_property
    def _stored_images(self) -> dict[str, DecodedImages]:
        """Decodes all splits that the store lacks in one pass, so that worker processes start once."""
        splits = {name: split for name, split in self.splits.items() if split.is_files}
        stored = {name: images for name in splits if (images := self._find_in_store(name, "stored")) is not None}
        if missing := {name: split for name, split in splits.items() if name not in stored}:
            names = [name for split in missing.values() for name in _get_image_names(split).tolist()]
            results = iterate_stored_images(np.concatenate([split.pixels for split in missing.values()]), names)
            for name, split in missing.items():
                stored[name] = self._add_to_store(name, itertools.islice(results, len(split.pixels)), "stored")
        return stored

    def _transform(self, name: str, preprocessor: Preprocessor) -> np.ndarray:
        split = self.splits[name]
        pixels: Decoded = self._get_decoded(name, preprocessor) if split.is_files else split.pixels
        image_values = math.prod(preprocessor.shape)
        is_mapped = split.is_files and len(pixels) and not pixels[0].flags.writeable
        if len(pixels) * image_values <= image_view.MAX_IN_MEMORY_BYTES and not is_mapped:
            return self._transform_rows(name, preprocessor, pixels, 0)

        batch_size = max(1, _TRANSFORM_BATCH_VALUES // max(image_values, pixels[0].size))
        batches = {start: pixels[start : start + batch_size] for start in range(0, len(pixels), batch_size)}

        def iterate_results() -> Iterator[np.ndarray]:
            return (self._transform_rows(name, preprocessor, batch, start) for start, batch in batches.items())

        is_packed = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.flags.c_contiguous
        if is_packed and all(map(np.array_equal, iterate_results(), batches.values())):
            return pixels
        settings = "transformed", preprocessor.to_manifest(), preprocessor.known_hashes
        if (images := self._find_in_store(name, *settings)) is not None:
            return images
        return self._add_to_store(name, itertools.chain.from_iterable(iterate_results()), *settings)

    def _transform_rows(self, name: str, preprocessor: Preprocessor, pixels: Decoded, start: int) -> np.ndarray:
        """`pixels` holds consecutive rows of the split, from the index `start`."""
        split = self.splits[name]

        def map_files(function: Callable[[Image.Image], np.ndarray], indices: list[int]) -> Iterable[np.ndarray]:
            rows = np.add(indices, start)
            return map_image_files(function, split.pixels[rows], _get_image_names(split)[rows].tolist(), "Cropping")

        try:
            if split.is_files:
                return preprocessor.transform_decoded(pixels, map_files)
            is_transposed = self.is_transposed(name, preprocessor)
            return replace(preprocessor, transposes_arrays=is_transposed).transform_arrays(pixels)
        except DigitlabError as error:
            message = re.sub(r"(?<=^image )\d+(?=:)", lambda number: str(int(number[0]) + start), str(error))
            raise DigitlabError(f"{split.origin}: {message}") from None

    def _decode(self, name: str, preprocessor: Preprocessor) -> Decoded:
        split, stored_images = self.splits[name], self._stored_images[name]
        image_size = preprocessor.shape.image_size
        if (
            isinstance(stored_images, np.ndarray)
            and stored_images.shape[1:3] == image_size
            and not preprocessor.transposes_files
        ):
            return stored_images
        settings = "resized", image_size, preprocessor.transposes_files
        if (decoded := self._find_in_store(name, *settings)) is not None:
            return decoded
        large_indices = [index for index, image in enumerate(stored_images) if not isinstance(image, np.ndarray)]
        names = _get_image_names(split)[large_indices].tolist()
        resized = iterate_resized_images(split.pixels[large_indices], names, preprocessor)
        images = (
            preprocessor.resize_decoded(image) if isinstance(image, np.ndarray) else next(resized)
            for image in stored_images
        )
        return self._add_to_store(name, images, *settings)

    def _find_in_store(self, name: str, *settings: object) -> DecodedImages | None:
        fingerprint = self._get_fingerprint(name)
        return self._store.find(fingerprint.get_key(*settings), len(self.splits[name].pixels))

    def _add_to_store(self, name: str, images: Iterable[DecodedImage], *settings: object) -> DecodedImages:
        fingerprint, image_count = self._get_fingerprint(name), len(self.splits[name].pixels)
        return self._store.add(images, image_count, lambda: fingerprint.get_verified_key(*settings))

    def _get_fingerprint(self, name: str) -> FileFingerprint:
        if name not in self._fingerprints:
            self._fingerprints[name] = FileFingerprint(self.splits[name].pixels)
        return self._fingerprints[name]


def _get_image_names(split: RawSplit) -> np.ndarray:
    if split.paths is not None:
        return split.paths
    return np.array([f"{split.origin}, image {index + 1}" for index in range(len(split.pixels))])
