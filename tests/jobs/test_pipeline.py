"""End-to-end tests of the pipeline: test label isolation, step caching, promotion, and other kinds of data."""

import numpy as np
import pandas as pd
import pytest
from descriptions import validate_descriptions
from harness import (
    TINY_NETWORK,
    collect_garbage,
    download_artifact,
    get_description,
    list_runs,
    read_predictions,
    use_workspace,
)
from mlflow import MlflowClient
from PIL import Image
from sample_data import load_mnist_digits, load_small_digits, write_competition, write_evaluation_labels

import digitlab
from digitlab.cli import main
from digitlab.config.efforts import EFFORTS
from digitlab.ensembling.selection import cross_fit_blend, get_weighting_methods
from digitlab.evaluation.calibration import cross_calibrate, fit_temperature
from digitlab.evaluation.metrics import LogLoss
from digitlab.inference.temperature import apply_temperature
from digitlab.jobs import pipeline
from digitlab.tracking.models import read_components

pytestmark = pytest.mark.usefixtures("undrawn")

SHORT_TRAINING = {name: value for name, value in TINY_NETWORK.items() if name != "threads"}
QUICK_OPTIONS = {"effort": "quick", "workers": 1, "threads": 1}
WEAK_STEPS = {
    "baseline": {"trees": 2, "depths": 2, "grid_rows": 30, "max_rows": 30},
    "mlp": {"recipe": "funnel", "epochs": 0.1, "width": 0.25},
    "cnn": SHORT_TRAINING | {"epochs": 0.2},
    "search": SHORT_TRAINING | {"trials": 1, "epochs": 0.2},
    "ensemble": SHORT_TRAINING | {"members": 2, "recipe": "default", "epochs": 0.2},
}


@pytest.fixture(autouse=True)
def _shorten_steps(monkeypatch):
    steps = {
        "baseline": {"trees": 10, "depths": 0, "grid_rows": 200},
        "mlp": {"recipe": "funnel", "epochs": 3, "width": 0.25},
        "cnn": dict(SHORT_TRAINING),
        "search": {"trials": 3, **SHORT_TRAINING},
        "ensemble": {"members": 3, "recipe": "default", **SHORT_TRAINING},
    }
    monkeypatch.setitem(EFFORTS, "quick", steps)


def collect_selections(result):
    """Returns every model selection result of the pipeline, without the scores that it only reports."""
    hyperparameters = [
        {key: value for key, value in run.data.tags.items() if key.startswith("chosen.")}
        for run in list_runs("baseline")
    ]
    trials = pd.read_csv(download_artifact(list_runs("search")[0].info.run_id, "reports/trials.csv")).drop(
        columns=["run_id", "train_seconds"]
    )
    members = pd.read_csv(download_artifact(list_runs("ensemble")[0].info.run_id, "reports/members.csv")).drop(
        columns="run_id"
    )
    leaderboard = result.table[["name", "val_log_loss", "verdict"]]
    return (
        hyperparameters,
        trials.to_csv(),
        members.to_csv(),
        leaderboard.to_csv(),
        result.version,
        result.path.read_text(),
    )


@pytest.mark.slow
def test_shuffling_test_and_dig_labels_does_not_affect_model_selection(tmp_path_factory, empty_store):
    outcomes = []
    for shuffle in (False, True):
        with use_workspace(directory := tmp_path_factory.mktemp("pipeline"), empty_store):
            data = write_evaluation_labels(write_competition(directory / "digits"), shuffle)
            result = digitlab.pipeline(data, device="cpu", **QUICK_OPTIONS)
            outcomes.append(
                (collect_selections(result), [result.metrics[f"{split}_accuracy"] for split in ("test", "dig")])
            )
    (selections, scores), (shuffled_selections, shuffled_scores) = outcomes
    assert selections == shuffled_selections
    assert min(scores) > 0.8 > 0.3 > max(shuffled_scores)


@pytest.mark.slow
def test_a_rerun_reuses_finished_steps_and_every_score_is_cross_fitted(workspace, monkeypatch, capsys):
    data = write_competition(workspace / "digits")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.ensemble, "run", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            digitlab.pipeline(data, **QUICK_OPTIONS)
    result = digitlab.main(data, **QUICK_OPTIONS)
    # Each pipeline opens a parent baseline run; the three child runs are reused.
    expected_counts = {"explore": 1, "baseline": 2 + 3, "mlp": 1, "cnn": 1, "trial": 3, "ensemble": 1}
    assert {job: len(list_runs(job)) for job in expected_counts} == expected_counts
    assert [run.info.status for run in list_runs("pipeline")] == ["FAILED", "FINISHED"]
    assert list_runs("submit")[0].data.tags["mlflow.parentRunId"] == result.run_id
    final_output = capsys.readouterr().out.split("== compare ==")[1]
    assert all(text in final_output for text in ("verdict", "Result: models:/digitlab-digits/1", str(result.path)))
    assert (
        MlflowClient().get_model_version("digitlab-digits", "1").tags["digitlab.study"]
        == list_runs("search")[0].data.tags["digitlab.study"]
    )

    for row in result.table.itertuples():
        val_predictions = read_predictions(row.run_id)
        probabilities, labels = val_predictions["probabilities"], val_predictions["labels"]
        cross_fitted_loss = LogLoss().score_samples(cross_calibrate(probabilities, labels), labels).mean()
        in_sample_loss = (
            LogLoss()
            .score_samples(apply_temperature(probabilities, fit_temperature(probabilities, labels)), labels)
            .mean()
        )
        assert (
            MlflowClient().get_run(row.run_id).data.metrics["val_log_loss"]
            == pytest.approx(cross_fitted_loss, 1e-6)
            == row.val_log_loss
        )
        assert cross_fitted_loss != pytest.approx(in_sample_loss, 1e-6)
    (ensemble_run,) = list_runs("ensemble")
    candidate_ids = pd.read_csv(download_artifact(ensemble_run.info.run_id, "reports/members.csv"))["run_id"]
    assert {run.info.run_id for job in ("member", "mlp", "cnn") for run in list_runs(job)} < set(candidate_ids)
    members = np.stack([read_predictions(run_id)["probabilities"] for run_id in candidate_ids])
    weighting_method = get_weighting_methods(3)[ensemble_run.data.tags["chosen.method"]]
    assert np.array_equal(
        read_predictions(ensemble_run.info.run_id)["probabilities"], cross_fit_blend(members, labels, weighting_method)
    )

    EFFORTS["quick"]["cnn"] = SHORT_TRAINING | {"momentum": 0.5}
    rerun = digitlab.pipeline(data, **QUICK_OPTIONS)
    assert [len(list_runs(job)) for job in ("mlp", "cnn", "member")] == [1, 2, 3]
    assert f"runs/{list_runs('mlp')[0].info.run_id}) (reused)" in get_description(rerun.run_id)
    assert "Reused 3 of the 3 member runs" in get_description(list_runs("ensemble")[-1].info.run_id)
    assert ensemble_run.info.run_name.startswith(f"ensemble of {len(read_components(result.version))}, ")
    assert not [run.info.run_name for run in list_runs() if "workers" in run.info.run_name]
    validate_descriptions()


@pytest.mark.slow
def test_pipeline_on_changed_rows_is_compared_with_the_existing_champion(workspace, capsys):
    data = write_competition(workspace / "digits", slice(0, 250))
    first = digitlab.pipeline(data, **QUICK_OPTIONS)
    write_competition(data, slice(10, 1300))
    second = digitlab.pipeline(data, **QUICK_OPTIONS)
    assert (second.promoted, second.version) == (True, "models:/digitlab-digits/2")
    assert "rows that neither was trained on" in get_description(second.run_id)

    # With weaker models the champion is kept, and the whole result describes that champion.
    EFFORTS["quick"].update(WEAK_STEPS)
    write_competition(data, slice(20, 1300))
    third = digitlab.pipeline(data, **QUICK_OPTIONS)
    assert (third.promoted, third.version) == (False, second.version)
    assert third.metrics == second.metrics != first.metrics
    assert ["earlier data" in get_description(result.run_id) for result in (second, third)] == [False, True]
    assert third.path.read_text() == download_artifact(second.run_id, "submission.csv").read_text()
    assert third.table.iloc[0][["champion", "verdict"]].tolist() == ["champion", "best"]

    main(["rollback"])
    assert digitlab.submit(data).version == first.version
    validate_descriptions()


@pytest.mark.slow
def test_pipeline_submits_the_baseline_when_augmentation_destroys_the_signal(workspace):
    images, _ = load_mnist_digits()["train"]
    labels = np.arange(700) % 2
    translated = np.stack([np.roll(image, 2 * label - 1, 1) for image, label in zip(images, labels, strict=False)])
    np.savez("moved.npz", x_train=translated[:500], y_train=labels[:500], x_test=translated[500:], y_test=labels[500:])
    for step in ("cnn", "search", "ensemble"):
        EFFORTS["quick"][step] |= {"augment_strength": 2}
    result = digitlab.pipeline("moved.npz", **QUICK_OPTIONS)
    assert list_runs("member")[0].data.metrics["test_accuracy"] < 0.85 < 0.95 < result.metrics["test_accuracy"]
    assert result.table.set_index("champion").loc["champion", "verdict"] != "worse"


@pytest.mark.parametrize("label_defect", ["shuffled labels", "a rare class that is never predicted"])
@pytest.mark.slow
def test_a_chance_level_model_is_neither_promoted_nor_submitted(label_defect, workspace, capsys):
    images, labels = load_small_digits()
    labels = (
        np.random.default_rng(0).permutation(labels)
        if "shuffled" in label_defect
        else np.arange(len(labels)) % 100 == 0
    )
    np.savez("noise.npz", x_train=images[:600], y_train=labels[:600].astype(int), x_test=images[1500:])
    result = digitlab.pipeline("noise.npz", **QUICK_OPTIONS)
    assert (result.promoted, result.version, result.path) == (False, None, None)
    assert not (workspace / "submission.csv").exists()
    assert "No submission: models:/digitlab-noise/1 is no better than chance" in capsys.readouterr().out
    digitlab.submit("noise.npz", model="models:/digitlab-noise/1")
    assert "no better than chance" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rerun_retrains_deleted_models_and_does_not_promote_a_rolled_back_model(workspace, capsys):
    data = write_competition(workspace / "digits")
    digitlab.promote(model=digitlab.cnn(data, **TINY_NETWORK | {"epochs": 0.5}).run_id)
    first = digitlab.pipeline(data, **QUICK_OPTIONS)
    main(["rollback"])
    client = MlflowClient()
    for run in [*list_runs("member")[:2], *list_runs("mlp"), list_runs("baseline")[1]]:
        client.delete_logged_model(run.outputs.model_outputs[0].model_id)
    for run in [*list_runs("explore"), *list_runs("ensemble")]:
        client.delete_run(run.info.run_id)
    collect_garbage()
    capsys.readouterr()
    second = digitlab.pipeline(data, **QUICK_OPTIONS)
    assert capsys.readouterr().out.count("so it is trained again") == 4  # two members, the MLP and one baseline
    assert (first.promoted, second.promoted, second.version) == (True, False, "models:/digitlab-digits/1")
    assert "the same model as version 2, which was rolled back" in get_description(second.run_id)


@pytest.mark.slow
def test_a_champion_trained_on_the_test_images_does_not_stop_the_pipeline(workspace):
    full_data = write_competition(workspace / "everything", slice(0, 1500))
    digitlab.promote(model=digitlab.cnn(full_data, **TINY_NETWORK | {"epochs": 12}).run_id)
    EFFORTS["quick"].update(WEAK_STEPS)
    result = digitlab.pipeline(write_competition(workspace / "digits"), **QUICK_OPTIONS)
    assert (result.promoted, result.version) == (False, "models:/digitlab-everything/2")
    assert "it was trained on the test images" in get_description(result.run_id)


@pytest.mark.draws
@pytest.mark.slow
def test_pipeline_handles_47_imbalanced_classes_with_special_character_labels_at_32_pixels(workspace):
    images, digits = load_mnist_digits()["train"]
    names = ["$a_$", "=1+1", "೧", "日本", "a'b\"c", "[red]", "x/y", "7", *(f"class {index}" for index in range(39))]
    orientations = np.random.default_rng(0).choice(5, len(images), p=[0.5, 0.2, 0.1, 0.1, 0.1])
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2)))
    transformed = np.array(
        [
            np.rot90(image, orientation) if orientation < 4 else image.T
            for image, orientation in zip(padded, orientations, strict=True)
        ]
    )
    labels = np.array(names)[(orientations * 10 + digits) % 47]
    np.savez(
        "glyphs.npz",
        x_train=transformed[:1500, ..., None] * np.uint8([1, 1, 1]),
        y_train=labels[:1500],
        x_test=transformed[3800:],
        y_test=labels[3800:],
    )
    result = digitlab.pipeline("glyphs.npz", **QUICK_OPTIONS)
    submitted_labels = pd.read_csv(result.path, dtype=str)["Label"]
    assert np.mean(submitted_labels == labels[3800:]) == result.metrics["test_accuracy"] > 0.5
    report = download_artifact(
        list_runs("ensemble")[0].info.run_id, "reports/val/classification_report.csv"
    ).read_text()
    assert "\n'=1+1," in report


@pytest.mark.slow
def test_16_pixel_image_files_without_a_test_split_produce_a_champion_and_no_submission(workspace, capsys):
    images, labels = load_small_digits()
    for row in range(300):
        (directory := workspace / "scans" / f"digit {labels[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row]).resize((16, 16)).save(directory / f"{row}.png")
    result = digitlab.pipeline("scans", **QUICK_OPTIONS)
    assert (result.path, result.version) == (None, "models:/digitlab-scans/1")
    assert "no test split" in capsys.readouterr().out
