"""What MLflow's users expect of any project: `runs:/` URIs, an input example, tables and system metrics."""

import base64
import json
import threading
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from harness import (
    BIN,
    download_artifact,
    find_free_port,
    get_model_directory,
    is_listening,
    start_process,
    wait_until,
)
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cli import main
from digitlab.data.preprocessor import Preprocessor
from digitlab.data.shape import Shape
from digitlab.experiments import evaluation_tables
from digitlab.inference.request_parsing import preprocess_request
from digitlab.tracking.connection import connect
from digitlab.tracking.input_example import build_input_example
from digitlab.tracking.records import read_run
from digitlab.tracking.runs import open_run
from digitlab.tracking.ui import get_runs_page_url

pytestmark = pytest.mark.usefixtures("shared_workspace", "undrawn")

IMAGES, LABELS = load_small_digits()
KNN_OPTIONS = {"model": "knn", "neighbors": 3, "threads": 1}
CPU_METRIC = "system/cpu_utilization_percentage"


@pytest.fixture(scope="module")
def data(shared_workspace):
    return write_competition(shared_workspace / "digits", slice(0, 400))


@pytest.fixture(scope="module")
def result(data):
    return digitlab.baseline(data, **KNN_OPTIONS)


def test_a_runs_uri_loads_registers_and_selects_the_model(data, result):
    uri = f"runs:/{result.run_id}/model"
    expected = result.model.predict(IMAGES[:20])
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(uri).predict(IMAGES[:20]), expected)
    assert mlflow.register_model(uri, "mine").source == result.model_uri
    assert digitlab.predict(inputs=IMAGES[:20], model=uri).table["label"].tolist() == expected["label"].tolist()


@pytest.mark.slow
def test_a_runs_uri_registers_the_recovered_model_after_a_failed_upload(data, monkeypatch):
    def raise_outage(*arguments, **options):
        raise mlflow.MlflowException("service unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_model_artifacts", raise_outage)
        with pytest.raises(digitlab.DigitlabError, match="digitlab recover"):
            digitlab.baseline(data, **KNN_OPTIONS)
    (directory,) = Path("digitlab-unsent").iterdir()
    main(["recover", str(directory)])
    version = mlflow.register_model(f"runs:/{directory.name}/model", "recovered")
    assert version.source == read_run(connect(), directory.name).model_uri


def test_the_logged_model_has_its_dataset_metrics_and_description(result):
    model = MlflowClient().get_logged_model(result.model_uri.removeprefix("models:/"))
    (dataset_input,) = result.run.inputs.dataset_inputs
    assert {metric.key: metric.value for metric in model.metrics} == result.metrics
    assert {(metric.dataset_name, metric.dataset_digest) for metric in model.metrics} == {
        ("digits", dataset_input.dataset.digest)
    }
    assert model.tags["mlflow.note.content"].startswith(f"[{result.run.info.run_name}]")
    assert f"val_accuracy {result.metrics['val_accuracy']:.4f}" in model.tags["mlflow.note.content"]


def test_the_input_example_is_accepted_and_is_not_a_training_image(result):
    example = result.model.input_example
    assert (example.shape, set(example.flat)) == ((1, 8, 8), {0, 255})
    assert np.array_equal(example, build_input_example(Preprocessor(Shape(1, 8, 8))))
    assert len(result.model.predict(example)) == 1


@pytest.mark.parametrize(
    "preprocessor",
    [
        Preprocessor(Shape(1, 28, 28), (-1, 1)),
        Preprocessor(Shape(1, 12, 30), (0.25, 0.75), transposes_arrays=True),
        Preprocessor(Shape(3, 32, 32), (0, 1), is_planar=True),
        Preprocessor(Shape(3, 224, 160), has_mixed_sizes=True),
        Preprocessor(Shape(1, 96, 96)).with_pixel_range((1000, 4000)),
    ],
)
def test_the_input_example_spans_the_range_of_any_preprocessor(preprocessor):
    request = json.loads(json.dumps(np.asarray(build_input_example(preprocessor)).tolist()))
    (images,) = preprocess_request(request, [preprocessor]).values()
    assert (images.shape, images.min(), images.max()) == ((1, *preprocessor.shape.axes), 0, 255)


def test_a_large_input_example_is_a_small_png():
    (text,) = build_input_example(Preprocessor(Shape(3, 224, 224)))
    assert base64.b64decode(text).startswith(b"\x89PNG")
    assert len(text) < 4000


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 72])
def test_mlflow_validates_and_serves_the_input_example_from_a_runs_uri(size, data):
    result = digitlab.baseline(data, size=size, max_rows=100, **KNN_OPTIONS)
    uri, example, port = f"runs:/{result.run_id}/model", result.model.input_example, find_free_port()
    expected_labels = result.model.predict(example)["label"].tolist()
    if isinstance(example, np.ndarray):
        mlflow.models.predict(uri, example, output_path="output.json", env_manager="local")
        response = json.loads(Path("output.json").read_text())
    else:
        payload = json.loads((get_model_directory(result.model_uri) / "serving_input_example.json").read_text())
        command = [BIN / "mlflow", "models", "serve", "-m", uri, "-h", "127.0.0.1", "-p", port]
        with start_process([*command, "--env-manager", "local"]) as server:
            wait_until(lambda: server.poll() is not None or is_listening(port))
            response = requests.post(f"http://127.0.0.1:{port}/invocations", json=payload, timeout=60).json()
    assert [row["label"] for row in response["predictions"]] == expected_labels


def test_mlflow_loads_the_evaluation_tables_with_the_errors_first(result):
    table = mlflow.load_table("reports/dig/predictions.json", [result.run_id])
    assert table["label"].tolist() == LABELS[1500:][table["row"]].tolist()
    assert np.mean(table["label"] == table["prediction"]) == result.metrics["dig_accuracy"] < 1
    assert table["label_probability"].is_monotonic_increasing
    assert mlflow.load_table("reports/val/classification_report.json", [result.run_id])["class"].tolist() == [
        *range(10)
    ]


def test_evaluate_logs_tables_of_limited_length(data, result, monkeypatch):
    monkeypatch.setattr(evaluation_tables, "_MAX_ROW_COUNT", 3)
    evaluated = digitlab.evaluate(data, model=f"runs:/{result.run_id}/model")
    table = mlflow.load_table("reports/dig/predictions.json", [evaluated.run_id])
    assert (table["label"] != table["prediction"]).tolist() == [True] * 3
    for entry in json.loads(evaluated.run.data.tags["mlflow.loggedArtifacts"]):
        assert download_artifact(evaluated.run_id, entry["path"]).is_file()


def test_system_metrics_are_logged_by_default_and_left_out_of_a_runs_scores(monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.02")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_NODE_ID", "node")
    key = CPU_METRIC.replace("/", "/node/")
    with open_run(connect(), "long", "A summary.", None, {}) as run:
        wait_until(lambda: len(MlflowClient().get_metric_history(run.id, key)) > 1, timeout=30)
    assert read_run(run.store, run.id).metrics == {}


@pytest.mark.parametrize(("value", "expected_count"), [("true", 1), ("false", 0)])
def test_mlflows_variable_switches_system_metrics_and_a_short_run_has_none(value, expected_count, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", value)
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "3600")
    existing_threads = set(threading.enumerate())
    with open_run(connect(), "short", "A summary.", None, {}) as run:
        samplers = [thread for thread in set(threading.enumerate()) - existing_threads if "sample" in thread.name]
    assert len(samplers) == expected_count
    wait_until(lambda: not any(thread.is_alive() for thread in samplers), timeout=30)
    assert MlflowClient().get_run(run.id).data.metrics == {}


def test_an_invalid_system_metrics_variable_is_named(data, monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "often")
    with pytest.raises(digitlab.DigitlabError, match="MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL"):
        digitlab.baseline(data, **KNN_OPTIONS)


def test_the_saved_view_is_upgraded_unless_a_user_has_overridden_it():
    client, key = MlflowClient(), "mlflow.sharedViewState.digitlab"

    def open_view(state=None):
        if state:
            client.set_experiment_tag("0", key, json.dumps({"name": "Scores", "state": json.dumps(state)}))
        get_runs_page_url(connect(), "http://127.0.0.1")
        return json.loads(json.loads(client.get_experiment("0").tags[key])["state"])

    state = open_view()
    assert open_view(dict.fromkeys(["selectedColumns", "columnOrder"], state["selectedColumns"])) == state
    assert open_view({"selectedColumns": ["metrics.`mine`"]}) == {"selectedColumns": ["metrics.`mine`"]}
