"""Annotation files: finds the column of a table that names image files, and resolves each row's image."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from digitlab.data.column_names import get_column_role
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.file_classification import LabelFile
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.image_folder import ImageEntry
from digitlab.data.readers.image_index import ImageIndex
from digitlab.data.readers.label_files import RowsByLine, read_lines
from digitlab.errors import DigitlabError

_SAMPLE_ROW_COUNT = 200
_MAX_EXAMPLE_COUNT = 5  # a file that mentions more image files lists them


@dataclass(frozen=True)
class AnnotationTable:
    files: list[LabelFile]  # several if each directory has its own
    header: list[str]  # the column numbers from 1, if the file has no header
    filename_column: int
    rows: list[list[str]]
    images: list[ImageEntry]  # one for each row
    locations: list[str]  # each row's file and line
    error: str | None  # about the first row without an image; raised only if the table is used

    @property
    def origin(self) -> str:
        return self.files[0].path.name + (f" and {len(self.files) - 1} more" if self.files[1:] else "")

    @property
    def split(self) -> str:
        return patterns.infer_split_name(self.files[0].name)

    def concatenate(self, other: "AnnotationTable") -> "AnnotationTable":
        lists = {name: getattr(self, name) + getattr(other, name) for name in ("files", "rows", "images", "locations")}
        return replace(self, **lists, error=self.error or other.error)


def read_annotation_table(label_file: LabelFile, index: ImageIndex, options: ReadOptions) -> AnnotationTable | None:
    """Returns None if no column of `label_file` names image files."""
    root = str(label_file.root or label_file.path.parent)
    lines = read_lines(label_file, lambda line: not re.match(r"[^/]* .*/", line) and bool(index.find(line, None)))
    filename_column = _find_filename_column(lines, index, root)
    if filename_column is None:
        if len(lines) == 1 and {"id", "label"} <= set(map(get_column_role, *lines.values())):
            raise DigitlabError(f"{label_file.path.name}: has a header but no rows")
        if patterns.JSON.search(label_file.path.name):
            names = set(re.findall(r"[\w-]+\.\w+", _read_start(label_file)))
            if sum(has_image_suffix(name) and bool(index.find(name, None)) for name in names) > _MAX_EXAMPLE_COUNT:
                raise DigitlabError(
                    f"{label_file.path.name}: names the images, but has no record for each; save its file names and "
                    "labels as a CSV table, or move it out of the data directory"
                )
        return None
    header, lines = _separate_header(lines, filename_column, index, root)
    header = header or [str(number + 1) for number in range(len(next(iter(lines.values()))))]
    if label_file.path.stem == "train_test_split" and header == ["1", "2"]:  # a flag for the training images
        header = ["id", "split"]
        lines = {number: [row[0], {"0": "test", "1": "train"}.get(row[1], row[1])] for number, row in lines.items()}
    split_column = next((column for column, name in enumerate(header) if get_column_role(name) == "split"), None)
    default_split = patterns.infer_split_name(label_file.name)
    images: list[ImageEntry] = []
    rows, locations, error = [], [], None
    for line_number, row in lines.items():
        cell, location = row[filename_column], f"{label_file.path.name}, line {line_number}"
        split = default_split if split_column is None else patterns.infer_split_name(row[split_column])
        matches = _find_images(cell, index, root, split)
        if not matches and options.skip_unreadable and has_image_suffix(cell):  # listed later, as unreadable
            matches = [ImageEntry(str(Path(root, cell)), Path(cell).parts[:-1], images[-1].split if images else None)]
        if len(matches) == 1:
            rows.append(row)
            images.append(matches[0])
            locations.append(location)
        elif error is None and row != header:
            error = f"{location}: " + (
                f"{cell!r} matches both {matches[0].relative_path} and {matches[1].relative_path}; specify its path"
                if matches
                else f"image file {cell!r} was not found in the data directory or its subdirectories"
            )
    return AnnotationTable([label_file], header, filename_column, rows, images, locations, error)


def _find_images(cell: str, index: ImageIndex, root: str, split: str) -> list[ImageEntry]:
    """Among images of the same name, prefers those below the table's directory, and then the training split's."""
    if image := index.find_path(root, cell):
        return [image]
    matches = index.find(cell, split if split in index.splits else None)
    if len(matches) > 1:
        matches = [image for image in matches if image.path.startswith(root + os.sep)] or matches
    if len(matches) > 1 and split not in patterns.SPLITS:
        matches = [image for image in matches if image.split == "train"] or matches
    return matches


def _find_filename_column(lines: RowsByLine, index: ImageIndex, root: str) -> int | None:
    """Labels and row numbers match numbered files by chance, so they rank below even a column of missing files."""
    rows = list(lines.values())[:_SAMPLE_ROW_COUNT]
    ranks = {}
    for column, cells in enumerate(zip(*rows, strict=True)):
        has_extensions = sum(has_image_suffix(cell) and not cell.startswith("http") for cell in cells) > len(cells) / 2
        exact_matches = {cell for cell in cells if index.find_path(root, cell)}
        matches = exact_matches or {cell for cell in set(cells) if index.find(cell, None)}
        is_matching = len(matches) >= len(set(cells) if has_extensions else cells) / 2
        if has_extensions or is_matching:
            is_textual_match = is_matching and not all(re.fullmatch(r"[\d.,]+", cell) for cell in matches)
            is_index = cells[0] in ("", "index")
            is_id = get_column_role(cells[0]) == "id"
            ranks[column] = is_textual_match, has_extensions, len(exact_matches), not is_index, len(matches), is_id
    return max(ranks, key=ranks.__getitem__, default=None)


def _separate_header(
    lines: RowsByLine, filename_column: int, index: ImageIndex, root: str
) -> tuple[list[str] | None, RowsByLine]:
    """Returns the header and the data rows, which start at the first file name, even that of a missing file."""
    header = None
    for line_number, row in lines.items():
        cell = row[filename_column]
        is_found = line_number > 0 and bool(index.find_path(root, cell) or index.find(cell, None))
        is_numeric_header = header is None and len(row) > 1 and row == list(map(str, range(len(row))))
        is_filename = is_found or ((has_image_suffix(cell) or cell.isdecimal()) and not is_numeric_header)
        follows_header = header is not None and all(header[1:]) and any(map(get_column_role, filter(None, header)))
        if is_filename or follows_header:
            return header, {key: cells for key, cells in lines.items() if key >= line_number}
        header = row
    return None, lines


def find_listed_images(label_file: LabelFile) -> tuple[LabelFile, list[Path]]:
    """Returns `label_file` with the root of its paths, and those paths. Returns none unless most of them exist."""
    columns = list(zip(*read_lines(label_file).values(), strict=True))
    best_cells: tuple[str, ...] = ()
    best_rank, best_root = (0, False), label_file.path.parent
    for root in list_search_roots(label_file.path):
        for cells in columns:
            sample = [cell for cell in cells[:_SAMPLE_ROW_COUNT] if has_image_suffix(cell)]
            found = [cell for cell in sample if os.path.isfile(root / cell)]  # noqa: PTH113 - ignores invalid paths
            rank = len(found), any(map(os.path.isabs, found))
            if len(found) >= len(sample) / 2 and rank > best_rank:
                best_rank, best_root, best_cells = rank, root, cells
    paths = dict.fromkeys(Path(os.path.normpath(best_root / cell)) for cell in best_cells if has_image_suffix(cell))
    return replace(label_file, root=best_root), list(paths)


def list_search_roots(path: Path) -> list[Path]:
    """The directories that the paths in the table `path` may be relative to, most likely first."""
    directory = path.absolute().parent
    return [directory, Path.cwd(), *directory.parents]


def could_have_labels(label_file: LabelFile) -> bool:
    """Whether an unreadable or empty file may be the annotation file, and so must not be passed over."""
    text = _read_start(label_file)
    is_table = label_file.path.suffix.lower() not in (".txt", ".json")
    is_placeholder = not text.strip() or text.startswith("version https://git-lfs")
    has_label_header = "label" in map(get_column_role, re.findall(r"\w+", text.partition("\n")[0], re.ASCII))
    return (
        patterns.is_annotation_name(label_file.path.name)
        or (is_table and (is_placeholder or has_label_header))
        or sum(map(has_image_suffix, re.findall(r"\.\w+", text))) > _MAX_EXAMPLE_COUNT
    )


def _read_start(label_file: LabelFile) -> str:
    """Keeps the ASCII characters of any encoding."""
    with label_file.path.open("rb") as file:
        return file.read(1 << 16).replace(b"\0", b"").decode("latin-1")
