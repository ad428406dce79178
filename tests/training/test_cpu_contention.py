"""OpenMP spin-waiting is throttled under CPU contention, and only then."""

import itertools
import os
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import CNN_RECIPES
from digitlab.models.network_fitting import fit_network
from digitlab.training import cpu_contention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has GNU OpenMP")

RNG = np.random.default_rng(0)
ROWS = RNG.integers(256, size=(256, 12, 12), dtype=np.uint8), RNG.integers(3, size=256)
RECIPE = replace(CNN_RECIPES["sprint"], epochs=2, min_steps=0, batch_size=64)


def test_throttling_follows_the_run_queue_wait_and_changes_no_result(monkeypatch):
    monkeypatch.setattr(cpu_contention, "_SAMPLE_SECONDS", 0.001)
    initial_counts = threading.active_count(), torch.get_num_threads()

    def run_training(read_wait_seconds):
        observed_counts, native_thread_counts = set(), []
        existing_thread_ids = set(Path("/proc/self/task").iterdir())
        monkeypatch.setattr(cpu_contention, "_read_run_queue_seconds", read_wait_seconds)

        def record_thread_counts(progress):
            observed_counts.add((threading.active_count() - initial_counts[0], torch.get_num_threads()))
            native_thread_counts.append(len(set(Path("/proc/self/task").iterdir()) - existing_thread_ids))

        return (
            fit_network(RECIPE, ROWS, ROWS, 3, Hardware("cpu", "fp32", 2), 0, record_thread_counts).history,
            observed_counts,
            max(native_thread_counts),
        )

    run_training(lambda: 0)  # starts the threads that training itself needs
    idle_history, idle_counts, idle_thread_count = run_training(lambda: 0)
    contended_history, contended_counts, contended_thread_count = run_training(time.monotonic)
    # GNU OpenMP stops spinning only while it has more threads than there are cores.
    assert idle_thread_count <= os.cpu_count() < contended_thread_count
    assert (idle_counts, contended_counts) == ({(0, 2)}, {(0, 2), (1, 2)})
    assert idle_history == contended_history
    assert (threading.active_count(), torch.get_num_threads()) == initial_counts


def test_an_error_during_throttling_ends_the_extra_threads(monkeypatch):
    monkeypatch.setattr(cpu_contention, "_SAMPLE_SECONDS", 0.001)
    monkeypatch.setattr(cpu_contention, "_read_run_queue_seconds", time.monotonic)
    expected = threading.active_count(), torch.get_num_threads()

    def raise_when_throttled(progress):
        if threading.active_count() > expected[0]:
            raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError, match="interrupted"):
        fit_network(RECIPE, ROWS, ROWS, 3, Hardware("cpu", "fp32", 2), 0, raise_when_throttled)
    assert (threading.active_count(), torch.get_num_threads()) == expected


def test_spinning_stays_off_for_longer_while_contention_lasts(monkeypatch):
    clock, start_times = SimpleNamespace(seconds=0.0), []
    monkeypatch.setattr(cpu_contention, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(cpu_contention, "_read_run_queue_seconds", lambda: clock.seconds)
    monkeypatch.setattr(cpu_contention, "_oversubscribe_cores", lambda thread_count: start_times.append(clock.seconds))
    with cpu_contention.monitor_cpu_contention(2) as after_step:
        for step in range(3000):
            clock.seconds = step / 100
            after_step()
    durations = [end - start - cpu_contention._SAMPLE_SECONDS for start, end in itertools.pairwise(start_times)]
    assert durations == pytest.approx([0.25, 0.75, 2.25, 6.75, 10], abs=0.03)


def test_the_run_queue_wait_is_summed_over_the_threads_that_still_exist(monkeypatch, tmp_path):
    for thread_id, schedstat in {"1": "9000000000 1500000000 7\n", "2": "5 250000000 3\n", "3": None}.items():
        (tmp_path / thread_id).mkdir()
        if schedstat:
            (tmp_path / thread_id / "schedstat").write_text(schedstat)
    monkeypatch.setattr(cpu_contention, "Path", {"/proc/self/task": tmp_path}.get)
    assert cpu_contention._read_run_queue_seconds() == 1.75
