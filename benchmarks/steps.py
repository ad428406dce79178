"""Operations per training step, and GPU timings with CUDA graphs and with concurrent workers."""

import importlib.util
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from digitlab.config.hardware import Hardware
from digitlab.config.recipes import CNN_RECIPES
from digitlab.data.shape import Shape
from digitlab.models.convnet import build_network
from digitlab.models.network_fitting import fit_network
from digitlab.training import muon
from digitlab.training.cuda_graph import StepSchedule
from digitlab.training.train_step import TrainStep

SHAPE = Shape(1, 28, 28)


class OperationCounter(TorchDispatchMode):
    """Counts the operations that launch a kernel, which excludes views and allocations."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.__name__
        self.count += operation.namespace == "aten" and not (operation.is_view or "empty" in name or "view" in name)
        return operation(*arguments, **options or {})


def count_step_operations(name, train):
    """Runs on the CPU, with Muon's layers batched as on a GPU."""
    recipe = CNN_RECIPES[name]
    with mock.patch.dict(muon.MAX_PADDING_FLOPS, cpu=muon.MAX_PADDING_FLOPS["cuda"]):
        train_step = TrainStep(build_network(recipe, SHAPE, 10), recipe, *train, Hardware("cpu", "fp32", 1))
    schedule = StepSchedule(1, train_step.batch_size, "cpu")
    schedule.start_epoch(train_step.sample_batches(1, 1), [1.0], [1.0])
    with OperationCounter() as counter:
        train_step.step(*schedule.get_next_step())
    return counter.count


def measure_concurrent_seconds(count, splits, hardware):
    """Seconds per member when `count` members train concurrently on one GPU."""
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as processes:
        barrier = manager.Barrier(count)
        runs = [processes.submit(_fit_after_barrier, barrier, splits, hardware) for _ in range(count)]
        return max(run.result() for run in runs) / count


def _fit_after_barrier(barrier, splits, hardware):
    hardware = replace(hardware, threads=1)
    fit_network(replace(CNN_RECIPES["worn"], epochs=0.1, min_steps=0), *splits, 10, hardware, 0)
    barrier.wait(120)
    return fit_network(CNN_RECIPES["worn"], *splits, 10, hardware, 0).seconds


def measure_scoring_seconds(images, hardware):
    """Inference seconds of `double-conv` with PyTorch on the device and with ONNX Runtime. None without ONNX."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return None
    from digitlab.models.exported_network import ExportedNetwork

    recipe = CNN_RECIPES["double-conv"]
    network = build_network(recipe, SHAPE, 10).eval()
    torch.nn.init.normal_(network[-1].bias)  # otherwise every prediction of the untrained network is a near tie
    model = ExportedNetwork(network, recipe, SHAPE, "dark", 0)
    seconds = []
    for device in (hardware.device, "cpu"):
        start = time.perf_counter()
        model.score(images, replace(hardware, device=device))
        seconds.append(time.perf_counter() - start)
    return seconds
