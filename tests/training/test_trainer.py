"""The training loop, network layers, augmentation and schedules."""

import pkgutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from sample_data import load_small_digits
from torch.utils._pytree import tree_leaves

from digitlab import training
from digitlab.config.hardware import Hardware
from digitlab.config.recipes import NETWORK_RECIPES, apply_overrides
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError, TrainingError
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.planning.cost import plan_epochs
from digitlab.training.augmentation import Augmentation
from digitlab.training.device import resolve_hardware
from digitlab.training.optimizers import build_optimizers
from digitlab.training.schedule import compute_lr_multiplier
from digitlab.training.train_step import TrainStep

IMAGES, LABELS = load_small_digits()
TRAIN, VALIDATION = (IMAGES[:1400], LABELS[:1400]), (IMAGES[1400:], LABELS[1400:])
RECIPE = apply_overrides(
    NETWORK_RECIPES["default"], {"epochs": 6, "batch_size": 64, "width": 0.5, "augment_strength": 0.3}
)
NO_GEOMETRIC_AUGMENTATION = replace(NETWORK_RECIPES["two-block"], rotate=0, zoom=0, shift=0)
CPU = resolve_hardware("cpu", "fp32", 1)
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def build_train_step(recipe, hardware):
    return TrainStep(build_network(recipe, Shape(1, 8, 8), 10), recipe, *TRAIN, hardware)


def flatten_weights(result):
    return torch.cat([tensor.flatten().float() for tensor in result.network.state_dict().values()])


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_network_learns_in_every_precision(device, precision):
    recipe = replace(RECIPE, layers="c16 bn relu pool d64 bn relu")
    result = fit_network(recipe, TRAIN, VALIDATION, 10, resolve_hardware(device, precision, 1), seed=0)
    assert result.history[-1]["val_accuracy"] > 0.88


def test_the_same_seed_gives_the_same_weights_and_another_seed_does_not():
    hardware = resolve_hardware("cpu", "auto", 2)
    first, repeated, other = (
        flatten_weights(fit_network(RECIPE, TRAIN, VALIDATION, 10, hardware, seed)) for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_training_restores_the_callers_rng_state_and_thread_count():
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    fit_network(
        replace(RECIPE, epochs=0.2), TRAIN, VALIDATION, 10, resolve_hardware("cpu", "fp32", thread_count + 1), seed=0
    )
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("name", NETWORK_RECIPES)
def test_an_epoch_uses_no_cpu_tensor_and_never_synchronizes(name, monkeypatch):
    """Meta tensors have no values, so a CPU tensor or a read of a value raises."""

    def check_devices(*arguments, **options):
        assert all(leaf.is_meta for leaf in tree_leaves([arguments, options]) if torch.is_tensor(leaf))

    for update in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"):  # not implemented for the meta device
        monkeypatch.setattr(torch, update, check_devices)
    recipe = replace(NETWORK_RECIPES[name], augment=True, bend=0.01, batch_size=8)
    train_step = build_train_step(recipe, Hardware("meta", "fp32", 1))
    for rows in train_step.sample_batches(2, full_epoch_steps=3):
        train_step.step(rows, *torch.ones(2, device="meta"))
    train_step.recalibrate_batch_norm()
    assert train_step.images.dtype == torch.uint8
    assert train_step.predict_logits(train_step.images[:4]).is_meta
    with pytest.raises((RuntimeError, NotImplementedError)):
        train_step.totals.tolist()


def test_a_residual_block_with_zero_weights_is_the_identity():
    block = build_network(replace(RECIPE, layers="res"), Shape(4, 8, 8), 10)[0]
    features = torch.linspace(-1, 1, 512).view(2, 4, 8, 8)
    assert not torch.equal(block(features), features)
    for parameter in block.parameters():
        torch.nn.init.zeros_(parameter)
    assert torch.equal(block(features), features)


def test_muon_updates_convolutions_in_residual_blocks_but_not_the_output_layer():
    recipe = replace(RECIPE, layers="c8 res res1 gmean", width=1)
    network = build_network(recipe, Shape(1, 8, 8), 10)
    _, muon = build_optimizers(network, network[-1], recipe, torch.float32)
    assert [weight.shape[:2] for weight in muon.weights] == [(8, 1), (8, 8), (8, 8), (8, 8)]


@pytest.mark.parametrize("pooling", ["gmax", "gmean"])
def test_global_pooling_is_translation_invariant(pooling):
    torch.manual_seed(0)
    network = build_network(replace(RECIPE, layers=f"c16 relu res {pooling}"), Shape(1, 28, 28), 10).eval()
    image = torch.zeros(1, 1, 28, 28)
    image[..., 6:14, 6:14] = torch.from_numpy(IMAGES[0]) / 255
    assert torch.allclose(network(image), network(image.roll((5, 7), (2, 3))), atol=1e-6)
    assert not torch.allclose(network(image), network(image * 0), atol=1e-4)


@pytest.mark.parametrize("layer", ["res", "gmax", "gmean"])
def test_a_spatial_layer_after_a_dense_layer_is_an_error(layer):
    with pytest.raises(DigitlabError, match="before the first dense layer"):
        replace(RECIPE, layers=f"d16 {layer}")


def test_augmentation_is_sampled_per_image():
    copies = torch.from_numpy(IMAGES[:1]).repeat(32, 1, 1)[:, None] / 255
    assert len(Augmentation(RECIPE, Shape(1, 8, 8), CPU.device)(copies).flatten(1).unique(dim=0)) == 32


def test_augmentation_with_zero_strength_is_the_identity():
    images = torch.from_numpy(IMAGES[:8])[:, None] / 255
    recipe = replace(RECIPE, augment_strength=0, bend=0.1, stroke=1, scratch=0.9, cut=0.5, crumble=0.9)
    assert torch.allclose(Augmentation(recipe, Shape(1, 8, 8), CPU.device)(images), images, atol=1e-5)


def test_translation_is_bounded_by_shift_times_the_side_length():
    recipe = replace(NETWORK_RECIPES["two-block"], rotate=0, zoom=0, shift=0.1)
    dot = torch.zeros(500, 1, 41, 41)
    dot[:, :, 20, 20] = 1
    centers = Augmentation(recipe, Shape(1, 41, 41), CPU.device)(dot).sum(2)[:, 0] @ torch.arange(41.0)
    assert 3.9 < (centers - 20).abs().max() <= 4.11


def test_stroke_dilates_and_erodes_and_scratch_applies_with_its_probability():
    bars = torch.zeros(1000, 1, 28, 28)
    bars[..., 12:15] = 1
    torch.manual_seed(0)
    widths = (
        Augmentation(replace(NO_GEOMETRIC_AUGMENTATION, stroke=1), Shape(1, 28, 28), CPU.device)(bars)
        .sum(3)
        .mean((1, 2))
    )
    assert (widths.min().item(), widths.max().item()) == pytest.approx((2.5, 4), abs=0.02)
    gray = torch.full_like(bars, 0.5)
    change = (
        Augmentation(replace(NO_GEOMETRIC_AUGMENTATION, scratch=0.4), Shape(1, 28, 28), CPU.device)(gray) - gray
    ).sum((1, 2, 3))
    assert [(change > 1).sum(), (change < -1).sum()] == pytest.approx([200, 200], abs=45)


def test_cut_erases_one_edge_up_to_its_maximum_depth():
    torch.manual_seed(0)
    blank = (
        Augmentation(replace(NO_GEOMETRIC_AUGMENTATION, cut=0.25), Shape(1, 20, 40), CPU.device)(
            torch.ones(1000, 1, 20, 40)
        )[:, 0]
        < 0.5
    )
    rows, columns = blank.all(2), blank.all(1)
    depths = torch.stack([half.sum(1) for half in (*rows.chunk(2, 1), *columns.chunk(2, 1))], 1)
    assert depths.amax(0).tolist() == [5, 5, 10, 10]
    assert (depths > 0).sum(1).max() == 1


@pytest.mark.parametrize("side_length", [8, 28, 33])
def test_crumble_erodes_faint_foreground_but_not_background_or_saturated_pixels(side_length):
    torch.manual_seed(0)
    augmentation = Augmentation(
        replace(NO_GEOMETRIC_AUGMENTATION, crumble=0.7), Shape(1, side_length, side_length), CPU.device
    )
    background, faint, full = (
        augmentation(torch.full((200, 1, side_length, side_length), level)).flatten(1) for level in (0.0, 0.3, 1.0)
    )
    assert background.max() == 0
    assert full.min() > 0.999
    is_broken = (faint.amin(1) == 0) & (faint.amax(1) > 0.3)
    assert is_broken.float().mean() == pytest.approx(4 / 7, abs=0.1)


def test_augment_raises_the_training_loss():
    unaugmented, augmented = (
        fit_network(replace(RECIPE, epochs=1, augment=augment, augment_strength=2), TRAIN, VALIDATION, 10, CPU, 0)
        for augment in (False, True)
    )
    assert augmented.history[0]["train_loss"] > unaugmented.history[0]["train_loss"] + 0.2


def test_an_epoch_repeats_no_row_and_focus_oversamples_uncertain_rows():
    train_step = build_train_step(replace(RECIPE, batch_size=100), CPU)
    assert sorted(train_step.sample_batches(14, full_epoch_steps=14).flatten().tolist()) == list(range(1400))
    train_step.uncertainty[200:] = 0
    assert (train_step.sample_batches(5, full_epoch_steps=14) < 200).sum() > 180


def test_a_fractional_last_epoch_is_no_harder_than_a_whole_one():
    hard_fractions = []

    class RecordingStep(TrainStep):
        def step(self, rows, lr_multiplier, augmentation_scale):
            hard_fractions.append((rows < 200).float().mean().item())
            self.uncertainty = (torch.arange(1400) < 200).float()

    recipe = replace(RECIPE, epochs=2.2, batch_size=70, focus=0.5)
    fit_network(recipe, TRAIN, VALIDATION, 10, CPU, seed=0, create_step=RecordingStep)
    assert np.mean(hard_fractions[30:]) == pytest.approx(np.mean(hard_fractions[20:30]), abs=0.1)


def test_a_nan_loss_is_an_error_that_names_the_learning_rate():
    recipe = apply_overrides(NETWORK_RECIPES["two-block"], {"learning_rate": 1e30, "epochs": 2})
    with pytest.raises(TrainingError, match=r"NaN.*epoch 1.*learning_rate"):
        fit_network(recipe, TRAIN, VALIDATION, 10, CPU, seed=0)


def test_early_stopping_restores_a_copy_of_the_best_epoch():
    noise = IMAGES[1400:], np.random.default_rng(0).permutation(LABELS[1400:])
    result = fit_network(NETWORK_RECIPES["one-block"], TRAIN, VALIDATION, 10, CPU, seed=0, early_stopping=noise)
    losses = [epoch["early_stopping_loss"] for epoch in result.history]
    assert len(losses) == result.kept_epoch + 5 == np.argmin(losses) + 6
    logits = result.network(torch.from_numpy(noise[0])[:, None] / 255)
    assert torch.nn.functional.cross_entropy(logits, torch.from_numpy(noise[1])).item() == pytest.approx(
        min(losses), 1e-4
    )
    assert [epoch["learning_rate"] for epoch in result.history[-3:]] == pytest.approx([1e-3, 2e-4, 2e-4])


@pytest.mark.parametrize(
    ("name", "progress", "epoch", "plateau_count", "expected"),
    [
        ("default", 0.025, 0, 0, 0.5),
        ("default", 1, 3, 0, 0),
        ("three-block", 0.5, 25, 0, 0.5),
        ("funnel", 0.6, 25, 0, 0.25),
        ("one-block", 0.5, 20, 9, 0.01),
        ("two-block", 0.9, 9, 3, 1),
    ],
)
def test_each_schedule_gives_the_expected_lr_multiplier(name, progress, epoch, plateau_count, expected):
    assert compute_lr_multiplier(NETWORK_RECIPES[name], progress, epoch, plateau_count) == pytest.approx(expected)


def test_a_small_dataset_gets_min_steps_unless_epochs_is_overridden():
    default = NETWORK_RECIPES["default"]
    assert sum(plan_epochs(default, 1000)) >= default.min_steps
    assert plan_epochs(apply_overrides(default, {"epochs": 2.5, "batch_size": 100, "focus": 0}), 1000) == [10, 10, 5]


def test_a_high_error_rate_lengthens_epochs_and_the_learning_rate_still_decays_smoothly():
    recipe = replace(RECIPE, epochs=3, min_steps=0, batch_size=10, focus=0.8, schedule="linear", warmup=0)
    assert [plan_epochs(recipe, 1000, error_rate)[1] for error_rate in (0.02, 0.15, 0.9)] == [20, 30, 40]
    assert plan_epochs(replace(recipe, focus=0.5), 1000, 0.9) == [100, 50, 50]

    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(100, 8, 8), dtype=np.uint8), rng.integers(10, size=100)
    result = fit_network(recipe, noise, noise, 10, Hardware("cpu", "fp32", 1), 0)
    lr_multipliers = np.array([point["learning_rate"] for point in result.step_metrics]) / recipe.learning_rate
    assert len(lr_multipliers) == 10 + 4 + 4
    assert all(-0.08 < change < 0 for change in np.diff([*lr_multipliers, 0]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present")
def test_an_unavailable_device_is_an_error():
    with pytest.raises(DigitlabError, match="device cuda is not available"):
        resolve_hardware("cuda", "auto", 1)


def test_network_training_imports_no_tracking_export_or_data_library():
    modules = [f"digitlab.training.{module.name}" for module in pkgutil.iter_modules(training.__path__)]
    assert len(modules) >= 6
    modules += [f"digitlab.models.{name}" for name in ("network_fitting", "model_factory")]
    modules += ["digitlab.adaptation.self_training"]
    banned = "mlflow optuna pandas matplotlib rich yaml onnx pyarrow joblib scipy sklearn"
    code = f"import sys; sys.modules.update(dict.fromkeys({banned!r}.split())); sys.path[:0] = {sys.path!r}"
    result = subprocess.run(
        [sys.executable, "-c", f"{code}; import {', '.join(modules)}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("epochs", [1, 5])
def test_step_metrics_average_to_the_epoch_metrics(epochs):
    result = fit_network(
        apply_overrides(RECIPE, {"epochs": epochs, "batch_size": 16, "width": 0.25}), TRAIN, VALIDATION, 10, CPU, seed=0
    )
    steps, losses, epoch_positions = np.transpose(
        [[point[key] for key in ("step", "train_loss", "epoch")] for point in result.step_metrics]
    )
    assert 30 < len(steps) < 60
    for epoch in result.history:
        is_in_epoch = np.ceil(epoch_positions) == epoch["epoch"]
        mean = np.average(losses[is_in_epoch], weights=np.diff(steps, prepend=0)[is_in_epoch])
        assert mean == pytest.approx(epoch["train_loss"], 1e-4)


def test_building_a_network_does_not_import_sympy():
    code = (
        f"import sys; sys.path[:0] = {sys.path!r}; "
        "from digitlab.models.convnet import Shape, build_network; from digitlab.config.recipes import CNN_RECIPES; "
        "build_network(CNN_RECIPES['worn'], Shape(1, 28, 28), 10); print('sympy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
