"""Hashes a dataset with a stored model's input size, color mode and read options, so that their rows can be matched."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from digitlab.data.dataset import Dataset
from digitlab.data.hashing import hash_images
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.tracking.models import Manifest

_PROBE_ROW_COUNT = 100  # misses a 10% overlap with probability 1/37,000


@dataclass(frozen=True)
class Alignment:
    """A dataset, preprocessed like one model's training data."""

    dataset: Dataset
    preprocessor: Preprocessor  # at the model's hash shape
    may_overlap: bool  # False if no sampled row matched, so that hashing all rows can be skipped

    @cached_property
    def hashes(self) -> np.ndarray:
        """In the dataset's row order."""
        return self.dataset.load_hashes(self.preprocessor)

    def load_images(self, shape: Shape) -> np.ndarray:
        return self.dataset.load_images(self.preprocessor.with_shape(shape))


def align_dataset(dataset: Dataset, manifest: Manifest, training_hashes: np.ndarray) -> Alignment:
    """Chooses between the dataset's and the model's pixel range and orientation by matching a sample of hashes."""
    source, model_preprocessor = dataset.source, manifest.preprocessor
    current_preprocessor = source.preprocessor.with_shape(manifest.hash_shape)
    candidates = [current_preprocessor]
    if not manifest.is_legacy and model_preprocessor.is_from_files == current_preprocessor.is_from_files:
        read_fields = "pixel_range", "file_range", "deep_range", "transposes_arrays", "transposes_files"
        candidates.append(
            replace(current_preprocessor, **{name: getattr(model_preprocessor, name) for name in read_fields})
        )
    if set(candidates) == {source.hash_preprocessor}:
        return Alignment(dataset, current_preprocessor, may_overlap=True)

    rows = dataset.file_rows[~dataset.is_shipped_val][:_PROBE_ROW_COUNT]  # hash order is effectively random
    match_counts = dict.fromkeys(candidates, 0)
    for candidate in match_counts:
        with contextlib.suppress(DigitlabError):  # the data is outside the model's pixel range
            sample = source.raw.loader.load_sample(str(source.raw.training_split), rows, candidate)
            match_counts[candidate] = int(np.isin(hash_images(sample), training_hashes).sum())
    best_preprocessor = max(match_counts, key=match_counts.__getitem__)
    return Alignment(
        dataset,
        best_preprocessor,
        may_overlap=match_counts[best_preprocessor] > 0 or best_preprocessor == source.hash_preprocessor,
    )
