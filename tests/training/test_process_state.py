"""Training restores the process-wide state that it changes."""

import contextlib
import ctypes
import platform
import subprocess
import sys
from unittest import mock

import pytest
import torch

from digitlab.config.hardware import Hardware
from digitlab.training.process_state import set_seed_and_threads

CPU = Hardware("cpu", "fp32", 1)
M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, M_MMAP_MAX = -3, -1, -4
needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def get_process_state():
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    return torch.get_num_threads(), [state.tolist() for state in (torch.get_rng_state(), *cuda_states)]


@pytest.mark.parametrize("device", DEVICES)
def test_random_draws_equal_those_after_torch_manual_seed(device):
    torch.manual_seed(7)
    expected = torch.rand(4).tolist(), torch.rand(4, device=device).tolist()
    with set_seed_and_threads(Hardware(device, "fp32", 1), 7):
        assert (torch.rand(4).tolist(), torch.rand(4, device=device).tolist()) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_the_thread_count_and_every_rng_state_are_restored_after_an_error(device):
    expected = get_process_state()
    with contextlib.suppress(ZeroDivisionError), set_seed_and_threads(Hardware(device, "fp32", expected[0] + 1), 11):
        torch.rand(4, device=device)
        raise ZeroDivisionError
    assert get_process_state() == expected


def test_training_on_the_cpu_does_not_reseed_a_gpu():
    with (
        mock.patch.object(torch.cuda, "manual_seed_all") as seed_cuda,
        mock.patch.object(torch.mps, "manual_seed") as seed_mps,
        set_seed_and_threads(CPU, 0),
    ):
        assert (seed_cuda.call_count, seed_mps.call_count) == (0, 0)


@needs_glibc
@pytest.mark.parametrize(
    ("environment", "mmap_threshold", "trim_threshold"),
    [
        ({}, 32 << 20, 64 << 20),
        ({"MALLOC_TRIM_THRESHOLD_": "65536", "MALLOC_MMAP_THRESHOLD_": "invalid"}, 32 << 20, 65536),
        ({"MALLOC_MMAP_THRESHOLD_": "1", "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=0x20000"}, 0x20000, 64 << 20),
        ({"MALLOC_TRIM_THRESHOLD_": str(2**40)}, 32 << 20, 2**31 - 1),
    ],
    ids=["default", "variable", "tunable", "over the int range"],
)
def test_malloc_thresholds_are_reset_to_the_hosts_values(environment, mmap_threshold, trim_threshold):
    thresholds = {}
    libc = mock.Mock(mallopt=thresholds.__setitem__)
    with (
        mock.patch.dict("os.environ", environment, clear=True),
        mock.patch.object(ctypes, "CDLL", return_value=libc),
        set_seed_and_threads(CPU, 0),
    ):
        assert thresholds == {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}
    assert thresholds == {M_MMAP_THRESHOLD: mmap_threshold, M_TRIM_THRESHOLD: trim_threshold, M_MMAP_MAX: 65536}


# Runs in a subprocess, so that other tests do not affect the heap.
MEMORY_SCRIPT = """
import pathlib, re
from digitlab.config.hardware import Hardware
from digitlab.training.process_state import set_seed_and_threads


def read_resident_megabytes():
    return int(re.search(r"RssAnon:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1]) // 1024


def allocate_and_free():
    blocks = [b"1" * (megabytes << 20) for megabytes in (16, 16, 16, 16, 16, 80)]


initial = read_resident_megabytes()
with set_seed_and_threads(Hardware("cpu", "fp32", 1), 0):
    allocate_and_free()
    print(read_resident_megabytes() - initial)
print(read_resident_megabytes() - initial)
allocate_and_free()
print(read_resident_megabytes() - initial)
"""


@needs_glibc
def test_freed_memory_is_retained_only_during_training():
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{MEMORY_SCRIPT}"]
    during_training, after_training, after_reallocation = map(int, subprocess.check_output(command).split())
    assert during_training > 140
    assert after_training < 20
    assert after_reallocation < 70
