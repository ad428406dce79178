"""Infers column roles from column names. Bundled into logged models, so that inference and training parse alike."""

import functools
import re
from collections import Counter

_COLUMN_ROLE_PATTERNS = {
    "label": r"labels?|class|classid|category|target|y",
    "id": r"id|imageid|rowid|filename|file|path|filepath",
    "index": r"|index|unnamed\d+|indexlevel\d+",
    "split": r"split|set|subset|dataset|partition|usage",
}
_MIN_NUMBERED_COLUMNS = 4


def get_column_role(name: str) -> str | None:
    normalized_name = re.sub(r"[\W_]", "", name.lower())
    return next(
        (role for role, pattern in _COLUMN_ROLE_PATTERNS.items() if re.fullmatch(pattern, normalized_name)), None
    )


@functools.lru_cache(8)  # a served model receives the same header repeatedly
def find_pixel_columns(names: tuple[str, ...]) -> list[int]:
    """Returns indices in pixel order: of the columns with numbered names, or else of all columns without a role."""
    patterns = [re.sub(r"\d+", "0", name.strip()) for name in names]
    counts = Counter(patterns)
    numbered_indices = [index for index, pattern in enumerate(patterns) if counts[pattern] >= _MIN_NUMBERED_COLUMNS]
    if len(numbered_indices) < len(names) / 2:
        return [index for index, name in enumerate(names) if get_column_role(name) is None]
    if len({patterns[index] for index in numbered_indices}) > 1:
        return numbered_indices
    numbers = {index: parse_numbers(names[index]) for index in numbered_indices}
    # Sorts numerically, because lexicographic sorting puts pixel10 before pixel2. Names such as x1y0 that are already
    # sorted by their last number keep their order.
    if sorted(numbered_indices, key=lambda index: numbers[index][::-1]) == numbered_indices:
        return numbered_indices
    return sorted(numbered_indices, key=numbers.__getitem__)


def parse_numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", name)]
