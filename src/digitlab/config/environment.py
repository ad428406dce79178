"""Sets the environment variables that libraries read: defaults before the first job, and temporary overrides."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping

MAX_HUB_TIMEOUT_SECONDS = 86_400
_HUB_TIMEOUT_VARIABLES = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"


def set_environment_defaults() -> None:
    """Keeps the user's values, except for timeouts that would overflow."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # no network access unless a server is configured
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _clamp_hub_timeouts()


@contextlib.contextmanager
def override_environment(**values: str | None) -> Iterator[None]:
    """A value of None unsets the variable."""
    previous_values = {name: os.environ.get(name) for name in values}
    _update_environment(values)
    try:
        yield
    finally:
        _update_environment(previous_values)


def _update_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _clamp_hub_timeouts() -> None:
    """huggingface_hub's HTTP client raises OverflowError on a timeout of years, which fails every download."""
    constants = sys.modules.get("huggingface_hub.constants")
    for name in _HUB_TIMEOUT_VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > MAX_HUB_TIMEOUT_SECONDS:
            os.environ[name] = str(MAX_HUB_TIMEOUT_SECONDS)
        if getattr(constants, name, 0) > MAX_HUB_TIMEOUT_SECONDS:  # imported before digitlab
            setattr(constants, name, MAX_HUB_TIMEOUT_SECONDS)
