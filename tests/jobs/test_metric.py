"""`--metric` through training, serving, search, blending, `compare` and the gate; and `oof.csv`."""

from pathlib import Path

import numpy as np
import onnxruntime
import optuna
import pandas as pd
import pytest
from harness import TINY_NETWORK, download_artifact, get_description, get_settings, list_runs, read_predictions
from mlflow import MlflowClient
from sample_data import build_table_rows, load_small_digits, write_rows
from sklearn.metrics import balanced_accuracy_score

import digitlab
from digitlab.cli import main
from digitlab.evaluation.metrics import MacroF1
from digitlab.experiments.child_runs import TrialPruned
from digitlab.tracking.models import read_manifest
from digitlab.tuning.trials import _create_pruning_callback

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, DIGITS = load_small_digits()
LABELS = np.select([DIGITS == 8, DIGITS == 9], ["eight", "nine"], "other")
IDS = [f"{row:05}" for row in range(1300, 0, -1)]
TEST = slice(1300, None)
# Underfits, so that it seldom predicts the rare classes without decision offsets.
WEAK_MLP = {"layers": "d8 relu", "epochs": 6, "min_steps": 0, "batch_size": 32, "augment": False, "threads": 1}


@pytest.fixture
def data(workspace):
    write_rows(workspace / "rare" / "train.csv", build_table_rows(IMAGES[:1300], LABELS[:1300], IDS))
    write_rows(workspace / "rare" / "test.csv", build_table_rows(IMAGES[TEST], LABELS[TEST]))
    return workspace / "rare"


def read_out_of_fold(result):
    return pd.read_csv(download_artifact(result.run_id, "predictions/oof.csv"), dtype={"id": str})


def test_every_interface_applies_the_decision_offsets(data):
    plain, tuned = (digitlab.mlp(data, metric=name, **WEAK_MLP) for name in (None, "balanced_accuracy"))
    assert "decision_offsets" not in read_manifest(plain.model_uri).entries
    score = tuned.metrics["test_balanced_accuracy"]
    assert score > plain.metrics["test_balanced_accuracy"] + 0.1

    served = tuned.model.predict(IMAGES[TEST])
    assert balanced_accuracy_score(LABELS[TEST], served["label"]) == pytest.approx(score)
    assert digitlab.evaluate(data, model=tuned.run_id).metrics["test_balanced_accuracy"] == score
    assert digitlab.predict(IMAGES[TEST], model=tuned.run_id).table["label"].tolist() == served["label"].tolist()
    assert pd.read_csv(digitlab.submit(data, model=tuned.run_id).path)["Label"].tolist() == served["label"].tolist()
    (exported,) = onnxruntime.InferenceSession(digitlab.export(model=tuned.run_id).path).run(
        None, {"pixels": IMAGES[TEST]}
    )
    np.testing.assert_allclose(exported, served.filter(like="p_"), atol=1e-5)

    held_out = read_out_of_fold(tuned)
    assert held_out["row"].tolist() == sorted(read_predictions(tuned.run_id)["rows"])
    assert held_out["id"].tolist() == [IDS[row] for row in held_out["row"]]
    val_score = balanced_accuracy_score(LABELS[held_out["row"]], held_out["model_label"])
    assert val_score == pytest.approx(tuned.metrics["val_balanced_accuracy"])

    # Each model is ranked as it is served, whatever the metric of the comparison.
    for name, ranked in [("balanced_accuracy", [tuned, plain]), ("log_loss", [plain, tuned])]:
        table = digitlab.compare(data, metric=name).table
        assert table["run_id"].tolist() == [result.run_id for result in ranked]
        for column in (f"val_{name}", "val_accuracy", "size_MB", "latency_ms"):
            assert table[column].tolist() == pytest.approx([result.metrics[column] for result in ranked], rel=1e-4)
        assert table["behind"][1] > 0


def test_a_metric_that_needs_more_classes_is_refused_before_any_run(data):
    with pytest.raises(digitlab.DigitlabError, match="top3_accuracy needs at least 4 classes, but the data has 3"):
        digitlab.pipeline(data, metric="top3_accuracy")
    assert not list_runs()


def test_a_trial_is_pruned_only_if_it_trails_in_both_the_metric_and_log_loss():
    attributes = {"epoch_log_losses": [[2, 0.5]]}
    trials = [optuna.trial.create_trial(value=0.9, intermediate_values={2: 0.8}, user_attrs=attributes)] * 4

    def report_epoch(score, log_loss):
        _create_pruning_callback(trials, MacroF1())(
            6, 10, {"epoch": 2, "val_macro_f1": score, "val_log_loss": log_loss}
        )

    report_epoch(0.85, 0.6)
    report_epoch(0.7, 0.4)
    with pytest.raises(TrialPruned):
        report_epoch(0.7, 0.6)


@pytest.mark.slow
def test_a_registered_model_remembers_its_metric(data, capsys):
    plain, tuned = (digitlab.mlp(data, metric=name, **WEAK_MLP) for name in (None, "balanced_accuracy"))
    assert digitlab.promote(model=plain.run_id).promoted
    assert not digitlab.promote(model=tuned.run_id).promoted
    promotion = digitlab.promote(model=tuned.run_id, metric="balanced_accuracy")
    assert promotion.promoted
    gain = tuned.metrics["val_balanced_accuracy"] - plain.metrics["val_balanced_accuracy"]
    assert promotion.metrics["promotion/difference"] == pytest.approx(gain)

    capsys.readouterr()
    assert not digitlab.promote(model=plain.run_id).promoted
    assert digitlab.promote(data).version == promotion.version
    assert digitlab.compare(data).table["run_id"][0] == tuned.run_id
    assert read_manifest(digitlab.mlp(data, **WEAK_MLP).model_uri).offsets == read_manifest(tuned.model_uri).offsets
    assert capsys.readouterr().out.count("Metric: balanced_accuracy, from the registered model digitlab-rare") == 4
    assert digitlab.compare(data, metric="log_loss").table["run_id"][0] == plain.run_id

    main(["rollback"])
    assert digitlab.compare(data).table["run_id"][0] == plain.run_id


@pytest.mark.slow
def test_a_search_optimizes_the_metric_and_shows_its_best_trial(data):
    options = {"workers": 1, **TINY_NETWORK}
    result = digitlab.search(data, metric="macro_f1", trials=7, study="f1", **options)
    scores = result.table.dropna(subset="val_macro_f1")[["val_macro_f1", "val_log_loss"]].to_numpy().tolist()
    assert scores == sorted(scores, key=lambda pair: (-pair[0], pair[1]))
    study = optuna.load_study(study_name="f1", storage=f"sqlite:///{Path.cwd()}/studies/optuna.db")
    assert study.best_value == result.metrics["val_macro_f1"] == result.metrics["search/best_macro_f1"] == scores[0][0]
    best_settings = get_settings(MlflowClient().get_run(result.table["run_id"][0]))
    for name in ("layers", "width", "learning_rate", "metric"):
        assert get_settings(result.run)[f"settings.{name}"] == best_settings[f"settings.{name}"]
    with pytest.raises(digitlab.DigitlabError, match="'f1' was created with different metric"):
        digitlab.search(data, trials=8, study="f1", **options)

    digitlab.search(data, trials=1, study="old", **options)
    study = optuna.load_study(study_name="old", storage=f"sqlite:///{Path.cwd()}/studies/optuna.db")
    study.set_user_attr("terms", {key: value for key, value in study.user_attrs["terms"].items() if key != "metric"})
    with pytest.raises(digitlab.DigitlabError, match="'old' was created with different metric"):
        digitlab.search(data, trials=2, study="old", metric="auc", **options)
    assert len(digitlab.search(data, trials=2, study="old", **options).table) == 2


@pytest.mark.slow
def test_the_best_baseline_is_chosen_by_the_metric(data):
    result = digitlab.baseline(data, metric="balanced_accuracy", workers=1, threads=1)
    best = result.table.sort_values(["val_balanced_accuracy", "val_log_loss"], ascending=[False, True]).iloc[0]
    assert result.model_uri == MlflowClient().get_run(best["run_id"]).data.tags["digitlab.model"]


@pytest.mark.slow
def test_the_run_cache_distinguishes_only_metrics_that_change_a_model(data):
    options = {"vary": "width=1,2", "seeds": 1, "workers": 1, **TINY_NETWORK}
    for name, run_count in [("log_loss", 2), ("auc", 2), ("macro_f1", 4)]:
        table = digitlab.ablate(data, metric=name, **options).table
        assert len(list_runs("variant")) == run_count
    assert table["macro_f1_change"][1] == pytest.approx(table["val_macro_f1"].diff()[1])


@pytest.mark.slow
def test_a_blend_uses_all_rows_only_if_every_member_is_cross_validated(data):
    options = {"workers": 1, "metric": "macro_f1", **WEAK_MLP}
    run_ids = [digitlab.mlp(data, folds=folds, **options).run_id for folds in (2, 3, 1)]
    on_all_rows, on_holdout = (digitlab.ensemble(data, runs=runs, metric="macro_f1") for runs in (run_ids[:2], run_ids))
    assert read_out_of_fold(on_all_rows)["id"].tolist() == IDS
    assert on_all_rows.table["val_macro_f1"][0] == MlflowClient().get_run(run_ids[0]).data.metrics["val_macro_f1"]
    holdout_row_count = len(read_predictions(run_ids[2])["rows"])
    assert (on_all_rows.metrics["val_rows"], on_holdout.metrics["val_rows"]) == (1300, holdout_row_count)

    comparison = digitlab.compare(data)
    assert "val_macro_f1" in comparison.table
    assert set(comparison.table["val_rows"]) == {holdout_row_count}
    assert "not ranked here: 5 fold" in get_description(comparison.run_id)
    digitlab.promote(model=on_holdout.run_id)
    assert digitlab.promote(model=on_all_rows.run_id).metrics["promotion/rows"] == holdout_row_count
