"""Kaggle submission files: infers the schema from the sample submission, and formats predictions as CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from digitlab.data.labels import respell_labels
from digitlab.data.readers.files import read_rows, strip_leading_zeros
from digitlab.errors import DigitlabError

_NUMBERED_ID = re.compile(r"(\D*)(\d+)(\D*)")
_RANKED_COLUMN = re.compile(r"(?i)(?:top|rank|guess|choice)\D*\d+\D*")
_ORDINALS = ["first", "second", "third", "fourth", "fifth"]
_FRACTION = re.compile(r"0?[.,]\d*[1-9]\d*|[\d.]+[eE]-\d+")
_LABEL_SEPARATOR = re.compile(r" *[,;|] *|\s+")


@dataclass(frozen=True)
class SampleSubmission:
    """What the dataset states about its submission."""

    origin: str = "the submission"
    rows: list[list[str]] | None = None  # None if there is no sample file
    class_codes: Mapping[str, str] = field(default_factory=dict)  # the sample may use these instead of class names
    skipped_ids: Mapping[int, str] = field(default_factory=dict)  # of unreadable test images, by their row index


@dataclass(frozen=True)
class LabelList:
    """The format of top-k labels, in order of decreasing probability."""

    count: int = 1
    separator: str | None = " "  # None for one column for each label
    space: str = " "  # replaces a space within a class name


@dataclass(frozen=True)
class SubmissionSchema:
    """The header, row order and cell format of a submission."""

    header: list[str]
    rows: dict[str, int]  # maps each id, in output order, to its row index in the test split, or to -1
    classes: list[str] | None  # the class of each probability column after the id; None for a label column
    labels: list[str]  # each class as the sample spells it
    label_list: LabelList = LabelList()


def read_sample_submission(path: Path) -> SampleSubmission:
    """Leaves validation to `build_submission_schema`, so that an invalid sample does not prevent training."""
    return SampleSubmission(path.name, [row for row in read_rows(path) if row])


def build_submission_schema(
    sample_submission: SampleSubmission | None,
    ids: np.ndarray | None,
    row_count: int,
    classes: Sequence[object],
    answers: str = "auto",
) -> SubmissionSchema:
    """`answers` is "labels", "probabilities", or "auto" to infer it from `sample_submission`."""
    sample = sample_submission or SampleSubmission()
    test_ids, test_rows = None if ids is None else ids.tolist(), list(range(row_count))
    for row, row_id in sorted(sample.skipped_ids.items()):
        test_rows.insert(row, -1)
        if test_ids is not None:
            test_ids.insert(row, row_id)
    names = [str(name) for name in classes]
    if sample.rows is None:
        columns = names if len(names) > 2 and answers == "probabilities" else ["Label"]
        submission_ids = test_ids or [str(row + 1) for row in range(len(test_rows))]
        sample = replace(sample, rows=[["ImageId", *columns], *([name] for name in submission_ids)], class_codes={})
    header, *lines = sample.rows or [[]]
    if len(header) < 2:
        raise DigitlabError(f"{sample.origin}: has {len(header)} column; expected an id column and a prediction column")
    if len(lines) != len(test_rows):
        raise DigitlabError(f"{sample.origin}: lists {len(lines):,} ids for {len(test_rows):,} test images")
    rows = {name: test_rows[row] for name, row in _map_ids_to_rows([line[0] for line in lines], test_ids).items()}
    cells = [cell.strip() for line in lines for cell in line[1:]]
    spellings = _list_spellings(names, sample.class_codes)
    labels = _choose_spelling(spellings, set(cells))
    if answers != "probabilities":
        if len(header) == 2 and (label_list := _infer_label_list(cells, labels)).count > 1:
            return SubmissionSchema(header, rows, None, labels, label_list)
        if _has_ranked_columns(header[1:], set(cells), labels):
            return SubmissionSchema(header, rows, None, labels, LabelList(len(header) - 1, None))
    indices = _map_columns_to_classes(sample.origin, header[1:], set(cells) - set(labels), spellings, answers)
    return SubmissionSchema(header, rows, None if indices is None else [names[index] for index in indices], labels)


def format_submission(schema: SubmissionSchema, classes: Sequence[object], probabilities: np.ndarray) -> str:
    """Returns the CSV text. Ids and labels are not escaped or normalized, because scoring matches them exactly."""
    probabilities = np.vstack([probabilities, probabilities.mean(0)])  # row -1 stands for an unreadable image
    if schema.classes is None:
        label_list = schema.label_list
        labels = [name.replace(" ", label_list.space) for name in schema.labels]
        rankings = np.argsort(-probabilities, 1, kind="stable")[:, : label_list.count]
        cells = [[labels[index] for index in ranking] for ranking in rankings]
        if label_list.separator is not None:
            cells = [[label_list.separator.join(row)] for row in cells]
    else:
        names = [str(name) for name in classes]
        cells = probabilities[:, [names.index(name) for name in schema.classes]].tolist()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(schema.header)
    writer.writerows([name, *cells[row]] for name, row in schema.rows.items())
    return text.getvalue()


def _list_spellings(classes: list[str], class_codes: Mapping[str, str]) -> list[list[str]]:
    """Returns `classes` as the data stores them, and then by name and without leading zeros."""
    spellings = [classes]
    if class_codes:
        spellings = [
            respell_labels(classes, list(names), class_codes).tolist() for names in (class_codes.values(), class_codes)
        ]
    unpadded = list(map(strip_leading_zeros, spellings[0]))
    return [*spellings, unpadded] if len(set(unpadded)) == len(classes) else spellings


def _choose_spelling(spellings: list[list[str]], cells: set[str]) -> list[str]:
    """Returns the first of the spellings that most of the sample's `cells` and their parts use."""
    words = cells | {word for cell in cells for word in _LABEL_SEPARATOR.split(cell)}
    widths = {len(word) for word in words if re.fullmatch(r"0\d+", word)}
    padded = [[name.zfill(width) for name in spellings[-1]] for width in widths if "".join(spellings[-1]).isdecimal()]
    return max([*spellings, *padded], key=lambda names: len(words.intersection(names)))


def _has_ranked_columns(columns: list[str], cells: set[str], labels: list[str]) -> bool:
    """Whether `columns` are numbered ranks, as in `pred1,pred2,pred3`, and not one probability for each class."""
    is_ordinal = [name.strip().lower().split("_")[0] for name in columns] == _ORDINALS[: len(columns)]
    numbers = [re.findall(r"\d+", name) for name in columns]
    is_numbered = any(numbers == [[str(first + rank)] for rank in range(len(columns))] for first in (0, 1))
    if (
        not (is_ordinal or is_numbered)
        or not 1 < len(columns) <= len(labels)
        or any(map(_FRACTION.fullmatch, cells - set(labels)))
    ):
        return False
    has_class_names = not cells.isdisjoint(set(labels) - {"0", "1"})
    return len(columns) < len(labels) or has_class_names or all(map(_RANKED_COLUMN.fullmatch, columns))


def _map_ids_to_rows(submission_ids: list[str], test_ids: list[str] | None) -> dict[str, int]:
    if duplicates := [row_id for row_id, count in Counter(submission_ids).items() if count > 1]:
        raise DigitlabError(f"the id {duplicates[0]!r} is assigned to more than one test image")
    if test_ids is None:
        return dict(zip(submission_ids, _map_numbered_ids(submission_ids), strict=True))
    # A sample may list image files without their extension.
    rows = {Path(row_id).stem: row for row, row_id in enumerate(test_ids)} | {
        row_id: row for row, row_id in enumerate(test_ids)
    }
    if missing_ids := [row_id for row_id in submission_ids if row_id not in rows]:
        raise DigitlabError(f"the sample submission lists the id {missing_ids[0]!r}, which no test image has")
    return {row_id: rows[row_id] for row_id in submission_ids}


def _map_numbered_ids(ids: list[str]) -> Sequence[int]:
    """Consecutively numbered ids, in any order, map to rows by their number. Other ids map to rows in file order."""
    matches = [match for row_id in ids if (match := _NUMBERED_ID.fullmatch(row_id))]
    if len({(match[1], match[3]) for match in matches}) == 1:
        numbers = [int(match[2]) for match in matches]
        first_number = min(numbers)
        if sorted(numbers) == list(range(first_number, first_number + len(ids))):
            return [number - first_number for number in numbers]
    return range(len(ids))


def _infer_label_list(cells: list[str], classes: list[str]) -> LabelList:
    """Returns the most frequent format among the `cells` of the sample."""
    names = {name.casefold() for name in classes}
    underscored = {name.replace(" ", "_") for name in names} - names
    known_names = names | underscored
    formats: Counter[tuple[int, str]] = Counter()
    uses_underscores = False
    for cell, row_count in Counter(filter(None, cells)).items():
        # Splitting at one separator may cut a class name that contains another.
        options = [
            (_count_labels(cell.casefold(), candidate, known_names), candidate) for candidate in _find_separators(cell)
        ]
        count, separator = max(options, key=lambda option: option[0], default=(1, " "))
        formats[count, separator] += row_count
        uses_underscores |= count > 1 and not underscored.isdisjoint(cell.casefold().split(separator))
    count, separator = max(formats, key=formats.__getitem__, default=(1, " "))
    if count == 1:
        return LabelList()
    return LabelList(min(count, len(classes)), separator, "_" if uses_underscores else " ")


def _find_separators(cell: str) -> list[str]:
    """Sorts by decreasing length, so that ", " takes precedence over " " in a tie."""
    return sorted(set(_LABEL_SEPARATOR.findall(cell)), key=lambda separator: (-len(separator), separator))


def _count_labels(cell: str, separator: str, names: set[str]) -> int:
    """Returns the minimum number of class names that compose `cell`, or else its placeholder count, or else 1."""
    tokens = cell.split(separator)
    if re.fullmatch(r"\d+,\d+", cell) and not (len(names) > 2 and len(names.intersection(tokens)) == 2):
        return 1  # a decimal comma
    min_counts = {0: 0}  # by the number of tokens covered
    for end in range(1, len(tokens) + 1):
        counts = [count + 1 for start, count in min_counts.items() if separator.join(tokens[start:end]) in names]
        if counts:
            min_counts[end] = min(counts)
    if len(tokens) in min_counts:
        return min_counts[len(tokens)]
    # Placeholders such as "0 1 2" or "label1 label2" differ only in their numbers.
    patterns = {re.sub(r"\d+", "0", token) for token in tokens}
    is_placeholder_list = len(patterns) == 1 and patterns.isdisjoint(("0.0", "0,0"))
    # A sample may also name a class that the training data lacks.
    has_known_name = sum(token in names for token in tokens) > len(tokens) / 2 and not any(
        separator in name for name in names
    )
    return len(tokens) if is_placeholder_list or has_known_name else 1


def _map_columns_to_classes(
    origin: str, columns: list[str], examples: set[str], spellings: list[list[str]], answers: str
) -> list[int] | None:
    """Returns the class index of each probability column, or None for labels. `examples` are the non-label cells."""
    matches = [[_match_class(column, names) for column in columns] for names in spellings]
    indices = max(
        ([names.index(name) for name in found if name] for names, found in zip(spellings, matches, strict=True)),
        key=lambda found: len(set(found)),
    )
    class_count = len(spellings[0])
    if len(columns) > 1:
        if answers == "labels" or len(columns) != class_count or len(set(indices)) != class_count:
            raise DigitlabError(
                f"{origin}: has {len(columns) + 1} columns; expected an id and a label, numbered columns of top-k "
                f"labels, or the probabilities of the {class_count} classes in columns named after them"
            )
        return indices
    # An all-zero sample is ambiguous, and is treated as labels, the more common format.
    expects_probabilities = any(map(_FRACTION.fullmatch, examples)) or re.search(r"(?i)prob(a|s|_|$)", columns[0])
    if answers == "labels" or (answers == "auto" and not expects_probabilities):
        return None
    if class_count == 2:  # the positive class is the last, or the one with the higher code
        first, second = spellings[0]
        is_reversed = first.isdecimal() and second.isdecimal() and int(first) > int(second)
        return indices or [int(not is_reversed)]
    raise DigitlabError(
        f"{origin}: one column cannot contain the probabilities of {class_count} classes; "
        "if it is for labels, add --answers labels"
    )


def _match_class(column: str, classes: list[str]) -> str | None:
    """Returns the class that `column` refers to, as in `cat`, `is_cat`, `Class_3` or `c3`."""
    column = column.strip()
    if column in classes:
        return column
    matches = [name for name in classes if re.search(_build_suffix_pattern(name), column, re.IGNORECASE)]
    return max(matches, key=len, default=None)


def _build_suffix_pattern(name: str) -> str:
    boundary = r"(?<!\d)" if name.isdecimal() else r"(?<![^\W_])"
    return f"{boundary}{re.escape(name)}$"
