"""Executor with local worker processes. It uses joblib's loky, which works in notebooks and unguarded scripts."""

import contextlib
import functools
import gc
import os
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from joblib.externals import loky

from digitlab.data.dataset import Dataset
from digitlab.errors import TrainingError
from digitlab.execution.process_lifetime import on_process_exit
from digitlab.execution.shared_pickle import dump_shared, load_shared
from digitlab.temp_directories import create_temporary_directory, remove_abandoned_directories


class LocalExecutor:
    """One process pool per worker, because a shared pool fails every task when one process is killed."""

    def __init__(self, dataset: Dataset, worker_count: int, gpu_count: int) -> None:
        self._resources = contextlib.ExitStack()
        self._dataset_file = self._resources.enter_context(create_temporary_directory()) / "dataset"
        self._dataset = dataset  # keeps its files in the image store from being evicted
        dump_shared(dataset, self._dataset_file)
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = visible_devices.split(",") if visible_devices else [str(index) for index in range(gpu_count)]
        self._gpu_ids = gpu_ids[:gpu_count]
        self._thread_pool = ThreadPoolExecutor(worker_count)
        self._processes: dict[int, loky.ProcessPoolExecutor] = {}
        self._idle_slots: queue.PriorityQueue[int] = queue.PriorityQueue()  # the lowest slots map to different GPUs
        self._lock = threading.Lock()
        self._is_stopped = False
        for slot in range(worker_count):
            self._idle_slots.put(slot)

    def submit[Value](self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        return self._thread_pool.submit(self._run_in_idle_slot, function, arguments)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        for process in list(self._processes.values()):
            process.shutdown(kill_workers=True)
        self._thread_pool.shutdown(cancel_futures=True)
        self._resources.close()
        remove_abandoned_directories()  # those of the killed workers

    def _run_in_idle_slot[Value](self, function: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
        slot = self._idle_slots.get()
        try:
            with self._lock:
                if self._is_stopped:
                    raise CancelledError
                future: Future[Value] = self._get_process(slot).submit(
                    _run_task, self._dataset_file, function, arguments
                )
            return future.result()
        except loky.process_executor.TerminatedWorkerError:
            del self._processes[slot]
            raise TrainingError("a worker was killed, most likely for lack of memory; try fewer --workers") from None
        finally:
            self._idle_slots.put(slot)

    def _get_process(self, slot: int) -> loky.ProcessPoolExecutor:
        if slot not in self._processes:
            # Training sets its own thread count; all other BLAS calls are limited to one core.
            environment = {"OPENBLAS_NUM_THREADS": "1"}
            if self._gpu_ids:
                environment["CUDA_VISIBLE_DEVICES"] = self._gpu_ids[slot % len(self._gpu_ids)]
            self._processes[slot] = loky.ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
            )
        return self._processes[slot]


def _initialize_worker(parent_pid: int) -> None:
    # Ctrl-C reaches the whole process group, and the parent stops its workers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Training retains freed memory deliberately. Disables loky's leak detection, which has no public setting.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = 2**62
    gc.set_threshold(100_000)  # avoids repeated garbage collection during imports
    on_process_exit(parent_pid, lambda: os._exit(1))


def _run_task[Value](dataset_file: Path, function: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
    return function(_load_dataset(dataset_file), *arguments)


@functools.cache
def _load_dataset(dataset_file: Path) -> Dataset:
    """Memory-mapped, so that all workers share one copy of the images."""
    dataset: Dataset = load_shared(dataset_file)
    return dataset
