import numpy as np
import pytest
from harness import TINY_NETWORK, download_artifact, list_runs, read_predictions
from mlflow import MlflowClient
from sample_data import load_small_digits, load_source, write_competition

import digitlab
from digitlab.cli import main
from digitlab.data.dataset import build_dataset
from digitlab.ensembling import selection
from digitlab.execution import provenance
from digitlab.experiments import run_logging
from digitlab.inference.temperature import apply_temperature
from digitlab.jobs import ensemble
from digitlab.tracking.models import read_members

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
MEMBER_OPTIONS = {"recipe": "default", "members": 3, "workers": 1, **TINY_NETWORK}


@pytest.fixture
def data(workspace):
    return write_competition(workspace / "digits")


def test_an_ensemble_is_one_self_contained_model_tagged_with_its_members(data):
    result = digitlab.ensemble(data, method="top-k", top_k=2, **MEMBER_OPTIONS)
    members = result.table.sort_values("val_accuracy", ascending=False, kind="stable")
    assert members["weight"].tolist() == [0.5, 0.5, 0]
    selected_run_ids = members["run_id"][:2]
    mean = np.mean([read_predictions(run_id, "dig")["probabilities"] for run_id in selected_run_ids], 0)
    for run_id in members["run_id"]:
        MlflowClient().delete_logged_model(MlflowClient().get_run(run_id).outputs.model_outputs[0].model_id)
    assert np.array_equal(result.model.predict(IMAGES[1500:])["label"], mean.argmax(1))

    tags = MlflowClient().get_model_version("digitlab-digits", "1").tags
    assert result.version == "models:/digitlab-digits/1"
    assert set(tags["digitlab.members"].split(",")) == set(selected_run_ids)
    assert tags["digitlab.identity"] == result.run.data.tags["digitlab.identity"]
    assert "gain/log_loss" in result.metrics
    assert download_artifact(result.run_id, "reports/accuracy_against_size.png").exists()


def test_ensemble_validation_probabilities_are_cross_fitted(data, monkeypatch):
    val_row_count = build_dataset(load_source(data)).is_val.sum()

    def select_first_member_on_all_rows(members, labels, metric):
        return np.eye(3)[0 if len(labels) == val_row_count else 1]

    monkeypatch.setattr(selection, "compute_greedy_weights", select_first_member_on_all_rows)
    result = digitlab.ensemble(data, method="greedy", **MEMBER_OPTIONS)
    assert result.table["weight"].tolist() == [1, 0, 0]
    assert np.array_equal(
        read_predictions(result.run_id)["probabilities"], read_predictions(result.table["run_id"][1])["probabilities"]
    )


def test_the_logged_ensemble_applies_the_member_weights(data, monkeypatch):
    weights = np.array([0.7, 0.3, 0])
    monkeypatch.setattr(selection, "compute_greedy_weights", lambda members, labels, metric: weights)
    result = digitlab.ensemble(data, method="greedy", **MEMBER_OPTIONS)
    mean = np.average(
        [read_predictions(run_id, "dig")["probabilities"] for run_id in result.table["run_id"]], 0, weights
    )
    probabilities = result.model.predict(IMAGES[1500:]).filter(like="p_")
    assert np.allclose(probabilities, apply_temperature(mean, result.metrics["temperature"]), atol=1e-5)


@pytest.mark.slow
def test_an_interrupted_ensemble_reuses_members_only_with_a_matching_fingerprint(data, workspace, monkeypatch):
    def interrupt_third_member(dataset, task, *arguments):
        if task.seed == 2:
            raise KeyboardInterrupt
        return fit_task(dataset, task, *arguments)

    def count_new_members(path=data, **changes):
        previous_count = len(list_runs("member", "FINISHED"))
        digitlab.ensemble(path, **MEMBER_OPTIONS | changes)
        return len(list_runs("member", "FINISHED")) - previous_count

    fit_task = run_logging.fit_task
    with monkeypatch.context() as patch:
        patch.setattr(run_logging, "fit_task", interrupt_third_member)
        with pytest.raises(KeyboardInterrupt):
            digitlab.ensemble(data, **MEMBER_OPTIONS)
    assert [run.info.status for run in list_runs("member")] == ["FINISHED", "FINISHED", "KILLED"]
    assert not MlflowClient().search_registered_models()
    assert count_new_members() == 1

    (workspace / "writers").write_text("\n".join(str(row // 50) for row in range(1000)))
    assert count_new_members(members=1) == 0
    assert count_new_members(members=1, momentum=0.5) == 1
    assert count_new_members(members=1, groups="writers") == 1
    assert count_new_members(write_competition(workspace / "fewer", slice(1, 1000)), members=1) == 1
    edited_tags = provenance.get_version_tags() | {"version.digitlab": "edited"}
    monkeypatch.setattr(provenance, "get_version_tags", lambda: edited_tags)
    assert count_new_members(members=1) == 1


@pytest.mark.slow
def test_finished_runs_of_any_family_blend_and_refit(data, workspace):
    results = [
        digitlab.cnn(data, folds=2, **TINY_NETWORK),
        digitlab.mlp(data, recipe="funnel", epochs=4, batch_size=64, width=0.25, threads=1),
        digitlab.baseline(data, model="knn", neighbors=1, threads=1),
    ]
    run_ids = [result.run_id for result in results]
    original, refitted = (
        digitlab.ensemble(data, runs=run_ids, method="all", refit=refit, threads=1) for refit in (False, True)
    )
    assert original.metrics["dig_accuracy"] > 0.88
    assert refitted.metrics["val_log_loss"] == original.metrics["val_log_loss"]
    version = MlflowClient().get_model_version("digitlab-digits", "2")
    assert (version.tags["digitlab.evidence"], "inherited" in version.description) == ("inherited", True)
    member_names = [MlflowClient().get_run(run_id).info.run_name for run_id in refitted.table["run_id"]]
    assert (
        member_names == refitted.table["member"].tolist() == [f"refit of {name}" for name in original.table["member"]]
    )
    # A 1-nearest-neighbor model is always correct only on its training rows.
    val_rows = read_predictions(original.run_id)["rows"]
    knn = digitlab.evaluate(data / "train.csv", model=list_runs("refit")[-1].info.run_id)
    assert (knn.model.predict(IMAGES[val_rows])["label"] == LABELS[val_rows]).all()
    assert knn.metrics["train_accuracy"] == 1

    promotions = [digitlab.promote(model=result.run_id).promoted for result in (original, refitted, original)]
    assert promotions == [True, True, False]

    with pytest.raises(digitlab.DigitlabError, match="is one fold"):
        digitlab.ensemble(data, runs=[run_ids[1], list_runs("fold")[1].info.run_id])
    with pytest.raises(digitlab.DigitlabError, match="trained with other data"):
        digitlab.ensemble(write_competition(workspace / "fewer", slice(1, 1000)), runs=run_ids)


def test_a_refit_uses_the_members_schedule_without_validation_monitoring(data):
    monitoring_options = {
        "schedule": "plateau",
        "decay_epochs": 1,
        "monitor": "loss",
        "patience": 4,
        "learning_rate": 0.03,
    }
    member = digitlab.mlp(
        data, seed=1, recipe="funnel", epochs=25, batch_size=64, width=0.25, threads=1, **monitoring_options
    )
    digitlab.ensemble(data, runs=member.run_id, refit=True, threads=1)
    (refit,) = list_runs("refit")
    settings = [refit.data.params[f"settings.{name}"] for name in ("schedule", "patience", "keep_best", "epochs")]
    assert settings == ["step", "0", "false", str(member.metrics["kept_epoch"])]
    assert refit.data.metrics["epoch/learning_rate"] < 0.03


def test_a_refit_keeps_its_members_extra_rows_and_class_weighting(data):
    np.savez("extra.npz", x=IMAGES[1000:1200], y=LABELS[1000:1200])
    options = {"model": "knn", "neighbors": 1, "balance": True, "threads": 1}
    member = digitlab.baseline(data, extra="extra.npz", **options)
    refitted = digitlab.ensemble(data, runs=member.run_id, refit=True)
    assert [run.data.params["settings.balance"] for run in (refitted.run, *list_runs("refit"))] == ["true", "true"]
    assert refitted.metrics["val_log_loss"] == pytest.approx(member.metrics["val_log_loss"], abs=1e-5)
    assert refitted.model.predict(IMAGES[1000:1200])["label"].tolist() == LABELS[1000:1200].tolist()

    from_memory = digitlab.baseline(data, extra=(IMAGES[1000:1200], LABELS[1000:1200]), **options)
    with pytest.raises(digitlab.DigitlabError, match="200 extra rows that its refit would lack; pass them again"):
        digitlab.ensemble(data, runs=from_memory.run_id, refit=True)


@pytest.mark.slow
def test_the_model_records_member_ids_that_exceed_the_tag_limit(data, monkeypatch):
    monkeypatch.setattr(ensemble, "_MAX_TAGGED_RUN_COUNT", 2)
    result = digitlab.ensemble(data, method="all", **MEMBER_OPTIONS)
    assert not {"digitlab.members", "digitlab.trained"} & set(result.run.data.tags)
    main(["clean", "--yes"])
    members = read_members(result.version, {})
    assert members.included == members.trained == [run.info.run_id for run in list_runs("member")]
    assert all("digitlab.model" in run.data.tags for run in list_runs("member"))
