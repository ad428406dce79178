"""Converts JSON and JSON Lines files to tables with one row per record."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from digitlab.data.column_names import get_column_role
from digitlab.data.readers.files import open_data_file
from digitlab.errors import DigitlabError

_UNCONFIRMED_KEYS = "predictions", "drafts"  # Label Studio stores these next to the annotations


def read_json_rows(path: Path) -> dict[int, list[str]]:
    """Returns the rows by line or record number, and any header as row 0. Several values in a cell are a JSON list."""
    with open_data_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig").read()
    records = _parse_records(path.name, text)
    if not all(isinstance(record, dict) for record in records.values()):
        return {
            number: [_format_cell([value for _, value in _flatten(item, "")]) for item in _to_list(record)]
            for number, record in records.items()
        }
    rows: dict[int, dict[str, list[Any]]] = {number: defaultdict(list) for number in records}
    for number, record in records.items():
        for key, value in _flatten(record, ""):
            rows[number][key].append(value)
    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    leaves = [key.rpartition(".")[2] for key in keys]
    leaf_counts = Counter(leaves)
    header = [leaf if leaf_counts[leaf] == 1 else key[1:] for key, leaf in zip(keys, leaves, strict=True)]
    return {0: header} | {number: [_format_cell(row[key]) for key in keys] for number, row in rows.items()}


def _parse_records(origin: str, text: str) -> dict[int, Any]:
    try:
        if origin.lower().removesuffix(".gz").endswith(".json") or text.lstrip().startswith("["):
            return dict(enumerate(_find_records(json.loads(text)), 1))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":  # otherwise it is JSON Lines
            raise DigitlabError(f"{origin}, line {error.lineno}: is not valid JSON ({error.msg})") from None
    records: dict[int, Any] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {number: json.loads(line)} if line.strip() else {}
        except json.JSONDecodeError as error:
            raise DigitlabError(f"{origin}, line {number}: is not valid JSON ({error.msg})") from None
    return records


def _find_records(document: Any) -> list[Any]:
    """Accepts lists of records, a COCO file, a mapping of columns, or a mapping between files and labels."""
    if not isinstance(document, dict):
        return _to_list(document)
    tables = {key: value for key, value in document.items() if value and isinstance(value, list)}
    if all(isinstance(tables.get(key, [None])[0], dict) for key in ("images", "annotations", "categories")):
        names = {category.get("id"): category.get("name") for category in tables["categories"]}
        labels = defaultdict(list)
        for annotation in tables["annotations"]:
            labels[annotation.get("image_id")].append(names.get(annotation.get("category_id")))
        return [{"file_name": image.get("file_name"), "label": labels[image.get("id")]} for image in tables["images"]]
    nested_tables = {key: table for key, table in tables.items() if isinstance(table[0], dict | list)}
    if len(nested_tables) == 1:
        return list(*nested_tables.values())
    if nested_tables:  # one table for each split
        rows = [(key, row) for key, table in nested_tables.items() for row in table]
        return [{"split": key} | row if isinstance(row, dict) else [key, *_to_list(row)] for key, row in rows]
    columns = [list(value.values()) if isinstance(value, dict) else _to_list(value) for value in document.values()]
    if "label" in map(get_column_role, document) and len(set(map(len, columns))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(isinstance(value, dict) for value in document.values()):
        return [{"": key} | value for key, value in document.items()]
    return [[key, item] for key, value in document.items() for item in _to_list(value)]


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields each scalar with its dotted key."""
    if isinstance(value, dict):
        if "from_name" in value and isinstance(value.get("value"), dict):  # a Label Studio result
            value = {value["from_name"]: value["value"].get(value.get("type"))}
        for name, item in value.items():
            if name not in _UNCONFIRMED_KEYS:
                yield from _flatten(item, key if name == "choices" else f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _flatten(item, key)
    elif value is not None:
        yield key, value


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _format_cell(values: list[Any]) -> str:
    cells = list(dict.fromkeys(str(value).strip() for value in values))
    return json.dumps(cells, ensure_ascii=False) if len(cells) > 1 else "".join(cells)
