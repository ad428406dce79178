"""A registered model serves only its own task, and an unreadable champion keeps its alias."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import fail_reads, get_champion_run_id, get_model_directory
from mlflow import MlflowClient
from sample_data import build_table_rows, load_small_digits, write_rows

import digitlab
from digitlab.cli import main

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
NAME = "digitlab-digits"


def write_data(name, labels=LABELS, rows=slice(0, 600)):
    write_rows(Path(name, "train.csv"), build_table_rows(IMAGES[rows], labels[rows]))
    write_rows(Path(name, "test.csv"), build_table_rows(IMAGES[1700:]))
    return name


def train_knn(data, **options):
    return digitlab.baseline(data, model="knn", grid_rows=60, threads=1, **options).run_id


@pytest.fixture(scope="module")
def promoted_store(shared_workspace):
    run_id = train_knn(write_data("digits"))
    assert digitlab.promote(model=run_id).promoted
    return shared_workspace, run_id


@pytest.fixture
def champion_id(promoted_store, workspace):
    directory, run_id = promoted_store
    shutil.copytree(directory, workspace, dirs_exist_ok=True)
    main(["history"])  # updates the copy's artifact locations
    return run_id


OTHER_TASKS = {
    "parity": (LABELS % 2, slice(0, 700)),
    "renumbered": ((LABELS + 1) % 10, slice(0, 700)),
    "two-classes": (LABELS, np.flatnonzero(LABELS[:700] < 2)),
}


@pytest.mark.parametrize("task", OTHER_TASKS)
def test_different_task_on_the_same_images_gets_a_separate_registered_model(task, champion_id):
    write_data("digits", rows=slice(0, 700))
    assert (
        digitlab.promote(model=train_knn(write_data(task, *OTHER_TASKS[task]))).version == f"models:/digitlab-{task}/1"
    )

    submission = digitlab.submit("digits")
    assert submission.version == f"models:/{NAME}/1"
    assert np.mean(pd.read_csv(submission.path)["Label"] == LABELS[1700:]) > 0.8
    assert digitlab.promote(model=train_knn("digits")).version.startswith(f"models:/{NAME}/")
    assert digitlab.export(task).model_uri == f"models:/digitlab-{task}/1"


def test_two_rare_class_tasks_are_distinguished_although_most_labels_agree(workspace):
    first, second = (train_knn((IMAGES[:600], LABELS[:600] == digit)) for digit in (3, 7))
    versions = [digitlab.promote(model=run_id).version for run_id in (first, second)]
    assert [version.rpartition("/")[2] for version in versions] == ["1", "1"]


def test_name_does_not_let_a_different_task_replace_the_champion(champion_id):
    parity = train_knn(write_data("parity", LABELS % 2))
    declined = digitlab.promote(model=parity, name="digits")
    assert "was trained with other labels" in declined.run.data.tags["promotion.reason"]
    assert get_champion_run_id(NAME) == champion_id
    with pytest.raises(digitlab.DigitlabError, match="retrain"):
        digitlab.submit("parity", name="digits")


def test_ambiguous_relabeling_requires_the_name_option(champion_id):
    swapped = train_knn(write_data("swapped", np.array([0, 1, 2, 5, 4, 3, 6, 7, 8, 9])[LABELS]))
    with pytest.raises(digitlab.DigitlabError, match="give --name digits if it is the same task"):
        digitlab.promote(model=swapped)
    assert digitlab.promote(model=swapped, name="digits").promoted


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (
            np.where(np.arange(len(LABELS)) < 600, LABELS, 10 + LABELS % 2),
            r"2 class\(es\) that it lacks \('10', '11'\)",
        ),
        (np.array([0, 1, 2, 5, 4, 3, 6, 7, 8, 9])[LABELS], "most images of class '3' have been relabeled"),
    ],
    ids=["added classes", "swapped labels"],
)
def test_champion_with_stale_labels_is_neither_submitted_nor_exported(labels, cause, champion_id):
    write_data("digits", labels, slice(0, 700))
    for job in (digitlab.submit, digitlab.export):
        with pytest.raises(digitlab.DigitlabError, match=f"{cause}.*retrain"):
            job("digits")
    assert not [*Path().glob("submission.csv"), *Path().glob("*.onnx")]


def test_dataset_without_a_champion_does_not_use_another_datasets(champion_id):
    write_data("other", rows=slice(800, 1200))
    with pytest.raises(digitlab.DigitlabError, match="no champion yet"):
        digitlab.export("other")
    with pytest.raises(digitlab.DigitlabError, match="no champion yet"):
        digitlab.predict("other/test.csv", data="other")


def test_history_lists_every_registered_model_and_rollback_requires_a_name(champion_id, capsys):
    digitlab.promote(model=train_knn(write_data("parity", LABELS % 2)))
    capsys.readouterr()
    main(["history"])
    output = capsys.readouterr().out
    assert [f"Champion: models:/digitlab-{name}/1" in output for name in ("digits", "parity")] == [True, True]
    with pytest.raises(SystemExit):
        main(["rollback"])
    assert "(digitlab-digits, digitlab-parity); choose with --name" in capsys.readouterr().err


def get_run_model_directory(run_id):
    return get_model_directory(MlflowClient().get_run(run_id).data.tags["digitlab.model"])


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), OSError(5, "I/O error"), MemoryError()])
def test_unreadable_champion_keeps_its_alias(error, champion_id):
    weaker = train_knn("digits", max_rows=40)
    directory = get_run_model_directory(champion_id)
    with fail_reads(directory, error), pytest.raises(digitlab.DigitlabError, match="cannot be read"):
        digitlab.promote(model=weaker)
    assert get_champion_run_id(NAME) == champion_id


def test_damaged_champion_is_replaced_only_by_force(champion_id):
    (get_run_model_directory(champion_id) / "artifacts" / "parts" / "0.onnx").write_bytes(b"damaged")
    weaker = train_knn("digits", max_rows=40)
    with pytest.raises(digitlab.DigitlabError, match="restore its files"):
        digitlab.promote(model=weaker)
    assert get_champion_run_id(NAME) == champion_id
    assert digitlab.promote(model=weaker, force=True).promoted
