import shutil
import subprocess

import pytest
from harness import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree copied into a new git repository, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", "MLproject", "conda.yaml"):
        shutil.copy(ROOT / name, directory)
    shutil.copytree(ROOT / "src", directory / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "test"],
    ):
        subprocess.run(["git", *command], cwd=directory, check=True)
    return directory
