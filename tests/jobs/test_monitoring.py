"""Drift reports, review lists and heat maps, through the jobs."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import TINY_NETWORK, download_artifact, get_description
from PIL import Image
from sample_data import build_table_rows, load_mnist_digits, load_small_digits, write_rows
from stored_formats import unpack_store

import digitlab
from digitlab.config.options import Cnn
from digitlab.execution.session import open_session

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = (array[np.random.default_rng(0).permutation(1797)] for array in load_small_digits())
TRAIN, NEW = slice(0, 1000), slice(1000, 1300)
DRIFTED = np.roll(IMAGES[NEW], 3, 2)


@pytest.fixture(scope="module")
def data(shared_workspace):
    np.savez("data.npz", x_train=IMAGES[TRAIN], y_train=LABELS[TRAIN])
    return shared_workspace / "data.npz"


@pytest.fixture(scope="module")
def training(data):
    return digitlab.cnn(data, **TINY_NETWORK)


@pytest.fixture
def model(training, tmp_path):
    """A test then has a new working directory, and the module's store."""
    store_uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    with contextlib.chdir(tmp_path), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", store_uri)
        yield training.model_uri


def test_predict_evaluate_and_submit_report_and_log_drift(model, capsys):
    for images, is_drifted, line in (
        (IMAGES[NEW], 0, "No drift detected in 300"),
        (DRIFTED, 1, "Drift detected in 300"),
    ):
        results = [
            digitlab.predict(images, model=model),
            digitlab.evaluate({"test": (images, LABELS[NEW])}, model=model),
            digitlab.submit({"test": images}, model=model),
        ]
        assert [result.metrics["drift/detected"] for result in results] == [is_drifted] * 3
        assert all(line in get_description(result.run_id) for result in results)
        assert capsys.readouterr().out.count(line) == 3
    assert results[0].metrics["drift/ood_detected"] == results[1].metrics["drift/test_ood_detected"] == 1


def test_a_batch_of_one_class_differs_only_in_its_class_distribution(model, capsys):
    assert digitlab.predict(IMAGES[1000:][LABELS[1000:] == 4], model=model).metrics["drift/detected"] == 1
    assert "only in the class distribution" in capsys.readouterr().out


@pytest.mark.parametrize("images", [DRIFTED[:5], IMAGES[TRAIN][LABELS[TRAIN] < 3], DRIFTED[[0] * 50]])
def test_few_images_training_rows_and_duplicates_are_not_tested(images, model, capsys):
    metrics = digitlab.predict(images, model=model).metrics
    assert (metrics["drift/detected"], metrics["drift/images"]) == (0, 0)
    assert ("Drift was not tested" in capsys.readouterr().out) == (len(images) > 5)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_model_is_tested_on_the_statistics_that_it_has(version, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_store(f"format-{version}.zip", tmp_path))
    images = load_small_digits()[0][1000:1300]
    result = digitlab.predict(images, review_count=5)
    assert (result.metrics["drift/detected"], len(pd.read_csv(result.path))) == (0, 5)
    metrics = digitlab.predict(np.roll(images, 3, 2)).metrics
    assert (metrics["drift/confidence_detected"], "drift/ood_detected" in metrics) == (1, False)


def write_image_files(images):
    Path("new/test/é").mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"new/test/é/{index}.png")
    return "new"


INPUT_WRITERS = {
    "files": write_image_files,
    "arrays": lambda images: images,
    "table": lambda images: write_rows(Path("new.csv"), build_table_rows(images / 255)),
}


def get_source_rows(table):
    return table["image"].astype(str).str.extract(r"(\d+)(?:\.png)?$")[0].astype(int).to_numpy()


def read_extra_rows(data, extra):
    with open_session(Cnn.parse({"data": data, "extra": extra})) as session:
        return session.dataset.extra


@pytest.mark.parametrize("input_format", INPUT_WRITERS)
def test_a_list_corrected_in_excel_is_valid_extra_data_from_any_directory(input_format, data, model):
    path = digitlab.predict(INPUT_WRITERS[input_format](IMAGES[1000:1060]), model=model, review_count=12).path
    table = pd.read_csv(path)
    assert (path, table["number"].tolist()) == (Path("review.csv").resolve(), list(range(1, 13)))
    rows = 1000 + get_source_rows(table)
    table["label"] = LABELS[rows]
    table.to_csv(path, sep=";", decimal=",", lineterminator="\r\n", encoding="utf-8-sig", index=False)
    Path("new.csv").unlink(missing_ok=True)
    with contextlib.chdir(data.parent):
        extra = read_extra_rows(data, path)
    assert dict(zip(map(bytes, extra.images), extra.labels, strict=True)) == {
        bytes(IMAGES[row]): LABELS[row] for row in rows
    }


def test_training_rows_duplicates_and_blank_images_are_not_selected(model, capsys):
    near_duplicates = np.minimum(IMAGES[1000:1005], 254) + 1
    blank = np.zeros_like(IMAGES[:1])
    images = np.concatenate([IMAGES[970:1030], IMAGES[1000:1030], near_duplicates, 255 - IMAGES[:5], blank])
    rows = get_source_rows(pd.read_csv(digitlab.predict(images, model=model, review_count=50).path))
    assert sorted((rows - 30) % 30) == list(range(30))
    assert 30 <= rows.min() <= rows.max() < 95
    assert "Only 30 images can be reviewed" in capsys.readouterr().out
    assert digitlab.predict(IMAGES[:30], model=model, review_count=5).path is None


def test_only_an_unedited_list_is_replaced(model):
    digitlab.predict(IMAGES[NEW], model=model, review_count=101)
    assert sorted(path.name for path in Path().glob("*.png")) == ["review-page-2.png", "review.png"]
    path = digitlab.predict(IMAGES[NEW], model=model, review_count=3).path
    assert (len(pd.read_csv(path)), len(list(Path().glob("*.png")))) == (3, 1)
    pd.read_csv(path).assign(label=[9, 9, 8]).to_csv(path, index=False)
    with pytest.raises(digitlab.DigitlabError, match=r"review\.csv: may have corrected labels"):
        digitlab.predict(IMAGES[NEW], model=model, review_count=3)
    assert pd.read_csv(path)["label"].tolist() == [9, 9, 8]
    with pytest.raises(digitlab.DigitlabError, match="is written by --review-count"):
        digitlab.predict(IMAGES[NEW], model=model, review_count=3, output="review.csv")


@pytest.mark.slow
@pytest.mark.parametrize("size", [28, 14])
def test_cropped_photographs_are_trained_on_as_predicted_and_not_selected_again(size, workspace):
    images, labels = load_mnist_digits()["train"]
    np.savez("data.npz", x_train=images[:400], y_train=labels[:400])
    write_image_files(
        [np.pad(255 - np.kron(image, np.ones((3, 3), np.uint8)), 40, "edge") for image in images[400:430]]
    )
    options = {"data": "data.npz", "model": "svm", "size": size, "threads": 1, "workers": 1}
    first = digitlab.baseline(**options)
    table = pd.read_csv(digitlab.predict("new", model=first.model_uri, review_count=20).path)
    assert first.model.predict([Image.open(path) for path in table["path"]])["label"].equals(table["label"])
    second = digitlab.baseline(extra=Path("review.csv").rename("round-1.csv"), **options)
    remaining = pd.read_csv(digitlab.predict("new", model=second.model_uri, review_count=20).path)
    assert sorted([*get_source_rows(table), *get_source_rows(remaining)]) == list(range(30))


@pytest.mark.draws
def test_training_and_evaluate_report_heat_maps_of_the_worst_errors(training, model):
    evaluation = digitlab.evaluate({"test": (DRIFTED, LABELS[NEW])}, model=model)
    for run_id, split in ((training.run_id, "val"), (evaluation.run_id, "test")):
        figure = np.asarray(Image.open(download_artifact(run_id, f"reports/{split}/mistakes_heat_maps.png")), int)
        assert (figure[..., 0] - figure[..., 2] > 80).mean() > 0.001
