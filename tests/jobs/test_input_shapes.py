"""Rules 14 and 17: size and color belong to the model, and a default discards nothing that a class needs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from harness import TINY_NETWORK, get_champion_run_id, read_predictions
from mlflow import MlflowClient
from PIL import Image
from sample_data import load_mnist_digits, load_small_photographs

import digitlab
from digitlab.inference.temperature import apply_temperature

pytestmark = pytest.mark.usefixtures("undrawn")

KNN = {"model": "knn", "threads": 1}
DIGITS, LABELS = load_mnist_digits()["test"]
MODEL_NAME = "digitlab-digits"


@pytest.fixture(scope="module")
def models(shared_workspace):
    np.savez("digits.npz", x_train=DIGITS[:800], y_train=LABELS[:800], x_test=DIGITS[800:], y_test=LABELS[800:])
    return {
        "default": digitlab.baseline("digits.npz", **KNN),
        "color": digitlab.cnn("digits.npz", size=14, colour=True, **TINY_NETWORK),
        "tiny": digitlab.baseline("digits.npz", size=4, **KNN),
    }


def test_models_of_any_size_and_color_share_a_validation_set_a_leaderboard_and_a_gate(models):
    assert len({tuple(read_predictions(result.run_id)["rows"]) for result in models.values()}) == 1
    promotions = [digitlab.promote(model=models[name].run_id).promoted for name in ("tiny", "default", "tiny")]
    assert promotions == [True, True, False]
    assert [model.name for model in MlflowClient().search_registered_models()] == [MODEL_NAME]
    assert get_champion_run_id(MODEL_NAME) == models["default"].run_id
    assert set(digitlab.compare("digits.npz").table["run_id"]) == {result.run_id for result in models.values()}
    submission = pd.read_csv(digitlab.submit("digits.npz").path)
    assert np.mean(submission["Label"] == LABELS[800:]) == models["default"].metrics["test_accuracy"]


def test_an_ensemble_of_several_sizes_is_served_exported_and_refitted(models):
    run_ids = [result.run_id for result in models.values()]
    ensemble = digitlab.ensemble("digits.npz", runs=run_ids, method="all")
    expected = apply_temperature(
        read_predictions(ensemble.run_id, "test")["probabilities"], ensemble.metrics["temperature"]
    )
    np.testing.assert_allclose(ensemble.model.predict(DIGITS[800:]).filter(like="p_"), expected, atol=1e-5)

    session = onnxruntime.InferenceSession(digitlab.export(model=ensemble.run_id).path)
    (exported,) = session.run(None, {"pixels": DIGITS[800:, :, :, None].repeat(3, 3)})
    np.testing.assert_allclose(exported, expected, atol=1e-4)

    refitted = digitlab.ensemble("digits.npz", runs=run_ids, method="all", refit=True, threads=1)
    refits = [MlflowClient().get_run(run_id) for run_id in refitted.run.data.tags["digitlab.members"].split(",")]
    assert [run.data.params["settings.size"] for run in refits] == ["28x28", "14x14", "4x4"]


def test_a_cached_run_at_one_size_is_not_reused_for_another(models):
    first, second = (
        digitlab.ensemble("digits.npz", size=size, members=1, recipe="default", **TINY_NETWORK) for size in (7, 8)
    )
    assert first.run.data.tags["digitlab.members"] != second.run.data.tags["digitlab.members"]


def test_a_run_with_another_orientation_is_compared_with_the_champion_by_the_gate(models):
    digitlab.promote(model=models["default"].run_id, force=True)
    transposed = digitlab.baseline("digits.npz", size=4, transpose=True, **KNN)
    assert digitlab.submit("digits.npz").model_uri.startswith(f"models:/{MODEL_NAME}/")
    result = digitlab.promote(model=transposed.run_id)
    assert (result.promoted, result.metrics["promotion/rows"]) == (False, transposed.metrics["val_rows"])


def test_export_rejects_a_file_extension_of_another_format():
    with pytest.raises(digitlab.DigitlabError, match=r"ends in \.tflite, but export writes only ONNX"):
        digitlab.export(output="model.tflite")


def test_color_is_kept_for_a_rare_class_that_needs_it_without_changing_the_identity(workspace):
    images, labels = DIGITS[..., None].repeat(3, 3), np.zeros(len(DIGITS), int)
    images[:8, :, :, 1:], labels[:8] = 0, 1
    default, gray = (digitlab.baseline((images, labels), colour=is_color, **KNN) for is_color in (None, False))
    assert default.run.data.params["settings.colour"] == "true"
    assert default.run.data.tags["digitlab.identity"] == gray.run.data.tags["digitlab.identity"]


@pytest.mark.parametrize(("has_stripes", "expected_size"), [(True, "192x192"), (False, "64x64")])
def test_images_are_downscaled_only_if_no_class_needs_their_detail(has_stripes, expected_size, workspace):
    stripes = 40 * (np.arange(192) % 3 - 1)
    for index, patch in enumerate(load_small_photographs(60, (24, 24))[0]):
        label = index // 30
        pixels = np.asarray(Image.fromarray(patch).convert("L").resize((192, 192))) // 2 + 60
        pixels = pixels + has_stripes * (stripes if label else stripes[:, None])
        (directory := Path("data", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    assert digitlab.baseline(components=4, **KNN).run.data.params["settings.size"] == expected_size
