"""End-to-end tests of `probe`, and of the pipeline's use of backbones, with a tiny local backbone."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from harness import TINY_NETWORK, download_artifact, get_description, get_model_directory, list_runs, read_predictions
from mlflow import MlflowClient
from sample_data import load_small_photographs, write_tiny_backbone

import digitlab
from digitlab.config.efforts import EFFORTS
from digitlab.config.probe_recipe import DINOV2_SMALL, MOBILENET
from digitlab.experiments import probe_screening
from digitlab.models import backbone as backbone_module

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def photographs(workspace):
    images, labels = load_small_photographs(260, (32, 48))
    images = images ^ np.random.default_rng(0).integers(0, 2, images.shape, np.uint8)  # no two crops are identical
    np.savez("photographs.npz", x_train=images[:200], y_train=labels[:200], x_test=images[200:], y_test=labels[200:])
    return images[200:]


@pytest.fixture
def embedded_counts(monkeypatch):
    """The size of each batch that a backbone embeds."""
    counts, create_embedder = [], backbone_module.create_onnx_embedder

    def create_counting_embedder(*arguments):
        embed = create_embedder(*arguments)
        return lambda images: counts.append(len(images)) or embed(images)

    monkeypatch.setattr(backbone_module, "create_onnx_embedder", create_counting_embedder)
    return counts


def run_probe(**options):
    return digitlab.probe("photographs.npz", **{"backbone": write_tiny_backbone(), "resolution": 48} | options)


def get_probabilities(result, images):
    return result.model.predict(images).filter(like="p_").to_numpy()


def test_a_probe_is_validated_out_of_fold_and_embeds_each_image_once(photographs, embedded_counts, capsys):
    result = run_probe()
    assert (
        result.metrics["val_rows"] == len(pd.read_csv(download_artifact(result.run_id, "predictions/oof.csv"))) == 200
    )
    assert result.metrics["test_accuracy"] > 0.75
    assert "Pretrained weights: test_vit (license: " in capsys.readouterr().out
    assert sum(embedded_counts) == 260
    served_labels = get_probabilities(result, photographs).argmax(1)
    assert np.array_equal(served_labels, read_predictions(result.run_id, "test")["probabilities"].argmax(1))

    embedded_counts.clear()
    repeated = digitlab.probe(recipe=result.run_id)
    assert not embedded_counts
    assert repeated.metrics["val_log_loss"] == result.metrics["val_log_loss"]
    assert digitlab.promote(model=result.run_id).promoted
    assert result.run_id in set(digitlab.compare("photographs.npz").table["run_id"])


@pytest.mark.slow
def test_heads_on_one_backbone_store_it_once_in_the_model_and_its_export(photographs):
    probes = [run_probe(), run_probe(resolution=64), run_probe(shrinkage=100)]
    blend = digitlab.ensemble("photographs.npz", runs=[probe.run_id for probe in probes], method="all")
    assert blend.metrics["val_rows"] == 200
    parts = get_model_directory(blend.model_uri) / "artifacts" / "parts"
    feature_names = [part["features"] for part in json.loads((parts / "manifest.json").read_text())["parts"]]
    assert [len(set(names)) for names in zip(*feature_names, strict=True)] == [2, 1]  # stems and backbones

    path = digitlab.export(model=blend.run_id).path
    assert path.stat().st_size < 1.6 * (parts / feature_names[0][1]).stat().st_size
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"pixels": photographs})
    np.testing.assert_allclose(exported, get_probabilities(blend, photographs), atol=1e-4)
    evaluated = digitlab.evaluate("photographs.npz", model=blend.run_id)
    assert evaluated.metrics["test_log_loss"] == pytest.approx(blend.metrics["test_log_loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_fine_tuning_starts_from_the_head_and_exports_what_it_trained(architecture, photographs):
    result = run_probe(backbone=write_tiny_backbone(architecture), epochs=2)
    assert result.metrics["val_rows"] < 30  # a fine-tuned backbone has seen every other row
    history = MlflowClient().get_metric_history(result.run_id, "epoch/val_loss")
    val = read_predictions(result.run_id)
    exported_loss = -np.log(val["probabilities"][np.arange(len(val["labels"])), val["labels"]]).mean()
    assert exported_loss == pytest.approx(history[-1].value, abs=0.02)
    assert MlflowClient().get_metric_history(result.run_id, "epoch/train_accuracy")[0].value > 0.75


def test_new_weights_in_a_backbone_directory_are_not_served_from_the_cache(workspace):
    directory = shutil.copytree(write_tiny_backbone(), workspace / "weights")
    key = backbone_module.compute_weights_key(str(directory))
    (directory / "model.safetensors").write_bytes(b"damaged")
    assert backbone_module.compute_weights_key(str(directory)) != key
    with pytest.raises(digitlab.DigitlabError, match="does not load as a timm model"):
        backbone_module.read_backbone_info(str(directory))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "absent"}, "expected timm:NAME, or a directory"),
        ({"backbone": "timm:hf-hub:other/repository"}, "timm has no pretrained model"),
        ({"backbone": "timm:resnet18.a1_in1k"}, "could not be downloaded"),
        ({"layer_decay": 0.5}, "the backbone is frozen"),
    ],
)
def test_an_unusable_backbone_or_setting_is_one_clear_error(options, message, photographs):
    with pytest.raises(digitlab.DigitlabError, match=message):
        digitlab.probe("photographs.npz", **options)
    assert not list_runs()


def test_cnn_on_few_photographs_points_to_probe(photographs, capsys):
    digitlab.cnn("photographs.npz", **TINY_NETWORK | {"epochs": 1})
    assert "digitlab probe" in capsys.readouterr().out.splitlines()[-1]


@pytest.fixture
def _shorten_steps(monkeypatch):
    network = {name: value for name, value in TINY_NETWORK.items() if name != "threads"}
    steps = {
        "baseline": {"trees": 5, "grid_rows": 60},
        "cnn": network,
        "search": network | {"trials": 1},
        "ensemble": network | {"members": 1, "recipe": "default"},
    }
    monkeypatch.setitem(EFFORTS, "quick", steps)


@pytest.mark.slow
@pytest.mark.usefixtures("_shorten_steps")
def test_the_pipeline_trains_nothing_from_scratch_when_a_probe_is_unbeatable(photographs, capsys):
    arrays = dict(np.load("photographs.npz"))
    for split in ("train", "test"):  # a tint, which even random weights detect
        images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        arrays[f"x_{split}"] = images % 64 + np.uint8([[190, 0, 0], [0, 0, 190]])[labels, None, None]
    np.savez("photographs.npz", **arrays)
    result = digitlab.pipeline("photographs.npz", effort="quick", backbone=write_tiny_backbone(), workers=1)
    assert result.promoted
    assert re.search(r"== probe ==.* ETA \d", capsys.readouterr().out)
    assert list_runs("probe")[0].data.metrics["val_accuracy"] == 1
    assert not [*list_runs("baseline"), *list_runs("member")]
    assert "pretrained weights" in get_description(result.run_id)
    assert len(pd.read_csv(result.path)) == len(photographs)
    assert len(pd.read_csv(download_artifact(result.run_id, "backbones.csv"))) >= 2
    assert yaml.safe_load(download_artifact(result.run_id, "plan.yaml").read_text())["probes"]


@pytest.mark.slow
@pytest.mark.usefixtures("_shorten_steps")
def test_an_offline_pipeline_trains_from_scratch_and_says_so(photographs, capsys):
    with pytest.raises(digitlab.DigitlabError, match="could not be downloaded"):
        digitlab.pipeline("photographs.npz", effort="quick", pretrained="true")
    result = digitlab.pipeline("photographs.npz", effort="quick", workers=1)
    assert "Training from scratch, because the weights" in capsys.readouterr().out
    assert result.promoted
    assert not [*list_runs("probe"), *list_runs("mlp")]
    assert "digitlab.pretrained" not in result.run.data.tags


@pytest.mark.pretrained
def test_the_default_backbones_separate_two_scenes(photographs):
    result = digitlab.pipeline("photographs.npz", effort="quick")
    assert result.metrics["test_accuracy"] > 0.95
    assert "(license: apache-2.0)" in result.run.data.tags["digitlab.pretrained"]
    backbones = set(pd.read_csv(download_artifact(result.run_id, "backbones.csv"))["backbone"])
    assert backbones == {DINOV2_SMALL, MOBILENET}


@pytest.mark.slow
def test_a_time_limit_selects_the_highest_resolution_that_fits(photographs, monkeypatch):
    monkeypatch.setattr(probe_screening, "measure_embedding", lambda *arguments: 10.0)  # seconds at 112 pixels
    with pytest.raises(digitlab.DigitlabError, match="too short"):
        run_probe(resolution=None, minutes=5)
    results = [run_probe(resolution=None, minutes=minutes) for minutes in (60, 120)]
    assert [result.run.data.params["settings.resolution"] for result in results] == ["112", "168"]
