import json
import os
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from harness import TINY_NETWORK, download_artifact, get_description, get_settings, list_runs, read_predictions
from sample_data import (
    build_table_rows,
    load_mnist_digits,
    load_small_digits,
    write_competition,
    write_evaluation_labels,
    write_rows,
)

import digitlab
from digitlab.config.options import Cnn
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network

IMAGES, LABELS = load_small_digits()
SMALL_GRID = {"trees": 10, "depths": 0, "svm_c": 5, "grid_rows": 200, "threads": 1}


@pytest.fixture(scope="module")
def data(shared_workspace):
    return write_competition(shared_workspace / "digits")


@pytest.fixture(scope="module")
def cnn_result(data):
    return digitlab.cnn(data, tta=3, **TINY_NETWORK)


def list_artifacts(run_id, directory):
    return {path.name for path in download_artifact(run_id, directory).iterdir()}


def test_a_run_logs_settings_curves_metrics_data_and_versions(cnn_result):
    run = cnn_result.run
    assert run.info.status == "FINISHED"
    assert {"val_accuracy", "val_log_loss", "dig_accuracy", "train_seconds", "parameters"} <= set(cnn_result.metrics)
    assert cnn_result.metrics["val_accuracy"] > 0.9
    assert [run.data.params[f"settings.{name}"] for name in ("augment", "batch_size", "device")] == [
        "true",
        "64",
        "cuda" if torch.cuda.is_available() else "cpu",
    ]
    assert [point.step for point in mlflow.MlflowClient().get_metric_history(run.info.run_id, "epoch/val_loss")] == [
        1,
        2,
        3,
    ]
    assert run.inputs.dataset_inputs[0].dataset.digest == run.data.tags["digitlab.identity"]
    assert run.data.tags["version.torch"] in torch.__version__


def test_every_labeled_split_gets_a_complete_report(cnn_result):
    figures = {
        "confusion_matrix",
        "scores_by_class",
        "confidence_and_calibration",
        "confused_pairs",
        "mistakes",
        "sample_predictions",
    }
    for split in ("val", "dig"):
        assert {f"{name}.png" for name in figures} <= list_artifacts(cnn_result.run_id, f"reports/{split}")
    assert "likely_mislabelled.png" in list_artifacts(cnn_result.run_id, "reports/val")
    assert list_artifacts(cnn_result.run_id, "predictions") == {"val.npz", "dig.npz", "test.npz", "oof.csv"}
    confusion = pd.read_csv(
        download_artifact(cnn_result.run_id, "reports/dig/confusion_matrix.csv"), index_col=0
    ).to_numpy()
    assert confusion.trace() / confusion.sum() == cnn_result.metrics["dig_accuracy"]


def test_metrics_match_the_logged_model_with_test_time_augmentation(cnn_result):
    predictions = cnn_result.model.predict(IMAGES[1500:])
    assert np.mean(predictions["label"] == LABELS[1500:]) == cnn_result.metrics["dig_accuracy"]
    true_probabilities = predictions.filter(like="p_").to_numpy()[np.arange(len(predictions)), LABELS[1500:]]
    assert -np.log(true_probabilities).mean() == pytest.approx(cnn_result.metrics["dig_log_loss"], 1e-4)
    val_predictions = read_predictions(cnn_result.run_id)
    assert np.array_equal(
        cnn_result.model.predict(IMAGES[val_predictions["rows"]])["label"], val_predictions["probabilities"].argmax(1)
    )
    assert np.array_equal(LABELS[val_predictions["rows"]], val_predictions["labels"])


def test_the_same_seed_gives_the_same_model_regardless_of_test_and_dig_labels(shared_workspace):
    """On the CPU, because GPU kernels are nondeterministic."""
    first, second = (
        digitlab.cnn(
            write_evaluation_labels(write_competition(shared_workspace / "labeled"), shuffled),
            device="cpu",
            **TINY_NETWORK,
        )
        for shuffled in (False, True)
    )
    assert (
        first.metrics["test_accuracy"]
        > 0.8
        > 0.3
        > max(second.metrics["test_accuracy"], second.metrics["dig_accuracy"])
    )
    pd.testing.assert_frame_equal(second.model.predict(IMAGES), first.model.predict(IMAGES), check_exact=True)


def test_another_seed_gives_another_model_on_the_same_validation_rows(cnn_result, data):
    first, other = (
        read_predictions(cnn_result.run_id),
        read_predictions(digitlab.cnn(data, tta=3, seed=1, **TINY_NETWORK).run_id),
    )
    assert np.array_equal(first["rows"], other["rows"])
    assert not np.array_equal(first["probabilities"], other["probabilities"])


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (
            digitlab.mlp,
            {"layers": "d256 relu", "epochs": 60, "batch_size": 32, "augment": False, "focus": 0, "threads": 1},
        ),
        (digitlab.baseline, {"model": "knn", "neighbors": 1, "threads": 1}),
        (digitlab.baseline, {"model": "forest", "folds": 3, "trees": 10, "depths": 0, "grid_rows": 200, "threads": 1}),
    ],
    ids=["mlp", "knn", "forest-folds"],
)
def test_validation_probabilities_are_out_of_sample(job, options, shared_workspace):
    """Random labels can be memorized but not predicted."""
    labels = np.random.default_rng(0).integers(0, 10, 400)
    result = job(write_rows(shared_workspace / "noise.csv", build_table_rows(IMAGES[:400], labels)), **options)
    assert np.mean(result.model.predict(IMAGES[:400])["label"] == labels) > 0.6
    assert result.metrics["val_accuracy"] < 0.3


def test_the_model_predicts_identically_without_digitlab_and_torch(cnn_result, tmp_path):
    model_directory = mlflow.artifacts.download_artifacts(cnn_result.model_uri, dst_path=tmp_path / "model")
    np.save(tmp_path / "images.npy", np.resize(IMAGES[1500:], (10_000, 8, 8)))
    code = (
        "import sys; sys.modules.update(digitlab=None, torch=None, sklearn=None, onnx=None); import mlflow, numpy;"
        f"model, x = mlflow.pyfunc.load_model({model_directory!r}), numpy.load('images.npy');"
        "print([model.predict(batch)['label'].tolist() for batch in (x[:1], x)])"
    )
    single_prediction, batch_predictions = json.loads(
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    )
    expected = np.resize(read_predictions(cnn_result.run_id, "dig")["probabilities"].argmax(1), 10_000).tolist()
    assert (single_prediction, batch_predictions) == (expected[:1], expected)
    assert not [name for *_, names in os.walk(model_directory) for name in names if name.endswith((".pkl", ".pt"))]
    assert "onnxruntime==" in (tmp_path / "model" / "requirements.txt").read_text()


def test_the_logged_recipe_and_weights_rebuild_the_network(data, tmp_path):
    result = digitlab.mlp(data, recipe="funnel", epochs=2, threads=1)
    network = build_network(
        Cnn(recipe=str(download_artifact(result.run_id, "recipe.yaml"))).resolve_recipe(), Shape(1, 8, 8), 10
    )
    mlflow.artifacts.download_artifacts(result.model_uri, dst_path=tmp_path)
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "artifacts" / "parts" / "0.safetensors"))
    probabilities = network.eval()(torch.from_numpy(IMAGES[1500:])[:, None] / 255).softmax(1).detach()
    np.testing.assert_allclose(probabilities, read_predictions(result.run_id, "dig")["probabilities"], atol=1e-4)


@pytest.mark.slow
def test_cross_validation_logs_a_child_run_per_fold_and_their_mean_model(data):
    result = digitlab.cnn(data, folds=3, workers=2, **TINY_NETWORK)
    children = [run for run in list_runs("fold") if run.data.tags["mlflow.parentRunId"] == result.run_id]
    scores = [child.data.metrics["val_accuracy"] for child in children]
    assert len(children) == 3
    assert result.metrics["folds/val_accuracy_mean"] == pytest.approx(np.mean(scores))
    assert result.metrics["folds/val_accuracy_std"] == pytest.approx(np.std(scores, ddof=1))
    assert sorted(read_predictions(result.run_id)["rows"]) == list(range(1000))
    mean = np.mean([read_predictions(child.info.run_id, "dig")["probabilities"] for child in children], 0)
    assert np.array_equal(result.model.predict(IMAGES[1500:])["label"], mean.argmax(1))


@pytest.mark.parametrize("recipe", ["default", "pca95"])
@pytest.mark.slow
def test_all_baselines_run_with_their_grids_logged(recipe, data):
    result = digitlab.baseline(data, recipe=recipe, **SMALL_GRID)
    assert set(result.table["model"]) == {"knn", "svm", "forest"}
    assert (result.table["val_accuracy"] > 0.85).all()
    grids = {
        row.model: pd.read_csv(download_artifact(row.run_id, "reports/grid_search.csv"))
        for row in result.table.itertuples()
    }
    assert {"n_neighbors", "accuracy"} <= set(grids["knn"])
    assert np.mean(result.model.predict(IMAGES[1500:])["label"] == LABELS[1500:]) == result.metrics["dig_accuracy"]


def test_a_diverging_run_fails_and_logs_the_cause(data):
    with pytest.raises(digitlab.DigitlabError, match="NaN"):
        digitlab.cnn(data, recipe="two-block", learning_rate=1e30, epochs=1)
    failed = list_runs("cnn", "FAILED")[-1]
    assert "NaN" in failed.data.tags["digitlab.error"]
    assert get_description(failed.info.run_id).startswith("Failed: the loss became NaN")
    assert not list_runs(status="RUNNING")


@pytest.mark.slow
def test_ablate_reports_each_difference_with_a_confidence_interval(data):
    vary = ["learning_rate=0.003,0.000001", "augment=false,true"]
    result = digitlab.ablate(
        data, recipe="funnel", epochs=3, batch_size=64, width=0.25, learning_rate=0.003, vary=vary, seeds=3, threads=1
    )
    table = result.table.set_index("value")
    assert table.loc["0.000001", "verdict"] == "worse"
    assert 0 < table.loc["0.000001", "loss_margin"] < table.loc["0.000001", "loss_change"]
    assert len(list_runs("variant")) == 9  # the unchanged recipe is shared
    assert list_artifacts(result.run_id, "reports") == {"learning_rate.png", "augment.png", "differences.csv"}


def test_explore_counts_duplicates_label_conflicts_and_overlap(shared_workspace):
    rows = [*range(100), 0, 1]
    write_rows(
        shared_workspace / "duplicates" / "train.csv", build_table_rows(IMAGES[rows], [*LABELS[:100], LABELS[0], 9])
    )
    write_rows(shared_workspace / "duplicates" / "test.csv", build_table_rows(IMAGES[95:120]))
    result = digitlab.explore("duplicates")
    counts = result.table.set_index("split")[["repeats", "conflicting_labels", "also_in_train"]]
    assert counts.to_dict("index") == {
        "train": {"repeats": 2, "conflicting_labels": 1, "also_in_train": 0},
        "test": {"repeats": 0, "conflicting_labels": 0, "also_in_train": 5},
    }
    assert {"class_balance.png", "pca_variance.png", "pixel_histogram.png", "augmentation.png"} <= list_artifacts(
        result.run_id, "reports"
    )


def test_evaluate_reproduces_the_runs_score_and_counts_unknown_labels_as_errors(cnn_result, data):
    assert (
        digitlab.evaluate(data / "Dig-MNIST.csv", model=cnn_result.run_id).metrics["dig_accuracy"]
        == cnn_result.metrics["dig_accuracy"]
    )
    unknown_labels_path = write_rows(
        data.parent / "unknown.csv", build_table_rows(IMAGES[:100], [*LABELS[:50], *["x"] * 50])
    )
    result = digitlab.evaluate(unknown_labels_path, model=cnn_result.model_uri)
    assert 0.4 < result.metrics["unknown_accuracy"] <= 0.5
    assert result.metrics["evaluate/unknown_also_in_train"] == 100


def test_a_model_and_data_of_different_sizes_are_rejected(cnn_result, shared_workspace):
    images, labels = load_mnist_digits()["test"]
    with pytest.raises(digitlab.DigitlabError, match=r"big\.csv: has 28x28 images, but the model takes 8x8"):
        digitlab.evaluate(
            write_rows(shared_workspace / "big.csv", build_table_rows(images[:20], labels[:20])),
            model=cnn_result.model_uri,
        )


def test_a_gpu_that_torch_cannot_use_is_reported(data, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    digitlab.cnn(data, **TINY_NETWORK)
    assert "cannot use the NVIDIA GPU (GPU 0: Tesla T4)" in capsys.readouterr().out


def test_thread_count_is_capped_at_the_logical_core_count(data, capsys):
    result = digitlab.cnn(data, **TINY_NETWORK | {"threads": 1024})
    thread_count = int(get_settings(mlflow.get_run(result.run_id))["settings.threads"])
    assert thread_count <= os.cpu_count()
    assert f"Using {thread_count} thread(s) and not 1024" in capsys.readouterr().out
