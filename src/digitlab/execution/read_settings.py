"""Resolves a command's read options: explicit values first, then those of the last training run on the data."""

import re
from collections.abc import Mapping
from dataclasses import replace

from digitlab.config.base_options import JobOptions, ValidationOptions
from digitlab.data.dataset import Dataset
from digitlab.data.raw_data import DataLocation, get_dataset_name
from digitlab.data.read_options import ReadOptions
from digitlab.errors import DigitlabError
from digitlab.tracking import tags
from digitlab.tracking.legacy_formats import upgrade_settings
from digitlab.tracking.records import RunRecord, find_newest_run
from digitlab.tracking.store import Store

# `size` specifies a flat row's height and width. Neither it nor `colour` affects the image hashes.
_FILE_OPTIONS = "label_column", "label_pattern", "skip_unreadable", "pixel_range", "size", "transpose", "groups"


def get_read_options(options: JobOptions) -> ReadOptions:
    image_size = (options.size[0], options.size[-1]) if options.size else None
    is_color = None if options.colour == "auto" else options.colour == "true"
    group_column = (
        options.groups if isinstance(options, ValidationOptions) and isinstance(options.groups, str) else None
    )
    return ReadOptions(
        options.label_column,
        options.pixel_range,
        image_size,
        is_color,
        options.transpose,
        group_column=group_column,
        label_pattern=options.label_pattern and _validate_label_pattern(options.label_pattern),
        skip_unreadable=options.skip_unreadable or None,
    )


def _validate_label_pattern(pattern: str) -> str:
    try:
        group_count = re.compile(pattern).groups
    except re.error as error:
        raise DigitlabError(f"label_pattern: {pattern!r} is not a regular expression ({error})") from None
    if not group_count:
        raise DigitlabError(f"label_pattern: {pattern!r} has no group; put the label in parentheses, as in '^([a-z]+)'")
    return pattern


def get_data_settings(dataset: Dataset) -> Mapping[str, object]:
    """The read options that a run logs, so that later commands can read the data identically."""
    height, width = dataset.shape.image_size
    read_options = dataset.read_options
    optional_settings = {
        name: getattr(read_options, name)
        for name in ("label_column", "label_pattern", "skip_unreadable", "pixel_range")
    }
    if dataset.groups is not None:
        optional_settings["groups"] = read_options.group_column
    return {name: value for name, value in optional_settings.items() if value} | {
        "data": dataset.location,
        "size": f"{height}x{width}",
        "colour": dataset.shape.channels > 1,
        "transpose": dataset.preprocessor.transposes_arrays,
        "kind": dataset.profile.kind,
        "balance": dataset.is_balanced,
    }


def get_run_read_options(run: RunRecord) -> ReadOptions:
    settings = upgrade_settings(run)
    return get_read_options(ValidationOptions.parse({name: settings.get(name) for name in _FILE_OPTIONS}))


def find_last_training(store: Store, location: DataLocation) -> RunRecord | None:
    run = find_newest_run(store, {tags.DATASET: get_dataset_name(location)})
    return run if run and run.settings.get("data") == str(location) else None


def inherit_read_options(read_options: ReadOptions, run: RunRecord) -> ReadOptions:
    previous_options = get_run_read_options(run)
    if read_options.label_column or read_options.label_pattern:  # either one replaces the other
        previous_options = replace(previous_options, label_column=None, label_pattern=None)
    unset = [name for name, value in vars(read_options).items() if value in (None, ())]
    return replace(read_options, **{name: getattr(previous_options, name) for name in unset})
