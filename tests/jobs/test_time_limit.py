"""End-to-end tests of `--minutes`. Throughput is simulated and deadlines are off, so that no result depends on time."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml
from harness import TINY_NETWORK, download_artifact, get_settings, list_runs, read_predictions
from sample_data import load_small_digits, load_source, write_competition

import digitlab
from digitlab.config.efforts import EFFORTS
from digitlab.config.fields import InMemory
from digitlab.config.recipes import CNN_RECIPES
from digitlab.data.dataset import build_dataset
from digitlab.experiments import time_budget
from digitlab.experiments.throughput import measure_training
from digitlab.jobs import ensemble
from digitlab.models.network_families import create_network_family
from digitlab.planning import pipeline as planning
from digitlab.training.device import resolve_hardware

pytestmark = pytest.mark.usefixtures("undrawn")
ONE_CORE = {"workers": 1, "threads": 1}


@pytest.fixture
def speed(monkeypatch):
    """A slow machine, on which an hour buys a fraction of a second of real training."""
    speed = {"image_seconds": 0.5}
    monkeypatch.setattr(time_budget, "measure_training", lambda *arguments: speed["image_seconds"])
    return speed


@pytest.fixture
def data(workspace):
    return write_competition(workspace / "digits", slice(0, 600))


def test_throughput_is_measured_on_real_training_steps():
    dataset = build_dataset(load_source(InMemory(load_small_digits())))
    family = create_network_family(CNN_RECIPES["sprint"])
    assert 0 < measure_training(family, dataset, resolve_hardware("cpu", "fp32", 1)) < np.inf


def test_a_longer_limit_trains_longer_and_the_run_repeats_from_its_id(data, speed):
    short, long = (digitlab.cnn(data, minutes=minutes, threads=1) for minutes in (60, 180))
    assert long.metrics["passes"] == pytest.approx(3 * short.metrics["passes"], rel=0.2)
    assert 0.7 < short.metrics["passes"] * 540 * speed["image_seconds"] / 3600 < 1
    repeated = digitlab.cnn(recipe=short.run_id)
    assert np.array_equal(*(read_predictions(result.run_id)["probabilities"] for result in (short, repeated)))


def test_an_explicit_length_is_kept_and_the_unused_time_is_explained(data, speed, capsys):
    result = digitlab.mlp(data, minutes=600, epochs=2, threads=1)
    assert get_settings(result.run)["settings.epochs"] == "2.0"
    assert "is not used, because the recipe or --epochs sets the training length" in capsys.readouterr().out


@pytest.mark.parametrize("job", [digitlab.cnn, digitlab.ensemble, digitlab.pipeline])
def test_too_short_a_limit_is_refused_before_any_run_with_the_least_that_would_do(job, data, speed):
    with pytest.raises(digitlab.DigitlabError, match=r"too short .* the least that would do is about \d"):
        job(data, minutes=1)
    assert not list_runs()


def test_effort_and_minutes_are_exclusive():
    with pytest.raises(digitlab.DigitlabError, match="effort: would have no effect"):
        digitlab.pipeline("sample", minutes=5, effort="best")


@pytest.mark.slow
def test_an_interrupted_pipeline_has_a_submission_and_its_rerun_keeps_the_plan(data, speed, monkeypatch, workspace):
    monkeypatch.setitem(
        EFFORTS["quick"], "cnn", {name: TINY_NETWORK[name] for name in ("layers", "epochs", "batch_size")}
    )
    options = {"minutes": 200, "adapt": "false", **ONE_CORE}
    with monkeypatch.context() as patch:
        patch.setattr(ensemble, "blend_runs", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            digitlab.pipeline(data, **options)
    labels = pd.read_csv(workspace / "submission.csv")["label"]
    assert np.mean(labels == load_small_digits()[1][1300:1500]) > 0.7
    member_count = len(list_runs("member"))

    speed["image_seconds"] /= 3
    result = digitlab.pipeline(data, **options)
    assert len(list_runs("member")) == member_count > 0
    assert result.promoted
    plan = download_artifact(result.run_id, "plan.yaml").read_text()
    assert len(yaml.safe_load(plan)["ensemble"]["members"]) == member_count
    assert download_artifact(digitlab.pipeline(recipe=result.run_id).run_id, "plan.yaml").read_text() == plan


@pytest.mark.slow
def test_the_eta_follows_members_that_train_faster_than_planned(data, speed, capsys):
    digitlab.pipeline(data, minutes=200, adapt="false", **ONE_CORE)
    assert re.search(r"== promote ==  [\d:]+ elapsed(, ETA 0:0.*)?$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
def test_baselines_fitted_beside_the_networks_join_the_blend(data, monkeypatch):
    network = {name: value for name, value in TINY_NETWORK.items() if name != "threads"}
    steps = {"baseline": {"trees": 5}, "ensemble": network | {"members": 1, "recipe": "default"}}
    monkeypatch.setattr(planning, "plan_preset", lambda *arguments: planning.PipelinePlan(steps, {}, True))
    result = digitlab.pipeline(data, effort="quick", adapt="false")
    members = pd.read_csv(download_artifact(list_runs("ensemble")[0].info.run_id, "reports/members.csv"))
    assert {run.info.run_id for run in list_runs("baseline", "FINISHED")} < set(members["run_id"])
    assert len(members) == 4
    assert result.promoted


@pytest.mark.slow
def test_an_ensemble_divides_its_limit_among_the_requested_members(data, speed):
    result = digitlab.ensemble(data, minutes=180, members=2, **ONE_CORE)
    passes = [run.data.metrics["passes"] for run in list_runs("member")]
    assert len(passes) == len(result.table) == 2
    assert 0.7 < sum(passes) * 540 * speed["image_seconds"] / (180 * 60) < 1
