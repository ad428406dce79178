"""`pipeline --minutes` from scratch at limits that grow fourfold, beside airbench94, with a plot of error by time."""

import tempfile

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from benchmarks import reference_implementations as reference
from benchmarks.commands import ROOT, get_latest_metrics, run_job, use_new_workspace
from benchmarks.competitions import write_kaggle_kannada
from benchmarks.training import print_heading, print_row
from digitlab.data.raw_data import open_raw_data
from digitlab.data.read_options import ReadOptions
from digitlab.data.source import Source
from digitlab.training.device import DTYPES, resolve_hardware

BENCHMARKS = "kannada-limits", "fashion-limits", "cifar-limits", "mnist-limits", "cifar-airbench"
LIMIT_LABELS = {1 / 32: "T/32", 1 / 8: "T/8", 1 / 2: "T/2", 2: "2T"}  # by fraction of T
AIRBENCH_LIMIT_FRACTION = 0.55  # of airbench94's training time; reading and scoring leave at most half for training
MIN_AIRBENCH_SECONDS = 120  # on a GPU, a fraction of its time is too short a limit for a whole pipeline
OUTPUT_DIRECTORY = ROOT / "build" / "benchmarks"
PUBLISHED_RESULTS = {
    "kannada": ("Kaggle's Kannada", "Kaggle's first place", 0.9936),
    "fashion": ("Fashion-MNIST", "ResNet-20 with cutout, 200 epochs", 0.955),
    "cifar": ("CIFAR-10, as JPEG", "airbench94 on lossless images", 0.94),
    "mnist": ("MNIST", "Byerly et al.", 0.9987),
}


def measure_time_limits(names, fractions, measure_reference_seconds, device, directories):
    """Measures T before each row, because the machine's speed drifts over the hours that they take."""
    print_heading("`pipeline --minutes`", "Limit", "Time used", "Training, summed", "Unadapted", "Test accuracy")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for dataset_name in (name.partition("-")[0] for name in names if name.endswith("limits")):
            data = directories[dataset_name]
            if dataset_name == "kannada":
                data = write_kaggle_kannada(data, f"{temporary_directory}/kannada.npz")
            for fraction in fractions:
                reference_seconds = measure_reference_seconds()
                seconds, accuracy = measure_pipeline(dataset_name, data, fraction * reference_seconds, device)
                record_result(dataset_name, "digitlab", fraction, seconds / reference_seconds, accuracy)
    if "cifar-airbench" in names:
        reference_seconds = measure_reference_seconds()
        seconds, accuracy = measure_airbench(directories["cifar"], device)
        print_row("cifar, airbench94", "", "", f"{seconds:.0f} s", "", f"{accuracy:.2%}")
        record_result("cifar", "airbench94", None, seconds / reference_seconds, accuracy)
        if seconds > MIN_AIRBENCH_SECONDS:
            limit = AIRBENCH_LIMIT_FRACTION * seconds
            seconds, accuracy = measure_pipeline("cifar", directories["cifar"], limit, device)
            record_result("cifar", "digitlab", None, seconds / reference_seconds, accuracy)


def measure_pipeline(dataset_name, data, limit, device):
    """Returns the command's seconds and its test accuracy."""
    with use_new_workspace():
        seconds, _ = run_job("pipeline", data=data, minutes=limit / 60, pretrained="false", device=device)
        ensemble, accuracy = get_latest_metrics("ensemble"), get_latest_metrics("pipeline")["test_accuracy"]
    times = f"{limit:.0f} s", f"{seconds:.0f} s = {seconds / limit:.0%}", f"{ensemble['train_seconds']:.0f} s"
    print_row(dataset_name, *times, f"{ensemble['test_accuracy']:.2%}", f"{accuracy:.2%}")
    return seconds, accuracy


def record_result(dataset_name, recipe, limit, time, accuracy):
    """Updates the table and the plot, because all rows take longer than a working day. Times are fractions of T."""
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = OUTPUT_DIRECTORY / "error_by_time.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    rows.append({"data": dataset_name, "recipe": recipe, "limit": limit, "time": time, "accuracy": accuracy})
    table = pd.DataFrame(rows).drop_duplicates(["data", "recipe", "limit"], keep="last")
    table.to_csv(path, index=False)
    plot_error_by_time(table, path.with_suffix(".png"))


def measure_airbench(cifar, device):
    with open_raw_data(cifar, ReadOptions()) as raw:
        splits = Source.from_raw_data(raw).splits
    train, test = (
        (np.array(splits[name].images), np.unique(splits[name].labels, return_inverse=True)[1])
        for name in ("train", "test")
    )
    hardware = resolve_hardware(device, "auto", 1)
    return reference.measure_airbench(train, test, torch.device(hardware.device), DTYPES[hardware.precision])


def plot_error_by_time(table, path):
    datasets = table.groupby("data", sort=False)
    figure = Figure(figsize=(3.6 * len(datasets), 3), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True):
        for recipe, points in rows.sort_values("time").groupby("recipe", sort=False):
            axes.plot(points["time"], 100 * (1 - points["accuracy"]), "o-", label=recipe)
        title, publication, accuracy = PUBLISHED_RESULTS[name]
        axes.axhline(100 * (1 - accuracy), color="gray", linestyle="--", label=publication)
        axes.set(title=title, xscale="log", xlim=(1 / 50, 3), xlabel="time used", ylabel="test error (%)")
        axes.set_xticks(list(LIMIT_LABELS), LIMIT_LABELS.values())
        axes.minorticks_off()
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.legend(fontsize="x-small", loc="lower left")
    figure.savefig(path, dpi=120)
