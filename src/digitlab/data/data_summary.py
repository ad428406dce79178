"""Summarizes how a dataset was read: each split's size, classes and source of labels, and the unused files."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digitlab.data.readers.filename_patterns import get_natural_sort_key
from digitlab.data.readers.files import RawSplit

_MAX_LISTED_NAMES = 5
_MAX_NAME_LENGTH = 30


class SplitSummary(NamedTuple):
    split: str
    images: int
    classes: int
    first_classes: str
    labels_from: str

    def __str__(self) -> str:
        labels = f"{self.classes:,} classes ({self.first_classes}), labels from {self.labels_from}"
        return f"{self.split}: {self.images:,} images, {labels if self.classes else 'no labels'}"


def summarize_splits(splits: Mapping[str, RawSplit]) -> list[SplitSummary]:
    summaries = []
    for name, split in splits.items():
        classes = [] if split.labels is None else sorted(np.unique(split.labels).tolist(), key=get_natural_sort_key)
        names = [label[:_MAX_NAME_LENGTH] for label in classes[:_MAX_LISTED_NAMES]]
        first_classes = ", ".join(names + ["..."] * (len(classes) > len(names)))
        source = (split.label_source or split.origin) if classes else ""
        summaries.append(SplitSummary(name, len(split.pixels), len(classes), first_classes, source))
    return summaries


def describe_unread_files(files: Iterable[str]) -> list[str]:
    """Names a few files. Among many, names one for each directory and type, the rarest types first."""
    paths = list(map(Path, files))
    if len(paths) <= _MAX_LISTED_NAMES:
        return [f"Not read: {', '.join(path.name for path in paths)}"] if paths else []
    counts = Counter(path.suffix.lower() for path in paths)
    summary = ", ".join(f"{count:,} {suffix or 'without extension'}" for suffix, count in counts.most_common(6))
    examples = {(path.suffix.lower(), path.parent): path for path in paths}
    ranked = sorted(examples.values(), key=lambda path: counts[path.suffix.lower()])
    names = [f"{path.parent.name}/{path.name}" for path in ranked[:_MAX_LISTED_NAMES]]
    return [f"Not read: {len(paths):,} files ({summary}), such as {', '.join(names)}"]
