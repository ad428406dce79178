"""The `Executor` interface, its in-process implementation, and iteration over futures in completion order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from digitlab.data.dataset import Dataset

_POLL_TIMEOUT_SECONDS = 0.25


class Executor(Protocol):
    """Holds one dataset, and calls `function(dataset, *arguments)` in a worker."""

    def submit[Value](self, function: Callable[..., Value], *arguments: Any) -> Future[Value]: ...

    def stop(self) -> None:
        """Terminates the workers immediately, including their running tasks."""


class InlineExecutor:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def submit[Value](self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        try:
            future.set_result(function(self.dataset, *arguments))
        except Exception as error:  # re-raised by future.result()
            future.set_exception(error)
        return future

    def stop(self) -> None:
        pass


def iterate_completed[Key, Value](
    max_concurrency: int, submissions: Iterator[tuple[Key, Future[Value]]]
) -> Iterator[tuple[Key, Future[Value]]]:
    """Advances `submissions` only when a worker is free, so that a submission can depend on earlier results."""
    running: dict[Future[Value], Key] = {}
    while True:
        running |= {future: key for key, future in itertools.islice(submissions, max_concurrency - len(running))}
        if not running:
            return
        # Without a timeout, wait() misses Ctrl-C on Windows, and signals raised by another thread.
        for future in wait(running, _POLL_TIMEOUT_SECONDS, FIRST_COMPLETED).done:
            yield running.pop(future), future


def map_unordered[Value](
    executor: Executor, max_concurrency: int, function: Callable[..., Value], calls: Iterable[tuple[Any, ...]]
) -> Iterator[tuple[int, Value]]:
    """Yields each call's index and result on completion. The first exception propagates and stops submission."""
    submissions = ((index, executor.submit(function, *arguments)) for index, arguments in enumerate(calls))
    return ((index, future.result()) for index, future in iterate_completed(max_concurrency, submissions))
