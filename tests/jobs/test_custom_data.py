"""End-to-end jobs on RGB and non-square images, inverted polarity, arrays, extra data and imbalanced classes."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from harness import TINY_NETWORK, download_artifact, get_description, list_runs, read_predictions
from PIL import Image
from sample_data import build_table_rows, load_mnist_digits, load_small_digits, load_small_photographs, write_rows

import digitlab
from digitlab.config.options import Baseline
from digitlab.execution.session import open_session

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
PHOTOS, PHOTO_LABELS = load_small_photographs()
SMALL_NETWORK = {"epochs": 4, "batch_size": 32, "width": 0.25, "threads": 1}


def get_settings(result, *names):
    return [result.run.data.params[f"settings.{name}"] for name in names]


def write_photographs(directory):
    for row, (image, label) in enumerate(zip(PHOTOS, PHOTO_LABELS, strict=True)):
        image_directory = directory / ("test" if row < 40 else f"train/{('china', 'flower')[label]}")
        image_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((48 + row % 5, 32)).save(image_directory / f"{row}.png")
    return directory


@pytest.mark.draws
@pytest.mark.slow
def test_rgb_image_folder_is_read_consistently_from_training_to_submission(workspace):
    data = write_photographs(workspace / "photographs")
    trained = digitlab.cnn(data, size="16x24", **SMALL_NETWORK)
    assert get_settings(trained, "size", "colour", "kind", "flip", "ground") == [
        "16x24",
        "true",
        "photographs",
        "true",
        "none",
    ]
    assert (
        np.diff(
            Image.open(download_artifact(trained.run_id, "reports/val/sample_predictions.png")).convert("RGB")
        ).std()
        > 20
    )
    assert digitlab.promote(data, model=trained.run_id).promoted
    assert digitlab.compare(data).table["champion"].tolist() == ["champion"]
    predicted_labels = pd.read_csv(digitlab.submit(data).path)["Label"]
    assert np.mean((predicted_labels == "flower") == PHOTO_LABELS[:40]) > 0.9
    predicted = digitlab.predict(data / "test").table
    np.testing.assert_allclose(predicted["p_flower"], compute_calibrated_test_probabilities(trained), atol=1e-4)

    digitlab.baseline(data, model="knn", size=8, colour=False)
    assert pd.read_csv(digitlab.submit(data, model=trained.run_id).path)["Label"].equals(predicted_labels)


def compute_calibrated_test_probabilities(trained):
    logits = np.log(read_predictions(trained.run_id, "test")["probabilities"]) / trained.metrics["temperature"]
    return 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))


@pytest.mark.draws
@pytest.mark.slow
def test_every_model_family_accepts_non_square_rgb_arrays(workspace):
    data = {"train": (PHOTOS[40:], PHOTO_LABELS[40:]), "test": (PHOTOS[:40], PHOTO_LABELS[:40])}
    assert digitlab.explore(data).table["shape"][0] == "16x24 colour"
    baselines = digitlab.baseline(data, trees=10).table
    assert baselines["test_accuracy"].min() > 0.85
    mlp = digitlab.mlp(data, tta=2, **SMALL_NETWORK)
    ensemble = digitlab.ensemble(data, runs=[mlp.run_id, *baselines["run_id"]], method="all")
    expected = ensemble.model.predict(PHOTOS[:40])
    assert np.mean(expected["label"] == PHOTO_LABELS[:40]) == ensemble.metrics["test_accuracy"] > 0.85
    channels_first = PHOTOS[:40].transpose(0, 3, 1, 2)
    for inputs in (
        channels_first,
        PHOTOS[:40].reshape(40, -1) / 255,
        list(map(Image.fromarray, PHOTOS[:40])),
    ):
        pd.testing.assert_frame_equal(ensemble.model.predict(inputs), expected)


def test_flat_rgb_rows_use_the_training_channel_order(workspace):
    rows = PHOTOS[:, :, :16].transpose(0, 3, 1, 2).reshape(len(PHOTOS), -1)
    model = digitlab.baseline((rows, PHOTO_LABELS), model="knn").model
    pd.testing.assert_frame_equal(model.predict(rows), model.predict(PHOTOS[:, :, :16]))


def test_inverted_polarity_trains_to_similar_accuracy(workspace):
    images, labels = (array[:1000] for array in load_mnist_digits()["train"])
    options = {"recipe": "worn", "precision": "fp32", **SMALL_NETWORK, "epochs": 2}
    dark, light = (digitlab.cnn((pixels, labels), **options) for pixels in (images, 255 - images))
    assert get_settings(light, "ground", "flip") == ["light", "false"]
    mixed = digitlab.baseline((255 - images[:50], labels[:50]), extra=(images, labels), model="knn")
    test_split = load_mnist_digits()["test"]
    accuracies = [
        np.mean(result.model.predict(test_split[0])["label"] == test_split[1]) for result in (dark, light, mixed)
    ]
    assert accuracies[1] > accuracies[0] - 0.08 > 0.5
    assert accuracies[2] > 0.85


def test_extra_rows_are_used_for_training_except_holdout_and_test_images(workspace, capsys):
    data = {"train": (IMAGES[:200], LABELS[:200]), "test": (IMAGES[1500:], LABELS[1500:])}
    without_extra = digitlab.cnn(data, **TINY_NETWORK)
    with_extra = digitlab.cnn(data, extra=(IMAGES, LABELS), **TINY_NETWORK)
    holdout_count = len(read_predictions(without_extra.run_id)["rows"])
    assert (
        f"Extra: 1,300 rows of (in memory); dropped {holdout_count} that are in the validation set"
        in capsys.readouterr().out
    )
    assert with_extra.run.data.tags["digitlab.identity"] == without_extra.run.data.tags["digitlab.identity"]
    assert np.array_equal(read_predictions(with_extra.run_id)["rows"], read_predictions(without_extra.run_id)["rows"])
    assert with_extra.metrics["test_accuracy"] > without_extra.metrics["test_accuracy"] + 0.05

    ensemble = digitlab.ensemble(data, runs=[with_extra.run_id])
    with pytest.raises(digitlab.DigitlabError, match="are among the training images"):
        digitlab.submit({"test": IMAGES[300:400]}, model=ensemble.run_id)
    assert digitlab.promote(model=digitlab.cnn((IMAGES[200:], LABELS[200:]), **TINY_NETWORK).run_id).promoted
    assert len(mlflow.search_registered_models()) == 2
    with pytest.raises(digitlab.DigitlabError, match="has the label '10', which is not a class of the training data"):
        digitlab.cnn(data, extra=(IMAGES, LABELS + 1))


@pytest.mark.parametrize("job", ["cnn", "baseline"])
def test_class_imbalance_is_reported_and_balance_improves_accuracy(job, workspace):
    images, labels = load_mnist_digits()["train"]
    is_rare = np.isin(labels, (3, 5, 9))
    is_kept = ~is_rare | (np.arange(len(labels)) % 16 == 0)
    data = {"train": (images[is_kept], labels[is_kept]), "test": load_mnist_digits()["test"]}
    options = {"size": 14} | (TINY_NETWORK if job == "cnn" else {"model": "knn", "neighbors": 9})
    unbalanced, balanced = (getattr(digitlab, job)(data, balance=balance, **options) for balance in (None, True))
    assert "add --balance" in unbalanced.run.data.tags["digitlab.doubts"]
    assert "balance" not in get_description(balanced.run_id)
    assert balanced.metrics["test_accuracy"] > unbalanced.metrics["test_accuracy"] + 0.03
    leaderboard = digitlab.compare(data).table
    assert leaderboard["run_id"][0] == balanced.run_id
    assert leaderboard["val_log_loss"][0] == pytest.approx(balanced.metrics["val_log_loss"], 1e-3)
    assert digitlab.compare(data, balance=False).table["run_id"][0] == unbalanced.run_id


@pytest.mark.parametrize(
    ("job", "setting"),
    [
        ("cnn", {"epochs": 1e9}),
        ("search", {"trials": 10**10}),
        ("ensemble", {"members": 10**9}),
        ("cnn", {"width": 1e30}),
    ],
)
def test_out_of_range_setting_is_rejected_with_its_limit(job, setting):
    with pytest.raises(digitlab.DigitlabError, match=r"is not in the range .*\d"):
        getattr(digitlab, job)(**setting)


def test_network_over_the_parameter_limit_is_rejected_before_allocation(workspace):
    with pytest.raises(digitlab.DigitlabError, match="over the limit of 500,000,000 parameters"):
        digitlab.mlp((IMAGES, LABELS), layers="d99999 d99999")
    assert [run.info.status for run in list_runs()] == ["FAILED"]


def test_labels_without_font_support_are_transliterated_and_stay_distinct(monkeypatch):
    from digitlab.reports import style

    monkeypatch.setattr(style, "_find_font", lambda character: False)
    assert style.format_class_names(["ಮ", "山", "他", "她"]) == ["m", "Shan", "Ta#2", "Ta#3"]


def write_digit_files(directory, pattern, rows):
    for row in rows:
        (path := directory / pattern.format(row=row, label=LABELS[row])).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row]).save(path)


@pytest.mark.slow
def test_label_pattern_and_skip_unreadable_are_inherited_and_submission_keeps_every_row(workspace, capsys):
    data = workspace / "scans"
    write_digit_files(data, "train/d{label}.{row}.png", range(200))
    write_digit_files(data, "test/{row}.png", range(200, 230))
    for name in ("train/d1.999.png", "test/215.png"):
        (data / name).write_bytes(b"")
    options = {"label_pattern": r"^(d\d)\.", "skip_unreadable": True}
    digitlab.explore(data, **options)
    assert "labels_from" in capsys.readouterr().out
    run_id = digitlab.baseline(data, model="knn", neighbors=1, **options).run_id
    assert digitlab.promote(data, model=run_id).promoted
    submission = pd.read_csv(digitlab.submit(data).path)
    assert "Skipped test/215.png: the file is empty" in capsys.readouterr().out
    assert submission["ImageId"].tolist() == [f"{row}.png" for row in range(200, 230)]
    assert np.mean(submission["Label"] == [f"d{label}" for label in LABELS[200:230]]) > 0.8
    with pytest.raises(digitlab.DigitlabError, match=r"215\.png: the file is empty.*--skip-unreadable"):
        digitlab.predict(data / "test")
    assert len(digitlab.predict(data / "test", skip_unreadable=True).table) == 29


@pytest.mark.slow
def test_corrected_predictions_are_valid_extra_data_from_any_directory(workspace, monkeypatch):
    data = IMAGES[:200], LABELS[:200]
    run_id = digitlab.baseline(data, model="knn").run_id
    write_digit_files(workspace, "new/train/{row}.png", range(1000, 1020))
    write_digit_files(workspace, "new/test/{row}.png", range(1020, 1030))
    Image.new("L", (8, 8)).save(workspace / "new/test/blank.png")
    write_rows(workspace / "rows.csv", build_table_rows(IMAGES[1030:1040]))
    outputs = {
        digitlab.predict(inputs, model=run_id, output=output).path: row_count
        for inputs, output, row_count in (
            ("new", "predictions.csv", 30),
            ("new", workspace.with_name(f"{workspace.name}-output") / "test.csv", 30),
            (["new", "rows.csv"], "output/mixed.csv", 40),
        )
    }
    review = pd.DataFrame({"path": sorted(workspace.glob("new/*/1*.png")), "label": 3, "class": 4, "margin": 0.5})
    review.to_csv(workspace / "output/review.csv", index=False)
    monkeypatch.chdir(workspace / "new")
    for path, row_count in (outputs | {workspace / "output/review.csv": 30}).items():
        table = pd.read_csv(path, dtype=str)
        table.assign(label=table["label"].where(table["label"] == "(blank)", "7")).to_csv(path, index=False)
        with open_session(Baseline(data=data, extra=str(path))) as session:
            assert session.dataset.extra.labels.tolist() == [7] * row_count
