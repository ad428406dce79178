"""Run provenance: the data, code version and settings that every run logs."""

import contextlib
import functools
import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.execution.read_settings import get_data_settings
from digitlab.output_files import write_atomically
from digitlab.tracking import tags
from digitlab.tracking.runs import Run, open_run
from digitlab.tracking.store import Store

_LIBRARIES = "torch", "scikit-learn", "onnxruntime", "numpy", "mlflow", "optuna"


@contextlib.contextmanager
def open_job_run(
    store: Store,
    job: str,
    name: str,
    summary: str,
    parent: str | None,
    dataset: Dataset | None,
    settings: Mapping[str, Any],
    extra_tags: Mapping[str, str] | None = None,
) -> Iterator[Run]:
    run_tags = {tags.JOB: job, **get_version_tags(), **(extra_tags or {})}
    if dataset:
        run_tags |= get_data_tags(dataset) | (
            {tags.LINEAGE: dataset.registered_name} if dataset.registered_name else {}
        )
        settings = {**settings, **get_data_settings(dataset), "metric": settings.get("metric") or dataset.metric_name}
    with open_run(store, name, summary, parent, run_tags) as run:
        run.log_settings(settings)
        if dataset:
            profile = {"num_rows": len(dataset.labels), "shape": dataset.shape, "classes": len(dataset.classes)}
            run.log_dataset(dataset.name, dataset.identity, dataset.location, profile)
        yield run


def get_data_tags(dataset: Dataset) -> dict[str, str]:
    splits = {tags.SPLIT + name: split.digest for name, split in dataset.evaluation_splits.items()}
    return {tags.DATASET: dataset.name, tags.IDENTITY: dataset.identity, tags.GROUPING: dataset.grouping, **splits}


@functools.cache
def get_version_tags() -> dict[str, str]:
    """digitlab's version is a hash of its source, so that editing a checkout invalidates the run cache."""
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = {
        "digitlab": compute_digest(sources),
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
    }
    return {f"version.{name}": value for name, value in versions.items()}


def log_sources(run: Run, sources: Mapping[str, str]) -> None:
    for name, text in sources.items():
        write_atomically(run.artifacts / "network" / Path(name).name, text)
