"""`disable_tf32` works with either of torch's TF32 APIs, and restores the user's settings."""

import subprocess
import sys

# The settings are global and cannot all be reset, so they are changed in a subprocess.
SCRIPT = """
import torch
from torch import backends
from digitlab.training.device import disable_tf32

SCOPES = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
device = "cuda" if torch.cuda.is_available() else "cpu"
images, filters = torch.randn(8, 64, 16, 16, device=device), torch.randn(64, 64, 3, 3, device=device)


def get_settings():
    return [scope.fp32_precision for scope in (backends, backends.cudnn, *SCOPES)]


def compute_output(images, filters):
    features = torch.conv2d(images, filters).flatten(1)
    return features[:, :512].T @ features[:, 512:1024]


def check_tf32_is_disabled():
    expected_settings = get_settings()
    with disable_tf32():
        assert {scope.fp32_precision for scope in SCOPES} == {"ieee"}
        output = compute_output(images, filters)
    expected = compute_output(images.double(), filters.double())
    assert (output - expected).norm() < 2e-5 * expected.norm()
    assert get_settings() == expected_settings


default_settings = get_settings()
check_tf32_is_disabled()

backends.fp32_precision = "tf32"
check_tf32_is_disabled()
backends.fp32_precision = "none"
assert get_settings() == default_settings

backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = True
check_tf32_is_disabled()
assert backends.cuda.matmul.allow_tf32 and backends.cudnn.allow_tf32

torch.set_float32_matmul_precision("medium")
check_tf32_is_disabled()
assert torch.get_float32_matmul_precision() == "medium"

backends.cudnn.conv.fp32_precision = "ieee"
backends.cudnn.fp32_precision = "tf32"
check_tf32_is_disabled()
"""


def test_disable_tf32_overrides_and_restores_every_tf32_setting():
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{SCRIPT}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
