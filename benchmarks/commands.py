"""End-to-end wall time and peak memory of commands, measured from outside the process."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import psutil

from benchmarks import reference_implementations as reference
from benchmarks.training import print_heading, print_row, read_mnist

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
LOG_PATH = ROOT / "build" / "benchmarks" / "commands.log"


def build_command(interface, job, options):
    if interface == "python":
        return [
            sys.executable,
            "-c",
            f"import digitlab; digitlab.{job}(**{ {name: str(value) for name, value in options.items()} })",
        ]
    if interface == "command":
        return [BIN / "digitlab", job, *(f"--{name}={value}" for name, value in options.items())]
    launcher = [BIN / "mlflow", "run", ROOT, "-e", job.replace("pipeline", "main"), "--env-manager", "local"]
    return [*launcher, *(f"-P{name}={value}" for name, value in options.items())]


def get_environment():
    """With compiled bytecode, as an installed package has."""
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": ""}


@contextlib.contextmanager
def use_new_workspace():
    """A working directory with an empty store and cache, so that a command reuses nothing."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        mock.patch.dict(os.environ, DIGITLAB_CACHE=f"{directory}/cache"),
    ):
        yield Path(directory)


def get_total_rss(process):
    """Includes its descendants, except forks, which share their parent's memory."""
    children = [child for child in process.children(recursive=True) if child.cmdline() != child.parent().cmdline()]
    return sum(member.memory_info().rss for member in [process, *children])


def run_timed(command, get_memory=get_total_rss):
    """Seconds, and the peak of the summed memory of all its processes in GB."""
    LOG_PATH.parent.mkdir(parents=True, exist_ok=True)
    with LOG_PATH.open("ab+") as output:
        start_offset = output.tell()
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=output, env=get_environment())
        while process.poll() is None:
            try:
                peak = max(peak, get_memory(process))
                process.wait(0.25)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired, FileNotFoundError, ProcessLookupError):
                continue
        seconds = time.perf_counter() - start
        output.seek(start_offset)
        if process.returncode:
            sys.exit(output.read().decode())
    return seconds, peak / 1e9


def run_job(job, interface="command", **options):
    return run_timed(build_command(interface, job, options))


def get_latest_metrics(job, **settings):
    """The metrics of the job's newest run with those settings."""
    filters = [
        f"tags.`digitlab.job` = '{job}'",
        *(f"params.`settings.{name}` = '{value}'" for name, value in settings.items()),
    ]
    return mlflow.search_runs(filter_string=" and ".join(filters), max_results=1, output_format="list")[0].data.metrics


def measure_baselines(data):
    reference_results = reference.measure_classical(*read_mnist(data))
    seconds, _ = run_job("baseline", data=data)
    total = sum(reference_seconds for reference_seconds, _ in reference_results.values())
    print_heading("Baseline", "digitlab", "`classical`")
    for model, (reference_seconds, accuracy) in reference_results.items():
        metrics = get_latest_metrics("baseline", model=model)
        print_row(
            model,
            f"{metrics['test_accuracy']:.2%} in {metrics['train_seconds']:.1f} s",
            f"{accuracy:.2%} in {reference_seconds:.1f} s",
        )
    print_row("all three", f"{seconds:.0f} s for the whole command ({total / seconds:.1f}x)", f"{total:.0f} s")


def measure_overhead(data, device):
    """Every time excludes `train_seconds`."""
    (images, labels), test = read_mnist(data)
    # Shifted copies, because identical images are treated as duplicates.
    shifts = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)] + [(2, 0)]
    larger = np.concatenate([np.roll(images, shift, (1, 2)) for shift in shifts])
    np.savez("ten-times.npz", x_train=larger, y_train=np.tile(labels, 10), x_test=test[0], y_test=test[1])
    print_heading("`sprint`, excluding training", "`mlflow run`", "Command", "Python", "Peak memory")
    run_job("cnn", recipe="sprint", device=device)  # creates the store
    for name, location in {"sample": "sample", "MNIST": data, "ten times MNIST": "ten-times.npz"}.items():
        cells = []
        for interface in ("mlflow", "command", "python"):
            seconds, memory = run_job("cnn", interface, recipe="sprint", data=location, device=device)
            cells.append(f"{seconds - get_latest_metrics('cnn')['train_seconds']:.1f} s")
        print_row(name, *cells, f"{memory:.1f} GB")
    imports = np.mean([run_timed([sys.executable, "-c", "import torch, mlflow"])[0] for _ in range(3)])
    print(f"\n`import torch, mlflow`: {imports:.1f} s")
    print(f"`digitlab --help`: {min(run_timed([BIN / 'digitlab', '--help'])[0] for _ in range(3)):.2f} s")
