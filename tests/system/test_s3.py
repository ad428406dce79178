"""Artifacts in a real S3 store: behind the team server, and written directly by a client."""

import os
from pathlib import Path
from unittest import mock

import mlflow
import pytest
from harness import TINY_NETWORK, list_runs
from mlflow import MlflowClient
from s3_server import BUCKET, S3Server
from sample_data import load_small_digits, write_competition
from team_server import TeamServer

import digitlab
from digitlab.cli import main

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("undrawn")]
IMAGES, LABELS = load_small_digits()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")).run() as s3:
        yield s3


@pytest.fixture
def server(s3, tmp_path_factory):
    """Only the server has the S3 keys."""
    settings = {"DIGITLAB_ARTIFACTS": f"s3://{BUCKET}/artifacts", "DIGITLAB_SERVER_WORKERS": "1", **s3.environment}
    with (
        TeamServer(tmp_path_factory.mktemp("server"), **settings).run() as server,
        mock.patch.dict(os.environ, server.get_environment("trainer")),
    ):
        yield server


def get_model_id(model_uri):
    return model_uri.removeprefix("models:/")


def test_a_model_is_trained_promoted_used_and_cleaned_through_the_server(s3, server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_competition(tmp_path / "data")
    result = digitlab.cnn(folds=2, workers=1, **TINY_NETWORK)
    assert digitlab.promote(model=result.run_id).promoted
    fold_ids = [get_model_id(run.data.tags["digitlab.model"]) for run in list_runs("fold")]
    assert [bool(s3.list_keys(model_id)) for model_id in fold_ids] == [True, True]

    with s3.deny(BUCKET, "s3:DeleteObject"), monkeypatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(SystemExit, match="1"):
            main(["clean", "--yes"])
    assert capsys.readouterr().err.count("\n") == 1
    main(["clean", "--yes"])
    assert "Deleted 2 model(s), 0." in capsys.readouterr().out
    assert [s3.list_keys(model_id) for model_id in fold_ids] == [[], []]
    assert s3.list_keys(get_model_id(result.model_uri))
    assert (digitlab.predict(IMAGES[1500:], data="data").table["label"] == LABELS[1500:]).mean() > 0.8
    assert len(digitlab.compare().table) == 1
    assert digitlab.submit().version == "models:/digitlab-data/1"
    assert digitlab.cnn(folds=2, workers=1, **TINY_NETWORK).metrics["val_log_loss"] == result.metrics["val_log_loss"]
    assert not list(server.artifacts.iterdir())
    assert not Path("mlruns").exists()


@pytest.fixture
def direct_access(s3, workspace, monkeypatch):
    """A local store whose experiment is in the bucket."""
    for name, value in (s3.environment | {"MLFLOW_EXPERIMENT_NAME": "direct"}).items():
        monkeypatch.setenv(name, value)
    MlflowClient().create_experiment("direct", f"s3://{BUCKET}/direct")
    write_competition(workspace / "data", slice(0, 300))


@pytest.mark.usefixtures("direct_access")
def test_clean_keeps_what_a_client_wrote_directly_to_a_bucket(s3, capsys):
    model_uri = digitlab.search(trials=1, **TINY_NETWORK).model_uri
    main(["clean", "--yes"])
    assert "Keeping 1 model(s) whose files are outside this store" in capsys.readouterr().out
    assert s3.list_keys(get_model_id(model_uri))


@pytest.mark.usefixtures("direct_access")
def test_a_model_whose_s3_upload_is_denied_is_kept_for_recovery(s3, monkeypatch, capsys):
    s3.client.create_bucket(Bucket="restricted")
    MlflowClient().create_experiment("restricted", "s3://restricted/artifacts")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "restricted")
    with s3.deny("restricted", "s3:PutObject"):
        with pytest.raises(digitlab.DigitlabError, match="'digitlab recover "):
            digitlab.cnn(**TINY_NETWORK)
        (directory,) = Path("digitlab-unsent").iterdir()
        with pytest.raises(SystemExit, match="1"):
            main(["recover", str(directory)])
    assert capsys.readouterr().err.count("\n") == 1
    main(["recover", str(directory)])
    assert len(mlflow.pyfunc.load_model("models:/digitlab-data/1").predict(IMAGES[:5])) == 5
