"""Decides what an annotation table contributes: labels, splits or nothing. Raises an error if that is unclear."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from digitlab.data.read_options import DIRECTORY_LABELS, ReadOptions
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.annotation_file import AnnotationTable
from digitlab.data.readers.arrays import is_one_hot
from digitlab.data.readers.columns import ColumnLayout, get_column_roles, select_columns, to_numbers
from digitlab.data.readers.files import RawSplit
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.image_folder import DirectoryClasses, ImageEntry, build_file_split, match_label_pattern
from digitlab.errors import DigitlabError

_METADATA_WORDS = re.compile(
    r"width|height|size|channels?|format|mode|[xy](min|max|\d)?|[wh]|left|top|right|bottom|roi|b?box(es)?|area|fold"
    r"|kfold|time|date|at|url|license|annotator|source|camera|caption|confidence|familiar"
)
_MIN_ROWS_FOR_UNIQUENESS = 10  # in fewer rows, labels can be distinct by chance


@dataclass(frozen=True)
class Annotations:
    table: AnnotationTable
    split: RawSplit  # without labels if the table has none
    images: list[ImageEntry]
    rank: tuple[bool, ...]  # of two tables that list the same images, the higher one is used
    is_ambiguous: bool  # several columns could be the label


def interpret_table(
    table: AnnotationTable, directories: DirectoryClasses, classes: Collection[str], options: ReadOptions
) -> Annotations | None:
    """Returns None if `table` adds nothing to the directories. `classes` are the training split's, if known."""
    file = table.files[0]
    is_expected = file.is_explicit or patterns.is_annotation_name(file.path.name)
    if not table.rows:
        if table.error and (is_expected or not directories.labels):
            raise DigitlabError(table.error)
        return None
    columns = dict(enumerate(np.array(table.rows, str).T))
    roles = _get_roles(table, columns, options)
    coverage = directories.compute_coverage(table.images)
    if not file.is_explicit and coverage < 0.5 and _is_class_map(table, columns):
        return None
    is_requested, is_named = "requested" in roles.values(), "label" in roles.values()
    is_complete = is_named and coverage == 1 and "confidence" not in table.header  # which may be a model's
    is_declared = file.is_explicit or patterns.declares_labels(file.path.name) or is_complete
    directory_labels = [directories.labels.get(image.directory) for image in table.images]
    is_within_class = any(directory_labels) and coverage < 0.5 and not (is_expected or is_named)
    has_directories = len(set(directory_labels)) > 1 or is_within_class

    one_hot = [] if options.label_column else _find_one_hot_columns(columns, roles)
    candidates = _find_label_candidates(table, columns, roles, has_directories, is_declared)
    if rivals := _find_one_hot_rivals(columns, one_hot, candidates):
        candidates, one_hot = rivals + one_hot, []
    uses_paths = options.label_column == DIRECTORY_LABELS or match_label_pattern(table.images, options.label_pattern)
    if uses_paths and not is_requested:
        candidates, one_hot = [], []
    elif one_hot:
        candidates = one_hot
    elif table.split in ("valid", "test"):
        candidates = _select_by_classes(candidates, columns, classes)
    if has_directories and candidates and not (is_requested or one_hot):
        candidates = _compare_with_directories(table, columns, candidates, directories, is_declared)

    label = candidates[0] if len(candidates) == 1 else None
    layout = ColumnLayout.from_roles([table.filename_column], table.header, roles, label)
    layout = replace(
        layout,
        split=None if layout.split in one_hot else layout.split,
        unused=candidates if len(candidates) > 1 else layout.unused,  # an error lists these as the choices
        decodes_one_hot=bool(one_hot),
    )
    first_rows = _find_first_rows(table, columns, [label, layout.group, *one_hot])
    images = [table.images[row] for row in first_rows]
    split = layout.attach_metadata(
        build_file_split(table.origin, images), {index: cells[first_rows] for index, cells in columns.items()}
    )
    assigns_splits = split.splits is not None and any(image.split is None for image in images)
    is_informational = not candidates and not assigns_splits and split.groups is None
    if is_informational and not is_expected and any(directory_labels):
        return None
    if table.error:
        raise DigitlabError(table.error)
    is_groups_file = patterns.mentions_groups(f"{file.path.stem} {'' if label is None else table.header[label]}")
    rank = split.labels is not None, is_requested, is_declared, not is_groups_file
    split = replace(split, ids=columns[table.filename_column][first_rows], has_row_order=True)
    return Annotations(table, split, images, rank, split.labels is None and bool(candidates))


def _get_roles(table: AnnotationTable, columns: dict[int, np.ndarray], options: ReadOptions) -> dict[int, str | None]:
    """Corrects the roles that the header implies by the columns' contents."""
    roles = get_column_roles([table.filename_column], table.header, len(table.header), options)
    if list(roles.values()) == ["id"] and not _is_unique(columns[min(roles)], min_row_count=0):
        roles = dict.fromkeys(roles)  # an id that repeats is a class, as in re-identification
    for index, role in roles.items():
        names = set(columns[index].tolist()) if role is None else set()
        if 1 < len(names) <= len(patterns.SPLITS) and all(map(patterns.mentions_split, names)):
            roles[index] = "split"
    return roles


def _compare_with_directories(
    table: AnnotationTable,
    columns: dict[int, np.ndarray],
    candidates: list[int],
    directories: DirectoryClasses,
    is_declared: bool,
) -> list[int]:
    """Returns the label column, or none if a column confirms that the directories are the classes."""
    is_decided = is_declared and len(candidates) == 1
    directory_labels = [directories.labels.get(image.directory) for image in table.images]
    # With nested directories, each level could agree with a different column.
    is_confirmed = (len(candidates) == 1 or directories.is_flat) and any(
        are_equivalent(columns[index].tolist(), directory_labels) for index in candidates
    )
    if is_confirmed and not (is_decided and len(table.files) == 1):
        return []
    if is_decided:
        return candidates
    examples = ", ".join(f"{table.header[index]} (such as {str(columns[index][0])!r})" for index in candidates[:8])
    raise DigitlabError(
        f"{table.origin}: the labels are ambiguous between the images' directories and the column(s) {examples}; "
        f"set --label-column to a column's name or number, or to {DIRECTORY_LABELS!r}"
    )


def are_equivalent(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two labelings differ at most in the names of their classes."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _find_label_candidates(
    table: AnnotationTable,
    columns: dict[int, np.ndarray],
    roles: dict[int, str | None],
    has_directories: bool,
    is_declared: bool,
) -> list[int]:
    """Returns the requested column, or else those named as labels, or else those whose values could be classes."""
    requested, named, others = (select_columns(roles, role) for role in ("requested", "label", None))
    if requested or named:
        if all(are_equivalent(columns[named[0]].tolist(), columns[index].tolist()) for index in named[1:]):
            named = sorted(named, key=lambda index: columns[index][0].isdecimal())[:1]
        return requested or named
    if len(others) == 1 and (is_declared or not has_directories):
        name = table.header[others[0]]  # an author or a camera may be the class, if nothing else is
        is_overruled = has_directories and _is_metadata_name(name) and not patterns.mentions_labels(table.origin)
        if is_overruled or name.lower() in ("fold", "kfold", "width", "height"):
            return []
        # Only a small evaluation split or a few extra rows can have one image for each class.
        may_be_unique = not has_directories and (table.split in ("valid", "test") or table.files[0].is_explicit)
        return others if may_be_unique or not _is_unique(columns[others[0]]) else []
    if patterns.describes_metadata(table.files[0].path.stem):
        return []
    return [index for index in others if _could_be_label(table.header[index], columns[index])]


def _is_metadata_name(name: str) -> bool:
    return patterns.mentions_groups(name) or any(map(_METADATA_WORDS.fullmatch, patterns.tokenize_name(name)[-1:]))


def _could_be_label(name: str, cells: np.ndarray) -> bool:
    if _is_metadata_name(name):
        return False
    values = np.unique(cells)
    is_continuous = np.mean(to_numbers(values) % 1 > 0) > 0.5 and len(values) > len(cells) / 4
    return len(values) > 1 and not (_is_unique(cells) or is_continuous or has_image_suffix(values[-1]))


def _is_unique(cells: np.ndarray, min_row_count: int = _MIN_ROWS_FOR_UNIQUENESS) -> bool:
    return len(cells) >= min_row_count and len(set(cells.tolist())) > 0.95 * len(cells)


def _is_binary(cells: np.ndarray) -> bool:
    return set(cells.tolist()) <= {"0", "1", "0.0", "1.0"}


def _find_one_hot_columns(columns: dict[int, np.ndarray], roles: dict[int, str | None]) -> list[int]:
    """A class may be named like a role, such as `target`. A binary label and its complement are not one-hot."""
    indices = [index for index, role in roles.items() if role not in ("index", "group") and _is_binary(columns[index])]
    named = select_columns(roles, "label")
    if len(indices) < 2 + len(named) or not set(named) <= set(indices):
        return []
    matrix = np.transpose([to_numbers(columns[index]) for index in indices])
    # Without another column to choose, rows with no 1 or several are errors to report.
    is_only_choice = not named and set(select_columns(roles, None)) <= set(indices)
    has_several_classes = is_one_hot(matrix) and not matrix.all(0).any()  # constant counters are not classes
    return indices if has_several_classes or (is_only_choice and matrix.any()) else []


def _find_one_hot_rivals(columns: dict[int, np.ndarray], one_hot: list[int], candidates: list[int]) -> list[int]:
    """Returns the other label candidates, unless one of them confirms the columns `one_hot`."""
    rivals = [index for index in candidates if one_hot and index not in one_hot]
    codes = list(zip(*(columns[index].tolist() for index in one_hot), strict=True)) if rivals else []
    return [] if any(are_equivalent(columns[index].tolist(), codes) for index in rivals) else rivals


def _is_class_map(table: AnnotationTable, columns: dict[int, np.ndarray]) -> bool:
    """Class numbers match numbered image files by chance, but unlike labels, class names do not repeat."""
    has_names = any(_is_unique(cells, 0) for index, cells in columns.items() if index != table.filename_column)
    is_numbered = all(map(str.isdecimal, columns[table.filename_column].tolist()))
    return is_numbered and has_names and table.split not in patterns.SPLITS


def _select_by_classes(candidates: list[int], columns: dict[int, np.ndarray], classes: Collection[str]) -> list[int]:
    """Returns the one column that holds most of `classes` and nothing else, or else all `candidates`."""
    values = {index: set(columns[index].tolist()) for index in candidates}
    matches = [index for index in candidates if values[index] <= set(classes) and len(values[index]) > len(classes) / 2]
    return matches if len(matches) == 1 else candidates


def _find_first_rows(table: AnnotationTable, columns: dict[int, np.ndarray], indices: list[int | None]) -> list[int]:
    """Returns each image's first row. Its other rows must have the same cells in the columns `indices`."""
    first_rows: dict[str, int] = {}
    for row, image in enumerate(table.images):
        first_row = first_rows.setdefault(image.path, row)
        for index in indices if first_row != row else ():
            if index is not None and columns[index][row] != columns[index][first_row]:
                raise DigitlabError(
                    f"{table.locations[row]}: lists {table.rows[row][table.filename_column]!r} again with a different "
                    f"label or group in column {table.header[index]!r}; multi-label data is not supported"
                )
    return list(first_rows.values())
