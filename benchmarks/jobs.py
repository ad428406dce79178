"""Every job through every interface, with short trainings, to expose each job's overhead."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import run_job
from benchmarks.training import print_heading, print_row, read_mnist

SMALL_ROW_COUNT = 1000
SPRINT = {"recipe": "sprint"}
STEPS = {
    "explore": {},
    "baseline": {"model": "knn"},
    "mlp": {"epochs": 1},
    "cnn": SPRINT,
    "ablate": SPRINT | {"vary": "batch_size=128,256", "seeds": 1},
    "search": SPRINT | {"trials": 2},
    "ensemble": SPRINT | {"members": 2},
    "compare": {},
    "promote": {},
    "adapt": {},
    "evaluate": {},
    "submit": {},
    "predict": {"inputs": "images.npy"},
    "export": {},
}


def time_steps(interface, train, test):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("data").mkdir()
        np.savez("data/set.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
        np.save("images.npy", test[0])
        run_job("clean")  # creates the store
        return [run_job(job, interface, **options)[0] for job, options in STEPS.items()]


def measure_jobs(data):
    large = read_mnist(data)
    small = [[array[:SMALL_ROW_COUNT] for array in split] for split in large]
    titles = {"mlflow": "`mlflow run`", "command": "Command", "python": "Python"}
    columns = {
        f"{title}, {len(splits[0][0]):,} rows": time_steps(interface, *splits)
        for splits in (small, large)
        for interface, title in titles.items()
    }
    print_heading("Job", *columns)
    for job, *seconds in zip(STEPS, *columns.values(), strict=True):
        print_row(f"`{job}`", *(f"{value:.1f} s" for value in seconds))
