"""Plans the worker count and the threads per worker for a machine's cores, memory and GPUs."""

import math
from dataclasses import dataclass

import psutil

from digitlab.cpu_resources import compute_threads_per_worker, count_physical_cores

WORKER_BYTES = 1.5 * 2**30
GPU_WORKER_BYTES = 3 * 2**30  # host memory, with the CUDA libraries loaded
MAX_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int  # total rather than available bytes, so that the plan is deterministic
    gpus: int
    gpu_memory: int = 0  # bytes, of the smallest GPU


@dataclass(frozen=True)
class WorkerPlan:
    workers: int
    threads: int
    capacity: int  # the maximum worker count, for later steps with more tasks


def plan_workers(
    machine: Machine,
    task_count: int,
    runs_inline: bool,
    workers: int = 0,
    threads: int = 0,
    gpu_bytes: float = math.inf,
) -> WorkerPlan:
    """`workers` and `threads` are 0 for automatic. `runs_inline` means the tasks cost less than worker startup."""
    capacity = workers or _compute_capacity(machine, gpu_bytes)
    worker_count = 1 if runs_inline and not workers else min(capacity, task_count)
    return WorkerPlan(worker_count, threads or compute_threads_per_worker(machine.cores, worker_count), capacity)


def detect_machine(gpus: int, gpu_memory: int) -> Machine:
    return Machine(count_physical_cores(), psutil.virtual_memory().total, gpus, gpu_memory)


def _compute_capacity(machine: Machine, gpu_bytes: float) -> int:
    """Small networks are bound by Python overhead rather than by the GPU, so several workers share one GPU."""
    if not machine.gpus:
        return max(1, min(machine.cores, int(machine.memory / WORKER_BYTES)))
    host_limit = min(machine.cores, machine.memory / GPU_WORKER_BYTES)
    workers_per_gpu = min(MAX_WORKERS_PER_GPU, machine.gpu_memory / gpu_bytes, host_limit / machine.gpus)
    return machine.gpus * max(1, int(workers_per_gpu))
