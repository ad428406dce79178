"""Dataset discovery: finds the images and labels in a directory, archive or file, and joins them into splits."""

import contextlib
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from digitlab.data.read_options import DIRECTORY_LABELS, ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.annotation_file import find_listed_images
from digitlab.data.readers.array_splits import build_array_splits
from digitlab.data.readers.class_arrays import read_class_arrays
from digitlab.data.readers.file_classification import DiscoveredFiles, LabelFile, classify_files
from digitlab.data.readers.file_tree import DirectoryKey, FileTree, extract_archive, list_file_tree
from digitlab.data.readers.files import DatasetContents, Splits, partition_by_split, validate_unique_splits
from digitlab.data.readers.image_decoding import has_image_suffix, is_image_file
from digitlab.data.readers.image_folder import ImageEntry, assign_splits, remove_masks
from digitlab.data.readers.image_splits import find_image_splits
from digitlab.data.readers.label_files import read_lines
from digitlab.data.readers.text_tables import read_table
from digitlab.errors import DigitlabError
from digitlab.temp_directories import create_temporary_directory

_MAX_SEARCH_DEPTH = 3  # directory depth of the search for tables and arrays
_MAX_WORKBOOK_TEXT_BYTES = 2**26
_MIN_IMAGE_FILE_COUNT = 20  # fewer image files next to a pixel table are treated as illustrations


@contextlib.contextmanager
def open_contents(path: Path, read_options: ReadOptions) -> Iterator[DatasetContents]:
    """Does not decode image files. Files extracted from an archive are deleted when the context exits."""
    with create_temporary_directory() as temporary_directory:
        if path.is_dir():
            yield _read_tree(path.name, list_file_tree(path), read_options, temporary_directory)
        elif patterns.ARCHIVE.search(path.name):
            yield _read_tree(path.name, extract_archive(path, temporary_directory), read_options, temporary_directory)
        else:
            yield _read_file(path, read_options)


def _read_file(path: Path, read_options: ReadOptions) -> DatasetContents:
    """Reads one file. Searches its directory for the matching labels, or for the images that it lists."""
    if not patterns.JSON.search(path.name):
        patterns.validate_supported_format(path)
    if is_image_file(str(path)):
        raise DigitlabError(f"{path.name}: is a single image, not a dataset; use 'digitlab predict' to classify it")
    # Removing "-of-" disables the shard count check, so that a single shard can be read by its path.
    discovered = classify_files({path: path.name.replace("-of-", "-")}, read_options, is_explicit=True)
    split = patterns.infer_split_name(path.name)
    files = list_file_tree(path.parent, 0)[()]
    siblings = {
        file: file.name for file in map(Path, files) if file != path and patterns.infer_split_name(file.name) == split
    }
    if discovered.images:
        label_siblings = {file: name for file, name in siblings.items() if patterns.mentions_labels(name)}
        discovered.label_files += classify_files(label_siblings, read_options).label_files
        return _build_contents(*build_array_splits(discovered, read_options))
    if discovered.label_files and discovered.label_files[0].read_array:
        images = classify_files(siblings, read_options).images
        if not images:
            raise DigitlabError(f"{path.name}: contains labels, but its directory has no matching file of images")
        return _build_contents(*build_array_splits(DiscoveredFiles(images, discovered.label_files), read_options))
    if patterns.NUMPY.search(path.name):
        raise DigitlabError(f"{path.name}: has no arrays named like x_train and y_train")
    if discovered.label_files:
        label_file, entries = _find_annotated_images(discovered.label_files[0], read_options)
        splits, _ = find_image_splits(path.name, entries, [label_file], None, read_options)
        if splits:
            return _build_contents(splits, set())
    patterns.validate_supported_format(path)
    return _build_contents(partition_by_split(read_table(path, read_options), split), set())


def _find_annotated_images(label_file: LabelFile, read_options: ReadOptions) -> tuple[LabelFile, list[ImageEntry]]:
    """Returns the files at the table's paths, wherever they are. If any is missing, adds those below its directory."""
    rooted_file, paths = find_listed_images(label_file)
    existing_paths = list(filter(os.path.isfile, paths))
    tree: FileTree = {}
    if not paths or len(existing_paths) < len(paths):
        tree = remove_masks(_filter_image_files(list_file_tree(label_file.path.parent, _MAX_SEARCH_DEPTH)))
    scanned_paths = {file for files in tree.values() for file in files}
    for path in existing_paths:
        if str(path) not in scanned_paths:
            tree.setdefault(Path(os.path.relpath(path, rooted_file.root)).parts[:-1], []).append(str(path))
    if read_options.is_extra and paths:
        return rooted_file, [ImageEntry(file, directory) for directory, files in tree.items() for file in files]
    return rooted_file, assign_splits(tree)


def _read_tree(
    dataset_name: str,
    tree: FileTree,
    read_options: ReadOptions,
    temporary_directory: Path,
    extract_archives: bool = True,
) -> DatasetContents:
    array_directories = _find_array_directories(tree, (), read_options)
    # Ignores image files next to tables or arrays: they are duplicates or figures.
    images = _filter_image_files({key: tree[key] for key in tree if not _is_within(key, array_directories)})
    has_image_files = sum(map(len, images.values())) >= _MIN_IMAGE_FILE_COUNT
    files = [file for paths in tree.values() for file in paths]
    has_archives = not has_image_files and any(map(patterns.ARCHIVE.search, files))
    has_only_npy_images = all(
        not discovered.label_files and all(file.path.suffix.lower() == ".npy" for file in discovered.images)
        for discovered in array_directories.values()
    )
    if has_only_npy_images and not has_image_files and not has_archives:
        splits, used_paths = read_class_arrays(tree, read_options)
        if splits:
            return _build_contents(splits, used_paths, files)
    if len(array_directories) + has_image_files > 1:
        dataset_names = ["/".join(root) for root in array_directories] + ["image files"] * has_image_files
        raise DigitlabError(
            f"{dataset_name}: contains several datasets ({', '.join(dataset_names)}); set --data to one of them"
        )
    if array_directories:
        (discovered,) = array_directories.values()
        subtree = {key: tree[key] for key in tree if _is_within(key, array_directories)}
        return _build_contents(*build_array_splits(discovered, read_options), files, _find_sample_submission(subtree))
    if extract_archives and has_archives:
        extracted_tree = _extract_nested_archives(tree, temporary_directory)
        return _read_tree(dataset_name, extracted_tree, read_options, temporary_directory, extract_archives=False)
    return _read_image_files(dataset_name, tree, images, read_options)


def _read_image_files(
    dataset_name: str, tree: FileTree, images: FileTree, read_options: ReadOptions
) -> DatasetContents:
    files = [file for paths in tree.values() for file in paths]
    other_files = [(directory, file) for directory in tree for file in tree[directory] if not has_image_suffix(file)]
    for _, file in other_files:
        if patterns.UNSUPPORTED_IMAGE.search(file) and not (file.lower().endswith(".svg") and images):
            patterns.validate_supported_format(Path(file))
    entries = assign_splits(remove_masks(images))
    sidecars = _find_sidecar_files([file for _, file in other_files], entries)
    tables = {
        Path(file): _prefix_split_name(directory, Path(file))
        for directory, file in other_files
        if file not in sidecars and (patterns.TABLE.search(file) or (images and patterns.JSON.search(file)))
    }
    # One at a time, because tables of one name in different directories are not duplicates.
    label_files = [file for path in tables for file in classify_files({path: tables[path]}, read_options).label_files]
    sample_submission = _find_sample_submission(tree)
    splits, used_paths = find_image_splits(dataset_name, entries, label_files, sample_submission, read_options)
    if not any(split.labels is not None or split.unused_columns for _, split in splits):
        if sidecars:
            raise DigitlabError(
                f"{dataset_name}: has an annotation file for each image, such as {Path(min(sidecars)).name}, as "
                "detection and segmentation data do; for classification, list each image's label in one CSV file"
            )
        unread_paths = [Path(file) for _, file in other_files if file not in used_paths]
        unread_label_files = [label_file for label_file in label_files if str(label_file.path) not in used_paths]
        _diagnose_unread_files(unread_label_files, unread_paths, images, read_options)
    if read_options.label_column != DIRECTORY_LABELS and not any(str(file.path) in used_paths for file in label_files):
        _validate_no_annotation_workbook([file for _, file in other_files], entries)
    if not splits:
        raise DigitlabError(f"{dataset_name}: contains no pixel tables, IDX files, NumPy arrays or image files")
    return _build_contents(splits, used_paths, files, sample_submission)


def _validate_no_annotation_workbook(files: list[str], images: list[ImageEntry]) -> None:
    """Workbooks are not read, but one that names the images may contradict their directories."""
    names = [image.name.encode(errors="replace") for image in images[:: len(images) // 20 + 1]]
    for path in (Path(file) for file in files if file.lower().endswith((".xlsx", ".xlsm"))):
        with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as workbook:
            with workbook.open("xl/sharedStrings.xml") as strings:
                text = strings.read(_MAX_WORKBOOK_TEXT_BYTES)
            if sum(name in text for name in names) > len(names) / 4:
                raise DigitlabError(
                    f"{path.name}: names the images, but is a workbook; save it as 'CSV UTF-8', "
                    f"or set --label-column to {DIRECTORY_LABELS!r} to use the directory names"
                )


def _find_sidecar_files(files: list[str], images: list[ImageEntry]) -> set[str]:
    """Returns the files that are named after an image, if most images have one."""
    if len(files) <= len(images) / 2:
        return set()
    stems = {image.name.rpartition(".")[0] for image in images}
    sidecars = {file for file in files if Path(file).stem in stems}
    return sidecars if len(sidecars) > len(images) / 2 else set()


def _diagnose_unread_files(
    label_files: list[LabelFile], unread_paths: list[Path], images: FileTree, read_options: ReadOptions
) -> None:
    """Raises the specific error for an unread file that was probably intended as the data or its labels."""
    for path in unread_paths[:100]:
        is_data_candidate = patterns.mentions_labels(path.name) or patterns.mentions_split(path.name)
        if not patterns.JSON.search(path.name) or (not images and (is_data_candidate or path.suffix != ".json")):
            patterns.validate_supported_format(path)
    for label_file in label_files:
        split = patterns.infer_split_name(label_file.name)
        if images and (patterns.mentions_labels(label_file.name) or split == "train" or "meta" in label_file.name):
            read_lines(label_file)  # raises the cause if it is unreadable
            example = Path(next(iter(images.values()))[0]).name
            raise DigitlabError(
                f"{label_file.path.name}: cannot join the labels, because no column has file names like {example}"
            )
        if not images and split in patterns.SPLITS and label_file.path.suffix.lower() != ".parquet":
            if patterns.mentions_labels(label_file.name):
                raise DigitlabError(f"{label_file.path.name}: contains labels, but its directory has no images")
            read_table(label_file.path, read_options)


def _filter_image_files(tree: FileTree) -> FileTree:
    image_tree = {directory: list(filter(is_image_file, files)) for directory, files in tree.items()}
    return {directory: files for directory, files in image_tree.items() if files}


def _is_within(directory: DirectoryKey, roots: Iterable[DirectoryKey]) -> bool:
    return any(directory[: len(root)] == root for root in roots)


def _extract_nested_archives(tree: FileTree, temporary_directory: Path) -> FileTree:
    extracted_tree = {
        directory: [file for file in files if not patterns.ARCHIVE.search(file)] for directory, files in tree.items()
    }
    for directory, files in tree.items():
        for archive in map(Path, filter(patterns.ARCHIVE.search, files)):
            root = (*directory, patterns.ARCHIVE.sub("", archive.name))
            extracted_tree |= {
                (*root, *subdirectory): paths
                for subdirectory, paths in extract_archive(archive, temporary_directory).items()
            }
    return extracted_tree


def _find_sample_submission(tree: FileTree) -> Path | None:
    csv_paths = (
        file for directory in sorted(tree, key=len) for file in tree[directory] if file.lower().endswith(".csv")
    )
    return next((Path(file) for file in csv_paths if patterns.SAMPLE_SUBMISSION.search(Path(file).name)), None)


def _prefix_split_name(directory: DirectoryKey, path: Path) -> str:
    """Returns the file name, prefixed with the split name of `directory` if it has none itself."""
    split = patterns.infer_directory_split(directory)
    return path.name if patterns.mentions_split(path.name) or not split else f"{split} {path.name}"


def _find_array_directories(
    tree: FileTree, root: DirectoryKey, read_options: ReadOptions
) -> dict[DirectoryKey, DiscoveredFiles]:
    """Returns the topmost directories that contain pixel data, directly or in per-split or per-file subdirectories."""
    subdirectories = [directory for directory in tree if directory[:-1] == root and directory]
    parents = {directory[:-1] for directory in tree if directory}
    formats = patterns.TABLE, patterns.IDX, patterns.NUMPY, patterns.CIFAR_BATCH
    data_subdirectories = [
        directory
        for directory in subdirectories
        if directory not in parents
        and (patterns.mentions_split(directory[-1]) or any(pattern.search(directory[-1]) for pattern in formats))
    ]
    for directories in ([root], [root, *data_subdirectories]) if data_subdirectories else ([root],):
        files = {
            Path(file): _prefix_split_name(directory[len(root) :], Path(file))
            for directory in directories
            for file in tree[directory]
            if not has_image_suffix(file) and any(pattern.search(file[-20:]) for pattern in formats)
        }
        if (discovered := classify_files(files, read_options)).images:
            return {root: discovered}
    return {
        nested_root: discovered
        for directory in subdirectories
        if len(directory) <= _MAX_SEARCH_DEPTH
        for nested_root, discovered in _find_array_directories(tree, directory, read_options).items()
    }


def _build_contents(
    splits: Splits, used_paths: set[str], files: Sequence[str] = (), sample_submission: Path | None = None
) -> DatasetContents:
    validate_unique_splits((name, split.origin) for name, split in splits)
    unread_paths = [file for file in files if file not in used_paths and file.removesuffix(".gz") not in used_paths]
    unread_paths = [file for file in unread_paths if file != str(sample_submission)]
    return DatasetContents(dict(splits), sample_submission, unread_paths, used_paths)
