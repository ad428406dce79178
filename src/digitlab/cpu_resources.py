"""The CPU cores and threads that this process may use."""

import joblib

MAX_THREADS = 8  # small networks do not train faster with more threads


def count_physical_cores() -> int:
    """Respects the process's CPU affinity and the container's CPU quota."""
    return int(joblib.cpu_count(only_physical_cores=True))


def count_logical_cores() -> int:
    """The thread limit: above it, oneDNN's threads spin-wait on each other and run up to 100 times slower."""
    return int(joblib.cpu_count())


def compute_threads_per_worker(core_count: int, worker_count: int) -> int:
    return max(1, min(MAX_THREADS, core_count // worker_count))


def get_default_thread_count() -> int:
    """Returns the thread count for a single worker."""
    return compute_threads_per_worker(count_physical_cores(), 1)
