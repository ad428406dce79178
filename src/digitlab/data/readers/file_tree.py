"""Lists the files of a directory tree, and extracts zip and tar archives."""

import os
import tarfile
import tempfile
from pathlib import Path

from digitlab.data.readers.filename_patterns import get_natural_sort_key
from digitlab.data.readers.files import open_archive, open_data_file, validate_byte_count
from digitlab.errors import DigitlabError

DirectoryKey = tuple[str, ...]  # path components relative to the root
FileTree = dict[DirectoryKey, list[str]]  # the full paths of the files in each directory
_IGNORED_PREFIXES = ".", "__macosx", "~$", "thumbs.db", "desktop.ini", "mlruns", "mlflow.db"
_MAX_FILE_COUNT = 5_000_000


def list_file_tree(root: Path, max_depth: float = float("inf")) -> FileTree:
    """Lists files in natural sort order, down to `max_depth`. Does not follow symbolic link cycles."""
    tree: FileTree = {}
    stack: list[tuple[str, DirectoryKey, set[str]]] = [(str(root), (), set())]
    file_count = 0
    while stack:
        path, directory, ancestors = stack.pop()
        if (real_path := os.path.realpath(path)) in ancestors:
            continue
        with os.scandir(path) as iterator:
            entries = [entry for entry in iterator if not entry.name.lower().startswith(_IGNORED_PREFIXES)]
        entries.sort(key=lambda entry: get_natural_sort_key(entry.name))
        tree[directory] = [entry.path for entry in entries if not entry.is_dir()]
        if (file_count := file_count + len(entries)) > _MAX_FILE_COUNT:
            raise DigitlabError(f"{root}: contains more than the limit of {_MAX_FILE_COUNT:,} files")
        if len(directory) < max_depth:
            subdirectories = [entry for entry in reversed(entries) if entry.is_dir() and os.access(entry.path, os.R_OK)]
            stack += [(entry.path, (*directory, entry.name), ancestors | {real_path}) for entry in subdirectories]
            tree[directory] += [entry.path for entry in entries if entry.is_dir() and entry not in subdirectories]
    return tree


def extract_archive(archive: Path, temporary_directory: Path) -> FileTree:
    output_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
    if archive.suffix.lower() == ".zip":
        with open_archive(archive) as zip_file:
            zip_file.extractall(output_directory)
        return list_file_tree(output_directory)
    byte_count = 0
    with open_data_file(archive) as file, tarfile.open(fileobj=file, mode="r|*") as tar_file:
        for member in tar_file:
            validate_byte_count(archive.name, byte_count := byte_count + member.size)
            tar_file.extract(member, output_directory, set_attrs=False, filter="data")
    return list_file_tree(output_directory)
