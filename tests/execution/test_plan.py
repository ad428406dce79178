import math
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from digitlab.config.recipes import CNN_RECIPES
from digitlab.execution.worker_plan import (
    MAX_WORKERS_PER_GPU,
    WORKER_BYTES,
    Machine,
    WorkerPlan,
    plan_workers,
)
from digitlab.models.network_families import create_network_family

GB = 2**30


@pytest.mark.parametrize(
    ("machine", "arguments", "expected"),
    [
        (Machine(2, 24 * GB, 0), {"task_count": 10}, WorkerPlan(2, 1, 2)),
        (Machine(2, 24 * GB, 0), {"task_count": 1}, WorkerPlan(1, 2, 2)),
        (Machine(2, 24 * GB, 0), {"task_count": 10, "runs_inline": True}, WorkerPlan(1, 2, 2)),
        (
            Machine(2, 24 * GB, 0),
            {"task_count": 10, "runs_inline": True, "workers": 4, "threads": 3},
            WorkerPlan(4, 3, 4),
        ),
        (Machine(64, 256 * GB, 0), {"task_count": 3}, WorkerPlan(3, 8, 64)),
        (Machine(16, 6 * GB, 0), {"task_count": 10}, WorkerPlan(4, 4, 4)),
        (Machine(16, 128 * GB, 4), {"task_count": 10}, WorkerPlan(4, 4, 4)),
        (Machine(16, 128 * GB, 1, 80 * GB), {"task_count": 8, "gpu_bytes": 2 * GB}, WorkerPlan(4, 4, 4)),
        (Machine(16, 128 * GB, 1, 80 * GB), {"task_count": 8, "gpu_bytes": 50 * GB}, WorkerPlan(1, 8, 1)),
        (Machine(2, 30 * GB, 2, 15 * GB), {"task_count": 8, "gpu_bytes": 2 * GB}, WorkerPlan(2, 1, 2)),
        (Machine(8, 7 * GB, 1, 24 * GB), {"task_count": 8, "gpu_bytes": 2 * GB}, WorkerPlan(2, 4, 2)),
    ],
)
def test_workers_fit_the_cores_memory_and_gpus(machine, arguments, expected):
    assert plan_workers(machine, **{"runs_inline": False} | arguments) == expected


memory_sizes = st.integers(1, 1024).map(lambda count: count * GB)
machines = st.builds(Machine, st.integers(1, 256), memory_sizes, st.integers(0, 16), memory_sizes)


@settings(derandomize=True, max_examples=400, database=None, deadline=None)
@given(machines, st.integers(1, 500), memory_sizes | st.just(math.inf))
def test_a_plan_uses_every_gpu_and_stays_within_core_and_memory_limits(machine, task_count, gpu_bytes):
    plan = plan_workers(machine, task_count, False, gpu_bytes=gpu_bytes)
    assert plan.workers == min(task_count, plan.capacity) >= max(1, min(task_count, machine.gpus))
    assert 1 <= plan.workers * plan.threads <= max(machine.cores, machine.gpus)
    if plan.capacity > max(1, machine.gpus):
        assert plan.capacity * WORKER_BYTES <= machine.memory
    if machine.gpus:
        workers_per_gpu, remainder = divmod(plan.capacity, machine.gpus)
        assert not remainder
        assert workers_per_gpu == 1 or (
            workers_per_gpu <= MAX_WORKERS_PER_GPU and workers_per_gpu * gpu_bytes <= machine.gpu_memory
        )
    larger_machine = replace(machine, cores=2 * machine.cores, memory=2 * machine.memory)
    assert plan_workers(larger_machine, task_count, False, gpu_bytes=gpu_bytes).workers >= plan.workers


def test_gpu_memory_estimate_is_low_only_for_small_built_in_networks():
    def estimate_memory(**overrides):
        family = create_network_family(replace(CNN_RECIPES["worn"], **overrides), factory=mock.sentinel.factory)
        return family.estimate_gpu_memory(28 * 28, 50_000_000)

    assert estimate_memory() < 3 * GB
    for overrides in ({"width": 16}, {"batch_size": 8192}, {"made_by": "mine.py:make"}, {"layers": "d40000 d40000"}):
        assert estimate_memory(**overrides) > 8 * GB
