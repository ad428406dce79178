"""The long jobs, each in a new store: searches, ensembles, adaptation and whole pipelines."""

import tempfile

import numpy as np

from benchmarks.commands import get_latest_metrics, run_job, use_new_workspace
from benchmarks.training import print_heading, print_row
from digitlab.data.raw_data import open_raw_data
from digitlab.data.read_options import ReadOptions
from digitlab.data.source import Source

BENCHMARKS = (
    "search",
    "ensemble",
    "kannada-ensemble",
    "kannada-pipeline",
    "cifar-cnn",
    "cifar-ensemble",
    "best",
    "kannada-best",
)


def write_kaggle_kannada(directory, path):
    """Kaggle's test table is half of the public test split. Its labels are kept for scoring only."""
    with open_raw_data(directory, ReadOptions()) as raw:
        splits = Source.from_raw_data(raw).splits
    half = np.random.RandomState(1).permutation(10_000)[:5_000]
    arrays = {}
    for name, split in splits.items():
        rows = half if name == "test" else slice(None)
        arrays |= {f"x_{name}": split.images[rows], f"y_{name}": split.labels[rows]}
    np.savez(path, **arrays)
    return path


def get_steps(name, mnist, kannada, kaggle_kannada, cifar):
    """Returns (title, job, options) tuples."""
    return {
        "search": [("`search`, 20 trials, MNIST", "search", {"data": mnist})],
        "ensemble": [("`ensemble`, MNIST", "ensemble", {"data": mnist})],
        "kannada-ensemble": [
            ("`ensemble`, Kannada", "ensemble", {"data": kannada}),
            (
                "`adapt --to dig`, from that",
                "adapt",
                {"data": kannada, "to": "dig", "model": "models:/digitlab-bench/1"},
            ),
        ],
        "kannada-pipeline": [("`pipeline`, Kaggle's Kannada", "pipeline", {"data": kaggle_kannada})],
        "cifar-cnn": [("`cnn`, CIFAR-10", "cnn", {"data": cifar})],
        "cifar-ensemble": [("`ensemble`, CIFAR-10", "ensemble", {"data": cifar})],
        "best": [("`pipeline --effort best`, MNIST", "pipeline", {"data": mnist, "effort": "best"})],
        "kannada-best": [
            ("`pipeline --effort best`, Kaggle's Kannada", "pipeline", {"data": kaggle_kannada, "effort": "best"})
        ],
    }[name]


def measure_competitions(names, mnist, seeds, reference_seconds, device, kannada, cifar):
    print_heading("Command", "Seeds", "Unadapted", "Adapted", "Time", "Peak memory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        kaggle_kannada = kannada and write_kaggle_kannada(kannada, f"{temporary_directory}/kannada.npz")
        for name in names:
            steps = get_steps(name, mnist, kannada, kaggle_kannada, cifar)
            seed_count = 1 if name.endswith(("best", "search")) else seeds
            by_seed = [_run_steps(steps, seed, device) for seed in range(seed_count)]
            for (title, *_), results in zip(steps, zip(*by_seed, strict=True), strict=True):
                seconds, memory, unadapted, adapted = zip(*results, strict=True)
                time = f"{np.mean(seconds):.0f} s = T/{reference_seconds / np.mean(seconds):.1f}"
                print_row(
                    title,
                    seed_count,
                    _format_accuracies(unadapted),
                    _format_accuracies(adapted),
                    time,
                    f"{max(memory):.1f} GB",
                )


def _run_steps(steps, seed, device):
    results = []
    with use_new_workspace():
        for _, job, options in steps:
            seconds, memory = run_job(job, name="bench", seed=seed, device=device, **options)
            metrics = get_latest_metrics(job)
            adapted = {
                split: metrics[f"{split}_accuracy"] for split in ("test", "dig") if f"{split}_adapted" in metrics
            }
            unadapted_metrics = {} if job == "adapt" else get_latest_metrics(job.replace("pipeline", "ensemble"))
            unadapted = {
                split: unadapted_metrics[f"{split}_accuracy"]
                for split in ("test", "dig")
                if f"{split}_accuracy" in unadapted_metrics
            }
            results.append((seconds, memory, unadapted, adapted))
    return results


def _format_accuracies(by_seed):
    cells = []
    for split in dict.fromkeys(split for scores in by_seed for split in scores):
        values = [scores[split] for scores in by_seed if split in scores]
        value_range = f" ({min(values):.2%} to {max(values):.2%})" if len(values) > 1 else ""
        cells.append(f"{split} {np.mean(values):.2%}{value_range}")
    return ", ".join(cells)
