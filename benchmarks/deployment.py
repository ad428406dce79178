"""Semi-supervised training from few labels, and distillation of the MNIST ensemble to an int8 file."""

import time

import mlflow
import numpy as np
import onnxruntime

from benchmarks.commands import get_latest_metrics, run_job, use_new_workspace
from benchmarks.deployment_monitoring import read_splits
from benchmarks.training import print_heading, print_row, read_mnist

LABEL_COUNT, UNLABELED_COUNT = 100, 10_000
TIMED_IMAGE_COUNT = 1000


def measure_semi_supervised(mnist, seed_count, reference_seconds, device):
    """A seed draws the rows, whatever their classes, and seeds the training."""
    (images, labels), test = read_mnist(mnist)
    print_heading("Seed", "Labels alone", "With `--unlabeled`", "Time")
    for seed in range(seed_count):
        labeled, unlabeled, _ = np.split(
            np.random.default_rng(seed).permutation(len(labels)), [LABEL_COUNT, LABEL_COUNT + UNLABELED_COUNT]
        )
        train = images[labeled], labels[labeled]
        *accuracies, seconds = compare_with_unlabeled(train, images[unlabeled], test, seed=seed, device=device)
        print_row(seed, *accuracies, f"{seconds:.0f} s = T/{reference_seconds / seconds:.1f}")


def measure_other_unlabeled_sets(directories, device):
    print_heading("Labels", "5,000 unlabeled images", "Labels alone", "With `--unlabeled`")
    for title, description, *data in iterate_unlabeled_cases(directories):
        print_row(title, description, *compare_with_unlabeled(*data, device=device)[:2])


def iterate_unlabeled_cases(directories):
    """Yields two titles, the labeled rows, the unlabeled images, and 5,000 other training rows to score."""
    for name, label_count in (("mnist", 100), ("fashion", 200), ("cifar", 1000)):
        if not directories.get(name):
            continue
        images, labels = read_splits(directories[name])["train"]
        rng = np.random.default_rng(0)
        labeled, scored, pool = np.split(rng.permutation(len(labels)), [label_count, label_count + 5000])
        pools = {"Of the same data": images[pool[:5000]]}
        if name == "mnist":
            is_kept = rng.random(len(pool)) < 0.75 ** labels[pool].astype(int)
            pools = {"Each digit 0.75 times as frequent as the last": images[pool[is_kept][:5000]]}
            if directories.get("kannada"):
                kannada = rng.permutation(read_splits(directories["kannada"])["train"][0])
                pools["Half are Kannada digits"] = np.concatenate([images[pool[:2500]], kannada[:2500]])
        for description, unlabeled in pools.items():
            train, test = ((images[rows], labels[rows]) for rows in (labeled, scored))
            yield f"{label_count:,} of {name}", description, train, unlabeled, test


def compare_with_unlabeled(train, unlabeled, test, **options):
    """Returns `cnn`'s accuracy without and with `--unlabeled`, and the latter's seconds."""
    accuracies = []
    with use_new_workspace():
        np.savez("few.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
        np.save("unlabeled.npy", unlabeled)
        for unlabeled_option in ({}, {"unlabeled": "unlabeled.npy"}):
            seconds, _ = run_job("cnn", data="few.npz", **options, **unlabeled_option)
            accuracies.append(f"{get_latest_metrics('cnn')['test_accuracy']:.2%}")
    return *accuracies, seconds


def measure_distillation(mnist, device):
    _, test = read_mnist(mnist)
    print_heading("Model", "Seconds to train", "File size", "Test accuracy", "One image", "In a batch")
    with use_new_workspace() as directory:
        teacher = "models:/digitlab-bench/1"
        for job, options, quantize in (("ensemble", {}, "none"), ("distill", {"model": teacher}, "int8")):
            seconds, _ = run_job(job, data=mnist, name="bench", device=device, **options)
            run_id = mlflow.search_runs(filter_string=f"tags.`digitlab.job` = '{job}'")["run_id"][0]
            run_job("export", data=mnist, model=run_id, quantize=quantize, output="model.onnx")
            print_row(f"`{job}`", f"{seconds:.0f}", *describe_onnx_file(directory / "model.onnx", *test))


def describe_onnx_file(path, images, labels):
    """Its size, its accuracy, and its time for each image on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def predict(rows, batch_size):
        batches = np.split(rows, len(rows) // batch_size)
        return np.concatenate([session.run(None, {session.get_inputs()[0].name: batch})[0] for batch in batches])

    accuracy, latencies = np.mean(predict(images, 100).argmax(1) == labels), []
    for batch_size in (1, 100):
        start = time.perf_counter()
        predict(images[:TIMED_IMAGE_COUNT], batch_size)
        latencies.append(f"{1000 * (time.perf_counter() - start) / TIMED_IMAGE_COUNT:.3f} ms")
    return f"{path.stat().st_size / 1000:,.0f} kB", f"{accuracy:.2%}", *latencies
