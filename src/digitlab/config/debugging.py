"""The DIGITLAB_DEBUG flag, which shows a full traceback instead of a one-line error."""

import os


def is_debugging() -> bool:
    return os.environ.get("DIGITLAB_DEBUG", "").lower() not in ("", "0", "false")
