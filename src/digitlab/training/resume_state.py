"""Serializes all the state of an unfinished training, and restores it. The format is safetensors and JSON."""

import json
from dataclasses import dataclass
from typing import Protocol, Self

import safetensors.torch
import torch

from digitlab.training.loop_state import LoopState
from digitlab.training.step_metrics import StepSnapshot
from digitlab.training.train_step import TrainStep

type Tensors = dict[str, torch.Tensor]


class ResumeCheckpoint(Protocol):
    """The storage of one training's `ResumeState`. No method raises on an I/O error."""

    def is_due(self) -> bool: ...

    def save(self, content: bytes) -> None: ...

    def load(self) -> bytes | None: ...

    def report_resume(self, step: int, step_count: int) -> None: ...


@dataclass(frozen=True)
class ResumeState:
    loop: LoopState
    batch_indices: torch.Tensor  # of the current epoch
    best_weights: Tensors
    step_snapshots: list[StepSnapshot]
    tensors: Tensors  # from `get_state_tensors`

    def serialize(self) -> bytes:
        values = {
            "loop": vars(self.loop),
            "step_snapshots": [(point, step, totals.tolist()) for point, step, totals in self.step_snapshots],
        }
        tensors = {
            "values": torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8),
            "batch_indices": self.batch_indices,
            **_add_prefix("best/", self.best_weights),
            **_add_prefix("state/", self.tensors),
        }
        # safetensors rejects tensors that share memory, such as tied weights.
        return safetensors.torch.save(
            {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        )

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)
        values = json.loads(tensors["values"].numpy().tobytes())
        return cls(
            LoopState(**values["loop"]),
            tensors["batch_indices"],
            _select_prefix("best/", tensors),
            [(point, step, torch.tensor(totals)) for point, step, totals in values["step_snapshots"]],
            _select_prefix("state/", tensors),
        )


def get_state_tensors(train_step: TrainStep) -> Tensors:
    """The tensors that steps update, and copies of the RNG states."""
    network, device = train_step.network, train_step.hardware.device
    tensors = {
        **_add_prefix("parameter/", dict(network.named_parameters())),
        **{f"buffer/{name}": buffer for name, buffer in network.named_buffers() if buffer.layout == torch.strided},
        **{f"step/{index}": tensor for index, tensor in enumerate(train_step.get_state_tensors())},
        "rng/cpu": torch.get_rng_state(),
    }
    if device != "cpu":
        tensors["rng/device"] = torch.get_device_module(device).get_rng_state()
    return tensors


@torch.no_grad()
def restore_state_tensors(train_step: TrainStep, stored: Tensors) -> bool:
    """Copies in place, because optimizers and CUDA graphs hold views. On a mismatch, changes nothing: returns False."""
    device, current = train_step.hardware.device, get_state_tensors(train_step)
    layouts, stored_layouts = (
        {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()} for tensors in (current, stored)
    )
    mismatched_names = {name for name, _ in layouts.items() ^ stored_layouts.items()}
    if not all(name.startswith("buffer/") and name in stored for name in mismatched_names):
        return False
    for name, tensor in stored.items():
        if name in mismatched_names:  # a custom network may allocate a buffer in `forward`
            module_name, _, buffer_name = name.removeprefix("buffer/").rpartition(".")
            setattr(train_step.network.get_submodule(module_name), buffer_name, tensor.to(device))
        elif not torch.equal(current[name].cpu(), tensor):  # an expanded constant cannot be written to
            current[name].copy_(tensor)
    torch.set_rng_state(stored["rng/cpu"])
    if device != "cpu":
        torch.get_device_module(device).set_rng_state(stored["rng/device"])
    return True


def _add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
