"""Drawing workers: the same figures as the calling process draws, a fallback for each failure, no process left."""

import contextlib
import os
import subprocess
import sys
from functools import partial

import matplotlib
import numpy as np
import psutil
import pytest
from drawing_tasks import append_pid, append_pid_and_sleep, exit_in_worker
from harness import start_process, wait_until

from digitlab.reports import background
from digitlab.reports.background import draw_in_background, start_drawing_workers
from digitlab.reports.model import SplitPredictions, report_split

SCRIPT = """
import pathlib, sys
from digitlab.reports import background

print("started", flush=True)
background.count_logical_cores = lambda: 2
with background.start_drawing_workers(), background.draw_in_background([pathlib.Path("figure").touch]):
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(background, "count_logical_cores", lambda: 2)


def read_pids(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


def list_child_pids():
    return {child.pid for child in psutil.Process().children()}


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_without_workers_each_task_runs_once_in_the_calling_process(tmp_path):
    with draw_in_background([partial(append_pid, tmp_path / name) for name in "ab"]):
        pass
    assert [read_pids(tmp_path / name) for name in "ab"] == [[os.getpid()]] * 2


def test_a_single_core_starts_no_worker(monkeypatch):
    monkeypatch.setattr(background, "count_logical_cores", lambda: 1)
    initial_pids = list_child_pids()
    with start_drawing_workers():
        assert list_child_pids() == initial_pids


def test_a_worker_that_is_still_importing_is_not_waited_for(tmp_path):
    with start_drawing_workers(), draw_in_background([partial(append_pid, tmp_path / "a")]):
        pass
    assert read_pids(tmp_path / "a") == [os.getpid()]


def test_a_worker_draws_identical_figures_without_a_fork_and_exits_with_the_block(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (40, 8, 8), np.uint8), rng.integers(0, 3, 40)
    probabilities = rng.dirichlet(np.ones(3), 40)
    predictions = SplitPredictions("val", ["a", "ж", "ಮ"], images, labels, np.arange(40), None, probabilities)
    tasks = [partial(report_split, tmp_path / "worker", predictions, 1.5), partial(append_pid, tmp_path / "pid")]
    with matplotlib.rc_context({"axes.facecolor": "yellow"}), start_drawing_workers(), draw_in_background(tasks):
        report_split(tmp_path / "caller", predictions, 1.5)
        wait_until(lambda: read_pids(tmp_path / "pid"))
    (pid,) = read_pids(tmp_path / "pid")
    assert not psutil.pid_exists(pid)
    actual, expected = (
        {path.name: path.read_bytes() for path in (tmp_path / name / "val").iterdir()} for name in ("worker", "caller")
    )
    assert "confusion_matrix.png" in actual
    assert actual == expected


def test_oversized_and_unpicklable_tasks_run_in_the_calling_process(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "MAX_TASK_BYTES", 2**22)
    tasks = [
        partial(append_pid, tmp_path / "oversized", np.zeros(2**22, np.uint8)),
        lambda: append_pid(tmp_path / "unpicklable"),
        partial(append_pid, tmp_path / "small"),
    ]
    with start_drawing_workers(), draw_in_background(tasks):
        wait_until(lambda: read_pids(tmp_path / "small"))
    assert read_pids(tmp_path / "oversized") == read_pids(tmp_path / "unpicklable") == [os.getpid()]


def test_after_a_worker_dies_tasks_run_and_raise_in_the_calling_process(tmp_path):
    with start_drawing_workers():
        with draw_in_background([partial(exit_in_worker, tmp_path / "a", os.getpid())]):
            wait_until(lambda: read_pids(tmp_path / "a"))
        assert read_pids(tmp_path / "a")[1:] == [os.getpid()]
        with pytest.raises(FileNotFoundError), draw_in_background([(tmp_path / "missing" / "a").touch]):
            pass


def test_an_error_in_the_block_kills_a_busy_worker(tmp_path):
    with start_drawing_workers():
        with (
            contextlib.suppress(KeyboardInterrupt),
            draw_in_background([partial(append_pid_and_sleep, tmp_path / "a")]),
        ):
            (pid,) = wait_until(lambda: read_pids(tmp_path / "a"))
            raise KeyboardInterrupt
        assert not psutil.pid_exists(pid)


def test_a_script_without_a_main_guard_runs_once_and_its_worker_exits_when_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with start_process([sys.executable, "script.py"], cwd=tmp_path, stdin=subprocess.PIPE) as script:
        wait_until((tmp_path / "figure").exists)
        workers = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        assert workers
        wait_until(lambda: all(map(has_exited, workers)))
        assert script.stdout.read() == "started\n"
