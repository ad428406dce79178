"""Resolves a command's hardware once, starts executors on demand, and reuses them across steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from digitlab.config.base_options import TrainingOptions
from digitlab.config.hardware import BASELINE_HARDWARE, Hardware
from digitlab.console import print_line
from digitlab.cpu_resources import compute_threads_per_worker, count_logical_cores, count_physical_cores
from digitlab.data.dataset import Dataset
from digitlab.errors import DigitlabError
from digitlab.execution.executor import Executor, InlineExecutor
from digitlab.execution.local_executor import LocalExecutor
from digitlab.execution.ray_executor import RayExecutor
from digitlab.execution.worker_plan import detect_machine, plan_workers
from digitlab.models.family import ModelFamily
from digitlab.tracking.store import Store


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int
    hardware: Hardware

    def __str__(self) -> str:
        return f"{self.count} workers, each {self.hardware}" if self.count > 1 else str(self.hardware)

    def get_settings(self) -> dict[str, object]:
        return {**vars(self.hardware), "workers": self.count}


class ExecutorProvider:
    def __init__(self, options: TrainingOptions, dataset: Dataset, store: Store) -> None:
        if options.cluster and not store.is_server:
            raise DigitlabError("--cluster needs a tracking server that every node can reach; set MLFLOW_TRACKING_URI")
        if options.threads > (core_count := count_logical_cores()) and not options.cluster:
            print_line(
                f"Using {core_count} thread(s) and not {options.threads}, "
                f"because this machine has only {core_count} logical core(s)"
            )
            options = replace(options, threads=core_count)
        self.options, self.dataset = options, dataset
        self._ray_executor: RayExecutor | None = None
        self._local_executors: dict[tuple[int, int], LocalExecutor] = {}  # keyed by (worker count, GPU count)

    @cached_property
    def network_hardware(self) -> Hardware:
        """The local device and precision. Lazy, because it imports torch, which baselines do not need."""
        from digitlab.training.device import diagnose_gpu, resolve_hardware

        options = self.options
        if options.device == "auto" and (diagnosis := diagnose_gpu()):
            print_line(f"Training without CUDA, because {diagnosis}")
        hardware = resolve_hardware(options.device, options.precision, options.threads, self._uses_cuda_graph([]))
        if options.cuda_graph and not hardware.cuda_graph:
            print_line(f"--cuda-graph has no effect here, because the device is {hardware.device}")
        return hardware

    def get_local_hardware(self, worker_count: int = 1, families: Sequence[ModelFamily] = ()) -> Hardware:
        """What each of `worker_count` workers on this machine would train `families` with."""
        hardware = self.network_hardware
        threads = self.options.threads or compute_threads_per_worker(count_physical_cores(), worker_count)
        return replace(hardware, threads=threads, cuda_graph=hardware.cuda_graph and self._uses_cuda_graph(families))

    def count_devices(self) -> int:
        """The workers that a plan may use: one for each GPU, which a planned network fills, or one for each core."""
        options = self.options
        if options.cluster:
            return self._get_cluster_workers(options.cluster, []).count
        machine = detect_machine(*_query_gpus(self.network_hardware.device))
        return plan_workers(machine, 1, False, options.workers).capacity

    def count_workers_per_gpu(self, worker_count: int) -> int:
        """1 on a CPU, or on a cluster."""
        gpu_count, _ = _query_gpus(self.network_hardware.device)
        return math.ceil(worker_count / gpu_count) if gpu_count and not self.options.cluster else 1

    def get_workers(self, task_count: int, runs_inline: bool, families: Sequence[ModelFamily]) -> Workers:
        options, dataset = self.options, self.dataset
        network_families = [family for family in families if family.uses_torch]
        if options.cluster and task_count > 1:
            return self._get_cluster_workers(options.cluster, network_families)
        hardware = self.network_hardware if network_families else BASELINE_HARDWARE
        machine = detect_machine(*_query_gpus(hardware.device))
        pixel_count = math.prod(dataset.shape.image_size)
        memory_estimates = [
            family.estimate_gpu_memory(pixel_count, dataset.images.nbytes) for family in network_families
        ]
        plan = plan_workers(
            machine, task_count, runs_inline, options.workers, options.threads, max(memory_estimates, default=math.inf)
        )
        hardware = replace(
            hardware, threads=plan.threads, cuda_graph=hardware.cuda_graph and self._uses_cuda_graph(network_families)
        )
        if plan.workers == 1:
            return Workers(InlineExecutor(dataset), 1, hardware)
        key = plan.capacity, machine.gpus
        if key not in self._local_executors:
            self.stop()
            self._local_executors[key] = LocalExecutor(dataset, *key)
        return Workers(self._local_executors[key], plan.workers, hardware)

    def stop(self) -> None:
        while self._local_executors:
            _, executor = self._local_executors.popitem()
            executor.stop()
        if cluster := self._ray_executor:
            self._ray_executor = None
            cluster.stop()

    def _uses_cuda_graph(self, network_families: Sequence[ModelFamily]) -> bool:
        """Off by default for custom networks, whose Python control flow a captured CUDA graph would freeze."""
        requested = self.options.cuda_graph
        return all(family.supports_cuda_graph for family in network_families) if requested is None else requested

    def _get_cluster_workers(self, address: str, network_families: Sequence[ModelFamily]) -> Workers:
        options = self.options
        threads = options.threads or 1
        if self._ray_executor is None:
            self._ray_executor = RayExecutor(address, self.dataset, options.device in ("auto", "cuda"), threads)
        hardware = Hardware(options.device, options.precision, threads, self._uses_cuda_graph(network_families))
        hardware = hardware if network_families else replace(BASELINE_HARDWARE, threads=threads)
        return Workers(self._ray_executor, options.workers or self._ray_executor.capacity, hardware)


def _query_gpus(device: str) -> tuple[int, int]:
    """The GPU count, and the memory size of the smallest GPU in bytes."""
    if device != "cuda":
        return int(device == "mps"), 0
    from digitlab.training.device import get_gpu_memory_sizes

    memory_sizes = get_gpu_memory_sizes()
    return len(memory_sizes), min(memory_sizes)
