"""Class maps: small files next to the data that give each class number or code a name."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from digitlab.data.column_names import get_column_role
from digitlab.data.readers import filename_patterns as patterns
from digitlab.data.readers.files import strip_leading_zeros
from digitlab.data.readers.image_decoding import has_image_suffix
from digitlab.data.readers.label_files import read_cells
from digitlab.errors import DigitlabError

_CLASS_MAP_NAME = re.compile(r"(?i)class|label|categor|name|map|word|synset|species|batches\.meta")
_NAME_HEADER = re.compile(r"(?i).*name|label|class|category|char(acter)?|species")
_CODE = re.compile(r"[A-Za-z]?\d+")
_CODE_RANKS: dict[str | None, int] = {"label": 0, "index": 2}  # row numbers match class numbers by chance
_MAX_FILE_COUNT = 20


def find_class_map(files: Iterable[str], labels: list[str]) -> tuple[str, dict[str, str]] | None:
    """Returns the first of `files` that names all `labels`, and each label's name."""
    if len(labels) < 2 or not all(map(_CODE.fullmatch, labels)):
        return None
    paths = [Path(file) for file in files if patterns.TABLE.search(file) or patterns.JSON.search(file)]
    paths = [path for path in paths if _CLASS_MAP_NAME.search(path.name) and not patterns.mentions_groups(path.name)]
    for path in paths[:_MAX_FILE_COUNT]:
        try:
            rows = _read_rows(path)
        except DigitlabError:
            continue
        if names := _match_columns(rows, labels):
            counts = Counter(names.values())
            return str(path), {label: name + f" ({label})" * (counts[name] > 1) for label, name in names.items()}
    return None


def _read_rows(path: Path) -> list[list[str]]:
    rows = list(read_cells(path).values())
    if path.suffix.lower() == ".txt" and all(re.match(rf"{_CODE.pattern}:? ", row[0]) for row in rows):
        return [re.split(r":? +", ", ".join(row), maxsplit=1) for row in rows]  # names may contain commas
    if patterns.JSON.search(path.name) and len(rows) > 2 * len({row[0] for row in rows}) - 1:  # {"0": [code, name]}
        return [[*first, *second[1:]] for first, second in zip(rows[::2], rows[1::2], strict=False)]
    return rows


def _match_columns(rows: list[list[str]], labels: list[str]) -> dict[str, str] | None:
    """Requires a column of distinct codes that has all `labels`, and one of mostly distinct names."""
    keys = [strip_leading_zeros(label) for label in labels]
    column_count = max(map(len, rows), default=0)
    rows = [row for row in rows if len(row) == column_count]
    if column_count == 1:  # a list of names in class order, which must have exactly one for each label
        rows = rows[1:] if _NAME_HEADER.fullmatch(rows[0][0]) else rows
        first_number = 0 if "0" in keys else 1
        rows = [[str(number), *row] for number, row in enumerate(rows, first_number) if len(rows) == len(labels)]
    columns = list(zip(*rows, strict=True))
    name_columns = [cells for cells in reversed(columns) if len(set(cells)) > len(cells) / 2]
    for codes in sorted(columns, key=lambda cells: _CODE_RANKS.get(get_column_role(cells[0]), 1)):
        row_by_code = {strip_leading_zeros(code): row for row, code in enumerate(codes)}
        if len(row_by_code) < len(codes) or not row_by_code.keys() >= set(keys):
            continue
        candidates = [(cells[0], [cells[row_by_code[key]] for key in keys]) for cells in name_columns]
        candidates = [(header, names) for header, names in candidates if _are_class_names(names)]
        if candidates:
            _, names = max(candidates, key=lambda candidate: bool(_NAME_HEADER.fullmatch(candidate[0])))
            return dict(zip(labels, names, strict=True))
    return None


def _are_class_names(names: list[str]) -> bool:
    is_text = any(not re.fullmatch(r"[A-Za-z]?[-\d.,]+", name) for name in names)
    return is_text and all(names) and len(set(names)) > 0.8 * len(names) and not any(map(has_image_suffix, names))
