"""Shared fixtures. MLflow is imported lazily, so that tests/training runs where only torch is installed."""

import os

import pytest

for name in [name for name in os.environ if name.startswith(("MLFLOW_", "DIGITLAB_", "RAY_"))]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile digitlab again
os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OMP_NUM_THREADS": "1",
}


def pytest_configure(config):
    """Only `make test-pretrained` may download weights, or read those that were downloaded."""
    if config.option.markexpr != "pretrained":
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    os.environ["DIGITLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Creating a store takes seconds, so each test copies this one."""
    from mlflow import MlflowClient

    database = tmp_path_factory.mktemp("template") / "mlflow.db"
    MlflowClient(f"sqlite:///{database}").search_registered_models()
    return database


@pytest.fixture
def workspace(tmp_path, empty_store):
    """An empty working directory with a real store in it."""
    from harness import use_workspace

    with use_workspace(tmp_path, empty_store):
        yield tmp_path


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory, empty_store):
    from harness import use_workspace

    with use_workspace(directory := tmp_path_factory.mktemp("workspace"), empty_store):
        yield directory


@pytest.fixture
def undrawn(request, monkeypatch):
    """Skips the per-split figures and the rendering of all others, which take half of a small job's time.

    Has no effect on a test marked `draws`.
    """
    from digitlab.experiments import error_heat_maps
    from digitlab.reports import background, model, style

    def save_empty_file(figure, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(style, "save_figure", save_empty_file)
        monkeypatch.setattr(background, "MAX_WORKERS", 0)
        monkeypatch.setattr(error_heat_maps, "MAX_MAPS_PER_SPLIT", 0)
        for name in ("confusion_matrix", "class_scores", "calibration", "confused_pairs", "gallery"):
            monkeypatch.setattr(model, f"_draw_{name}", lambda *arguments: None)
