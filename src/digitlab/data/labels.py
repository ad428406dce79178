"""Normalizes and encodes labels, and detects missing, placeholder and multiple labels."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from digitlab.data.column_names import get_column_role
from digitlab.data.read_options import DIRECTORY_LABELS
from digitlab.data.readers.files import RawSplit, strip_leading_zeros
from digitlab.errors import DigitlabError

_MISSING_VALUE = re.compile(r"(?i)nan|n/?a|null|#[a-z/0]+[!?]?")
_MIN_PLACEHOLDER_ROWS = 20
# A list in JSON or Python syntax, or Label Studio's {"choices": [...]}.
_LABEL_LIST = re.compile(r"""(?:\{"choices": *)?\[((?:"[^"]*"|'[^']*'|\d+)(?:,? *(?:"[^"]*"|'[^']*'|\d+))*)\]\}?""")
BLANK_LABEL = "(blank)"  # what `predict` writes for an empty image


def read_labels(splits: dict[str, RawSplit]) -> tuple[dict[str, np.ndarray | None], list[str]]:
    """Returns each split's labels as strings, and notes for the user. The first of `splits` is the training split."""
    labels = {name: _normalize_split_labels(split) for name, split in splits.items()}
    train_name, *other_names = splits
    train_labels, notes = labels[train_name], []
    for name in other_names:
        split, split_labels = splits[name], labels[name]
        if split_labels is None or train_labels is None:
            continue
        labels[name] = split_labels = respell_labels(split_labels, np.unique(train_labels).tolist())
        if set(split.label_aliases[:1]) & set(splits[train_name].unused_columns):
            labels[name] = None
        elif name == "test" and _has_unrelated_column(split, splits[train_name], split_labels, train_labels):
            labels[name] = None
            notes.append(f"{split.origin}: column {split.label_aliases[0]!r} has no training class, so it is not used")
        elif (split_labels == split_labels[0]).all() and (
            split_labels[0] not in train_labels or (name == "test" and len(split_labels) >= _MIN_PLACEHOLDER_ROWS)
        ):
            labels[name] = None
            notes.append(
                f"{split.origin}: every label is {str(split_labels[0])!r}, so the split is treated as unlabeled"
            )
    notes += [] if train_labels is None else _describe_similar_classes(np.unique(train_labels).tolist())
    if unused_columns := splits[train_name].unused_columns:
        notes.append(f"{splits[train_name].origin}: columns not used: {', '.join(unused_columns[:10])}")
    return labels, notes


def _has_unrelated_column(split: RawSplit, train: RawSplit, labels: np.ndarray, train_labels: np.ndarray) -> bool:
    """Whether `labels` come from a table's only other column, whose name and values both differ from the training's."""
    name = split.label_aliases[0] if split.label_aliases else "first"
    is_unnamed = name.isdecimal() or name in ("first", "last")
    is_label_name = name in train.label_aliases or get_column_role(name) == "label"
    return not (is_unnamed or is_label_name or np.isin(labels, train_labels).any())


def _describe_similar_classes(classes: list[str]) -> list[str]:
    """Reports class names that differ only in case, spacing or a final period.

    They are not merged, because transliterated scripts distinguish characters that way. Single letters are expected in
    both cases, and are not reported.
    """
    first_names: dict[str, str] = {}
    for name in classes:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if len(key) > 1 and first_names.setdefault(key, name) != name:
            return [f"{first_names[key]!r} and {name!r} are two classes; to merge them, use the same spelling"]
    return []


def validate_label_column(label_column: str | None, splits: Iterable[RawSplit]) -> None:
    """At least one split must have `label_column`; unlabeled splits may lack it."""
    splits = list(splits)
    if label_column and not any(label_column in split.label_aliases for split in splits):
        hint = next(
            (f"{split.origin}'s labels are in {split.label_aliases[0]!r}" for split in splits if split.label_aliases),
            None,
        )
        raise DigitlabError(f"label_column: no table has its labels in {label_column!r}; {hint or 'omit the option'}")


def _normalize_split_labels(split: RawSplit) -> np.ndarray | None:
    """Normalizes labels, so that 7, '7' and '7.0' are equal. Returns None if all labels are empty."""
    if split.labels is None:
        return None
    unique_labels, inverse = np.unique(split.labels, return_inverse=True)
    normalized = [normalize_label(label) for label in unique_labels.tolist()]
    if split.label_aliases[:1] not in ((), (DIRECTORY_LABELS,)) and not split.class_codes:
        normalized = _validate_single_labels(split.origin, normalized)
    # Among numeric labels, "NA" is the missing value of R and spreadsheets. Among text labels, it may be a class.
    if all(re.fullmatch(r"-?[0-9]*", label) or _MISSING_VALUE.fullmatch(label) for label in normalized):
        normalized = [_MISSING_VALUE.sub("", label) for label in normalized]
    text = np.array(normalized)[inverse]
    if not (empty_indices := np.flatnonzero(text == "")).size:
        return text
    if len(empty_indices) < len(text):
        image_name = f"image {empty_indices[0] + 1}" if split.paths is None else split.paths[empty_indices[0]]
        raise DigitlabError(f"{split.origin}: {image_name} has no label")
    return None


def _validate_single_labels(origin: str, cells: list[str]) -> list[str]:
    """Returns the distinct `cells` of a label column with any list of one label unwrapped."""
    matches = list(map(_LABEL_LIST.fullmatch, cells))
    lists = [re.findall(r""""[^"]*"|'[^']*'|\d+""", match[1]) if match else [] for match in matches]
    examples = [cell for cell, items in zip(cells, lists, strict=True) if len(items) > 1] or _find_joined_labels(cells)
    if examples:
        raise DigitlabError(
            f"{origin}: is multi-label, which is not supported: {examples[0][:100]!r} has several labels; "
            "keep one label for each image, or join them with '+' to make each combination a class"
        )
    return [items[0].strip("\"'") if items else cell for cell, items in zip(cells, lists, strict=True)]


def _find_joined_labels(cells: list[str]) -> list[str]:
    """A class name may contain spaces or commas, so requires that its parts also occur alone, or combine freely."""
    known_labels = set(cells)
    for separator, min_count in ((r" *[|;,] *", 1), (r" +", 2)):
        lists = {cell: re.split(separator, cell) for cell in cells}
        joined = [cell for cell, parts in lists.items() if len(parts) > 1]
        composed = [cell for cell in joined if known_labels.issuperset(lists[cell])]
        part_count = len({part for parts in lists.values() for part in parts})
        is_free = len(cells) > 2 * part_count and len({len(parts) for parts in lists.values()}) > 2
        if len(composed) >= min_count or is_free:
            return composed or joined
    return []


def encode_labels(labels: np.ndarray, classes: Sequence[object]) -> np.ndarray:
    """Returns the index in `classes` of each label, or -1 for an unknown label. `00006` matches the class `6`."""
    names = list(map(normalize_label, classes))
    class_indices = {strip_leading_zeros(name): index for index, name in enumerate(names)}
    class_indices |= {name: index for index, name in enumerate(names)}
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    texts = map(normalize_label, unique_labels.tolist())
    indices = [class_indices.get(text, class_indices.get(strip_leading_zeros(text), -1)) for text in texts]
    return np.array(indices, "<i8")[inverse]


def respell_labels(
    labels: np.ndarray | Sequence[object], classes: Sequence[object], class_codes: Mapping[str, str] | None = None
) -> np.ndarray:
    """Replaces each label by the class that it denotes, if there is one: a model may know a class by its code."""
    unique_labels, inverse = np.unique(np.asarray(labels, str), return_inverse=True)
    spellings = [unique_labels]
    if class_codes:
        names, codes = np.array(list(class_codes.items())).T
        for source, target in ((names, codes), (codes, names)):
            indices = encode_labels(unique_labels, source.tolist())
            spellings.append(np.where(indices < 0, unique_labels, target[indices]))
    # One spelling applies to all labels, because a name may equal another class's code.
    indices = max((encode_labels(spelling, classes) for spelling in spellings), key=lambda found: (found >= 0).sum())
    return np.where(indices < 0, unique_labels, np.array(classes, str)[indices])[inverse]


def normalize_label(label: object) -> str:
    if isinstance(label, float) and np.isnan(label):
        return ""
    text = (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()
    text = unicodedata.normalize("NFC", text)  # macOS stores directory names in NFD
    if re.fullmatch("[\uff10-\uff19]+", text):  # full-width digits
        text = unicodedata.normalize("NFKC", text)
    if (
        re.fullmatch(r"-?[0-9]+([.,][0-9]+|([.,][0-9]+)?[eE][-+][0-9]{2})", text)
        and (number := float(text.replace(",", "."))) % 1 == 0
    ):
        return str(int(number))
    return text
