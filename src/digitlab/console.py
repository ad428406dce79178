"""Console output: lines, tables and progress bars, with credentials redacted."""

import _thread
import contextlib
import datetime
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from digitlab.errors import OutputClosedError

if TYPE_CHECKING:
    import pandas as pd

_PROGRESS_INTERVAL_SECONDS = 30


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())  # avoids a BrokenPipeError at exit
        raise OutputClosedError("its output was closed")


_console = _Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def redact_secrets(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    for name, secret in os.environ.items():
        if len(secret) >= 6 and re.fullmatch(r"(MLFLOW|AWS|POSTGRES|PG|RAY)\w*(PASSWORD|TOKEN|SECRET\w*)", name):
            text = text.replace(secret, "***")
    return text


def sanitize_text(text: str) -> str:
    return _escape_control_characters(redact_secrets(text))


def _escape_control_characters(text: str) -> str:
    """Prevents a label or file name from moving the cursor or inserting a line break."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def print_line(line: str) -> None:
    _console.print(sanitize_text(line), soft_wrap=True)


def print_table(table: "pd.DataFrame", max_rows: int = 40) -> None:
    """Never truncates a long row. Avoids `rich.Table`, which takes seconds for 10,000 rows."""
    visible_rows = _merge_interval_columns(table.head(max_rows))
    columns = [_format_column(str(name), column) for name, column in visible_rows.items()]
    header, *rows = map("  ".join, zip(*columns, strict=True))
    _console.out(redact_secrets(header), style="bold")
    if rows:
        _console.out(redact_secrets("\n".join(rows)))
    if len(table) > max_rows:
        print_line(f"... and {len(table) - max_rows:,} more rows")


def _format_column(name: str, column: "pd.Series") -> list[str]:
    cells = [_escape_control_characters(name), *(_format_cell(name, value) for value in column)]
    width = max(map(cell_len, cells))
    is_numeric = column.dtype.kind in "iuf"
    paddings = (" " * (width - cell_len(cell)) for cell in cells)
    return [padding + cell if is_numeric else cell + padding for cell, padding in zip(cells, paddings, strict=True)]


def _merge_interval_columns(table: "pd.DataFrame") -> "pd.DataFrame":
    """Merges the columns NAME_low and NAME_high into the column NAME."""
    for name in [name for name in table if f"{name}_low" in table]:
        bound_columns = [f"{name}_low", f"{name}_high"]
        cells = [format_interval(*values) for values in table[[name, *bound_columns]].itertuples(index=False)]
        table = table.assign(**{str(name): cells}).drop(columns=bound_columns)
    return table


def format_interval(value: float, low: float, high: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.4f}" if math.isnan(low) else f"{value:.4f} ({low:.4f}-{high:.4f})"


def _format_cell(column: str, value: object) -> str:
    if isinstance(value, float):
        decimals = 1 if column.endswith(("seconds", "MB")) else 4
        return "" if math.isnan(value) else f"{value:.{decimals}f}"
    return "" if value is None else _escape_control_characters(str(value))


def format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(max(0, seconds))))


def format_progress(elapsed_seconds: float, remaining_seconds: float | None) -> str:
    """An estimate that has been exceeded is omitted."""
    eta = "" if remaining_seconds is None or remaining_seconds <= 0 else f", ETA {format_duration(remaining_seconds)}"
    return f"{format_duration(elapsed_seconds)} elapsed{eta}"


@contextlib.contextmanager
def print_periodically(get_line: Callable[[], str], interval_seconds: float) -> Iterator[None]:
    """From a thread, because the main thread may wait for workers for hours."""
    is_finished = threading.Event()

    def print_lines() -> None:
        try:
            while not is_finished.wait(interval_seconds):
                print_line(get_line())
        except OutputClosedError:
            _thread.interrupt_main()

    threading.Thread(target=print_lines, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


def estimate_total_seconds(elapsed_seconds: float, completed: int, total: int, worker_count: int) -> float:
    """As of the last completion. Workers finish their tasks in rounds, so the first result ends a whole round."""
    return elapsed_seconds * math.ceil(total / worker_count) / math.ceil(completed / worker_count)


class _CallbackColumn(ProgressColumn):
    def __init__(self, get_text: Callable[[], str]) -> None:
        super().__init__()
        self._get_text = get_text

    def render(self, task: Task) -> Text:
        return Text(self._get_text())


@contextlib.contextmanager
def show_progress(title: str, worker_count: int = 1, total_seconds: float = 0) -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that takes (completed, total). In a log or a notebook, it prints a line now and then.

    `total_seconds` gives the ETA until the first completion.
    """
    start_time, fraction = time.monotonic(), ""

    def describe_progress() -> str:
        seconds = time.monotonic() - start_time
        return fraction + format_progress(seconds, total_seconds - seconds)

    def record_progress(completed: int, total: int) -> None:
        nonlocal fraction, total_seconds
        fraction = f"{completed:,} of {total:,}, "
        if completed:
            total_seconds = estimate_total_seconds(time.monotonic() - start_time, completed, total, worker_count)
        bar.update(task, completed=completed, total=total)

    columns = TextColumn("{task.description}", markup=False), BarColumn(), _CallbackColumn(describe_progress)
    bar = Progress(*columns, console=_console, transient=True, refresh_per_second=4)
    task = bar.add_task(sanitize_text(title), total=None)
    lines = print_periodically(lambda: f"  {title}: {describe_progress()}", _PROGRESS_INTERVAL_SECONDS)
    with bar if _console.is_terminal else lines:
        yield record_progress
