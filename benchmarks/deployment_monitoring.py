"""Drift detection rates on batches of 300, and the accuracy from `--review-count` against random labels."""

import contextlib
import io

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from PIL import Image

import digitlab
from benchmarks.commands import use_new_workspace
from benchmarks.training import print_heading, print_row
from digitlab.config.fields import InMemory
from digitlab.data.raw_data import open_raw_data
from digitlab.data.read_options import ReadOptions
from digitlab.data.source import Source
from digitlab.execution.prediction_inputs import read_input_object
from digitlab.experiments.drift_summary import DriftMonitor
from digitlab.tracking.loading import LoadedModel

BENCHMARKS = "kannada-drift", "review"
BATCH_SIZE, BATCH_COUNT = 300, 500
TRAINING_ROW_COUNT = 40_000  # the other 20,000 rows of the training split are in-distribution batches
STATISTICS = "confidence", "classes", "ood"


def read_splits(directory):
    with open_raw_data(directory, ReadOptions()) as raw:
        splits = Source.from_raw_data(raw).splits
        return {name: (np.array(split.images), split.labels) for name, split in splits.items()}


def run_quietly(job, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return job(*arguments, **options)


def measure_drift(directories, device):
    """Also tests Bangla numerals if `directories` has "bangla"."""
    splits = {name: read_splits(directories[name]) for name in ("mnist", "kannada")}
    batches = {
        "mnist": {"MNIST's test split": splits["mnist"]["test"][0], "Kannada": splits["kannada"]["test"][0]},
        "kannada": {
            "Kannada's test split": splits["kannada"]["test"][0],
            "Dig": splits["kannada"]["dig"][0],
            "MNIST": splits["mnist"]["test"][0],
        },
    }
    if directories.get("bangla"):  # as image files, so that they are cropped to MNIST's geometry
        batches["mnist"]["Bangla"] = list(map(Image.fromarray, read_splits(directories["bangla"])["train"][0]))
    print_heading("Model", "Batches of 300", "Detected", "Confidence", "Classes", "OOD score", "As one batch")
    for name, pools in batches.items():
        images, labels = splits[name]["train"]
        train_rows, held_out_rows = np.split(np.random.default_rng(0).permutation(len(labels)), [TRAINING_ROW_COUNT])
        with use_new_workspace() as workspace:
            data = {"train": (images[train_rows], labels[train_rows])}
            model_id = run_quietly(digitlab.cnn, data, epochs=2, device=device).model_uri.removeprefix("models:/")
            client = MlflowClient(f"sqlite:///{workspace}/mlflow.db")
            monitor = DriftMonitor.from_model(LoadedModel(client.get_logged_model(model_id).artifact_location), None)
        for title, pool in ({"Held-out training rows": images[held_out_rows]} | pools).items():
            print_row(name, title, *measure_detection_rates(monitor, pool))


def measure_detection_rates(monitor, pool):
    model, rng = monitor.model, np.random.default_rng(0)
    batch = read_input_object(InMemory(pool), model, ReadOptions())
    images, probabilities = batch.inputs[model.shape], model.get_probabilities(model.predictor.predict(batch.inputs))

    def list_detected(rows):
        rows = rows[monitor.select_rows(batch.hashes[rows])]
        return list(monitor.select_detected(monitor.compare_batch(images[rows], probabilities[rows])))

    results = [list_detected(rng.choice(len(images), BATCH_SIZE, replace=False)) for _ in range(BATCH_COUNT)]
    rates = [
        np.mean(list(map(bool, results))),
        *(np.mean([name in result for result in results]) for name in STATISTICS),
    ]
    return [*(f"{rate:.1%}" for rate in rates), ", ".join(list_detected(np.arange(len(images)))) or "no drift"]


def measure_review(directories, device, seeds):
    """From 10 labels of each MNIST class. The pool is the rest of the training split."""
    splits = read_splits(directories["mnist"])
    print_heading("Seed", "100 labels", "Plus 600 random", "Plus 300 from `--review-count`")
    for seed in seeds:
        with use_new_workspace():
            print_row(seed, *(f"{accuracy:.2%}" for accuracy in measure_labeling_round(splits, seed, device)))


def measure_labeling_round(splits, seed, device):
    images, labels = splits["train"]
    order = np.random.default_rng(seed).permutation(len(labels))
    labeled_rows = np.concatenate([order[labels[order] == label][:10] for label in np.unique(labels)])
    pool = order[~np.isin(order, labeled_rows)]
    data = {"train": (images[labeled_rows], labels[labeled_rows]), "test": splits["test"]}
    options = {"augment": True, "seed": seed, "device": device}
    initial = run_quietly(digitlab.cnn, data, **options)
    review_path = run_quietly(digitlab.predict, images[pool], model=initial.model_uri, review_count=300).path
    table = pd.read_csv(review_path)
    table.assign(label=labels[pool[table["image"]]]).to_csv(review_path, index=False)
    random_rows = {"train": (images[pool[:600]], labels[pool[:600]])}
    retrained = [run_quietly(digitlab.cnn, data, extra=extra, **options) for extra in (random_rows, review_path)]
    return [result.metrics["test_accuracy"] for result in (initial, *retrained)]
