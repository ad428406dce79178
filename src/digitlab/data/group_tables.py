"""Joins a table of ids and group names to the training rows, by file name or id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from digitlab.data.column_names import get_column_role
from digitlab.data.readers.filename_patterns import SPLITS, infer_split_name, mentions_groups
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.image_folder import ImageEntry
from digitlab.data.readers.image_index import ImageIndex
from digitlab.data.source import Split
from digitlab.errors import DigitlabError

_MAX_HEADER_INDEX = 10
_MISSING_VALUE = re.compile(r"(?i)nan|n/?a|null|none|#[a-z/0]+[!?]?")
# Typographic quotes and dashes, which editors substitute while typing, and invisible characters.
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\u00ad\u200b\ufeff")
# Match quality between the directories in an id and an image's path. The best match determines the image's group.
_OTHER_DIRECTORY, _UNDER_OTHER_SPLIT, _CONSISTENT = range(3)


@dataclass(frozen=True)
class GroupTable:
    origin: str
    row_noun: str  # the term for a row in error messages, such as "line"
    rows: dict[int, list[str]]  # by row number, including title and header rows

    def format_row_location(self, number: int) -> str:
        return f"{self.origin}, {self.row_noun} {number}"


class IdIndex:
    """Looks up training rows by id or path, with the matching rules of `ImageIndex`."""

    def __init__(self, ids: list[str]) -> None:
        self.rows: dict[ImageEntry, list[int]] = defaultdict(list)
        for row, row_id in enumerate(ids):
            *directories, name = _split_path(row_id.strip())
            self.rows[ImageEntry(name, tuple(directories))].append(row)
        self._index = ImageIndex(list(self.rows))

    def find_images(self, cell: str) -> tuple[list[ImageEntry], int]:
        """Returns the best matches for `cell` and their quality. A path in another split matches nothing."""
        directories = _split_path(cell)[:-1]
        matches = defaultdict(list)
        for image in self._index.find(cell, None) if cell else []:
            if (quality := _compare_directories(directories, image.directory)) is not None:
                matches[quality].append(image)
        quality = max(matches, default=_OTHER_DIRECTORY)
        return matches[quality], quality

    def count_matches(self, cells: Iterable[str]) -> int:
        images = {image for cell in set(cells) for image in self._index.find(cell, None)}
        return sum(len(self.rows[image]) for image in images)


def _split_path(path: str) -> list[str]:
    return [component for component in re.split(r"[\\/]+", path) if component not in ("", ".")] or [""]


def _compare_directories(id_directories: list[str], image_directories: tuple[str, ...]) -> int | None:
    for depth, directory in enumerate(reversed(id_directories), 1):
        if depth <= len(image_directories) and normalize_group_name(directory) == normalize_group_name(
            image_directories[-depth]
        ):
            continue
        is_other_split = infer_split_name(directory) in SPLITS.keys() - {"train"}
        if depth > len(image_directories):
            return _UNDER_OTHER_SPLIT if is_other_split else _CONSISTENT
        return None if is_other_split else _OTHER_DIRECTORY
    return _CONSISTENT


def normalize_group_name(name: str) -> str:
    """Normalizes case, spacing and punctuation. Merging two distinct groups by mistake cannot cause leakage."""
    text = " ".join(unicodedata.normalize("NFKC", name).translate(_ASCII_PUNCTUATION).casefold().split()).rstrip(".")
    return re.sub(r"^(\d+)\.0$", r"\1", text)


def is_group_header(cell: str) -> bool:
    return bool(re.fullmatch(r"(?i)(group|writer)s?([_ ]?id)?", cell))


def clear_missing_values(names: list[str]) -> list[str]:
    """Replaces NA and spreadsheet error values by "" if most `names` are numeric. Otherwise NA may be a group name."""
    if sum(name.isdecimal() for name in map(normalize_group_name, names)) <= len(names) / 2:
        return names
    return ["" if _MISSING_VALUE.fullmatch(name) else name for name in names]


def join_groups(table: GroupTable, split: Split, id_column: int | None = None) -> list[str]:
    """Returns the group of each training row. Ignores rows of `table` that match no training image."""
    column_count = max(map(len, table.rows.values()), default=2)
    rows = {number: row + [""] * (column_count - len(row)) for number, row in table.rows.items()}
    header, rows = (None, rows) if id_column is not None else _separate_header(rows)
    roles = [get_column_role(header[column]) if header else None for column in range(column_count)]
    columns = [[row[column] for row in rows.values()] for column in range(column_count)]
    ids = _infer_row_numbers(table, columns, split) if split.names is None else split.names.tolist()
    index = IdIndex(ids)
    if id_column is None:
        id_column = _choose_id_column(table, columns, roles, index, ids)
    group_column = _choose_group_column(table, columns, header, id_column)
    # pandas writes the column numbers as a header, which looks like a row with a small id.
    first_number = min(rows)
    is_numeric_header = rows[first_number] == [str(column) for column in range(column_count)]
    if is_numeric_header and index.count_matches(columns[id_column][1:]) == len(ids):
        del rows[first_number]
    if "split" in roles and (split_column := roles.index("split")) != group_column:
        rows = {number: row for number, row in rows.items() if infer_split_name(row[split_column]) == "train"} or rows

    names = clear_missing_values([row[group_column] for row in rows.values()])
    pairs = {number: (row[id_column], name) for (number, row), name in zip(rows.items(), names, strict=True)}
    matches, unmatched = _match_rows(table, pairs, index)
    if missing_ids := [ids[row] for image, indices in index.rows.items() if image not in matches for row in indices]:
        message = f"{table.origin}: has no group for {missing_ids[0]!r}"
        message += f" ({len(missing_ids):,} of {len(ids):,} training rows have none)"
        if unmatched:
            message += f"; {table.row_noun} {unmatched[-1]} has {pairs[unmatched[-1]][0]!r}, which matches none"
        raise DigitlabError(message)
    groups = [""] * len(ids)
    for image, numbers in matches.items():
        group = _resolve_group(table, {number: pairs[number] for number in numbers})
        for row in index.rows[image]:
            groups[row] = group
    return groups


def _separate_header(rows: dict[int, list[str]]) -> tuple[list[str] | None, dict[int, list[str]]]:
    """Returns the header and the data rows. A header without a known role remains as a row that matches no image."""
    for number, row in list(rows.items())[:_MAX_HEADER_INDEX]:
        has_role = any(
            get_column_role(cell) in ("id", "label") or (cell and get_column_role(cell) == "index") for cell in row
        )
        is_header_candidate = has_role or any(map(is_group_header, row))
        if not is_header_candidate:
            continue
        other_rows = [other for other in rows.values() if other != row]
        # A group may be named "class" or "y", but unlike a header cell it then recurs in other rows.
        recurs = any(cell and cell == other[column] for other in other_rows for column, cell in enumerate(row))
        if not recurs and not any(map(has_image_suffix, row)):
            return row, {key: cells for key, cells in rows.items() if key > number and cells != row}
    return None, rows


def _infer_row_numbers(table: GroupTable, columns: list[list[str]], split: Split) -> list[str]:
    """Returns row numbers as ids for data without ids, if a column numbers the rows from 0 or 1."""
    row_count = len(split.images)
    for cells in columns:
        numbers = {int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,18}", cell)}
        if len(numbers) == row_count and min(numbers) <= 1 and max(numbers) - min(numbers) == row_count - 1:
            return [str(number) for number in sorted(numbers)]
    raise DigitlabError(
        f"{table.origin}: has {len(columns)} columns, but {split.origin} has no ids to join them by; use one column "
        f"of groups in row order (quote a group that contains a comma), or number the rows from 1 to {row_count:,}"
    )


def _choose_id_column(
    table: GroupTable, columns: list[list[str]], roles: list[str | None], index: IdIndex, ids: list[str]
) -> int:
    """Ranks by file extensions and header before match count: group numbers and a pandas index can match by chance."""
    ranks = []
    for cells, role in zip(columns, roles, strict=True):
        count = index.count_matches(cells)
        has_suffixes = sum(map(has_image_suffix, cells)) > len(cells) / 2
        ranks.append((count > 0, has_suffixes, count > len(ids) / 2, role == "id", role != "index", count))
    column = ranks.index(max(ranks))
    if not ranks[column][0]:
        raise DigitlabError(f"{table.origin}: no column contains the file names or ids of the data, such as {ids[0]!r}")
    return column


def _choose_group_column(table: GroupTable, columns: list[list[str]], header: list[str] | None, id_column: int) -> int:
    candidates = [column for column, cells in enumerate(columns) if column != id_column and any(cells)]
    if header and len(candidates) > 1:
        group_columns = [column for column in candidates if mentions_groups(header[column])]
        candidates = (
            group_columns or [column for column in candidates if get_column_role(header[column]) is None] or candidates
        )
    if not candidates:
        raise DigitlabError(f"{table.origin}: has ids but no groups")
    if len(candidates) > 1:
        first, second = (repr(header[column]) if header else column + 1 for column in candidates[:2])
        raise DigitlabError(
            f"{table.origin}: the group column is ambiguous between {first} and {second}; keep one, or name it "
            "'group' in a header, and quote a group that contains a comma"
        )
    return candidates[0]


def _match_rows(
    table: GroupTable, pairs: dict[int, tuple[str, str]], index: IdIndex
) -> tuple[dict[ImageEntry, list[int]], list[int]]:
    """Returns the numbers of the best-matching table rows for each image, and the numbers of the unmatched rows."""
    matches: dict[ImageEntry, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    unmatched = []
    for number, (cell, _) in pairs.items():
        images, quality = index.find_images(cell)
        if len(images) == 1:
            matches[images[0]][quality].append(number)
        elif images and quality != _OTHER_DIRECTORY:
            raise DigitlabError(
                f"{table.format_row_location(number)}: {cell!r} matches both {images[0].relative_path} "
                f"and {images[1].relative_path}; specify its path"
            )
        else:
            unmatched.append(number)
    return {image: by_quality[max(by_quality)] for image, by_quality in matches.items()}, unmatched


def _resolve_group(table: GroupTable, pairs: dict[int, tuple[str, str]]) -> str:
    """Returns the group of one image. `pairs` has the id and group of each matching table row, which must agree."""
    first_number, (_, first_group) = next(iter(pairs.items()))
    for number, (cell, group) in pairs.items():
        if not normalize_group_name(group):
            raise DigitlabError(f"{table.format_row_location(number)}: {cell!r} has no group")
        if normalize_group_name(group) != normalize_group_name(first_group):
            raise DigitlabError(
                f"{table.format_row_location(number)}: assigns {cell!r} to group {group!r}, "
                f"but {table.row_noun} {first_number} assigns it to {first_group!r}"
            )
    return first_group
