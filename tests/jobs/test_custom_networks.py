"""Custom and pretrained networks, warm starts, reproducing a run, and model export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from harness import TINY_NETWORK, download_artifact, list_runs, read_predictions, run_command
from sample_data import load_small_digits, load_small_photographs, write_competition

import digitlab
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.training.introspection import find_head
from digitlab.training.optimizers import build_optimizers

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES, LABELS = load_small_digits()
TRAINING_SETTINGS = {name: value for name, value in TINY_NETWORK.items() if name != "layers"}
BLOCKS = """\
from torch import nn

def block(channels):
    return nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
"""
NETWORK = """\
import pathlib
import torch
from torch import nn
from blocks import block

pathlib.Path("ran").touch()

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.head = nn.Linear(32, classes)
        self.unused = nn.Linear(4, 4)
        self.stem = block(shape[0])
        self.rows = nn.Linear(16 * shape[2], 32)
        self.positions = nn.Parameter(torch.zeros(1, shape[1], 32))
        self.mixer = nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True)

    def forward(self, images):
        features = self.stem(images)
        rows = features.view(images.size(0), images.size(2), -1)
        return self.head(self.mixer(self.rows(rows) + self.positions).mean(1))
"""


@pytest.fixture(scope="module")
def data(shared_workspace):
    (shared_workspace / "code").mkdir()
    Path("code/blocks.py").write_text(BLOCKS)
    Path("code/net.py").write_text(NETWORK)
    return write_competition(shared_workspace / "digits")


@pytest.fixture(scope="module")
def custom_run(data):
    return digitlab.cnn(data, network="code/net.py:Net", **TRAINING_SETTINGS | {"epochs": 6})


@pytest.fixture(scope="module")
def builtin_run(data):
    return digitlab.cnn(data, seed=5, **TINY_NETWORK)


def test_a_custom_network_is_trained_logged_with_its_source_and_reloaded(custom_run):
    assert custom_run.metrics["val_accuracy"] > 0.85
    assert {path.name: path.read_text() for path in download_artifact(custom_run.run_id, "network").iterdir()} == {
        "net.py": NETWORK,
        "blocks.py": BLOCKS,
    }
    (network,) = digitlab.load_networks(custom_run.run_id, network="code/net.py:Net")
    logits = network(torch.tensor(IMAGES[1500:, None]) / 255)
    np.testing.assert_allclose(
        logits.softmax(1).detach(), read_predictions(custom_run.run_id, "dig")["probabilities"], atol=1e-4
    )

    head = find_head(network, torch.tensor(IMAGES[:2, None]))
    recipe = NetworkRecipe(made_by="Net", optimizer="muon")
    _, *muon_optimizers = build_optimizers(network, head, recipe, torch.float32)
    muon_weights = {weight for muon in muon_optimizers for weight in muon.weights}
    names = {name for name, parameter in network.named_parameters() if parameter in muon_weights}
    assert {"stem.0.weight", "mixer.self_attn.in_proj_weight", "mixer.linear2.weight"} <= names
    assert not names & {"head.weight", "positions"}


def test_stored_code_is_never_run(custom_run, data):
    Path("ran").unlink()
    for call in (
        lambda: digitlab.load_networks(custom_run.run_id),
        lambda: digitlab.cnn(data, recipe=custom_run.run_id),
        lambda: digitlab.cnn(data, recipe=download_artifact(custom_run.run_id, "recipe.yaml")),
        lambda: digitlab.cnn(data, init=custom_run.run_id),
        lambda: digitlab.ensemble(data, runs=custom_run.run_id, refit=True),
    ):
        with pytest.raises(digitlab.DigitlabError, match=r"net\.py:Net, and stored code is never run"):
            call()
    digitlab.submit(data, model=custom_run.run_id)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_function_runs_in_workers_is_adapted_and_is_cached_only_while_unchanged(data):
    def create_builder(width):
        return lambda shape, classes: torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(64, width), torch.nn.LeakyReLU(0.1), torch.nn.Linear(width, classes)
        )

    options = {"members": 2, "recipe": "default", **TRAINING_SETTINGS, "epochs": 25}
    ensemble = digitlab.ensemble(data, network=create_builder(64), workers=2, **options)
    assert ensemble.metrics["val_accuracy"] > 0.8
    unlabeled_data = {"train": (IMAGES[:1000], LABELS[:1000]), "test": IMAGES[1000:]}
    adapted = digitlab.adapt(unlabeled_data, model=ensemble.run_id, network=create_builder(64), workers=1)
    assert np.mean(read_predictions(adapted.run_id, "test")["probabilities"].argmax(1) == LABELS[1000:]) > 0.85

    run_count = len(list_runs("member"))
    digitlab.ensemble(data, network=create_builder(64), **options | {"members": 1})
    assert len(list_runs("member")) == run_count
    digitlab.ensemble(data, network=create_builder(32), **options | {"members": 1})
    assert len(list_runs("member")) == run_count + 1


def build_linear_source(forward_input):
    return (
        "class make(nn.Linear):\n    def __init__(self, shape, classes):\n        super().__init__(64, classes)\n"
        f"    def forward(self, x):\n        return super().forward({forward_input})\n"
    )


EXPECTED_ERRORS = {
    "def make(shape, classes)\n": r"could not be loaded at .*bad\.py, line 2: SyntaxError",
    "def other(): pass\n": "has no function 'make'",
    "def make(shape, classes):\n    1 / 0\n": r"could not be constructed at .*bad\.py, line 3: ZeroDivisionError",
    "def make(shape, classes):\n    return nn.Flatten()\n": r"logits of shape \(2, 10\) for 2 images, not \(2, 64\)",
    build_linear_source("x"): r"fails on images .*bad\.py, line 6: RuntimeError",
    build_linear_source("x.flatten(1) * (2 if x.sum() > 0 else 1)"): r"cannot be exported to ONNX at .*bad\.py, line 6",
    build_linear_source("x.flatten(1) - x.flatten(1).mean(0)"): "independent of other rows in the batch",
}


@pytest.mark.parametrize("code", EXPECTED_ERRORS, ids=range(len(EXPECTED_ERRORS)))
def test_an_invalid_network_is_rejected_before_any_run_with_its_source_line(code, data):
    Path("bad.py").write_text("from torch import nn\n" + code)
    run_count = len(list_runs())
    with pytest.raises(digitlab.DigitlabError, match=EXPECTED_ERRORS[code]) as raised:
        digitlab.cnn(data, network="bad.py:make")
    assert "\n" not in str(raised.value)
    assert len(list_runs()) == run_count


def test_a_run_id_as_recipe_reproduces_the_run_and_accepts_overrides(builtin_run):
    repeated = digitlab.cnn(recipe=builtin_run.run_id)
    assert np.array_equal(
        read_predictions(repeated.run_id)["probabilities"], read_predictions(builtin_run.run_id)["probabilities"]
    )
    params = digitlab.cnn(recipe=builtin_run.run_id, seed=6, epochs=1).run.data.params
    assert [params[f"settings.{name}"] for name in ("seed", "epochs", "layers")] == ["6", "1.0", TINY_NETWORK["layers"]]


def test_init_keeps_the_weights_and_excludes_their_training_rows_from_validation(builtin_run):
    training_rows = set(range(1000)) - set(read_predictions(builtin_run.run_id)["rows"])
    labels = np.where(LABELS == 0, 77, LABELS)
    groups = np.where(np.arange(len(labels)) < 1000, 0, np.arange(len(labels)) % 20 + 1)
    warm_start_options = {"init": builtin_run.run_id, "epochs": 0.05, "threads": 1}
    for options in ({}, {"groups": groups}):
        result = digitlab.cnn((IMAGES, labels), **warm_start_options, **options)
        val = read_predictions(result.run_id)
        assert training_rows.isdisjoint(val["rows"])
        is_known = LABELS[val["rows"]] != 0
        assert np.mean(val["probabilities"][is_known, :-1].argmax(1) == val["labels"][is_known]) > 0.75
    with pytest.raises(digitlab.DigitlabError, match="rows that are needed for validation"):
        digitlab.cnn((IMAGES, LABELS), folds=2, **warm_start_options)
    with pytest.raises(digitlab.DigitlabError, match="layers: would have no effect, because --init determines it"):
        digitlab.cnn((IMAGES, LABELS), layers="d8", **warm_start_options)

    disjoint_run = digitlab.cnn((IMAGES[1000:], LABELS[1000:]), **warm_start_options)
    with pytest.raises(digitlab.DigitlabError, match="are among the training images"):
        digitlab.submit({"test": IMAGES[:200]}, model=disjoint_run.run_id)


def test_export_writes_one_onnx_file_that_matches_the_ensemble(custom_run, builtin_run, data):
    forest = digitlab.baseline(data, model="forest", trees=5, depths=0)
    ensemble = digitlab.ensemble(data, runs=[custom_run.run_id, builtin_run.run_id, forest.run_id], method="all")
    assert run_command("export", "--model", ensemble.version, "--output", "out/all.onnx").returncode == 0
    session = onnxruntime.InferenceSession("out/all.onnx")
    (probabilities,) = session.run(["probabilities"], {"pixels": IMAGES})
    np.testing.assert_allclose(probabilities, ensemble.model.predict(IMAGES).filter(like="p_"), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(range(10))
    assert len(digitlab.load_networks(ensemble.version, "code/net.py:Net")) == 2


@pytest.mark.pretrained
def test_a_pretrained_network_learns_from_few_images_and_reloads_without_user_code(workspace):
    images, labels = load_small_photographs(160, (32, 32))
    data = {"train": (images[:60], labels[:60]), "test": (images[60:], labels[60:])}
    result = digitlab.cnn(data, network="timm:resnet18.a1_in1k", epochs=8, batch_size=16)
    assert result.metrics["test_accuracy"] > 0.9
    (network,) = digitlab.load_networks(result.run_id)
    predictions = network(torch.tensor(images[60:]).permute(0, 3, 1, 2) / 255).argmax(1)
    assert np.mean(predictions.numpy() == result.model.predict(images[60:])["label"]) > 0.95
    with pytest.raises(digitlab.DigitlabError, match="timm has no model 'nosuch'"):
        digitlab.cnn(data, network="timm:nosuch")
