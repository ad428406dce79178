"""Reads files, datasets and objects through a model's own Preprocessor, for `predict`, `evaluate` and `submit`."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from digitlab.config.fields import InMemory
from digitlab.console import print_line
from digitlab.data.data_summary import describe_unread_files
from digitlab.data.hashing import hash_images
from digitlab.data.image_loader import ImageLoader
from digitlab.data.image_view import Images, select_images
from digitlab.data.labels import respell_labels, validate_label_column
from digitlab.data.preprocessor import BYTE_RANGE, Preprocessor
from digitlab.data.preprocessor_fitting import find_most_common_size, find_standard_range
from digitlab.data.raw_data import open_location
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.file_tree import list_file_tree
from digitlab.data.readers.files import RawSplit, to_object_array
from digitlab.data.readers.image_decoding import is_image_file
from digitlab.data.row_references import get_row_suffixes
from digitlab.data.shape import Shape
from digitlab.data.source import Split
from digitlab.data.unreadable_images import mark_readable_images, report_unreadable_images
from digitlab.errors import DigitlabError
from digitlab.inference.predictor import ModelInputs
from digitlab.inference.request_parsing import preprocess_request
from digitlab.tracking.loading import LoadedModel


@dataclass(frozen=True)
class PredictionBatch:
    """The images that were passed to `predict`."""

    names: list[str]
    paths: list[str | None]  # of each image that is a file of its own
    inputs: ModelInputs
    hashed_images: Images  # at the model's hash shape

    @cached_property
    def hashes(self) -> np.ndarray:
        return hash_images(self.hashed_images)


@dataclass(frozen=True)
class ModelReader:
    """`overrides` holds only the read options that the user set; all others come from the model."""

    model: LoadedModel
    loader: ImageLoader
    overrides: ReadOptions
    is_dataset: bool = True

    def load_inputs(self, name: str) -> ModelInputs:
        preprocessors = [
            self._resolve_preprocessor(preprocessor, name) for preprocessor in self.model.predictor.preprocessors
        ]
        return {preprocessor.shape: self.loader.load(name, preprocessor) for preprocessor in preprocessors}

    def load_hashes(self, name: str) -> np.ndarray:
        """Comparable with the model's stored hashes."""
        return self.loader.load_hashes(name, self._resolve_hash_preprocessor(name))

    def load_hashed_images(self, name: str) -> np.ndarray:
        return self.loader.load(name, self._resolve_hash_preprocessor(name))

    def load_split(self, name: str) -> Split:
        """The labels are spelled as the model's classes are."""
        split = self.loader.splits[name]
        if split.labels is not None:
            split = replace(split, labels=respell_labels(split.labels, self.model.classes, split.class_codes))
        return Split.from_raw(split, self.load_inputs(name)[self.model.shape], self.load_hashes(name))

    def _resolve_hash_preprocessor(self, name: str) -> Preprocessor:
        primary = self._resolve_preprocessor(self.model.predictor.preprocessors[0], name)
        return primary.with_shape(self.model.manifest.hash_shape)

    def _resolve_preprocessor(self, preprocessor: Preprocessor, name: str) -> Preprocessor:
        split, primary = self.loader.splits[name], self.model.manifest.preprocessor
        preprocessor = _apply_overrides(preprocessor, self.overrides)
        is_training_size = _apply_overrides(primary, self.overrides).accepts_array_size(
            find_most_common_size(self.loader.get_stored_sizes(name))
        )
        if split.is_files:
            # Formats 1 and 2 never checked that cropping is harmless, and did not crop a dataset's splits.
            is_unchecked = self.model.manifest.is_legacy and self.is_dataset and is_training_size
            return replace(preprocessor, crop=None) if is_unchecked else preprocessor
        if not (is_training_size or self.overrides.image_size):
            raise DigitlabError(
                f"{split.origin}: has {Shape.from_images(split.pixels)} images, but the model takes {primary.shape}; "
                "--size resizes them"
            )
        return preprocessor if preprocessor.is_range_fixed else _apply_file_range(preprocessor, split.pixels)


def list_input_files(path: Path) -> list[Path]:
    if not path.exists():
        raise DigitlabError(f"{path}: no such file or directory")
    if not path.is_dir():
        return [path]
    is_image = {file: is_image_file(file) for files in list_file_tree(path).values() for file in files}
    if not any(is_image.values()):
        raise DigitlabError(f"{path}: contains no image files; to read a table, pass its file path")
    for note in describe_unread_files(file for file in is_image if not is_image[file]):
        print_line(note)
    return [Path(file) for file in is_image if is_image[file]]


def read_input_files(files: list[Path], model: LoadedModel, overrides: ReadOptions) -> PredictionBatch:
    read_options = fill_row_layout(overrides, model)
    names: list[str] = []
    splits: list[RawSplit] = []
    image_files: set[str] = set()
    with contextlib.ExitStack() as stack:
        for is_image_group, paths in itertools.groupby(map(str, files), is_image_file):
            if is_image_group:
                image_paths = list(paths)
                splits.append(build_image_file_split(image_paths))
                image_files.update(image_paths)
                names += image_paths
                continue
            for path in paths:
                file_splits = stack.enter_context(open_location(Path(path), read_options)).splits
                for name, split in file_splits.items():
                    names += [f"{path}:{suffix}" for suffix in get_row_suffixes(file_splits, name)]
                    splits.append(split)
        validate_label_column(read_options.label_column, splits)
        named_splits = {str(index): split for index, split in enumerate(splits)}
        if read_options.skip_unreadable:
            masks, notes = mark_readable_images(named_splits)
            named_splits = {name: split.select_rows(masks[name]) for name, split in named_splits.items()}
            names = list(itertools.compress(names, np.concatenate(list(masks.values()))))
            for note in notes:
                print_line(note)
        stack.enter_context(report_unreadable_images(named_splits))
        loader = ImageLoader(named_splits, read_options.transpose is None)
        reader = ModelReader(model, loader, overrides, is_dataset=False)
        batches = list(map(reader.load_inputs, loader.splits))
        hashed_images = select_images(list(map(reader.load_hashed_images, loader.splits)))
    inputs = {shape: np.concatenate([batch[shape] for batch in batches]) for shape in batches[0]}
    return PredictionBatch(names, [name if name in image_files else None for name in names], inputs, hashed_images)


def build_image_file_split(paths: list[str]) -> RawSplit:
    return RawSplit("image files", to_object_array(paths), paths=np.array(paths))


def read_input_object(inputs: InMemory, model: LoadedModel, overrides: ReadOptions) -> PredictionBatch:
    value = inputs.value.detach().cpu().float() if hasattr(inputs.value, "detach") else inputs.value
    preprocessors = [_apply_overrides(preprocessor, overrides) for preprocessor in model.predictor.preprocessors]
    shapes, hash_shape = [preprocessor.shape for preprocessor in preprocessors], model.manifest.hash_shape
    hash_preprocessors = [] if hash_shape in shapes else [preprocessors[0].with_shape(hash_shape)]
    images = preprocess_request(value, preprocessors + hash_preprocessors)
    names = [str(index) for index in range(len(images[model.shape]))]
    return PredictionBatch(names, [None] * len(names), {shape: images[shape] for shape in shapes}, images[hash_shape])


def fill_row_layout(read_options: ReadOptions, model: LoadedModel) -> ReadOptions:
    """Defaults `image_size` and `is_planar` to the model's, because a flat row specifies neither."""
    preprocessor = model.manifest.preprocessor
    image_size = preprocessor.get_array_sizes()[-1 if preprocessor.is_from_files else 0]
    is_planar = None if preprocessor.is_from_files else preprocessor.is_planar
    return replace(read_options, image_size=read_options.image_size or image_size, is_planar=is_planar)


def _apply_overrides(preprocessor: Preprocessor, overrides: ReadOptions) -> Preprocessor:
    if overrides.transpose is not None:
        preprocessor = replace(
            preprocessor, transposes_arrays=overrides.transpose, transposes_files=overrides.transpose
        )
    if overrides.pixel_range:
        preprocessor = preprocessor.with_pixel_range((overrides.pixel_range[0], overrides.pixel_range[1]))
    return preprocessor


def _apply_file_range(preprocessor: Preprocessor, pixels: np.ndarray) -> Preprocessor:
    """Infers a -1..1 or 0..16 pixel range from the whole file, because a single image is ambiguous."""
    if preprocessor.pixel_range not in (BYTE_RANGE, (0, 1)):
        return preprocessor
    file_range = find_standard_range(float(pixels.min()), float(pixels.max()))
    has_dark_training_images = preprocessor.pixel_range == BYTE_RANGE and preprocessor.min_peak <= 16 / 255
    if file_range and (file_range == (-1, 1) or (file_range == (0, 16) and not has_dark_training_images)):
        return preprocessor.with_pixel_range(file_range)
    return preprocessor
