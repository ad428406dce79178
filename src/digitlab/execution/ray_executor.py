"""Executor on a Ray cluster. Ray sends the dataset once to each node, and retries a lost worker's task."""

import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from digitlab.data.dataset import Dataset
from digitlab.errors import DigitlabError, TrainingError

_MAX_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 4


class RayExecutor:
    def __init__(self, address: str, dataset: Dataset, use_gpu: bool, threads: int) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ModuleNotFoundError:
            raise DigitlabError("--cluster needs digitlab's ray extra: pip install '.[ray]'") from None
        self._ray = ray
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _validate_reachable(address)
            # Uploads this package, so that the workers' run fingerprints match this process's.
            environment = {"py_modules": [str(Path(__file__).parents[1])]}
            try:
                ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
            except ConnectionError as error:
                raise DigitlabError(f"cannot join the Ray cluster at {address}: {error}") from None
        resources = ray.cluster_resources()
        gpu_count = int(resources.get("GPU", 0)) if use_gpu else 0
        self.capacity = max(1, gpu_count or int(resources.get("CPU", 1)) // threads)
        # CUDA reads CUDA_VISIBLE_DEVICES once, so a reused worker would keep its first GPU. 0 means no limit.
        max_calls = 1 if gpu_count else 0
        decorator = ray.remote(
            num_cpus=threads, num_gpus=min(gpu_count, 1), max_calls=max_calls, max_retries=_MAX_RETRIES
        )
        self._remote: Any = decorator(_run_task)
        self._dataset = ray.put(dataset)
        self._tasks: list[Any] = []

    def submit[Value](self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        # Credentials are passed as an argument, because Ray displays and logs a runtime environment's variables.
        mlflow_variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        self._tasks.append(self._remote.remote(self._dataset, mlflow_variables, function, arguments))
        future: Future[Value] = Future()
        self._tasks[-1].future().add_done_callback(lambda ray_future: self._forward_result(ray_future, future))
        return future

    def stop(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task, force=True)
        if self._owns_connection:
            self._ray.shutdown()

    def _forward_result[Value](self, ray_future: Future[Value], future: Future[Value]) -> None:
        if (error := ray_future.exception()) is None:
            future.set_result(ray_future.result())
        elif isinstance(error, self._ray.exceptions.RayTaskError):
            future.set_exception(error.cause)
        else:
            future.set_exception(TrainingError(f"the Ray task failed: {str(error).splitlines()[0]}"))


def _validate_reachable(address: str) -> None:
    """Fails fast, because `ray.init` would retry for minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((url.hostname, url.port or 6379), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise DigitlabError(f"no Ray cluster is reachable at {address} ({error})") from None


def _run_task[Value](
    dataset: Dataset, mlflow_variables: dict[str, str], function: Callable[..., Value], arguments: tuple[Any, ...]
) -> Value:
    os.environ.update(mlflow_variables)
    return function(dataset, *arguments)
