"""Commands keep working after MLflow's deletions and `mlflow gc`, and `clean` deletes only unused models."""

import shutil
from pathlib import Path

import mlflow
import pytest
from harness import TINY_NETWORK, collect_garbage, get_champion_run_id, get_model_directory, list_runs
from mlflow import MlflowClient
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

NAME = "digitlab-data"
IMAGES, LABELS = load_small_digits()


def train_cnn(epochs):
    return digitlab.cnn(**TINY_NETWORK | {"epochs": epochs})


@pytest.fixture(scope="module")
def two_champions(shared_workspace):
    write_competition(shared_workspace / "data")
    results = [train_cnn(0.3), train_cnn(1)]
    assert [digitlab.promote(model=result.run_id).promoted for result in results] == [True, True]
    return shared_workspace, results[-1]


@pytest.fixture
def champion(two_champions, workspace):
    """The second of two champions."""
    directory, result = two_champions
    shutil.copytree(directory, workspace, dirs_exist_ok=True)
    digitlab.compare()  # updates the copy's artifact locations
    return result


def get_journal_run_id():
    return MlflowClient().get_registered_model(NAME).tags["digitlab.ledger"]


def get_promotions_experiment_id():
    return MlflowClient().get_experiment_by_name("digitlab-promotions").experiment_id


DELETIONS = {
    "the champion's run": lambda client, champion: client.delete_run(champion.run_id),
    "the champion's logged model": lambda client, champion: client.delete_logged_model(champion.model_uri[8:]),
    "the journal's run": lambda client, champion: client.delete_run(get_journal_run_id()),
    "the promotions' experiment": lambda client, champion: client.delete_experiment(get_promotions_experiment_id()),
    "the runs' experiment": lambda client, champion: client.delete_experiment("0"),
}


@pytest.mark.parametrize("is_purged", [False, True], ids=["deleted", "purged"])
@pytest.mark.parametrize("target", DELETIONS)
@pytest.mark.slow
def test_submit_promote_and_rollback_work_after_a_deletion(target, is_purged, champion):
    DELETIONS[target](MlflowClient(), champion)
    if is_purged:
        collect_garbage()
    assert digitlab.submit().version == f"models:/{NAME}/2"
    assert not digitlab.promote(model=train_cnn(0.4).run_id).promoted
    assert "champion" in digitlab.compare().table["champion"].tolist()
    assert digitlab.promote(model=train_cnn(6).run_id).promoted
    for expected in (2, 1):
        main(["rollback"])
        assert MlflowClient().get_registered_model(NAME).aliases["champion"] == expected


def test_promote_works_after_the_champion_version_or_registered_model_is_deleted(champion):
    client = MlflowClient()
    client.delete_model_version(NAME, "2")
    with pytest.raises(digitlab.DigitlabError, match="no champion yet; run 'digitlab promote'"):
        digitlab.submit()
    assert digitlab.promote().version == f"models:/{NAME}/1"
    client.delete_registered_model(NAME)
    assert digitlab.promote(model=champion.run_id).version == f"models:/{NAME}/1"


def test_champion_with_deleted_files_is_replaced_by_any_valid_model(champion):
    (get_model_directory(champion.model_uri) / "artifacts" / "parts" / "0.onnx").unlink()
    with pytest.raises(digitlab.DigitlabError, match=r"does not load.*'digitlab rollback'"):
        digitlab.submit()
    weaker = train_cnn(0.5)
    assert "has missing files" in digitlab.promote(model=weaker.run_id).run.data.tags["promotion.reason"]
    main(["rollback"])
    assert get_champion_run_id(NAME) == list_runs("cnn")[0].info.run_id


def test_run_with_damaged_predictions_is_excluded_with_a_note(champion, capsys):
    recoverable, unrecoverable = train_cnn(2), train_cnn(3)
    for run in (recoverable, unrecoverable):
        Path(run.run.info.artifact_uri, "predictions", "val.npz").write_bytes(b"")
    (get_model_directory(unrecoverable.model_uri) / "artifacts" / "parts" / "val.npz").write_bytes(b"")
    ranked_run_ids = set(digitlab.compare().table["run_id"])
    assert (recoverable.run_id in ranked_run_ids, unrecoverable.run_id in ranked_run_ids) == (True, False)
    assert "1 run(s) are excluded, because their holdout predictions are deleted" in capsys.readouterr().out
    assert not digitlab.promote(model=unrecoverable.run_id).promoted
    assert digitlab.promote(model=unrecoverable.run_id, force=True).promoted


def test_deleted_experiment_is_replaced_by_a_numbered_one(workspace, monkeypatch, capsys):
    write_competition(workspace / "data")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    MlflowClient().delete_experiment(train_cnn(0.2).run.info.experiment_id)
    assert MlflowClient().get_experiment(train_cnn(0.2).run.info.experiment_id).name == "mine 2"
    assert "'mine' was deleted" in capsys.readouterr().out


@pytest.mark.slow
def test_clean_deletes_exactly_the_unused_models(champion, capsys):
    client = MlflowClient()
    digitlab.search(trials=2, workers=1, **TINY_NETWORK)
    blended = digitlab.ensemble(members=3, recipe="default", method="top-k", top_k=1, workers=1, **TINY_NETWORK)
    kept, purged = train_cnn(2), train_cnn(3)
    for run in (purged, champion):
        client.delete_run(run.run_id)
    collect_garbage()
    third_party_model = client.create_logged_model("0", "from another tool")

    def list_model_ids():
        return {path.parents[1].name for path in Path("mlruns").glob("0/models/*/artifacts/MLmodel")}

    initial_model_ids = list_model_ids()
    main(["clean"])
    assert "deletes these 3 model(s)" in capsys.readouterr().out
    assert list_model_ids() == initial_model_ids
    main(["clean", "--yes"])
    included_model_uri = client.get_run(blended.run.data.tags["digitlab.members"]).data.tags["digitlab.model"]
    members = {run.data.tags["digitlab.model"] for run in list_runs("member")}
    first_model_uri = list_runs("cnn")[0].data.tags["digitlab.model"]
    assert {f"models:/{name}" for name in list_model_ids()} == {
        first_model_uri,
        champion.model_uri,
        blended.model_uri,
        *members,
        kept.model_uri,
    }
    assert client.get_logged_model(third_party_model.model_id)
    assert all(len(mlflow.pyfunc.load_model(f"models:/{NAME}/{number}").predict(IMAGES[:5])) for number in (1, 2, 3))

    main(["clean"])
    assert capsys.readouterr().out.endswith("Nothing to clean\n")
    assert len(digitlab.search(trials=2, workers=1, **TINY_NETWORK).table) == 2
    rerun = digitlab.ensemble(members=3, recipe="default", method="top-k", top_k=1, workers=1, **TINY_NETWORK)
    assert rerun.metrics["val_log_loss"] == blended.metrics["val_log_loss"]

    client.delete_run(blended.run.data.tags["digitlab.members"])
    main(["clean", "--yes"])
    assert included_model_uri.removeprefix("models:/") not in list_model_ids()
    assert len(mlflow.pyfunc.load_model(blended.version).predict(IMAGES[:5])) == 5
