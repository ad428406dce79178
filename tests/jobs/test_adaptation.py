"""The `adapt` job: self-training on unlabeled images, without label leakage and without promotion."""

import shutil
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
import pytest
from descriptions import validate_descriptions
from harness import (
    TINY_NETWORK,
    download_artifact,
    get_champion_run_id,
    get_description,
    get_model_directory,
    read_predictions,
    use_workspace,
)
from sample_data import load_small_digits

import digitlab
from digitlab.adaptation import self_training
from digitlab.cli import main
from digitlab.config.efforts import EFFORTS
from digitlab.config.options import Ensemble
from digitlab.evaluation.drift import FractionTest
from digitlab.execution.session import open_session
from digitlab.jobs import ensemble
from digitlab.tracking.models import read_components
from digitlab.tracking.records import read_run

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
ORDER = np.random.default_rng(0).permutation(len(LABELS))
TRAIN, VAL, TEST = ORDER[:850], ORDER[850:1200], ORDER[1200:]
# A distribution shift: horizontal motion blur.
SHIFTED = (0.5 * IMAGES[TEST] + 0.5 * np.roll(IMAGES[TEST], 1, 2)).astype(np.uint8)
NO_AUGMENTATION = {"layers": TINY_NETWORK["layers"], "epochs": 8, "batch_size": 64, "augment": False}
CPU_OPTIONS = {"threads": 1, "device": "cpu"}


def write_data(name="data.npz", images=SHIFTED, labels=LABELS[TEST]):
    """The shift is significant with 350 validation rows, but not with the default 10% of the training rows."""
    splits = {"train": (IMAGES[TRAIN], LABELS[TRAIN]), "val": (IMAGES[VAL], LABELS[VAL]), "test": (images, labels)}
    np.savez(
        name, **{f"{axis}_{split}": pair[index] for split, pair in splits.items() for index, axis in enumerate("xy")}
    )
    return name


@pytest.fixture(scope="module")
def champion(shared_workspace):
    result = digitlab.ensemble(
        write_data(), recipe="default", members=2, method="all", **NO_AUGMENTATION, **CPU_OPTIONS
    )
    assert digitlab.promote("data.npz").promoted
    return result


@pytest.fixture(scope="module")
def adapted(champion):
    return digitlab.adapt("data.npz", **CPU_OPTIONS)


def test_adaptation_improves_accuracy_and_logs_a_standard_model(champion, adapted):
    assert adapted.metrics["test_accuracy"] > champion.metrics["test_accuracy"] + 0.01
    before, after = (result.model.predict(SHIFTED)["label"] for result in (champion, adapted))
    assert np.mean(after == LABELS[TEST]) == adapted.metrics["test_accuracy"]
    changed = pd.read_csv(download_artifact(adapted.run_id, "reports/test/changed_answers.csv"))
    assert changed["row"].tolist() == np.flatnonzero(before != after).tolist()
    assert (changed["after"].tolist(), len(changed)) == (
        after[changed["row"]].tolist(),
        adapted.metrics["adapt/changed"],
    )
    assert download_artifact(adapted.run_id, "reports/test/changed_answers.png").exists()
    assert np.array_equal(read_predictions(adapted.run_id)["rows"], read_predictions(champion.run_id)["rows"])


@pytest.mark.slow
def test_adaptation_is_independent_of_the_splits_labels_and_the_worker_count(adapted):
    shuffled = write_data("shuffled.npz", labels=np.random.default_rng(0).permutation(LABELS[TEST]))
    repeated = digitlab.adapt(shuffled, workers=2, **CPU_OPTIONS)
    assert repeated.metrics["test_accuracy"] < 0.2
    pd.testing.assert_frame_equal(repeated.model.predict(IMAGES), adapted.model.predict(IMAGES), check_exact=True)
    mlflow.MlflowClient().delete_run(repeated.run_id)


def test_scores_on_the_adapted_split_are_flagged_everywhere(adapted, capsys):
    evaluated = digitlab.evaluate("data.npz", model=adapted.model_uri)
    for result in (adapted, evaluated):
        assert (result.metrics["test_adapted"], "train_adapted" in result.metrics) == (1, False)
        assert "adapted to these images" in get_description(result.run_id)
    assert ") adapted" in capsys.readouterr().out
    row = digitlab.compare("data.npz").table.set_index("run_id").loc[adapted.run_id]
    assert (row["verdict"], row["name"].startswith("adapted to test")) == ("adapted", True)


def test_an_adapted_model_is_submitted_for_its_split_but_never_promoted(champion, adapted):
    assert digitlab.submit("data.npz").model_uri == adapted.model_uri
    assert digitlab.submit(write_data("other.npz", IMAGES[TEST])).model_uri == champion.version
    promotion = digitlab.promote(model=adapted.run_id)
    assert "adapted to one split" in promotion.run.data.tags["promotion.reason"]
    assert not digitlab.promote("data.npz").promoted
    assert get_champion_run_id("digitlab-data") == champion.run_id
    with pytest.raises(digitlab.DigitlabError, match="is already adapted"):
        digitlab.adapt("data.npz", model=adapted.run_id)


@pytest.mark.slow
def test_models_derived_from_an_adapted_model_inherit_its_flag(champion):
    short_training = {"epochs": 1, "augment": False, **CPU_OPTIONS}
    member_id = champion.run.data.tags["digitlab.members"].split(",")[0]
    adapted_id = digitlab.adapt("data.npz", model=member_id, **CPU_OPTIONS).run_id
    new_rows = {"train": (IMAGES[TEST], LABELS[TEST]), "test": (SHIFTED, LABELS[TEST])}
    results = [
        digitlab.cnn("data.npz", init=adapted_id, **short_training),
        digitlab.cnn(new_rows, init=adapted_id, folds=2, **short_training),
        digitlab.ensemble("data.npz", runs=[adapted_id, member_id], method="all", name="blend"),
    ]
    for result in results:
        assert (result.metrics["test_adapted"], result.run.data.tags["digitlab.adapted_to"]) == (1, "test")
        mlflow.MlflowClient().delete_run(result.run_id)
    assert "adapted to one split" in digitlab.promote(model=results[2].version).run.data.tags["promotion.reason"]
    mlflow.MlflowClient().delete_registered_model("digitlab-blend")


def test_an_adaptation_that_lowers_the_validation_accuracy_is_discarded(champion, monkeypatch, capsys):
    adapt_network = self_training.adapt_network

    def adapt_and_swap_classes(*arguments, **options):
        result = adapt_network(*arguments, **options)
        result.network[-1].weight.data[:2] = result.network[-1].weight.data[:2].flip(0)
        return result

    monkeypatch.setattr(self_training, "adapt_network", adapt_and_swap_classes)
    result = digitlab.adapt(write_data("harmed.npz", SHIFTED[1:], LABELS[TEST][1:]), workers=1, **CPU_OPTIONS)
    assert "unchanged, because adaptation lowered val_accuracy" in capsys.readouterr().out
    assert (result.run.info.run_name.startswith("not adapted"), "test_adapted" in result.metrics) == (True, False)
    assert result.model.predict(IMAGES)["label"].equals(champion.model.predict(IMAGES)["label"])


def test_adaptation_is_skipped_with_too_few_images(champion, capsys):
    result = digitlab.adapt(write_data("few.npz", SHIFTED[:200], LABELS[TEST][:200]), **CPU_OPTIONS)
    assert "unchanged, because 200 images are too few" in capsys.readouterr().out
    assert result.model.predict(IMAGES)["label"].equals(champion.model.predict(IMAGES)["label"])
    assert "test_adapted" not in result.metrics


def test_under_shift_every_member_is_adapted_regardless_of_its_weight(champion):
    top_1_ensemble = digitlab.ensemble(
        "data.npz", recipe="default", members=2, method="top-k", top_k=1, **NO_AUGMENTATION, **CPU_OPTIONS
    )
    results = []
    for is_shifted in (True, False):  # the test is borderline for one weak network
        with mock.patch.object(FractionTest, "is_detected", return_value=is_shifted):
            results.append(digitlab.adapt("data.npz", model=top_1_ensemble.run_id, **CPU_OPTIONS))
    assert [len(list(get_model_directory(result.model_uri).rglob("*.safetensors"))) for result in results] == [2, 1]


def test_an_ensembles_baselines_keep_their_weight_also_after_clean(champion):
    knn = digitlab.baseline("data.npz", model="knn", threads=1)
    options = Ensemble.parse(
        {
            "data": "data.npz",
            "recipe": "default,two-block",
            "members": 2,
            "name": "mixed",
            "method": "top-k",
            "top_k": 2,
            "seed": 7,
            **NO_AUGMENTATION,
            **CPU_OPTIONS,
        }
    )
    with open_session(options) as session:
        blend = ensemble.run(
            session.resolve_options(options),
            session,
            ensemble.PipelineContext(lambda: [read_run(session.store, knn.run_id)]),
        )
    assert blend.table["weight"].tolist() == [0.5, 0, 0.5]
    main(["clean", "--yes"])

    result = digitlab.adapt("data.npz", model=blend.run_id, **CPU_OPTIONS)
    components = read_components(result.model_uri)
    assert [(component.torch_weights is not None, component.weight) for component in components] == [
        (True, 0.25),
        (True, 0.25),
        (False, 0.5),
    ]
    mlflow.MlflowClient().delete_registered_model("digitlab-mixed")


@pytest.mark.slow
def test_a_model_trained_on_the_validation_rows_inherits_its_validation_predictions(champion):
    data = {"train": (IMAGES[TRAIN], LABELS[TRAIN]), "test": (SHIFTED, LABELS[TEST])}
    folds = digitlab.cnn(data, folds=2, **NO_AUGMENTATION, **CPU_OPTIONS)
    result = digitlab.adapt(data, model=folds.run_id, **CPU_OPTIONS)
    before = read_predictions(folds.run_id)
    assert np.array_equal(read_predictions(result.run_id)["probabilities"], before["probabilities"][before["holdout"]])
    assert result.run.data.tags["digitlab.evidence"] == "inherited"


def test_a_downloaded_model_adapts_identically_in_an_empty_store(champion, adapted, tmp_path, empty_store):
    model = mlflow.artifacts.download_artifacts("models:/digitlab-data@champion", dst_path=tmp_path / "entry")
    shutil.copy("data.npz", tmp_path)
    with use_workspace(tmp_path, empty_store):
        result = digitlab.adapt("data.npz", model=model, **CPU_OPTIONS)
        submitted_labels = pd.read_csv(digitlab.submit("data.npz", model=result.model_uri).path)["Label"]
    assert np.mean(submitted_labels == LABELS[TEST]) == adapted.metrics["test_accuracy"]


@pytest.mark.parametrize(
    ("images", "mode", "expected_message"),
    [
        (SHIFTED, "auto", "Adapted, since the test images show a distribution shift"),
        (IMAGES[TEST], "auto", "Not adapted, since the test images show no distribution shift"),
        (IMAGES[TEST], True, "Adapted, as requested"),
    ],
    ids=["shifted", "in distribution", "forced"],
)
@pytest.mark.slow
def test_the_pipeline_adapts_under_shift_or_on_request_and_logs_the_reason(
    images, mode, expected_message, champion, monkeypatch
):
    steps = {
        "baseline": {"trees": 2, "depths": 2, "grid_rows": 30, "max_rows": 30},
        "mlp": {"recipe": "funnel", "epochs": 0.1, "width": 0.25},
        "cnn": NO_AUGMENTATION | {"epochs": 0.2},
        "search": {"trials": 1, "layers": TINY_NETWORK["layers"], "epochs": 0.2},
        "ensemble": NO_AUGMENTATION | {"members": 1, "recipe": "default", "epochs": 0.2},
    }
    monkeypatch.setitem(EFFORTS, "quick", steps)
    result = digitlab.pipeline(write_data("split.npz", images), effort="quick", adapt=mode, workers=1, **CPU_OPTIONS)
    assert expected_message in get_description(result.run_id)
    validate_descriptions(result.run.info.start_time)
    is_adapted = expected_message.startswith("Adapted")
    assert (result.version, result.model_uri != result.version) == (champion.version, is_adapted)
    assert ("test_adapted" in result.metrics) == is_adapted
    submitted_labels = pd.read_csv(result.path)["Label"]
    assert submitted_labels.equals(result.model.predict(images)["label"].rename("Label"))
