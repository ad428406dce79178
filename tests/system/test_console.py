import io
import re
from unittest import mock

import pandas as pd
from rich.console import Console

from digitlab import console
from digitlab.console import estimate_total_seconds, format_progress, print_table, show_progress


def test_table_aligns_wide_characters_escapes_newlines_and_redacts_credentials(capsys):
    names = ["\u65e5\u672c", "two\nlines", "[bold]"]
    table = pd.DataFrame({"name": names, "loss": [12.5, None, 0.25], "at": ["", "", "http://me:pw@host"]})
    print_table(pd.concat([table, table]), max_rows=3)
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == [
        "name           loss  at",
        "\u65e5\u672c        12.5000",
        "two\\nlines",
        "[bold]       0.2500  http://***@host",
        "... and 3 more rows",
    ]


def test_the_estimated_time_counts_the_tasks_of_parallel_workers_as_one_round():
    assert [estimate_total_seconds(60, completed, 8, worker_count=2) for completed in (1, 2)] == [240, 240]
    assert estimate_total_seconds(60, 2, 8, worker_count=1) == 240


def test_an_exceeded_estimate_is_not_shown_as_an_eta_of_zero():
    assert [format_progress(90, seconds) for seconds in (30, -5)] == ["0:01:30 elapsed, ETA 0:00:30", "0:01:30 elapsed"]


def test_a_planned_time_gives_an_eta_before_the_first_task_finishes():
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=120)
    with mock.patch.object(console, "_console", terminal), show_progress("members", total_seconds=7230) as advance:
        advance(0, 1)
    assert re.search(r"0 of 1, 0:00:\d\d elapsed, ETA 2:00:", terminal.file.getvalue())
