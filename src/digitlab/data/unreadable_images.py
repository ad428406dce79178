"""Damaged image files: reports all of them in one error, or removes them under `--skip-unreadable`."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from digitlab.console import print_line
from digitlab.data.readers.files import RawSplit
from digitlab.data.readers.image_decoding import UnreadableImagesError, find_unreadable_images
from digitlab.errors import DigitlabError


def mark_readable_images(splits: Mapping[str, RawSplit]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns the mask of each split's readable rows, and one note for each other row."""
    masks, notes = {}, []
    for name, failures in _find_failures(splits).items():
        split = splits[name]
        masks[name] = ~np.isin(np.arange(len(split.pixels)), list(failures))
        notes += [f"Skipped {_get_image_name(split, row)}: {reason}" for row, reason in failures.items()]
        if not masks[name].any():
            raise DigitlabError(f"{split.origin}: has no readable image; {_get_image_name(split, 0)} {failures[0]}")
    return masks, notes


@contextlib.contextmanager
def report_unreadable_images(splits: Mapping[str, RawSplit]) -> Iterator[None]:
    """Decoding goes split by split and size by size, so after a failure this checks the remaining images too."""
    try:
        yield
    except UnreadableImagesError as first_error:
        failures = [
            (_get_image_name(splits[name], row), reason)
            for name, reasons in _find_failures(splits).items()
            for row, reason in reasons.items()
        ] or first_error.failures
        message = str(UnreadableImagesError(failures))
        if f"{failures[-1][0]}: " not in message:
            for image_name, reason in failures:
                print_line(f"  {image_name}: {reason}")
        raise DigitlabError(message) from None


def _find_failures(splits: Mapping[str, RawSplit]) -> dict[str, dict[int, str]]:
    """Returns the reason for each unreadable row, by split. Decodes all splits in one pass."""
    failures: dict[str, dict[int, str]] = {name: {} for name in splits}
    rows = [(name, row) for name, split in splits.items() if split.is_files for row in range(len(split.pixels))]
    if rows:
        sources = np.concatenate([split.pixels for split in splits.values() if split.is_files])
        for index, reason in find_unreadable_images(sources, list(map(str, range(len(rows))))):
            name, row = rows[int(index)]
            failures[name][row] = reason
    return failures


def _get_image_name(split: RawSplit, row: int) -> str:
    return f"{split.origin}, image {row + 1}" if split.paths is None else str(split.paths[row])
