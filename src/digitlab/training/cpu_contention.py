"""Stops GNU OpenMP (libgomp) from spin-waiting while other processes compete for the CPU.

Between operations, libgomp's threads spin, which on idle cores can halve the time of a small step. Under contention
they spin waiting for a descheduled thread, and a step takes several times as long. The spin count is fixed when
libgomp loads, but it is throttled while libgomp has more threads than there are cores.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_SAMPLE_SECONDS = 0.1
_CONTENTION_FRACTION = 0.25  # of `_SAMPLE_SECONDS` that threads spend waiting in the run queue
_MIN_THROTTLE_SECONDS, _MAX_THROTTLE_SECONDS = 0.25, 10.0


@contextlib.contextmanager
def monitor_cpu_contention(thread_count: int) -> Iterator[Callable[[], None]]:
    """Yields a callback to call between steps. It changes no result, and its threads end with the context."""
    if thread_count == 1 or sys.platform != "linux":
        yield lambda: None
        return
    with contextlib.closing(_run_monitor(thread_count)) as monitor:
        yield monitor.__next__


def _run_monitor(thread_count: int) -> Generator[None, None, None]:
    throttle_seconds = _MIN_THROTTLE_SECONDS
    while True:
        start_time, initial_wait = time.monotonic(), _read_run_queue_seconds()
        yield from _yield_for(_SAMPLE_SECONDS)
        if _read_run_queue_seconds() - initial_wait < _CONTENTION_FRACTION * (time.monotonic() - start_time):
            throttle_seconds = _MIN_THROTTLE_SECONDS
            continue
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_oversubscribe_cores, thread_count).result()
            yield from _yield_for(throttle_seconds)
        throttle_seconds = min(3 * throttle_seconds, _MAX_THROTTLE_SECONDS)


def _yield_for(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def _read_run_queue_seconds() -> float:
    """The total run-queue wait of this process's threads. Without `schedstat`, reports constant contention."""
    wait_seconds = []
    for thread_directory in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            wait_seconds.append(int((thread_directory / "schedstat").read_bytes().split()[1]) / 1e9)
    return sum(wait_seconds) if wait_seconds else time.monotonic()


def _oversubscribe_cores(thread_count: int) -> None:
    """Starts more OpenMP threads than there are cores. They sleep until the calling thread exits."""
    torch.set_num_threads((os.cpu_count() or 1) + 1)
    torch.ones(2**17)  # large enough to run in parallel, which starts the threads
    torch.set_num_threads(thread_count)
