"""Structural rules that the import-linter contract cannot express."""

import ast
import pkgutil
import re
import runpy
import subprocess
import sys

import pytest
from harness import ROOT

import digitlab
from digitlab.config.options import JOBS
from digitlab.inference.bundle import bundle_model_code

PACKAGE_DIRECTORY = ROOT / "src" / "digitlab"


def test_jobs_package_has_exactly_one_module_per_job():
    assert {module.name for module in pkgutil.iter_modules([PACKAGE_DIRECTORY / "jobs"])} == set(JOBS)


def test_no_submodule_shadows_a_public_function():
    assert not {module.name for module in pkgutil.iter_modules([PACKAGE_DIRECTORY])} & set(digitlab.__all__)


def test_only_the_tracking_package_reads_mlflow_entity_attributes():
    mlflow_attribute_pattern = re.compile(r"\.data\.(tags|metrics|params)|\.info\.|mlflow_run\.")
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if path.parent.name != "tracking"]
    assert [path.name for path in paths if mlflow_attribute_pattern.search(path.read_text())] == []


def test_the_stub_matches_the_declared_settings():
    generate_stub = runpy.run_path(ROOT / "scripts" / "write_stub.py")["generate_stub"]
    assert (PACKAGE_DIRECTORY / "__init__.pyi").read_text() == generate_stub(), "run make stub"


@pytest.mark.slow
def test_mypy_checks_job_keywords_and_result_attributes(tmp_path):
    lines = [
        "import digitlab, pathlib",
        "digitlab.cnn(pathlib.Path('data'), augment=True, epochs=2, device='cpu').metrics['val_accuracy'] + 1",
        "digitlab.ensemble(runs=['a', 'b'])",
        "digitlab.cnn(epoch=2)",
        "digitlab.baseline(model='tree')",
        "digitlab.submit().score",
    ]
    (script := tmp_path / "script.py").write_text("\n".join(lines))
    mypy_process = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r":(\d+): error", mypy_process.stdout) == ["4", "5", "6"], mypy_process.stdout


def test_bundled_model_modules_have_no_name_collisions():
    statements = ast.parse(bundle_model_code()).body
    names = [statement.name for statement in statements if isinstance(statement, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(statement.targets[0]) for statement in statements if isinstance(statement, ast.Assign)]
    assert len(set(names)) == len(names) > 40
