"""Logs MLflow's system metrics to a run, unless `MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING` is false."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import psutil
from mlflow.environment_variables import (
    MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING,
    MLFLOW_SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING,
    MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL,
)
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from digitlab.errors import DigitlabError
from digitlab.tracking.store import STORE_ERRORS, Store

_DEFAULT_INTERVAL_SECONDS = 10  # as in MLflow


@contextlib.contextmanager
def log_system_metrics(store: Store, run_id: str) -> Iterator[None]:
    stop_event = threading.Event()
    try:
        is_enabled = not MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.defined or MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get()
        interval = MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL.get() or _DEFAULT_INTERVAL_SECONDS
        sample_count = MLFLOW_SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING.get() or 1
    except ValueError as error:
        raise DigitlabError(str(error)) from None
    if is_enabled:
        arguments = store, run_id, interval, sample_count, stop_event
        threading.Thread(target=_sample_until_stopped, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _sample_until_stopped(
    store: Store, run_id: str, interval: float, sample_count: int, stop_event: threading.Event
) -> None:
    """Replaces the monitor's own loop, which initializes the GPU even for a short run and exits at a store error."""
    psutil.cpu_percent()  # measures from the thread's previous call
    if stop_event.wait(interval):
        return
    monitor = SystemMetricsMonitor(run_id, tracking_uri=store.uri)
    for sample_number in itertools.count(1):
        with contextlib.suppress(*STORE_ERRORS):
            monitor.collect_metrics()
            if sample_number % sample_count == 0:
                monitor.publish_metrics(monitor.aggregate_metrics())
                monitor.mlflow_logger.flush()
        if stop_event.wait(interval):
            return
