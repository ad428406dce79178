"""ImageFolder layout: infers the split and the class of each image file from its path."""

import os
import re
from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from digitlab.data.readers.file_tree import DirectoryKey, FileTree
from digitlab.data.readers.filename_patterns import infer_split_name, mentions_split, tokenize_name
from digitlab.data.readers.files import RawSplit, strip_leading_zeros, to_object_array, validate_unique_splits
from digitlab.errors import DigitlabError

_TEST_DIRECTORY = re.compile(r"(?i)test(ing)?[-_ ]?(set|data|images?|imgs?)?\d?")
_IMAGES_DIRECTORY = re.compile(r"(?i)(jpe?g|png|raw|rgb|train|test|val)?[-_ ]?(images?|imgs?)|leftImg8bit")
_MASKS_DIRECTORY = re.compile(
    r"(?i)(.*[-_ ])?(masks?|annotations?|trimaps?|labels?|ground.?truth|gt(fine)?|segmentation(s|class|object)?)"
)
_NEGATED_CLASS = re.compile(r"(?i)(no|non|without|un)[-_ ]?(mask|labels?$)")  # as in face mask detection
_MASK_SUFFIX = re.compile(r"(?i)_(mask|segmentation|gt)(_\d+)?\.\w+$")


class ImageEntry(NamedTuple):
    path: str
    directory: DirectoryKey
    split: str | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition(os.sep)[2]  # Path is too slow for millions of files

    @property
    def relative_path(self) -> str:
        return "/".join((*self.directory, self.name))


class DirectoryClasses:
    """The class that each directory would have without annotation files, for comparison with them."""

    def __init__(self, images: list[ImageEntry]) -> None:
        self._image_counts = Counter(image.split for image in images)
        self.labels: dict[DirectoryKey, str] = {}
        self.is_flat = True  # each class has one directory in each split
        for split in self._image_counts:
            directories = {image.directory for image in images if image.split == split}
            depth = _find_class_depth(list(directories))
            labels = {directory: directory[depth] for directory in directories if len(directory) > depth}
            self.is_flat &= len(set(labels.values())) == len(labels)
            self.labels |= labels

    def compute_coverage(self, images: list[ImageEntry]) -> float:
        """The fraction of their splits that `images` make up."""
        image_count = sum(self._image_counts[split] for split in {image.split for image in images})
        return min(len(set(images)) / max(image_count, 1), 1)


def remove_masks(tree: FileTree) -> FileTree:
    """Removes segmentation masks: a directory of them next to the images' directory, or files named after an image."""
    children = defaultdict(set)
    for directory in tree:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)

    def is_masks(parent: DirectoryKey, name: str) -> bool:
        siblings = children[parent] - {name}
        if any(map(_IMAGES_DIRECTORY.fullmatch, siblings)):
            return True
        if any(_NEGATED_CLASS.search(child) for child in children[parent]):
            return False
        stems, *sibling_stems = (
            [Path(file).stem for file in tree.get((*parent, child), ())] for child in (name, *siblings)
        )
        if name.lower().endswith("mask"):  # also a common class name, so its files must be named after the images
            return bool(stems) and sibling_stems == [stems]
        return list(map(len, sibling_stems)) == [len(stems)] or "train" in map(infer_split_name, siblings)

    masks = {
        (*parent, name)
        for parent, names in children.items()
        for name in filter(_MASKS_DIRECTORY.fullmatch, names)
        if is_masks(parent, name)
    }
    remaining_tree = {}
    for directory, files in tree.items():
        if not any(directory[:depth] in masks for depth in range(1, len(directory) + 1)):
            suffixed = {file for file in files if _MASK_SUFFIX.search(file[-24:])}
            stems = {file.rpartition(".")[0] for file in files} if suffixed else set()
            remaining_tree[directory] = [
                file for file in files if file not in suffixed or _MASK_SUFFIX.sub("", file) not in stems
            ]
    return remaining_tree


def assign_splits(tree: FileTree) -> list[ImageEntry]:
    """Assigns each image the split that its directories name, or None."""
    names = {directory: directory[depth] for directory, depth in _find_split_depths(list(tree), 0).items()}
    validate_unique_splits((infer_split_name(name), f"{name}/") for name in dict.fromkeys(names.values()))
    splits = {directory: infer_split_name(name) for directory, name in names.items()}
    return [ImageEntry(path, directory, splits.get(directory)) for directory, paths in tree.items() for path in paths]


def _find_split_depths(directories: list[DirectoryKey], depth: int) -> dict[DirectoryKey, int]:
    """Maps each directory within a split directory to the depth of that split directory."""
    descendants: dict[str, list[DirectoryKey]] = defaultdict(list)
    for directory in directories:
        if len(directory) > depth:
            descendants[directory[depth]].append(directory)
    split_names = [name for name in descendants if mentions_split(name)]
    # A single split name among many siblings is a class (`train` among vehicles), unless it has class subdirectories.
    has_classes = any(len(descendants[name]) > 1 and len(descendants) <= 4 for name in split_names)
    has_common_stem = len(set(map(_remove_split_words, split_names))) < len(split_names)  # seg_train and seg_test
    if has_classes or has_common_stem or len(split_names) == len(descendants):
        splits = list(descendants)
    else:
        splits = [name for name in split_names if _TEST_DIRECTORY.fullmatch(name)]
    depths = {directory: depth for name in splits for directory in descendants[name]}
    for name in descendants.keys() - splits:
        depths |= _find_split_depths(descendants[name], depth + 1)
    return depths


def _remove_split_words(name: str) -> str:
    return " ".join(word for word in tokenize_name(name) if not mentions_split(word))


def build_file_split(origin: str, images: list[ImageEntry]) -> RawSplit:
    """Uses the file names as ids, or the relative paths if the names are not unique."""
    paths = np.array([image.relative_path for image in images])
    names = [image.name for image in images]
    ids = np.array(names) if len(set(names)) == len(names) else paths
    return RawSplit(origin, to_object_array([image.path for image in images]), None, ids, paths, has_row_order=False)


def match_label_pattern(images: list[ImageEntry], pattern: str | None) -> list[str]:
    """Returns the first group of `pattern` in each file's stem, or "". Returns no labels if no stem matches."""
    if not pattern:
        return []
    matches = map(re.compile(pattern).search, (image.name.rpartition(".")[0] or image.name for image in images))
    labels = [match[1] or "" if match else "" for match in matches]
    return labels if any(labels) else []


def label_by_directories(images: list[ImageEntry], classes: set[str]) -> np.ndarray | None:
    """Labels one split's images by the first path component that varies, or else by one that is in `classes`."""
    directories = list(dict.fromkeys(image.directory for image in images))
    if len(directories) == 1:
        known_names = set(map(strip_leading_zeros, classes))
        label = next((name for name in reversed(directories[0]) if strip_leading_zeros(name) in known_names), None)
        return None if label is None else np.full(len(images), label)
    depth = _find_class_depth(directories)
    if unlabeled := next((image for image in images if len(image.directory) == depth), None):
        raise DigitlabError(
            f"{unlabeled.relative_path}: has no label, because it is not in a class directory; move it into one"
        )
    _validate_class_level([directory[depth:] for directory in directories])
    return np.array([image.directory[depth] for image in images])


def _find_class_depth(directories: list[DirectoryKey]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))))


def _validate_class_level(directories: list[DirectoryKey]) -> None:
    """Rejects ambiguous nesting: class/writer, writer/class and dataset/class have the same structure."""
    subpaths: dict[str, set[str]] = defaultdict(set)
    for parent, *components in directories:
        subpaths[parent].add("/".join(name for name in components if not mentions_split(name)))
    if container := next((name for name in subpaths if name.lower() in ("images", "imgs", "jpegimages")), None):
        raise DigitlabError(
            f"{container}/ and {min(subpaths.keys() - {container})}/ are not classes, because {container}/ names no "
            "class; set --data to the directory that has the classes, or list each image's label in a CSV file"
        )
    first, second, *_ = sorted(subpaths, key=lambda parent: -len(subpaths[parent]))
    if len(common := sorted(subpaths[first] & subpaths[second] - {""})) > 1:
        raise DigitlabError(
            f"{first}/ and {second}/ both contain {common[0]}/ and {common[1]}/, so they are separate datasets "
            "or the class level is ambiguous; set --data to one of them, or list each image's label in a CSV file"
        )
