"""digitlab outside its checkout: from a wheel and from a git URL."""

import subprocess
import sys
import sysconfig
import venv

import pytest
from harness import BIN, TINY_NETWORK, list_runs
from sample_data import write_competition

pytestmark = pytest.mark.install


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_pipeline_to_a_submission(origin, repository, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository], check=True)
    python = tmp_path / "env" / "bin" / "python"
    venv.create(tmp_path / "env")
    # Reuses the installed dependencies, which take gigabytes. A .pth entry does not activate editable installs.
    (packages,) = (tmp_path / "env" / "lib").glob("*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    package = next(tmp_path.glob("*.whl"), f"git+{repository.as_uri()}")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--ignore-installed", package], check=True)
    assert str(packages) in subprocess.check_output(
        [python, "-c", "import digitlab; print(digitlab.__file__)"], text=True
    )

    assert {"py.typed", "__init__.pyi"} <= {path.name for path in (packages / "digitlab").iterdir()}

    write_competition(tmp_path / "data")
    subprocess.run(
        [python.with_name("digitlab"), "pipeline", "--effort", "quick"], cwd=tmp_path, check=True, timeout=600
    )
    assert len((tmp_path / "submission.csv").read_text().splitlines()) == 201


def test_mlflow_run_from_a_git_url_reads_and_writes_in_the_working_directory(repository, workspace):
    write_competition(workspace / "digits")

    def run_entry_point(entry_point, **values):
        parameters = [f"-P{name}={value}" for name, value in {"data": "digits", **values}.items()]
        command = [BIN / "mlflow", "run", repository.as_uri(), "-e", entry_point, "--env-manager", "local", *parameters]
        subprocess.run(command, check=True, timeout=300)

    run_entry_point("cnn", **TINY_NETWORK)
    run_entry_point("search", trials=1, study="kept", **TINY_NETWORK)
    run_entry_point("submit", model=list_runs("cnn")[0].info.run_id)
    assert all((workspace / name).exists() for name in ("submission.csv", "studies/optuna.db", "studies/kept.yaml"))
    assert list_runs("cnn")[0].data.tags["mlflow.source.git.commit"]
