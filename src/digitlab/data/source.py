"""Preprocessed dataset splits: model inputs of one shape, with image hashes that are independent of that shape."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from digitlab.data.hashing import compute_digest
from digitlab.data.image_loader import is_emnist_file
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.preprocessor_fitting import fit_preprocessor, get_upright_sizes, has_color
from digitlab.data.raw_data import RawData
from digitlab.data.readers.files import RawSplit
from digitlab.data.shape import Shape


@dataclass(frozen=True)
class Split:
    origin: str
    images: np.ndarray
    hashes: np.ndarray  # of the images at the hash shape, which may differ from that of `images`
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    names: np.ndarray | None = None  # row names for reports: the image path, or the id
    groups: np.ndarray | None = None  # the values of `ReadOptions.group_column`
    has_row_order: bool = True

    @classmethod
    def from_raw(cls, split: RawSplit, images: np.ndarray, hashes: np.ndarray) -> "Split":
        names = split.ids if split.paths is None else split.paths
        return cls(split.origin, images, hashes, split.labels, split.ids, names, split.groups, split.has_row_order)

    @property
    def shape(self) -> Shape:
        return Shape.from_images(self.images)

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.hashes, None if self.labels is None else self.labels.tolist())


@dataclass(frozen=True)
class Source:
    raw: RawData
    preprocessor: Preprocessor
    hash_preprocessor: Preprocessor

    @classmethod
    def from_raw_data(cls, raw: RawData) -> "Source":
        """Returns a source whose input shape is the hash shape."""
        preprocessor = fit_preprocessor(raw.loader, raw.read_options)
        return cls(raw, preprocessor, preprocessor)

    @cached_property
    def splits(self) -> dict[str, Split]:
        return {name: self.load_split(name) for name in sorted(self.raw.splits)}

    @property
    def shape(self) -> Shape:
        return self.preprocessor.shape

    def with_shape(self, shape: Shape) -> "Source":
        return self if shape == self.shape else replace(self, preprocessor=self.preprocessor.with_shape(shape))

    def load_split(self, name: str) -> Split:
        split, loader = self.raw.splits[name], self.raw.loader
        images, hashes = loader.load(name, self.preprocessor), loader.load_hashes(name, self.hash_preprocessor)
        return Split.from_raw(split, images, hashes)

    def describe_transforms(self) -> list[str]:
        """Returns one line for each transform between the stored images and the model inputs."""
        raw, lines = self.raw, []
        for name, split in raw.splits.items():
            sizes = get_upright_sizes(raw.loader, name, self.preprocessor)
            lines += _describe_resizing(split.origin, sizes, self.shape)
        for name, split in raw.splits.items() if self.shape.channels == 1 else ():
            if self.has_color(name):
                lines.append(f"{split.origin} was converted to grayscale")
        if raw.read_options.transpose is None and any(map(is_emnist_file, raw.splits.values())):
            lines.append(
                "EMNIST files store images in column-major order, so they were transposed; "
                "--transpose false disables this"
            )
        return lines

    def has_color(self, name: str) -> bool:
        """Whether any stored image of the split has visible color."""
        loader, rgb_preprocessor = self.raw.loader, self.preprocessor.with_shape(self.shape._replace(channels=3))
        return loader.has_channels(name, rgb_preprocessor) and has_color(loader.load(name, rgb_preprocessor), 0)


def _describe_resizing(origin: str, sizes: np.ndarray, shape: Shape) -> list[str]:
    resized_sizes = sizes[(sizes != shape.image_size).any(1)]
    if not len(resized_sizes):
        return []
    count_text = "images" if len(resized_sizes) == len(sizes) else f"{len(resized_sizes):,} of {len(sizes):,} images"
    size_text = f"of {Shape(1, *resized_sizes[0])}" if len(np.unique(resized_sizes, axis=0)) == 1 else "of mixed sizes"
    return [
        f"{origin}: {count_text} {size_text} were resized to {Shape(1, *shape.image_size)}; set --size to change this"
    ]
