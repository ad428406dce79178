"""`probe` and `pipeline` on small sets of photographs, with cold caches, and the latency of the served model."""

import base64
import shutil
from pathlib import Path

import mlflow

from benchmarks.commands import get_latest_metrics, run_job, use_new_workspace
from benchmarks.serving import measure_median_seconds, serve_model
from benchmarks.training import print_heading, print_row

BENCHMARKS = "flowers-probe", "flowers-pipeline", "steel-pipeline", "cifar-few"


def write_cifar_subset(cifar, output_directory):
    """Each class's first 50 training files and first 100 test files."""
    for split, count in (("train", 50), ("test", 100)):
        for class_directory in Path(cifar, split).iterdir():
            (target := output_directory / split / class_directory.name).mkdir(parents=True)
            for path in sorted(class_directory.iterdir())[:count]:
                shutil.copy(path, target)
    return output_directory


def measure_pretrained(names, reference_seconds, device, directories):
    """The weights must have been downloaded before, or their download is timed too."""
    print_heading("Command", "Test accuracy", "Time", "One photograph, loaded", "Served")
    for name in names:
        dataset_name, _, job = name.replace("few", "pipeline").partition("-")
        with use_new_workspace() as directory:
            data = directories[dataset_name]
            if dataset_name == "cifar":
                data = write_cifar_subset(data, directory / "cifar-500")
            seconds, _ = run_job(job, data=data, device=device)
            accuracy = get_latest_metrics(job)["test_accuracy"]
            latencies = _measure_latencies(job, data) if dataset_name == "flowers" else ("", "")
        time = f"{seconds:.0f} s = T/{reference_seconds / seconds:.1f}"
        print_row(f"`{job}`, {data.name}", f"{accuracy:.2%}", time, *latencies)


def _measure_latencies(job, data):
    query = f"tags.`digitlab.job` = '{job.replace('pipeline', 'ensemble')}'"
    model_uri = mlflow.search_runs(filter_string=query, output_format="list")[0].data.tags["digitlab.model"]
    photograph = min(Path(data, "test").rglob("*.jpg")).read_bytes()
    loaded_seconds = measure_median_seconds(mlflow.pyfunc.load_model(model_uri).predict, [photograph], 20)
    with serve_model(model_uri) as predict_over_http:
        served_seconds = measure_median_seconds(predict_over_http, [base64.b64encode(photograph).decode()], 20)
    return f"{1000 * loaded_seconds:.0f} ms", f"{1000 * served_seconds:.0f} ms"
