"""Finds the image files that a table's cell names."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.image_folder import ImageEntry

_NUMBER = re.compile(r"0*(\d+)([.,]0+)?")
_PATH_SEPARATOR = re.compile(r"[\\/]+")


class ImageIndex:
    """Looks up images by path, or by file name ignoring case and the file extension."""

    def __init__(self, images: list[ImageEntry]) -> None:
        self.images = images

    @cached_property
    def splits(self) -> set[str | None]:
        return {image.split for image in self.images}

    def find_path(self, root: str, cell: str) -> ImageEntry | None:
        """Returns the image whose path relative to `root` is exactly `cell`."""
        return self._images_by_path.get(os.path.normpath(os.path.join(root, cell)))  # noqa: PTH118 - Path is too slow

    def add_aliases(self, root: Path, ids: list[str], images: list[ImageEntry]) -> None:
        """Lets `find_path` find each of `images` by its id, if `ids` are unique."""
        if len(set(ids)) == len(ids):
            self._images_by_path.update({str(root / row_id): image for row_id, image in zip(ids, images, strict=True)})

    def find(self, cell: str, split: str | None) -> list[ImageEntry]:
        """Returns the images that match `cell`. If `split` is set, searches only that split's directory."""
        if matches := self._find_name(cell, split):
            return matches
        # Labeling tools export URLs. Label Studio also prefixes an upload's name, and replaces its spaces.
        path = unquote(cell).rpartition("?d=")[2].partition("?")[0]
        original_path = re.sub(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)", "", path)
        matches = self._find_name(path, split) if path != cell else []
        if matches or original_path == path or not has_image_suffix(path):
            return matches
        uploads = self._images_by_upload_name.get(original_path.rpartition("/")[2], [])
        return [image for image in uploads if split in (None, image.split)] or self._find_name(original_path, split)

    def _find_name(self, cell: str, split: str | None) -> list[ImageEntry]:
        *directories, name = _PATH_SEPARATOR.split(cell)
        directory = _normalize_name(directories[-1]) if directories else ""
        images_by_name = self._images_by_directory.get(directory) or self._images_by_directory[""]
        matches = [image for image in images_by_name.get(_normalize_name(name), ()) if split in (None, image.split)]
        if len(matches) > 1:
            suffix = "/" + "/".join((*directories[-2:], name))
            return [image for image in matches if _path_ends_with(image, suffix)] or matches
        return matches

    @cached_property
    def _images_by_path(self) -> dict[str, ImageEntry]:
        return {os.path.normpath(image.path): image for image in self.images}

    @cached_property
    def _images_by_directory(self) -> dict[str, dict[str, list[ImageEntry]]]:
        """Maps the parent directory's name, or "" for any, and then the file name to the images."""
        index: dict[str, dict[str, list[ImageEntry]]] = defaultdict(lambda: defaultdict(list))
        directories = {image.directory for image in self.images}
        keys = {directory: {"", *map(_normalize_name, directory[-1:])} for directory in directories}
        for image in self.images:
            name = _normalize_name(image.name)
            for key in keys[image.directory]:
                index[key][name].append(image)
        return index

    @cached_property
    def _images_by_upload_name(self) -> dict[str, list[ImageEntry]]:
        index = defaultdict(list)
        for image in self.images:
            index[re.sub(r"[^-\w.]", "", image.name.replace(" ", "_"))].append(image)
        return index


def _path_ends_with(image: ImageEntry, suffix: str) -> bool:
    """Matches `suffix` with or without the file extension."""
    path = f"/{image.relative_path}"
    return path.endswith(suffix) or path.rpartition(".")[0].endswith(suffix)


def _normalize_name(name: str) -> str:
    """Returns a lookup key. Spreadsheets drop the leading zeros of a number, and may append a decimal point."""
    stem = name.rpartition(".")[0] if has_image_suffix(name) else name
    number = _NUMBER.fullmatch(stem)
    return number[1] if number else unicodedata.normalize("NFC", stem).casefold()
