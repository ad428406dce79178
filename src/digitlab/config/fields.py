"""Setting declarations, from which CLI options, help text, validation and logged parameters are derived."""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

import click

from digitlab.errors import DigitlabError

type ParamType = click.ParamType[Any]
POSITIVE = click.FloatRange(0, min_open=True)
NON_NEGATIVE = click.FloatRange(0)
FRACTION = click.FloatRange(0, 1, max_open=True)
COUNT = click.IntRange(0, 10**8)
POSITIVE_COUNT = click.IntRange(1, 10**8)


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """An object, such as an array, that the Python API passes instead of a path."""

    value: Any

    def __repr__(self) -> str:
        return str(getattr(self.value, "__name__", "(in memory)"))


class Group(StrEnum):
    """The headings of `--help`, in display order."""

    JOB = "Job"
    DATA = "Data"
    MODEL = "Model"
    OPTIMIZATION = "Optimization"
    AUGMENTATION = "Augmentation"
    HARDWARE = "Hardware"
    TRACKING = "Tracking"


@dataclass(frozen=True)
class Condition:
    """A condition under which a setting has no effect."""

    predicate: Callable[..., object]  # called with the `Settings` instance and any context keywords
    reason: str  # a format string over the settings' values and the same keywords


def declare_setting(
    group: Group,
    default: Any,
    param_type: ParamType,
    help_text: str,
    *,
    separator: str = "",
    accepts_object: bool = False,
    unused_if: Sequence[Condition] = (),
    ignored_if: Sequence[Condition] = (),
) -> Any:
    """Returns a dataclass field that `param_type` parses and validates.

    help_text: Starts with the setting's standard term and a colon.
    separator: Makes the value a tuple, and delimits its items in text.
    accepts_object: Wraps a value that is not a string or path in `InMemory`.
    unused_if: Conditions under which changing the setting is an error. The first match is reported.
    ignored_if: Conditions under which changing it only prints a warning, for options that scripts pass to every job.
    """
    metadata = {
        "group": group,
        "type": param_type,
        "help": help_text,
        "separator": separator,
        "accepts_object": accepts_object,
        "unused_if": unused_if,
        "ignored_if": ignored_if,
    }
    return field(default=default, metadata=metadata)


def choice(*names: str) -> ParamType:
    return click.Choice(names, case_sensitive=False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Validates on construction, so that Python, YAML and the command line accept the same values."""

    def __post_init__(self) -> None:
        for name, setting in self.get_declared_fields().items():
            value = getattr(self, name)
            if value is None and setting.default is None:
                continue
            param_type, separator = setting.metadata["type"], setting.metadata["separator"]
            if setting.metadata["accepts_object"] and not _is_text(value, allow_sequence=bool(separator)):
                value = value if isinstance(value, InMemory) else InMemory(value)
            elif separator:
                items = value if isinstance(value, list | tuple) else [value]
                tokens = [token.strip() for item in items for token in str(item).split(separator)]
                value = tuple(_parse_value(name, param_type, token) for token in tokens if token)
            else:
                value = _parse_value(name, param_type, value)
            object.__setattr__(self, name, value)

    @classmethod
    def get_declared_fields(cls) -> dict[str, Any]:
        return {setting.name: setting for setting in fields(cls) if "type" in setting.metadata}

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_declared_fields()}

    def find_unused_settings(self, **context: Any) -> dict[str, str]:
        """Maps each setting with a matching `unused_if` condition to the reason."""
        return self._match_conditions("unused_if", context)

    def find_ignored_settings(self) -> dict[str, str]:
        """Maps each setting with a matching `ignored_if` condition to the reason."""
        return self._match_conditions("ignored_if", {})

    def _match_conditions(self, metadata_key: str, context: dict[str, Any]) -> dict[str, str]:
        reasons = {}
        for name, setting in self.get_declared_fields().items():
            for condition in setting.metadata[metadata_key]:
                if condition.predicate(self, **context):
                    reasons[name] = condition.reason.format_map(self.values() | context)
                    break
        return reasons


def format_setting(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(format_setting, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def validate_names(names: Iterable[str], valid_names: Iterable[str], source: str) -> None:
    valid_names = list(valid_names)
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(str(name), valid_names, 1)
            hint = f"did you mean {matches[0]!r}?" if matches else "--help lists the settings"
            raise DigitlabError(f"{source} has no setting {name!r}; {hint}")


def _is_text(value: object, allow_sequence: bool) -> bool:
    if allow_sequence and isinstance(value, list | tuple):
        return all(_is_text(item, allow_sequence=False) for item in value)
    return isinstance(value, str | os.PathLike)


def _parse_value(name: str, param_type: ParamType, value: Any) -> Any:
    try:
        # Converts from a string, so that an integer setting rejects 2.5 instead of truncating it to 2.
        parsed = param_type.convert(str(value), None, None)
    except click.BadParameter as error:
        raise DigitlabError(f"{name}: {error.message}") from None
    if isinstance(parsed, float) and not math.isfinite(parsed):
        raise DigitlabError(f"{name}: {value} is not a finite number")
    return parsed
