"""`compare` on a store with thousands of runs, and training under CPU contention."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import uuid

import mlflow

from benchmarks.commands import get_latest_metrics, run_job, run_timed
from benchmarks.training import print_heading, print_row

RUN_COUNT = 2000
_TABLES = "runs", "tags", "params", "latest_metrics", "logged_models", "logged_model_params", "logged_model_metrics"


def duplicate_last_run(copy_count):
    """Each copy has its own database rows, and a model directory with only the files that `compare` reads."""
    run = mlflow.search_runs(max_results=1, output_format="list")[0]
    model = mlflow.get_logged_model(run.outputs.model_outputs[0].model_id)
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database, database:
        rows = {
            table: [
                row for row in database.execute(f"SELECT * FROM {table}") if {run.info.run_id, model.model_id} & {*row}
            ]
            for table in _TABLES
        }
        for _ in range(copy_count):
            run_id, model_id = uuid.uuid4().hex, f"m-{uuid.uuid4().hex}"

            def replace_ids(cell, run_id=run_id, model_id=model_id):
                is_text = isinstance(cell, str)
                return cell.replace(run.info.run_id, run_id).replace(model.model_id, model_id) if is_text else cell

            for table, originals in rows.items():
                insert = f"INSERT INTO {table} VALUES ({','.join('?' * len(originals[0]))})"
                database.executemany(insert, [[*map(replace_ids, row)] for row in originals])
            ignored_files = shutil.ignore_patterns("*.onnx", "*.safetensors", "*.py")
            shutil.copytree(model.artifact_location, replace_ids(model.artifact_location), ignore=ignored_files)


def measure_compare(data):
    print_heading("`compare`", "One run", f"{RUN_COUNT:,} runs")
    for name, location in {"sample": "sample", "MNIST": data}.items():
        run_job("cnn", recipe="sprint", data=location)
        small_store_seconds, _ = run_job("compare", data=location)
        run_job("cnn", recipe="sprint", data=location, seed=1)
        duplicate_last_run(RUN_COUNT - 2)
        large_store_seconds, _ = run_job("compare", data=location)
        assert get_latest_metrics("compare")["compare/runs"] == RUN_COUNT
        print_row(name, f"{small_store_seconds:.1f} s", f"{large_store_seconds:.1f} s")


def measure_busy_machine(data):
    def measure_train_seconds(imports):
        run_timed([sys.executable, "-c", f"import {imports}; digitlab.cnn({str(data)!r}, epochs=2)"])
        return get_latest_metrics("cnn")["train_seconds"]

    idle = measure_train_seconds("digitlab")
    print_heading("Two epochs of `default`", "Idle", "One core busy")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_loop:
        try:
            for imports in ("digitlab, torch", "torch, digitlab"):
                busy = measure_train_seconds(imports)
                print_row(f"`import {imports}`", f"{idle:.1f} s", f"{busy:.1f} s ({busy / idle:.1f}x)")
        finally:
            busy_loop.kill()
