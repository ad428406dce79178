"""Fault injection: signals, killed workers, a full disk, concurrent jobs and unreachable servers."""

import errno
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import (
    BIN,
    COMMAND,
    ROOT,
    TINY_NETWORK,
    find_free_port,
    format_flags,
    list_runs,
    run_command,
    start_process,
    wait_until,
)
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cache import get_cache_directory
from digitlab.cli import main
from digitlab.console import redact_secrets

LONG_TRAINING = TINY_NETWORK | {"epochs": 100_000}
CURVE_NAMES = "epoch/val_log_loss", "epoch/learning_rate", "step/train_loss"


@pytest.fixture
def data(workspace):
    return write_competition(workspace / "data")


def is_training(job="cnn", count=1):
    return sum("epoch/val_loss" in run.data.metrics for run in list_runs(job)) >= count


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.faults
def test_a_signal_marks_the_run_and_its_child_runs_as_killed(signal_number, data):
    with start_process([*COMMAND, "cnn", "--folds", 2, "--workers", 2, *format_flags(LONG_TRAINING)]) as job:
        wait_until(lambda: is_training("fold", 2))
        os.killpg(job.pid, signal_number) if signal_number == signal.SIGINT else job.terminate()
        output = job.communicate(timeout=60)[0]
    assert (job.returncode, "Traceback" in output) == (130, False), output
    assert [run.info.status for run in list_runs()] == ["KILLED"] * 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.faults
def test_stopping_mlflow_run_marks_the_run_as_killed(signal_number, data):
    parameters = [argument for name, value in LONG_TRAINING.items() for argument in ("-P", f"{name}={value}")]
    with start_process([BIN / "mlflow", "run", ROOT, "-e", "cnn", "--env-manager", "local", *parameters]) as launcher:
        wait_until(is_training)
        os.killpg(launcher.pid, signal_number) if signal_number == signal.SIGINT else launcher.terminate()
        launcher.communicate(timeout=60)
    assert [run.info.status for run in list_runs()] == ["KILLED"]


@pytest.mark.faults
def test_the_next_job_marks_orphaned_runs_as_killed_but_not_active_ones(data):
    def create_remote_run(heartbeat_age, host="elsewhere"):
        tags = {
            "digitlab.owner": json.dumps({"host": host, "machine": "another", "pid": 2**22, "started": 0}),
            "digitlab.heartbeat": str(int(time.time()) - heartbeat_age),
        }
        return MlflowClient().create_run("0", tags=tags)

    with start_process([*COMMAND, "cnn", *format_flags(LONG_TRAINING)]) as job:
        wait_until(is_training)
        create_remote_run(3600), create_remote_run(60), MlflowClient().create_run("0")
        create_remote_run(60, socket.gethostname()), create_remote_run(600, socket.gethostname())
        digitlab.baseline(model="knn")
        assert [run.info.status for run in list_runs()][:6] == ["RUNNING", "KILLED", *["RUNNING"] * 3, "KILLED"]
        job.kill()
    digitlab.compare()
    assert list_runs("cnn")[0].info.status == "KILLED"
    assert "digitlab.model" not in list_runs("cnn")[0].data.tags


@pytest.mark.faults
def test_a_killed_training_resumes_and_logs_the_same_model_and_curves(data):
    def read_run(run):
        curves = [MlflowClient().get_metric_history(run.info.run_id, name) for name in CURVE_NAMES]
        return [[(point.step, point.value) for point in curve] for curve in curves], run.data.metrics["val_log_loss"]

    settings = TINY_NETWORK | {"epochs": 30, "threads": 1}
    code = (
        "import os, digitlab; from digitlab.experiments import resume_checkpoints as module; "
        "module.INTERVAL_SECONDS = 0; save, calls = module.CheckpointFile.save, []; "
        "module.CheckpointFile.save = lambda *arguments: "
        "os.kill(os.getpid(), 9) if len(calls) == 50 else calls.append(save(*arguments)); "
        f"digitlab.cnn(**{settings})"
    )
    digitlab.cnn(**settings)
    with start_process([sys.executable, "-c", code]) as job:
        job.communicate(timeout=200)
    assert job.returncode == -signal.SIGKILL
    assert run_command("cnn", *format_flags(settings)).stdout.count("Resuming from a checkpoint at step 50 of") == 1
    expected, actual = map(read_run, list_runs("cnn", "FINISHED"))
    assert (actual, len(actual[0][0])) == (expected, 30)
    assert not list(get_cache_directory("checkpoints").iterdir())


@pytest.mark.faults
def test_a_killed_worker_fails_only_its_own_trial(data):
    with start_process(
        [*COMMAND, "search", "--trials", 3, "--workers", 2, *format_flags(TINY_NETWORK | {"epochs": 40})]
    ) as job:
        trial = wait_until(lambda: list_runs("trial", "RUNNING"))[0]
        (worker,) = [
            child
            for child in psutil.Process(job.pid).children()
            if child.pid == json.loads(trial.data.tags["digitlab.owner"])["pid"]
        ]
        worker.kill()
        output = job.communicate(timeout=200)[0]
    assert (job.returncode, output.count("a worker was killed")) == (0, 1), output
    assert sorted(run.info.status for run in list_runs("trial")) == ["FINISHED", "FINISHED", "KILLED"]


@pytest.mark.parametrize("failing_method", ["log_artifacts", "log_model_artifacts", "log_outputs"])
@pytest.mark.slow
def test_a_full_disk_registers_nothing_and_keeps_the_model_for_recovery(failing_method, data, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    digitlab.baseline(model="knn")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, failing_method, raise_disk_full)
        with pytest.raises(digitlab.DigitlabError, match=r"No space left.*digitlab recover") as raised:
            digitlab.ensemble(runs=[list_runs()[0].info.run_id])
    (run,) = list_runs("ensemble")
    assert (run.info.status, MlflowClient().search_registered_models()) == ("FAILED", [])
    with pytest.raises(digitlab.DigitlabError, match="has no model"):
        digitlab.promote(model=run.info.run_id)

    main(["recover", str(raised.value).split("digitlab recover ")[1].split("'")[0]])
    assert list_runs("ensemble")[0].info.status == "FINISHED"
    images, labels = load_small_digits()
    predictions = digitlab.promote().model.predict(images[1500:])
    assert (predictions["label"] == labels[1500:]).mean() == list_runs("ensemble")[0].data.metrics["dig_accuracy"]


@pytest.mark.faults
def test_eight_concurrent_jobs_on_a_new_store_all_succeed(data, monkeypatch):
    Path("mlflow.db").unlink()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "it's new")
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda seed: run_command("baseline", "--model", "knn", "--seed", seed, "--threads", 1), range(8))
        )
    assert [result.stderr for result in results] == [""] * 8
    experiment = MlflowClient().get_experiment_by_name("it's new").experiment_id
    assert len(list_runs("baseline", "FINISHED", experiment)) == 8


@pytest.mark.parametrize(
    ("variable", "address", "job"),
    [
        ("MLFLOW_TRACKING_URI", "http://ann:hunter2secret@127.0.0.1:{}", "cnn"),
        ("DIGITLAB_STUDY_STORAGE", "postgresql+psycopg://ann:hunter2secret@127.0.0.1:{}/optuna", "search"),
    ],
)
def test_an_unreachable_server_is_reported_before_training_without_its_password(variable, address, job, data):
    port = find_free_port()
    result = run_command(job, env={**os.environ, variable: address.format(port)})
    assert (result.returncode, result.stderr.count("\n"), f"127.0.0.1:{port}" in result.stderr) == (1, 1, True)
    assert "hunter2secret" not in result.stdout + result.stderr
    assert not list_runs()


def test_secrets_from_the_environment_and_in_urls_are_redacted(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "s3cr3t-token")
    assert redact_secrets("Bearer s3cr3t-token at https://me:pw@host/a@b") == "Bearer *** at https://***@host/a@b"
