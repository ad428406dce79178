import os
from pathlib import Path

import pytest
from harness import get_model_directory
from sample_data import write_competition

import digitlab


@pytest.mark.usefixtures("undrawn")
def test_no_file_of_a_uv_project_is_copied_into_a_model(workspace, monkeypatch):
    for name in ("pyproject.toml", "uv.lock", ".python-version"):
        Path(name).write_text("# index-password")
    environment_variables = {"MLFLOW_UV_AUTO_DETECT": "true", "MLFLOW_LOG_UV_FILES": "true"}
    for name, value in environment_variables.items():
        monkeypatch.setenv(name, value)
    result = digitlab.baseline(write_competition(workspace / "data", slice(0, 300)), model="knn")
    assert (get_model_directory(result.model_uri) / "MLmodel").exists()
    stored_files = [path for path in Path("mlruns").rglob("*") if path.is_file()]
    assert [path for path in stored_files if b"index-password" in path.read_bytes()] == []
    assert {name: os.environ[name] for name in environment_variables} == environment_variables
