"""deploy/postgres.sh on two real PostgreSQL servers. The image's own entry point is not run."""

import os
import shutil
import subprocess

import optuna
import pytest
from harness import ROOT
from team_server import UNPRIVILEGED_OPTIONS, TeamServer

pytestmark = pytest.mark.server


@pytest.fixture
def servers(tmp_path):
    """The previous server and the new server, with the same secrets."""
    for name in ("previous", "new"):
        (tmp_path / name).mkdir()
    previous = TeamServer(tmp_path / "previous")
    shutil.copy(previous.directory / ".env", tmp_path / "new")
    with previous.run(start_mlflow=False), TeamServer(tmp_path / "new").run(start_mlflow=False) as new:
        yield previous, new


def get_study_url(server):
    return server.get_environment("trainer")["DIGITLAB_STUDY_STORAGE"]


def test_the_server_refuses_to_start_until_the_previous_databases_are_copied(servers):
    previous, new = servers
    optuna.create_study(study_name="kept", storage=get_study_url(previous))
    script = shutil.copy(ROOT / "deploy" / "postgres.sh", new.data_directory.parent)
    (socket_directory := new.data_directory.parent / "sockets").mkdir()
    os.chown(socket_directory, new.data_directory.stat().st_uid, -1)
    with (new.data_directory / "postgresql.conf").open("a") as file:
        file.write(f"listen_addresses = '127.0.0.1'\nunix_socket_directories = '{socket_directory}'\n")
    environment = new.get_environment("postgres") | {
        "PATH": new.path,
        "PGDATA": str(new.data_directory),
        "PGPORT": str(new.database_port),
        "PREVIOUS_DATA": str(previous.data_directory),
        "PREVIOUS_SERVER": f"127.0.0.1:{previous.database_port}",
        "IMAGE_ENTRYPOINT": "env",
    }

    def run_script(*arguments, **variables):
        command = ["sh", script, *arguments]
        return subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=120, **UNPRIVILEGED_OPTIONS
        )

    assert run_script("postgres", "--version", PREVIOUS_DATA=str(socket_directory)).returncode == 0
    new.stop_database()
    previous.stop_database()
    try:
        interrupted = run_script("upgrade")
        refused = run_script("postgres", "--version")
    finally:
        previous.start_database()
    upgraded = run_script("upgrade")
    new.start_database()
    assert interrupted.returncode != 0
    assert (refused.returncode, "run 'make upgrade-postgres'" in refused.stderr) == (1, True)
    assert upgraded.returncode == 0, upgraded.stderr
    assert optuna.get_all_study_names(get_study_url(new)) == ["kept"]
    assert run_script("postgres", "--version").returncode == 0
    assert "nothing to upgrade" in run_script("upgrade").stderr


def test_compose_mounts_the_previous_volume_where_the_script_checks_it(tmp_path):
    services = TeamServer(tmp_path).services
    mounts = {
        name: {volume["target"]: volume["source"] for volume in services[name]["volumes"]}
        for name in ("postgres", "postgres-previous")
    }
    assert mounts["postgres"]["/previous"] == mounts["postgres-previous"]["/var/lib/postgresql/data"] == "databases"
    assert services["postgres"]["entrypoint"][-1] in mounts["postgres"]
    major_version = services["postgres"]["image"].removeprefix("postgres:").partition(".")[0]
    assert mounts["postgres"]["/var/lib/postgresql"] == f"databases-{major_version}"
