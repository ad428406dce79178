"""Process-wide state for training (threads, RNG seeds, glibc's malloc thresholds), which is restored afterward."""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Iterator

import torch

from digitlab.config.hardware import Hardware

_MAX_C_INT = 2**31 - 1
_MALLOPT_PARAMETERS = {"mmap_threshold": -3, "trim_threshold": -1, "mmap_max": -4}  # the M_ constants of malloc.h
# A large network's activations exceed the maximum `mmap_threshold`, so only `mmap_max` keeps them on the heap.
_TRAINING_SETTINGS = {"mmap_threshold": 32 << 20, "trim_threshold": _MAX_C_INT, "mmap_max": 0}
# By default, glibc raises the thresholds as large blocks are freed, up to these values.
_DEFAULT_SETTINGS = {"mmap_threshold": 32 << 20, "trim_threshold": 64 << 20, "mmap_max": 65536}


@contextlib.contextmanager
def set_seed_and_threads(hardware: Hardware, seed: int) -> Iterator[None]:
    """Sets torch's thread count and seeds the CPU and the training device. Restores the caller's state on exit."""
    with contextlib.ExitStack() as stack:
        if platform.libc_ver()[0] == "glibc":
            stack.enter_context(_retain_freed_memory())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(hardware.threads)
        # `torch.manual_seed` would also reseed the GPUs that training does not use.
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(int(seed))
        if hardware.device != "cpu":
            backend = torch.get_device_module(hardware.device)
            stack.callback(backend.set_rng_state, backend.get_rng_state())
            backend.manual_seed(seed)
        yield


@contextlib.contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Stops glibc from returning freed activations to the kernel, whose page faults cost about 20% of a step.

    On exit, the retained memory is released. glibc cannot report its thresholds or re-enable their dynamic adjustment,
    so they are reset to the environment's values or, without those, to the limits of that adjustment.
    """
    libc = ctypes.CDLL(None)
    try:
        for name, parameter in _MALLOPT_PARAMETERS.items():
            libc.mallopt(parameter, _TRAINING_SETTINGS[name])
        yield
    finally:
        for name, parameter in _MALLOPT_PARAMETERS.items():
            libc.mallopt(parameter, _get_host_setting(name))
        libc.malloc_trim(ctypes.c_size_t(0))


def _get_host_setting(name: str) -> int:
    """`GLIBC_TUNABLES` takes precedence over variables such as `MALLOC_TRIM_THRESHOLD_`."""
    tunables = re.findall(rf"glibc\.malloc\.{name}=(\w+)", os.environ.get("GLIBC_TUNABLES", ""))
    try:
        value = int(tunables[-1] if tunables else os.environ[f"MALLOC_{name.upper()}_"], 0)
    except (KeyError, ValueError):
        return _DEFAULT_SETTINGS[name]
    return min(value, _MAX_C_INT)
