import os
import subprocess
import sys

import pytest

EXCESSIVE_TIMEOUT = "1500000000"


def run_python(code, **variables):
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)


@pytest.mark.parametrize("modules", ["digitlab, huggingface_hub.constants", "huggingface_hub.constants, digitlab"])
def test_only_an_excessive_hub_timeout_is_clamped_in_either_import_order(modules):
    code = f"import {modules}; c = huggingface_hub.constants; print(c.HF_HUB_ETAG_TIMEOUT, c.HF_HUB_DOWNLOAD_TIMEOUT)"
    assert run_python(code, HF_HUB_ETAG_TIMEOUT=EXCESSIVE_TIMEOUT, HF_HUB_DOWNLOAD_TIMEOUT="300") == "86400 300\n"


@pytest.mark.pretrained
def test_download_succeeds_with_excessive_hub_timeouts(tmp_path):
    code = (
        "from huggingface_hub import hf_hub_download; import digitlab; "
        f"print(open(hf_hub_download('timm/resnet18.a1_in1k', 'config.json', cache_dir={str(tmp_path)!r})).read())"
    )
    assert "resnet18" in run_python(
        code, HF_HUB_ETAG_TIMEOUT=EXCESSIVE_TIMEOUT, HF_HUB_DOWNLOAD_TIMEOUT=EXCESSIVE_TIMEOUT
    )
