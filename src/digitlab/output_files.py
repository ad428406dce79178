"""Validation and atomic writing of a job's output files."""

import os
from collections.abc import Iterable
from pathlib import Path

from digitlab.data.raw_data import RawData
from digitlab.errors import DigitlabError


def resolve_output_path(output: str, inputs: Iterable[Path]) -> Path:
    path = Path(output).expanduser().resolve()
    if path.is_dir() or not next(parent for parent in path.parents if parent.exists()).is_dir():
        raise DigitlabError(f"{output}: is a directory, or has a file as a parent; expected an output file path")
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
        raise DigitlabError(
            f"{output}: is one of the input files, and would be overwritten; choose another output path"
        )
    return path


def list_data_files(data: RawData) -> list[Path]:
    return [Path(file) for file in (data.location, *data.files)]


def write_atomically(path: Path, content: str | bytes) -> None:
    """Leaves either the complete new file or the old one."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
