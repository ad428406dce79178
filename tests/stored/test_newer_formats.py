"""Data stored in a newer format is rejected with an error that names it."""

import json
from pathlib import Path

import optuna
import pytest
from harness import TINY_NETWORK
from mlflow import MlflowClient
from sample_data import write_competition

import digitlab

NEWER_FORMAT_MESSAGE = r" is stored in format 99, but this digitlab reads up to format \d; upgrade digitlab"


@pytest.fixture
def baseline_result(workspace):
    write_competition(workspace / "data")
    return digitlab.baseline(model="knn")


def test_store_with_newer_runs_is_rejected(baseline_result):
    MlflowClient().set_tag(baseline_result.run_id, "digitlab.format", 99)
    with pytest.raises(digitlab.DigitlabError, match=r"the store sqlite:.*mlflow\.db" + NEWER_FORMAT_MESSAGE):
        digitlab.explore()


def test_newer_model_is_rejected(baseline_result):
    location = MlflowClient().get_logged_model(baseline_result.model_uri.removeprefix("models:/")).artifact_location
    manifest_path = Path(location, "artifacts", "parts", "manifest.json")
    manifest_path.write_text(json.dumps({"format": 99}))
    with pytest.raises(digitlab.DigitlabError, match=baseline_result.model_uri + NEWER_FORMAT_MESSAGE):
        digitlab.submit(model=baseline_result.model_uri)
    with pytest.raises(digitlab.DigitlabError, match=NEWER_FORMAT_MESSAGE):
        digitlab.ensemble(runs=baseline_result.run_id)


def test_newer_champion_is_rejected_and_not_replaced(baseline_result):
    digitlab.promote(model=baseline_result.run_id)
    MlflowClient().set_model_version_tag("digitlab-data", "1", "digitlab.format", 99)
    with pytest.raises(digitlab.DigitlabError, match="models:/digitlab-data/1" + NEWER_FORMAT_MESSAGE):
        digitlab.promote(model=digitlab.cnn(**TINY_NETWORK).run_id)


def test_newer_study_is_rejected(baseline_result):
    digitlab.search(study="s", trials=1, **TINY_NETWORK)
    study = optuna.load_study(study_name="s", storage=f"sqlite:///{Path.cwd()}/studies/optuna.db")
    study.set_user_attr("terms", {"format": 99})
    with pytest.raises(digitlab.DigitlabError, match="the study 's'" + NEWER_FORMAT_MESSAGE):
        digitlab.ensemble(study="s")
