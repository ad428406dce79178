"""The team server on loopback: accounts, secrets, outages, backups and a Ray cluster."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import mlflow
import optuna
import psutil
import psycopg
import pytest
import requests
from harness import (
    BIN,
    COMMAND,
    ROOT,
    TINY_NETWORK,
    format_flags,
    kill_tree,
    list_runs,
    read_until,
    run_command,
    start_process,
    wait_until,
)
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition
from team_server import TeamServer, get_services, run_compose

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.server
IMAGES, LABELS = load_small_digits()
BOB = {"MLFLOW_TRACKING_USERNAME": "bob", "MLFLOW_TRACKING_PASSWORD": "bobs-long-password"}


@contextlib.contextmanager
def use_server(server):
    with mock.patch.dict(os.environ, server.get_environment("trainer") | {"MLFLOW_EXPERIMENT_NAME": "team"}):
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("server")).run() as server, use_server(server):
        yield server


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_competition(tmp_path / "data")


@pytest.fixture(scope="module")
def pipeline(server, tmp_path_factory):
    write_competition((directory := tmp_path_factory.mktemp("ann")) / "data")
    result = run_command("pipeline", "--effort", "quick", cwd=directory)
    assert result.returncode == 0, result.stderr
    return result


def list_team_runs(job=None, status=None):
    return list_runs(job, status, MlflowClient().get_experiment_by_name("team").experiment_id)


def test_compose_has_no_default_password_and_listens_on_loopback(tmp_path):
    assert "run make up" in run_compose(tmp_path, "config").stderr
    printed = subprocess.check_output([sys.executable, ROOT / "deploy" / "make_env.py"], cwd=tmp_path, text=True)
    written = (tmp_path / ".env").read_text()
    subprocess.check_output([sys.executable, ROOT / "deploy" / "make_env.py"], cwd=tmp_path)
    assert (tmp_path / ".env").read_text() == written
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    exported = subprocess.check_output(
        ["sh", "-c", f"{printed}\necho $MLFLOW_TRACKING_PASSWORD"], cwd=tmp_path, text=True
    )
    assert f"MLFLOW_ADMIN_PASSWORD={exported}" in written
    services = get_services(tmp_path)
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"] * 2
    assert services["trainer-gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert services["trainer"]["user"] == f"{os.getuid()}:{os.getgid()}"


def test_the_server_requires_a_login_accepts_its_hostname_and_isolates_the_optuna_role(server):
    url = f"{os.environ['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/experiments/search?max_results=1"
    admin = "admin", server.secrets["MLFLOW_ADMIN_PASSWORD"]
    assert requests.get(url, timeout=30).status_code == 401
    assert requests.get(url, auth=admin, headers={"Host": "mlflow:5000"}, timeout=30).status_code == 200
    with pytest.raises(psycopg.OperationalError, match="permission denied"):
        psycopg.connect(
            os.environ["DIGITLAB_STUDY_STORAGE"].replace("+psycopg", "").removesuffix("optuna") + "accounts"
        )


def test_a_second_user_with_an_empty_directory_loads_logs_and_promotes(server, pipeline, data, tmp_path):
    account = {"username": "bob", "password": BOB["MLFLOW_TRACKING_PASSWORD"]}
    admin = "admin", server.secrets["MLFLOW_ADMIN_PASSWORD"]
    requests.post(
        f"{os.environ['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/users/create", json=account, auth=admin, timeout=30
    ).raise_for_status()
    with mock.patch.dict(os.environ, BOB):
        champion = mlflow.pyfunc.load_model("models:/digitlab-data@champion")
        assert (champion.predict(IMAGES[1500:])["label"] == LABELS[1500:]).mean() > 0.85
        user_result = digitlab.cnn(**TINY_NETWORK)
        assert digitlab.promote(model=user_result.run_id, force=True).version == "models:/digitlab-data/2"
        assert "bob" in run_command("history").stdout
        assert run_command("rollback").stdout == "Champion: models:/digitlab-data/1\n"
    assert user_result.run.info.experiment_id == list_team_runs("pipeline")[0].info.experiment_id
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert len(optuna.get_all_study_names(os.environ["DIGITLAB_STUDY_STORAGE"])) == 1


@pytest.fixture
def teammate(server):
    """The login of a new account with the default permission."""
    username, password = f"user-{secrets.token_hex(4)}", secrets.token_hex(12)
    requests.post(
        f"{os.environ['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/users/create",
        json={"username": username, "password": password},
        auth=("admin", server.secrets["MLFLOW_ADMIN_PASSWORD"]),
        timeout=30,
    ).raise_for_status()
    return {"MLFLOW_TRACKING_USERNAME": username, "MLFLOW_TRACKING_PASSWORD": password}


def list_model_files(server, model_uri):
    return list(server.artifacts.glob(f"*/models/{model_uri.removeprefix('models:/')}/artifacts/*"))


@pytest.mark.usefixtures("undrawn")
def test_a_teammate_cleans_their_own_experiment_and_is_told_who_may_clean_the_rest(server, teammate, data, capsys):
    images = IMAGES[:300], LABELS[:300]
    shared, purged = (digitlab.search(images, trials=1, study=name, **TINY_NETWORK) for name in ("shared", "purged"))
    with mock.patch.dict(os.environ, teammate | {"MLFLOW_EXPERIMENT_NAME": "teammate"}):
        user_result = digitlab.search(images, trials=1, study="teammate", **TINY_NETWORK)
    MlflowClient().delete_run(run_id := purged.table["run_id"][0])
    backend = server.get_environment("mlflow")
    command = [BIN / "mlflow", "gc", "--run-ids", run_id, "--backend-store-uri", f"{backend['DATABASE_SERVER']}/mlflow"]
    subprocess.run(command, env=os.environ | {"PGPASSWORD": backend["PGPASSWORD"]}, check=True)

    def list_existing():
        return [bool(list_model_files(server, result.model_uri)) for result in (user_result, shared, purged)]

    with mock.patch.dict(os.environ, teammate), pytest.raises(SystemExit, match="1"):
        main(["clean", "--yes"])
    output = capsys.readouterr()
    assert list_existing() == [False, True, True]
    assert "Keeping 1 model(s) whose use this account cannot check" in output.out
    assert "An admin, or the account that created the experiment" in output.err
    main(["clean", "--yes"])
    assert list_existing() == [False, False, False]
    for name in ("shared", "purged", "teammate"):
        optuna.delete_study(study_name=name, storage=os.environ["DIGITLAB_STUDY_STORAGE"])


def test_no_secret_reaches_a_database_an_artifact_a_log_or_the_output(server, pipeline, data):
    password = server.secrets["MLFLOW_ADMIN_PASSWORD"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_TRACKING")}
    environment["MLFLOW_TRACKING_URI"] = os.environ["MLFLOW_TRACKING_URI"].replace("://", f"://admin:{password}@")
    results = [
        pipeline,
        run_command("cnn", "--folds", 2, "--workers", 2, *format_flags(TINY_NETWORK), env=environment),
        run_command("ui", "--browser", "false", env=environment),
    ]
    assert [result.returncode for result in results] == [0] * 3
    results += [
        run_command("evaluate", "--model", "models:/none/1", env=environment),
        run_command("ensemble", "--study", "none", env=environment),
    ]
    contents = [(result.stdout + result.stderr).encode() for result in results]
    contents += [
        subprocess.check_output(["pg_dumpall", "-U", "postgres"], env=server.superuser_environment),
        server.log.read_bytes(),
    ]
    contents += [path.read_bytes() for path in server.artifacts.rglob("*") if path.is_file()]
    assert not [name for name, secret in server.secrets.items() if any(secret.encode() in text for text in contents)]


def test_a_wrong_password_is_a_one_line_error_before_training(server, data, capsys):
    wrong_password = {"MLFLOW_TRACKING_PASSWORD": "not-the-password"}
    result = run_command("cnn", env=os.environ | wrong_password)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    with (
        mock.patch.dict(os.environ, wrong_password),
        pytest.raises(digitlab.DigitlabError, match="rejected the credentials"),
    ):
        digitlab.cnn()


def assert_run_complete(run, epochs):
    curve = MlflowClient().get_metric_history(run.info.run_id, "epoch/val_loss")
    assert (run.info.status, {point.step for point in curve}) == ("FINISHED", set(range(1, epochs + 1)))
    assert len(mlflow.pyfunc.load_model(run.data.tags["digitlab.model"]).predict(IMAGES)) == len(IMAGES)


def test_a_one_minute_server_outage_loses_no_metric(server, data):
    with start_process([*COMMAND, "cnn", *format_flags(TINY_NETWORK | {"epochs": 30})]) as job:
        read_until(job, "epoch 1:")
        server.stop()
        time.sleep(60)
        server.start()
        output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    assert_run_complete(list_team_runs("cnn")[-1], 30)


def test_a_persistent_server_outage_leaves_a_recoverable_model_on_disk(server, teammate, data):
    main(["clean"])  # the admin creates the experiment, so the teammate does not manage it
    single_retry_environment = os.environ | teammate | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
    with start_process(
        [*COMMAND, "cnn", *format_flags(TINY_NETWORK | {"epochs": 30})], env=single_retry_environment
    ) as job:
        read_until(job, "epoch 1:")
        server.stop()
        error = job.communicate(timeout=300)[0].splitlines()[-1]
    server.start()
    (upload_directory,) = Path("digitlab-unsent").resolve().iterdir()
    assert (job.returncode, f"'digitlab recover {upload_directory}'" in error) == (1, True), error
    assert len(mlflow.pyfunc.load_model(upload_directory / "model").predict(IMAGES)) == len(IMAGES)

    MlflowClient().delete_run(upload_directory.name)
    refused = run_command("recover", upload_directory, env=os.environ | teammate)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1), refused.stderr
    assert "An admin, or the account that created the experiment, can restore" in refused.stderr
    MlflowClient().restore_run(upload_directory.name)
    recovered = run_command("recover", upload_directory, env=os.environ | teammate)
    assert "Registered as models:/digitlab-data/" in recovered.stdout, recovered.stderr
    assert_run_complete(MlflowClient().get_run(upload_directory.name), 30)


def test_a_backup_restores_onto_a_new_server(server, pipeline, data, tmp_path):
    server.run_backup("save", tmp_path / "backup")
    champion = mlflow.pyfunc.load_model("models:/digitlab-data@champion").predict(IMAGES)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / ".env").write_text((server.directory / ".env").read_text())
    run_count = len(list_team_runs())
    with TeamServer(tmp_path / "new").run() as new_server, use_server(new_server):
        new_server.stop()
        new_server.run_backup("restore", tmp_path / "backup")
        new_server.start()
        assert mlflow.pyfunc.load_model("models:/digitlab-data@champion").predict(IMAGES).equals(champion)
        assert len(list_team_runs()) == run_count
        assert optuna.get_all_study_names(os.environ["DIGITLAB_STUDY_STORAGE"])


@pytest.fixture
def two_nodes(data, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every Ray process on loopback
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    # Without this file in its home, Ray queries cloud metadata services, even with usage statistics off.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    # Nodes get no credentials, so the tasks must pass them.
    node_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_TRACKING", "DIGITLAB"))
    }
    with mock.patch.dict(os.environ, node_environment | {"HOME": str(Path.cwd())}, clear=True):
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
    yield cluster
    cluster.shutdown()


def test_a_search_on_two_ray_nodes_survives_losing_one(server, two_nodes):
    (second_node,), address = two_nodes.worker_nodes, two_nodes.address
    raylet = second_node.all_processes["raylet"][0].process
    options = {"cluster": address, "trials": 8, "study": "spread", **TINY_NETWORK, "epochs": 12}

    def list_trials_on_second_node():
        pids = {child.pid for child in psutil.Process(raylet.pid).children(recursive=True)}
        unfinished = [run for run in list_team_runs("trial", "RUNNING") if not run.data.metrics.get("val_accuracy")]
        return [run for run in unfinished if json.loads(run.data.tags["digitlab.owner"])["pid"] in pids]

    with start_process([*COMMAND, "search", *format_flags(options)]) as search:
        read_until(search, "trial 1")
        (lost_run,) = wait_until(list_trials_on_second_node)
        kill_tree(raylet)
        output = search.communicate(timeout=400)[0]
    assert search.returncode == 0, output
    assert digitlab.cnn(load_small_digits(), folds=2, cluster=address, **TINY_NETWORK).metrics["val_accuracy"] > 0.85

    trials = optuna.load_study(study_name="spread", storage=os.environ["DIGITLAB_STUDY_STORAGE"]).trials
    assert [trial.state.name in ("COMPLETE", "PRUNED") for trial in trials] == [True] * 8
    siblings = [
        run
        for run in list_team_runs("trial")
        if run.data.tags["mlflow.parentRunId"] == lost_run.data.tags["mlflow.parentRunId"]
    ]
    assert [run.info.status for run in siblings if run.info.run_name == lost_run.info.run_name] in (
        ["KILLED", "FINISHED"],
        ["FINISHED"],
    )
    assert not list_team_runs(status="RUNNING")
