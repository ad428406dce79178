"""Reads datasets with one npy file for each class, such as Quick, Draw!."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.arrays import build_raw_split, read_numpy
from digitlab.data.readers.file_tree import FileTree
from digitlab.data.readers.files import Splits, concatenate_shards, validate_pixel_count
from digitlab.errors import DigitlabError

_SHARD_NAME = re.compile(r"(?i).*(batch|part|shard|chunk|fold|data|images?|imgs?|samples?|train|test|\bx)[-_ ]?\d+")


def read_class_arrays(tree: FileTree, read_options: ReadOptions) -> tuple[Splits, set[str]]:
    """Returns no splits unless the names of a directory's npy files differ by something other than a role."""
    splits: Splits = []
    used_paths: set[str] = set()
    for directory, files in tree.items():
        paths = [Path(file) for file in files if file.lower().endswith(".npy")]
        classes = _remove_common_affixes([path.stem for path in paths])
        role_count = sum(map(_has_role, classes, paths))
        if len(paths) - role_count < max(2, role_count + 1):
            continue
        arrays = []
        for path in paths:
            arrays.append(read_numpy(path.name, path))
            validate_pixel_count(path.name, sum(array.size for array in arrays))
        if all(array.ndim > 1 and array.shape[0] == array.shape[1] for array in arrays):
            raise DigitlabError(f"{paths[0].name}: has one image, of shape {arrays[0].shape}; save each as a PNG file")
        shards = [
            replace(
                build_raw_split(path.name, array, read_options),
                labels=np.full(len(array), label),
                label_source="the arrays' file names",
            )
            for path, array, label in zip(paths, arrays, classes, strict=True)
        ]
        splits.append((patterns.infer_directory_split(directory) or "train", concatenate_shards(shards)))
        used_paths.update(map(str, paths))
    return splits, used_paths


def _has_role(name: str, path: Path) -> bool:
    return patterns.mentions_split(name) or patterns.mentions_labels(name) or bool(_SHARD_NAME.fullmatch(path.stem))


def _remove_common_affixes(stems: list[str]) -> list[str]:
    """Removes the whole words that all `stems` start or end with."""
    prefix = re.sub(r"[^-_. ]*$", "", os.path.commonprefix(stems))  # noqa: RUF071 - names, not paths
    suffix = re.sub(r"[^-_. ]*$", "", os.path.commonprefix([stem[::-1] for stem in stems]))  # noqa: RUF071
    return [stem[len(prefix) : len(stem) - len(suffix)] or stem for stem in stems]
