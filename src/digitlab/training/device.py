"""Device and precision selection, autocast, TF32 control and GPU diagnostics."""

import contextlib
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from digitlab.config.hardware import Hardware
from digitlab.errors import DigitlabError
from digitlab.training.winograd import WinogradMode

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_hardware(device: str, precision: str, threads: int, cuda_graph: bool = False) -> Hardware:
    availability = {"cuda": _can_use_cuda(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name, is_available in availability.items() if is_available)
    if not availability[device]:
        advice = f": {diagnosis}" if device == "cuda" and (diagnosis := diagnose_gpu()) else ""
        raise DigitlabError(f"device {device} is not available to torch {torch.__version__} on this machine{advice}")
    if precision == "auto":
        precision = _choose_fastest_precision(device)
    return Hardware(device, precision, threads, cuda_graph and device == "cuda")


def get_device_name(hardware: Hardware) -> str:
    return torch.cuda.get_device_name() if hardware.device == "cuda" else hardware.device


def get_gpu_memory_sizes() -> list[int]:
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def use_fast_kernels(hardware: Hardware) -> contextlib.AbstractContextManager[Any]:
    """For a forward pass in training, which tolerates rounding: autocast or, on a CPU in fp32, Winograd convolution."""
    if hardware.precision == "fp32":
        return WinogradMode() if hardware.device == "cpu" else contextlib.nullcontext()
    # The weight cache is incompatible with CUDA graph capture.
    return torch.autocast(hardware.device, DTYPES[hardware.precision], cache_enabled=False)


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Disables TF32, which cuDNN uses by default, and restores the caller's settings on exit.

    The `allow_tf32` flags raise once `fp32_precision` has been set, whereas `fp32_precision` reflects both APIs.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with contextlib.ExitStack() as stack:
        # Parents come first: a scope that inherits its value is then never written, and still inherits afterwards.
        for scope in (
            backends,
            cudnn,
            cudnn.conv,
            cudnn.rnn,
            backends.cuda.matmul,
            mkldnn.conv,
            mkldnn.rnn,
            mkldnn.matmul,
        ):
            if scope.fp32_precision != "ieee":
                stack.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = "ieee"
        yield


def diagnose_gpu() -> str | None:
    """Returns what to install if there is an NVIDIA GPU that this torch build cannot use."""
    if _can_use_cuda():
        return None
    if torch.cuda.is_available():
        gpu_name = torch.cuda.get_device_name()
        return f"this torch has no kernels for the {gpu_name}; a GPU older than the T4 needs torch 2.14 for CUDA 12.6"
    if not shutil.which("nvidia-smi"):
        return None
    output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    gpu_name = output.split(" (UUID")[0].strip()
    advice = f"this torch cannot use the NVIDIA GPU ({gpu_name}); install a CUDA build of torch that matches its driver"
    return advice if output.startswith("GPU") else None


def _can_use_cuda() -> bool:
    """A GPU runs `sm_` binaries of its own major version, and `compute_` PTX of any version, up to its capability."""
    if not torch.cuda.is_available():
        return False
    with warnings.catch_warnings(action="ignore"):  # torch warns about the incompatibility that is checked here
        major, minor = torch.cuda.get_device_capability()
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not architectures or any(
        (int(build_major), int(build_minor)) <= (major, minor) and (code_type == "compute" or int(build_major) == major)
        for code_type, build_major, build_minor in architectures
    )


def _choose_fastest_precision(device: str) -> str:
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Emulated bf16 is slower than fp32. The oldest supported torch has no public API to detect native support.
    return "bf16" if device == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
