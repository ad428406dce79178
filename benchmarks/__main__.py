"""Prints the tables of docs/performance.md. Run it on an idle machine."""

import contextlib
import os
import tempfile
from pathlib import Path

import click
import mlflow
import torch

from benchmarks import (
    commands,
    competitions,
    contention,
    deployment,
    deployment_monitoring,
    jobs,
    memory,
    photographs,
    pretrained,
    serving,
    time_limits,
    training,
)

BENCHMARKS = (
    "engine",
    "baselines",
    "overhead",
    "jobs",
    "busy",
    "compare",
    "serving",
    "large-photographs",
    "memory",
    "unlabeled",
    "other-unlabeled",
    "distill",
    *deployment_monitoring.BENCHMARKS,
    *competitions.BENCHMARKS,
    *pretrained.BENCHMARKS,
    *time_limits.BENCHMARKS,
)


@click.command(help=__doc__)
@training.data_option
@training.device_option
@click.option("--kannada", type=click.Path(True, path_type=Path), help="Directory of Kannada-MNIST's IDX files.")
@click.option("--bangla", type=click.Path(True, path_type=Path), help="Directory of Bangla numerals, for drift.")
@click.option("--cifar", type=click.Path(True, path_type=Path), help="Directory of CIFAR-10's image files.")
@click.option("--fashion", type=click.Path(True, path_type=Path), help="Directory of Fashion-MNIST's IDX files.")
@click.option("--flowers", type=click.Path(True, path_type=Path), help="Directory of Flowers-102's image files.")
@click.option("--steel", type=click.Path(True, path_type=Path), help="Directory of the steel defects' image files.")
@click.option("--limit", "limits", multiple=True, type=float, help="A time limit, as a fraction of T. Unset: all four.")
@click.option("--seeds", default=3, show_default=True, help="Seeds per ensemble, standard pipeline and 100-label run.")
@click.option("--only", multiple=True, type=click.Choice(BENCHMARKS), help="Run only these benchmarks.")
def main(data, device, limits, seeds, only, **paths):
    data = data.resolve()
    directories = {name: path and path.resolve() for name, path in paths.items()} | {"mnist": data}
    selected = [name for name in only or BENCHMARKS if directories.get(name.partition("-")[0], data)]
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DIGITLAB_STUDY_STORAGE"):
        os.environ.pop(name, None)
    with commands.use_new_workspace():
        if "engine" in selected:
            training.measure_engine(data, device)
        if "overhead" in selected:
            commands.measure_overhead(data, device)
        if "jobs" in selected:
            jobs.measure_jobs(data)
        if "busy" in selected:
            contention.measure_busy_machine(data)
        if "baselines" in selected:
            commands.measure_baselines(data)
        if "serving" in selected:
            serving.measure_serving(data)
        if "large-photographs" in selected:
            photographs.measure_large_photographs(device)
        if "memory" in selected:
            memory.measure_memory(device)
        if "other-unlabeled" in selected:
            deployment.measure_other_unlabeled_sets(directories, device)
        if "distill" in selected:
            deployment.measure_distillation(data, device)
        if "kannada-drift" in selected:
            deployment_monitoring.measure_drift(directories, device)
        if "review" in selected:
            deployment_monitoring.measure_review(directories, device, range(seeds))
        competition_names, pretrained_names, limit_names = (
            [name for name in selected if name in module.BENCHMARKS]
            for module in (competitions, pretrained, time_limits)
        )

        def measure_reference_seconds():
            torch_device = torch.device(training.resolve_hardware(device, "auto", 1).device)
            return training.measure_notebook_seconds(training.read_mnist(data)[0], torch_device)

        if competition_names or pretrained_names or "unlabeled" in selected:
            reference_seconds = measure_reference_seconds()
            print(f"\nT = {reference_seconds:.0f} s")
        if "unlabeled" in selected:
            deployment.measure_semi_supervised(data, seeds, reference_seconds, device)
        if competition_names:
            competitions.measure_competitions(
                competition_names, data, seeds, reference_seconds, device, directories["kannada"], directories["cifar"]
            )
        if pretrained_names:
            pretrained.measure_pretrained(pretrained_names, reference_seconds, device, directories)
        if limit_names:
            fractions = limits or time_limits.LIMIT_LABELS
            time_limits.measure_time_limits(limit_names, fractions, measure_reference_seconds, device, directories)
    if "compare" in selected:
        with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
            mlflow.set_tracking_uri(f"sqlite:///{temporary_directory}/mlflow.db")
            contention.measure_compare(data)


if __name__ == "__main__":
    main()
