import os
import secrets
import time
from pathlib import Path

import pytest

from digitlab.execution.ray_executor import RayExecutor

pytestmark = pytest.mark.faults


@pytest.fixture
def cluster_address(tmp_path, monkeypatch):
    """The address of a local Ray node with two logical GPUs."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every Ray process on loopback
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # Without this file in $HOME, Ray queries cloud metadata services, even with usage statistics off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False, node_ip_address="127.0.0.1")
    yield cluster.address
    cluster.shutdown()


def test_each_gpu_task_gets_a_new_process_and_a_dedicated_gpu(cluster_address, tmp_path):
    def read_device(dataset, barrier_directory):
        """Returns once a second task runs at the same time."""
        Path(barrier_directory, str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(list(barrier_directory.iterdir())) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    executor = RayExecutor(cluster_address, None, use_gpu=True, threads=1)
    process_ids = set()
    try:
        for index in range(2):
            (barrier_directory := tmp_path / str(index)).mkdir()
            futures = [executor.submit(read_device, barrier_directory) for _ in range(2)]
            devices = dict(future.result(180) for future in futures)
            assert sorted(devices.values()) == ["0", "1"]
            process_ids.update(devices)
    finally:
        executor.stop()
    # CUDA reads the variable only once, so a reused process would stay on its first GPU.
    assert (executor.capacity, len(process_ids)) == (2, 4)
