import contextlib
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import TINY_NETWORK, download_artifact, get_champion_run_id, get_description, list_runs, run_command
from mlflow import MlflowClient
from sample_data import build_table_rows, load_small_digits, write_competition, write_rows

import digitlab
from digitlab.cli import main
from digitlab.registry import alias_history, promotion
from digitlab.tracking.connection import connect

pytestmark = pytest.mark.usefixtures("undrawn")

NAME = "digitlab-digits"
IMAGES, LABELS = load_small_digits()


@pytest.fixture(scope="module")
def run_ids(shared_workspace):
    """Three run IDs, in order of strictly decreasing validation log loss."""
    data = write_competition(shared_workspace / "digits")
    results = [digitlab.cnn(data, **TINY_NETWORK | {"epochs": epochs}) for epochs in (0.3, 1, 8)]
    assert [result.metrics["val_log_loss"] for result in results] == sorted(
        (result.metrics["val_log_loss"] for result in results), reverse=True
    )
    return dict(zip(("poor", "fair", "good"), (result.run_id for result in results), strict=True))


@pytest.fixture(autouse=True)
def _clear_registry(run_ids):
    for model in MlflowClient().search_registered_models():
        MlflowClient().delete_registered_model(model.name)


def get_version_tags(number):
    return MlflowClient().get_model_version(NAME, str(number)).tags


def test_only_a_better_model_is_promoted_and_the_comparison_is_recorded(run_ids, capsys):
    assert [digitlab.promote(model=run_ids[name]).promoted for name in ("fair", "poor", "good", "good")] == [
        True,
        False,
        True,
        False,
    ]
    assert get_champion_run_id(NAME) == run_ids["good"]
    assert (get_version_tags(2)["promotion.outcome"], get_version_tags(3)["promotion.outcome"]) == (
        "declined",
        "promoted",
    )
    assert float(get_version_tags(3)["promotion.difference"]) < 0 < float(get_version_tags(3)["promotion.margin"])
    assert "is higher than version 1's" in capsys.readouterr().out
    assert run_command("promote", "--model", f"models:/{NAME}/2").returncode == 0


def test_default_candidate_is_the_best_version_above_min_accuracy(run_ids):
    assert [
        digitlab.promote(model=run_id, min_accuracy=1).promoted for run_id in (run_ids["fair"], run_ids["poor"])
    ] == [False] * 2
    assert digitlab.promote("digits", min_accuracy=0.99).version is None
    assert digitlab.promote("digits", min_accuracy=0.2).promoted
    assert get_champion_run_id(NAME) == run_ids["fair"]


def test_force_is_recorded_and_repeated_rollbacks_go_further_back(run_ids, capsys):
    for name in ("fair", "good"):
        digitlab.promote(model=run_ids[name])
    assert digitlab.promote(model=run_ids["poor"], force=True).promoted
    assert get_version_tags(3)["promotion.outcome"] == "forced"
    for expected in ("good", "fair"):
        main(["rollback"])
        assert get_champion_run_id(NAME) == run_ids[expected]
    with pytest.raises(SystemExit):
        main(["rollback", NAME])
    capsys.readouterr()
    main(["history", "--data", "digits"])
    output_text = capsys.readouterr().out
    assert [output_text.count(action) for action in ("promoted", "forced", "rolled back")] == [2, 1, 2]


def test_gate_compares_against_a_manually_set_champion(run_ids):
    for name in ("poor", "good"):
        digitlab.promote(model=run_ids[name])
    MlflowClient().set_registered_model_alias(NAME, "champion", "1")
    assert digitlab.submit("digits").version == f"models:/{NAME}/1"
    assert digitlab.promote(model=run_ids["fair"]).promoted
    history = alias_history.AliasHistory(connect(), NAME).list_changes()
    assert [(change.action, change.after) for change in history] == [
        ("promoted", 1),
        ("promoted", 2),
        ("moved by hand", 1),
        ("promoted", 3),
    ]


def test_model_that_does_not_load_is_never_promoted(run_ids):
    broken = digitlab.cnn("digits", seed=1, **TINY_NETWORK)
    location = MlflowClient().get_logged_model(broken.model_uri.removeprefix("models:/")).artifact_location
    Path(location, "artifacts", "parts", "0.onnx").write_bytes(b"damaged")
    digitlab.promote(model=run_ids["poor"])
    assert not digitlab.promote(model=broken.run_id, force=True).promoted
    assert "does not load" in get_version_tags(2)["promotion.reason"]
    MlflowClient().delete_run(broken.run_id)


def test_runs_on_different_data_or_groups_are_never_ranked_together(run_ids, shared_workspace):
    digitlab.promote(model=run_ids["poor"])
    same_name_result = digitlab.cnn(
        write_competition(shared_workspace / "elsewhere" / "digits", slice(900, 1300)), **TINY_NETWORK
    )
    assert (
        digitlab.promote(model=same_name_result.run_id).version
        == f"models:/{NAME}-{same_name_result.run.data.tags['digitlab.identity'][:8]}/1"
    )
    with pytest.raises(digitlab.DigitlabError, match="other data"):
        digitlab.promote("digits", model=same_name_result.run_id)

    (shared_workspace / "writers").write_text("\n".join(str(row // 50) for row in range(1000)))
    grouped = digitlab.cnn("digits", groups="writers", **TINY_NETWORK)
    assert not digitlab.promote(model=grouped.run_id).promoted
    assert get_champion_run_id(NAME) == run_ids["poor"]
    assert set(digitlab.compare("digits").table["run_id"]) == set(run_ids.values())
    assert digitlab.compare("digits", groups="writers").table["run_id"].tolist() == [grouped.run_id]


def test_promotion_retries_after_a_concurrent_alias_change(run_ids, monkeypatch):
    """The fair model has already passed the gate when a concurrent promotion makes the good model the champion."""
    digitlab.promote(model=run_ids["poor"])
    find_model_error = promotion.find_model_error

    def promote_concurrently(version):
        monkeypatch.setattr(promotion, "find_model_error", find_model_error)
        assert digitlab.promote(model=run_ids["good"]).promoted

    monkeypatch.setattr(promotion, "find_model_error", promote_concurrently)
    assert not digitlab.promote(model=run_ids["fair"]).promoted
    assert get_champion_run_id(NAME) == run_ids["good"]


def test_set_alias_fails_on_a_stale_snapshot(run_ids):
    for run_id in run_ids.values():
        digitlab.promote(model=run_id)
    first, second = (alias_history.AliasHistory(connect(), NAME) for _ in range(2))
    assert first.set_alias(first.champion, "forced", "does not change the alias")
    assert not second.set_alias(alias_history.Version(NAME, 1, run_ids["poor"]), "forced", "")
    assert get_champion_run_id(NAME) == run_ids["good"]


@pytest.mark.faults
def test_concurrent_promotions_leave_the_best_model_as_champion(run_ids):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda run_id: run_command("promote", "--model", run_id), run_ids.values()))
    assert [result.stderr for result in results] == [""] * 3
    assert get_champion_run_id(NAME) == run_ids["good"]
    assert len(MlflowClient().search_registered_models()) == 1


def test_abandoned_journal_entry_does_not_block_promotion(run_ids, monkeypatch):
    digitlab.promote(model=run_ids["poor"])
    MlflowClient().log_param(
        MlflowClient().get_registered_model(NAME).tags["digitlab.ledger"], "move.000002", '{"after": 9}'
    )
    monkeypatch.setattr(alias_history, "ABANDON_TIMEOUT_SECONDS", 0.2)
    assert digitlab.promote(model=run_ids["good"]).promoted


def test_compare_ranks_by_log_loss_marks_ties_and_reads_every_page(run_ids):
    reseeded = digitlab.cnn("digits", **TINY_NETWORK | {"epochs": 8, "seed": 5})
    with insert_runs_without_models(1001, reseeded.run.data.tags["digitlab.identity"]):
        result = digitlab.compare("digits")
    MlflowClient().delete_run(reseeded.run_id)
    assert result.table["verdict"].tolist() == ["best", "tied", "worse", "worse"]
    assert result.table["run_id"].tolist()[2:] == [run_ids["fair"], run_ids["poor"]]
    assert len(pd.read_csv(download_artifact(result.run_id, "reports/leaderboard.csv"))) == 4


@contextlib.contextmanager
def insert_runs_without_models(run_count, identity):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        rows = [(f"filler{index}",) for index in range(run_count)]
        with database:
            database.executemany(
                "INSERT INTO runs (run_uuid, name, user_id, status, start_time, lifecycle_stage, experiment_id) "
                "VALUES (?, 'filler', '', 'FINISHED', 9e12, 'active', 0)",
                rows,
            )
            database.executemany(
                f"INSERT INTO tags (run_uuid, key, value) VALUES (?, 'digitlab.identity', '{identity}')", rows
            )
        yield
        with database:
            for table in ("tags", "runs"):
                database.executemany(f"DELETE FROM {table} WHERE run_uuid = ?", rows)


def test_submission_follows_the_sample_and_is_logged_with_its_version(run_ids, shared_workspace):
    digitlab.promote(model=run_ids["good"])
    reordered = shutil.copytree("digits", shared_workspace / "renamed")
    write_rows(
        reordered / "sample_submission.csv", [["Id", "Category"], *([f"{row:04}", 0] for row in range(199, -1, -1))]
    )
    result = digitlab.submit(reordered, output="out/predictions.csv")
    submission = pd.read_csv(result.path, dtype={"Id": str})
    assert (list(submission), submission["Id"][0]) == (["Id", "Category"], "0199")
    assert submission["Category"].tolist() == result.model.predict(IMAGES[1300:1500])["label"].tolist()[::-1]
    assert download_artifact(result.run_id, "submission.csv").read_text() == result.path.read_text()
    assert result.run.data.tags["digitlab.submitted_model"] == f"models:/{NAME}/1"


def test_submission_defaults_to_the_digit_recognizer_format(run_ids):
    result = digitlab.submit(
        write_rows(Path("lone/test.csv"), build_table_rows(IMAGES[1300:1303])), model=run_ids["good"]
    )
    assert result.path.read_text().splitlines() == [
        "ImageId,Label",
        *(f"{row + 1},{LABELS[1300 + row]}" for row in range(3)),
    ]


@pytest.mark.parametrize(
    ("file", "rows", "options", "message"),
    [
        (
            "test.csv",
            build_table_rows(IMAGES[900:1100]),
            {},
            "100 of the 200 test images are among the training images",
        ),
        ("sample_submission.csv", [["id", "label"], ["0000", 0]], {}, "lists 1 ids for 200"),
        ("sample_submission.csv", [["id", "label"], *([row, 0] for row in range(200))], {}, "lists the id '0'"),
        ("train.csv", build_table_rows(IMAGES[:50], LABELS[:50] + 100), {}, "not one of the data's labels"),
        ("notes", [], {"output": "changed/test.csv"}, "would be overwritten"),
    ],
    ids=["leak", "count", "ids", "labels", "overwrite"],
)
def test_invalid_submission_is_rejected_and_the_existing_file_kept(file, rows, options, message, run_ids):
    shutil.copytree("digits", "changed", dirs_exist_ok=True)
    write_rows(Path("changed", file), rows)
    Path("submission.csv").write_text("earlier")
    with pytest.raises(digitlab.DigitlabError, match=message):
        digitlab.submit("changed", model=run_ids["good"], **options)
    assert Path("submission.csv").read_text() == "earlier"
    assert not list_runs(status="RUNNING")


def test_allow_overlap_permits_a_test_leak(run_ids):
    leaked_path = write_rows(Path("seen/test.csv"), build_table_rows(IMAGES[:10]))
    assert digitlab.submit(leaked_path, model=run_ids["good"], allow_overlap=True).metrics["submit/also_in_train"] == 10


def test_probability_columns_in_the_sample_get_predicted_probabilities(run_ids):
    data = shutil.copytree("digits", "probabilities")
    write_rows(
        Path(data, "sample_submission.csv"), [["id", *range(10)], *([f"{row:04}", *[0.1] * 10] for row in range(200))]
    )
    result = digitlab.submit(data, model=run_ids["good"])
    submission = pd.read_csv(result.path).iloc[:, 1:]
    np.testing.assert_allclose(submission, result.model.predict(IMAGES[1300:1500]).filter(like="p_"))


def test_every_detected_manual_alias_change_is_recorded(run_ids):
    for run_id in run_ids.values():
        digitlab.promote(model=run_id)
    for number in ("1", "2"):
        MlflowClient().set_registered_model_alias(NAME, "champion", number)
        main(["history"])
    history = alias_history.AliasHistory(connect(), NAME).list_changes()
    assert [(change.before, change.after) for change in history if change.action == "moved by hand"] == [(3, 1), (1, 2)]
    main(["rollback"])
    assert get_champion_run_id(NAME) == run_ids["poor"]


@pytest.mark.parametrize("is_recorded", [False, True], ids=["unrecorded", "recorded as a manual change"])
def test_stalled_promotion_cannot_replace_a_better_champion(is_recorded, run_ids, monkeypatch):
    digitlab.promote(model=run_ids["poor"])
    set_champion = alias_history.set_champion

    def set_champion_late(*arguments):
        monkeypatch.setattr(alias_history, "set_champion", set_champion)
        assert digitlab.promote(model=run_ids["good"]).promoted
        set_champion(*arguments)
        if is_recorded:
            main(["history"])

    monkeypatch.setattr(alias_history, "ABANDON_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(alias_history, "set_champion", set_champion_late)
    assert not digitlab.promote(model=run_ids["fair"]).promoted
    assert get_champion_run_id(NAME) == run_ids["good"]


def test_descriptions_and_tags_show_the_promotion_reason_and_registration(run_ids):
    result = digitlab.promote(model=run_ids["fair"])
    version = MlflowClient().get_model_version(NAME, "1")
    assert all("there was no champion" in text for text in (get_description(result.run_id), version.description))
    logged_model = MlflowClient().get_logged_model(version.source.removeprefix("models:/"))
    assert {"name": NAME, "version": 1} in json.loads(logged_model.tags["mlflow.modelVersions"])
