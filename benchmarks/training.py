"""Training speed against the reference implementations. Needs only torch, NumPy, scikit-learn and click."""

import importlib.util
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import reference_implementations as reference
from benchmarks import steps
from digitlab.config.recipes import CNN_RECIPES, NETWORK_RECIPES, apply_overrides
from digitlab.data.hashing import hash_images
from digitlab.data.holdout import choose_holdout
from digitlab.data.readers.arrays import read_idx
from digitlab.errors import TrainingError
from digitlab.models.network_fitting import fit_network
from digitlab.training.device import get_device_name, resolve_hardware

SEEDS = {"sprint": range(5), "default": range(3)}
PRECISIONS = "fp32", "bf16", "fp16"
PRECISION_SEEDS = range(3)
MAX_FP16_ACCURACY_DROP = 0.005  # several times the spread between seeds
data_option = click.option(
    "--data", required=True, type=click.Path(True, path_type=Path), help="Directory of MNIST's IDX files."
)
device_option = click.option("--device", default="auto")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def read_mnist(directory):
    return [
        tuple(read_idx(next(directory.rglob(f"{split}-{kind}*ubyte*"))) for kind in ("images", "labels"))
        for split in ("train", "t10k")
    ]


def describe_machine(hardware):
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in cpu.get("flags", "").split()]
    name = f"{cpu['model name']} (family {cpu['cpu family']})" if "model name" in cpu else platform.processor()
    setup = f"{get_device_name(hardware)}, {hardware.threads} threads, {hardware.precision}"
    return f"{name}, {', '.join(flags)}; {setup}; torch {torch.__version__}"


def measure_notebook_seconds(train, device):
    """T: the time of the notebooks' best network for its ten epochs. None without torchvision."""
    return (
        reference.NOTEBOOK_IMAGE_COUNT / reference.measure_deep_throughput(train, device)
        if importlib.util.find_spec("torchvision")
        else None
    )


def split_train_val(train):
    hashes = hash_images(train[0])
    order = np.lexsort((train[1], hashes))
    images, labels = train[0][order], train[1][order]
    is_val = choose_holdout(hashes[order], labels, None, None)
    return (images[~is_val], labels[~is_val]), (images[is_val], labels[is_val])


def run_in_new_process(function, *arguments):
    """A cold start: no compiled kernels and no memory pages from an earlier fit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def fit_and_test(data, recipe, hardware, seed, is_warm):
    train, test = read_mnist(data)
    splits = split_train_val(train)
    for _ in range(1 + is_warm):
        result = fit_network(CNN_RECIPES[recipe], *splits, 10, hardware, seed)
    with torch.no_grad():
        logits = torch.cat([*map(result.network, (torch.from_numpy(test[0])[:, None] / 255).split(500))])
    return result.seconds, np.mean(logits.argmax(1).numpy() == test[1])


def run_speed_record(data, device):
    return reference.measure_speed_record(*read_mnist(data), torch.device(device))


def measure_test_accuracies(data, recipe, class_count, hardware):
    """The mean over seeds for each precision, on the digits below `class_count`. NaN if a run diverged."""
    train, test = ((images[labels < class_count], labels[labels < class_count]) for images, labels in read_mnist(data))
    splits = split_train_val(train)
    test_batches = (torch.from_numpy(test[0]).to(hardware.device)[:, None] / 255).split(500)

    def measure_accuracy(precision, seed):
        try:
            network = fit_network(recipe, *splits, class_count, replace(hardware, precision=precision), seed).network
        except TrainingError:
            return np.nan
        with torch.no_grad():
            logits = torch.cat([*map(network.to(hardware.device), test_batches)])
        return np.mean(logits.argmax(1).cpu().numpy() == test[1])

    return {
        precision: np.mean([measure_accuracy(precision, seed) for seed in PRECISION_SEEDS]) for precision in PRECISIONS
    }


def compare_precisions(data, hardware):
    """Fails if fp16 is less accurate than fp32 for a named recipe, on ten classes or on two."""
    cases = {}
    for name, recipe in NETWORK_RECIPES.items():
        if not recipe.min_steps:  # the notebooks' recipes, of 10 to 50 epochs
            recipe = replace(recipe, epochs=2)
        cases[f"`{name}`", 10] = cases[f"`{name}`", 2] = recipe
    for name in ("default", "sprint", "mlp"):
        unsmoothed = replace(NETWORK_RECIPES[name], label_smoothing=0)
        cases |= {(f"`{name}`, `label_smoothing=0`", class_count): unsmoothed for class_count in (10, 2)}
    print_heading("Recipe", "Classes", *PRECISIONS)
    failures = []
    with ProcessPoolExecutor(min(4, hardware.threads), get_context("spawn")) as processes:
        futures = {
            (name, class_count): processes.submit(
                measure_test_accuracies, data, recipe, class_count, replace(hardware, threads=1)
            )
            for (name, class_count), recipe in cases.items()
        }
        for (name, class_count), future in futures.items():
            accuracies = future.result()
            print_row(name, class_count, *(f"{accuracy:.2%}" for accuracy in accuracies.values()))
            if not accuracies["fp16"] >= accuracies["fp32"] - MAX_FP16_ACCURACY_DROP:
                failures.append(f"{name} on {class_count} classes")
    if failures:
        raise click.ClickException(f"fp16 is over {MAX_FP16_ACCURACY_DROP:.1%} below fp32 for {'; '.join(failures)}")


def measure_engine(data, device):
    hardware = resolve_hardware(device, "auto", min(torch.get_num_threads(), 8), cuda_graph=True)
    device = torch.device(hardware.device)
    train, _ = read_mnist(data)
    splits = split_train_val(train)

    def measure_recipe(name, hardware=hardware, is_warm=False):
        runs = [run_in_new_process(fit_and_test, data, name, hardware, seed, is_warm) for seed in SEEDS[name]]
        seconds, scores = np.transpose(runs)
        return seconds.mean(), f"{scores.mean():.2%} ({min(scores):.2%} to {max(scores):.2%}) in {seconds.mean():.2f} s"

    print(describe_machine(hardware))
    print_heading("Row", "digitlab", "Reference", "Ratio")
    record_seconds, accuracy = np.mean(
        [run_in_new_process(run_speed_record, data, hardware.device) for _ in range(3)], 0
    )
    seconds, summary = measure_recipe("sprint")
    print_row(
        "`sprint`",
        summary,
        f"`speed_record`: {accuracy:.2%} in {record_seconds:.2f} s",
        f"{record_seconds / seconds:.1f}x",
    )
    reference_seconds = measure_notebook_seconds(train, device)
    seconds, summary = measure_recipe("default")
    print_row(
        "`default`",
        summary,
        *(
            (f"T = {reference_seconds:.0f} s", f"T/{reference_seconds / seconds:.0f}")
            if reference_seconds
            else ("needs torchvision", "")
        ),
    )
    if reference_seconds:
        throughputs = {
            "three-block": reference.measure_three_block_throughput(train, device),
            "deep-5x5": reference.NOTEBOOK_IMAGE_COUNT / reference_seconds,
        }
        for name, reference_throughput in throughputs.items():
            # The first pass only warms the kernels up, as in the reference. Validation is cut in proportion.
            for fraction in (0.005, 0.2):
                validation = [array[: int(fraction * len(array))] for array in splits[1]]
                run = fit_network(
                    apply_overrides(CNN_RECIPES[name], {"epochs": fraction}), splits[0], validation, 10, hardware, 0
                )
            throughput = run.images_seen / run.seconds
            print_row(
                f"`{name}`",
                f"{throughput:,.0f} images/s",
                f"{reference_throughput:,.0f} images/s",
                f"{throughput / reference_throughput:.1f}x",
            )
    if hardware.device == "cuda":
        seconds, summary = measure_recipe("sprint", is_warm=True)
        print_row("`sprint`, with warm kernels, as in the reference", summary, "", f"{record_seconds / seconds:.1f}x")
        for name, baseline_seconds in (("sprint", record_seconds), ("default", reference_seconds)):
            seconds, summary = measure_recipe(name, replace(hardware, cuda_graph=False))
            print_row(
                f"`{name}`, without CUDA graphs",
                summary,
                "",
                f"{baseline_seconds / seconds:.1f}x" if baseline_seconds else "",
            )
        measure_gpu(splits, hardware)
    print_heading("Recipe", "Operations in a step")
    for name in ("sprint", "default", "worn"):
        print_row(f"`{name}`", steps.count_step_operations(name, splits[0]))
    if hardware.device == "cuda":
        compare_precisions(data, hardware)
    return reference_seconds


def measure_gpu(splits, hardware):
    print_heading("Members on the GPU", "Seconds per member", "With CUDA graphs")
    for count in (1, 2, 4):
        timings = (
            steps.measure_concurrent_seconds(count, splits, replace(hardware, cuda_graph=enabled))
            for enabled in (False, True)
        )
        print_row(count, *(f"{seconds:.1f}" for seconds in timings))
    if seconds := steps.measure_scoring_seconds(splits[1][0][:2000], hardware):
        print(f"\nScoring 2,000 images with `double-conv`: {seconds[0]:.1f} s on the GPU, {seconds[1]:.1f} s with ONNX")


if __name__ == "__main__":
    click.command(help=__doc__)(data_option(device_option(measure_engine)))()
