"""`--json`: reserves stdout for one JSON object, and redirects all other output to stderr."""

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, TextIO

import click

from digitlab.errors import OutputClosedError

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


class JsonOutput:
    def __init__(self) -> None:
        self._original_stdout: tuple[TextIO, int] | None = None  # the stream, and a duplicate of its descriptor

    def redirect_stdout(self) -> None:
        """Redirects the file descriptor too, which native libraries and child processes write to."""
        sys.stdout.flush()
        self._original_stdout = sys.stdout, os.dup(_STDOUT_DESCRIPTOR)
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        sys.stdout = sys.stderr

    def restore_stdout(self) -> None:
        if self._original_stdout:
            (sys.stdout, descriptor), self._original_stdout = self._original_stdout, None
            sys.stdout.flush()  # text written to `sys.__stdout__` belongs on stderr
            os.dup2(descriptor, _STDOUT_DESCRIPTOR)
            os.close(descriptor)

    def write_fields(self, fields: Mapping[str, Any]) -> None:
        """Has no effect unless stdout is redirected."""
        if not self._original_stdout:
            return
        line = format_json(fields)
        self.restore_stdout()
        try:
            print(line, flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)  # discards the rest of the buffer
            raise OutputClosedError("its output was closed") from None
        finally:
            self.redirect_stdout()


def print_json(fields: Mapping[str, Any]) -> None:
    """Prints the current command's result, if it has `--json`."""
    click.get_current_context().ensure_object(JsonOutput).write_fields(fields)


def format_json(fields: Mapping[str, Any]) -> str:
    """One line of ASCII. Tables become lists of records; missing and non-finite values, null; other objects, text."""
    import numpy as np
    import pandas as pd

    def convert_value(value: Any) -> Any:
        match value:
            case np.generic() | np.ndarray():
                return convert_value(value.tolist())
            case float():
                return value if math.isfinite(value) else None
            case None | int() | str():
                return value
            case pd.DataFrame():
                return convert_value(value.to_dict("records"))
            case Mapping():
                return {str(key): convert_value(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(convert_value, value))
        return None if value is pd.NA or value is pd.NaT else str(value)

    return json.dumps(convert_value(fields), allow_nan=False)
