"""The Python API: one function per job, with a signature derived from the job's options."""

import contextlib
import gc
import importlib
import inspect
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from digitlab.config.base_options import JobOptions, NetworkOptions
from digitlab.config.initialization import Initialization
from digitlab.config.options import JOBS, Distill, Promote
from digitlab.config.unused_settings import (
    describe_unused_options,
    validate_settings_before_loading,
    validate_settings_used,
)
from digitlab.errors import PromotionDeclinedError

if TYPE_CHECKING:
    from torch import nn

    from digitlab.execution.result import Result

GC_THRESHOLD = 2_000_000


def run_job(name: str, values: Mapping[str, Any]) -> "Result":
    """The entry point of the CLI and the Python API. Validates the options before importing heavy libraries."""
    start_time = time.time()  # a time limit includes the imports
    options = _parse_options(JOBS[name], values)
    validate_settings_before_loading(options)
    with _raise_gc_threshold():
        result = _run_in_session(name, options, start_time)
    # Raised after the session, so that the run is closed as finished.
    if isinstance(options, Promote) and options.require_promotion and not result.promoted:
        error = PromotionDeclinedError(f"require_promotion: the gate declined the candidate: {result.reason}")
        error.result = result
        raise error
    return result


def _run_in_session(name: str, options: JobOptions, start_time: float) -> "Result":
    from digitlab.console import print_line
    from digitlab.execution.session import open_session

    with open_session(options, start_time) as session:
        if options.recipes:
            options = session.resolve_options(options)
        validate_settings_used(options)
        for line in describe_unused_options(options):
            print_line(line)
        result: Result = importlib.import_module(f"digitlab.jobs.{name}").run(options, session)
    return result


@contextlib.contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Imports create about a million long-lived objects, and garbage collection over them takes over a second."""
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def load_networks(model: "str | os.PathLike[str]", network: object = None) -> "list[nn.Module]":
    """Loads a logged model's networks, which map images in [0, 1] of shape (rows, channels, height, width) to logits.

    model: A model URI or run ID.
    network: For a custom network, the factory that was passed for training.
    """
    from digitlab.execution.network_loading import load_model_networks

    return load_model_networks(NetworkOptions.parse({"network": network}), str(model))


def _parse_options(job: type[JobOptions], values: Mapping[str, Any]) -> JobOptions:
    run_ids = re.findall(r"(?<![^\s,'])[0-9a-f]{32}(?![^\s,'])", str(values.get("recipe", "")))
    if not (run_ids and "recipe" in job.get_declared_fields()):
        options = job.parse(values)
        if job is not Distill:
            return options
        validate_settings_before_loading(options)
        from digitlab.execution.teacher_options import inherit_teacher_options

        inherited = inherit_teacher_options(values)
        return job.parse({**values, **inherited}, Initialization(inherited_options=frozenset(inherited)))
    from digitlab.execution.reproduce_run import reproduce_options
    from digitlab.execution.session import open_session

    with open_session(JobOptions()) as session:
        return reproduce_options(job, values, run_ids, session.store)


def get_positional_option(job: type[JobOptions]) -> str:
    return "inputs" if "inputs" in job.get_declared_fields() else "data"


def _create_job_function(name: str) -> Callable[..., "Result"]:
    """Type checkers read the same keywords from `__init__.pyi`."""
    job = JOBS[name]
    options = job.get_declared_fields()
    settings = options | job.get_recipe_settings()
    positional_name = get_positional_option(job)

    def job_function(source: Any = None, /, **values: Any) -> "Result":
        return run_job(name, {positional_name: source, **values})

    parameters = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=options[key].default if key in options else None)
        for key in settings
    ]
    job_function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    job_function.__name__ = job_function.__qualname__ = name
    job_function.__doc__ = "\n".join(
        [f"{job.__doc__}\n", *(f"{key}: {setting.metadata['help']}" for key, setting in settings.items())]
    )
    return job_function


ablate = _create_job_function("ablate")
adapt = _create_job_function("adapt")
baseline = _create_job_function("baseline")
cnn = _create_job_function("cnn")
compare = _create_job_function("compare")
distill = _create_job_function("distill")
ensemble = _create_job_function("ensemble")
evaluate = _create_job_function("evaluate")
explore = _create_job_function("explore")
export = _create_job_function("export")
mlp = _create_job_function("mlp")
pipeline = _create_job_function("pipeline")
predict = _create_job_function("predict")
probe = _create_job_function("probe")
promote = _create_job_function("promote")
search = _create_job_function("search")
submit = _create_job_function("submit")
