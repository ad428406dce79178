"""Worker processes that draw figures. matplotlib holds the GIL, so threads would gain nothing.

Workers are new interpreters, because a fork of a threaded process can deadlock. They are started when a job starts,
so that their imports overlap with data loading and training. They never import the caller's `__main__`, so notebooks
and scripts without a guard work.
"""

import contextlib
import gc
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar

from digitlab.cpu_resources import count_logical_cores

MAX_WORKERS = 2  # one each for the validation and test splits; the calling process draws any others
MAX_TASK_BYTES = 256 * 2**20  # a worker holds a copy of a task's arrays, so larger tasks run in the calling process
_ACKNOWLEDGMENT = b"digitlab: ready\n"

type DrawTask = Callable[[], object]


class _Worker:
    """A process that reads pickled tasks from stdin. It exits at EOF, so it cannot outlive a killed parent."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a failed task is repeated in the calling process, which reports the error
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self._sender = ThreadPoolExecutor(1)
        self._sender.submit(self._read_acknowledgment)  # until the imports finish, tasks stay queued and cancelable

    def submit(self, task: DrawTask) -> Future[bool]:
        """The result is whether the worker completed `task`."""
        import matplotlib.font_manager

        rc_params = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
        return self._sender.submit(self._send_request, (task, rc_params, matplotlib.font_manager.fontManager.ttflist))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._sender.shutdown()
        with contextlib.suppress(OSError), self._process:  # closes the pipes; flushing stdin may fail
            pass

    def _send_request(self, request: object) -> bool:
        assert self._process.stdin
        buffers: list[pickle.PickleBuffer] = []
        try:
            size = len(pickle.dumps(request, 5, buffer_callback=buffers.append))  # does not copy the arrays
            if size + sum(memoryview(buffer).nbytes for buffer in buffers) > MAX_TASK_BYTES:
                return False
            pickle.dump(request, self._process.stdin, 5)
            self._process.stdin.flush()
        except (OSError, pickle.PicklingError, TypeError, AttributeError):
            return False
        return self._read_acknowledgment()

    def _read_acknowledgment(self) -> bool:
        """Skips any other output. False if the worker has exited."""
        assert self._process.stdout
        return any(line.endswith(_ACKNOWLEDGMENT) for line in self._process.stdout)


_workers: ContextVar[Sequence[_Worker]] = ContextVar("drawing_workers", default=())


@contextlib.contextmanager
def start_drawing_workers() -> Iterator[None]:
    """Provides workers to `draw_in_background` until the block ends. Starts none on a single core."""
    workers: list[_Worker] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_workers.reset, _workers.set(workers))
        with contextlib.suppress(OSError):
            for _ in range(min(MAX_WORKERS, count_logical_cores() - 1)):
                workers.append(stack.enter_context(contextlib.closing(_Worker())))
        yield


@contextlib.contextmanager
def draw_in_background(tasks: Sequence[DrawTask]) -> Iterator[None]:
    """Completes all `tasks` by the end of the block.

    A task that no worker has started by then, or that failed in a worker, runs in the calling process.
    """
    workers = _workers.get()
    try:
        futures = [worker.submit(task) for task, worker in zip(tasks, itertools.cycle(workers))]
        yield
        # In reverse, because workers take their tasks from the front.
        for task, future in reversed(list(itertools.zip_longest(tasks, futures))):
            if future is None or future.cancel() or not future.result():
                task()
    except BaseException:
        for worker in workers:  # so that none writes to a directory that the caller is about to upload or delete
            worker.kill()
        raise


def _serve_requests() -> None:
    gc.set_threshold(100_000)  # the default threshold slows down the imports
    import matplotlib.font_manager

    import digitlab.reports.model  # noqa: F401

    while True:
        sys.stdout.buffer.write(_ACKNOWLEDGMENT)
        sys.stdout.buffer.flush()
        try:
            task, rc_params, matplotlib.font_manager.fontManager.ttflist = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        with matplotlib.rc_context(rc_params):
            task()
        del task  # frees its arrays


if __name__ == "__main__":
    _serve_requests()
