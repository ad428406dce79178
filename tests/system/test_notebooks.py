"""digitlab in a Kaggle notebook, whose libraries are old, and are loaded before the first cell."""

import json
import re
import subprocess
import sys

import mlflow
import pandas as pd
import pytest
from harness import ROOT, TINY_NETWORK, list_runs
from sample_data import write_competition

import digitlab

pytestmark = pytest.mark.install

KAGGLE_PYTHON = ROOT / ".tools" / "bin" / "python3.13"
# From pip-freeze.txt in googlecolab/backend-info; Kaggle's image is built on Colab's.
KAGGLE_VERSIONS = {
    "matplotlib": "3.10.0",
    "numpy": "2.1.3",
    "pandas": "2.2.3",
    "psutil": "5.9.5",
    "pyarrow": "23.0.1",
    "rich": "13.9.4",
    "scikit-learn": "1.6.1",
    "torch": "2.11.0",
    "torchvision": "0.26.0",
}
FIRST_CELL = "import numpy, pandas"
RUNNER = (
    "import json, sys, nbclient; from nbformat.v4 import new_code_cell, new_notebook; "
    "nbclient.execute(new_notebook(cells=[*map(new_code_cell, json.load(sys.stdin))]), timeout=900)"
)


def run_pip(python, *arguments):
    return subprocess.check_output([sys.executable, "-m", "pip", "--python", python, *arguments], text=True)


def get_installed_versions(python):
    return {package["name"]: package["version"] for package in json.loads(run_pip(python, "list", "--format", "json"))}


@pytest.fixture(scope="module")
def kaggle_python(tmp_path_factory):
    """A virtual environment with Kaggle's versions. The tests install into it, so their order matters."""
    directory = tmp_path_factory.mktemp("kaggle")
    subprocess.run([KAGGLE_PYTHON, "-m", "venv", directory], check=True)
    python = directory / "bin" / "python"
    pins = [f"{name}=={version}" for name, version in KAGGLE_VERSIONS.items()]
    run_pip(python, "install", "--no-compile", "ipykernel", "nbclient", *pins)
    return python


def run_notebook(python, *cells):
    before = get_installed_versions(python)
    subprocess.run([python, "-c", RUNNER], input=json.dumps([FIRST_CELL, *cells]), text=True, check=True)
    after = get_installed_versions(python)
    assert {name: after[name] for name in KAGGLE_VERSIONS} == {name: before[name] for name in KAGGLE_VERSIONS}


def read_documented_cells(workspace):
    page = (ROOT / "docs" / "kaggle.md").read_text().replace("/kaggle/input", str(workspace))
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def train_and_download_model(workspace):
    data = write_competition(workspace / "Kannada-MNIST")
    mlflow.artifacts.download_artifacts(digitlab.cnn(data, **TINY_NETWORK).model_uri, dst_path="entry/model")


def test_offline_inference_needs_no_digitlab_and_replaces_no_package(kaggle_python, workspace):
    train_and_download_model(workspace)
    run_pip(kaggle_python, "download", "--requirement", "entry/model/requirements.txt", "--dest", "entry/wheels")
    run_notebook(kaggle_python, read_documented_cells(workspace)[0])
    assert pd.read_csv("submission.csv")["label"].nunique() == 10
    assert "digitlab" not in get_installed_versions(kaggle_python)


def test_installing_replaces_no_package_and_the_example_notebook_runs(kaggle_python, repository, workspace):
    example = json.loads((ROOT / "examples" / "kaggle.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in example["cells"] if cell["cell_type"] == "code"]
    run_notebook(kaggle_python, f"%pip install --quiet {repository}", *cells)
    assert (workspace / "submission.csv").read_text().startswith("ImageId,Label\n1,")
    assert len({run.data.tags["digitlab.owner"] for run in list_runs("member")}) == 2
    assert {run.data.tags["version.numpy"] for run in list_runs("member")} == {KAGGLE_VERSIONS["numpy"]}


def test_an_uploaded_model_is_adapted_in_the_scoring_rerun(kaggle_python, repository, workspace):
    train_and_download_model(workspace)
    run_pip(kaggle_python, "install", repository)
    run_notebook(kaggle_python, read_documented_cells(workspace)[1])
    assert len(pd.read_csv("submission.csv")) == 200
    assert len(list_runs("adapt", "FINISHED")) == 1
