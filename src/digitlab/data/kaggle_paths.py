"""Resolves paths under /kaggle/input, where Kaggle mounts notebook inputs in one of two layouts."""

import glob
from pathlib import Path

KAGGLE_INPUT = Path("/kaggle/input")


def resolve_kaggle_path(path: Path) -> Path:
    """Returns `path`, or its equivalent in the other layout if `path` is missing and exactly one matches."""
    if path.exists() or not path.is_relative_to(KAGGLE_INPUT):
        return path
    parts = path.relative_to(KAGGLE_INPUT).parts
    pattern = glob.escape("/".join(parts[{"competitions": 1, "datasets": 2}.get("".join(parts[:1]), 0) :]))
    matches = [
        match
        for prefix in ("", "competitions/", "datasets/*/")
        if pattern
        for match in KAGGLE_INPUT.glob(prefix + pattern)
    ]
    return matches[0] if len(matches) == 1 else path
