"""Runs the services of docker-compose.yml without containers: the same scripts, command and environment."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BIN, ROOT, find_free_port, kill_tree, wait_until

TOOLS_DIRECTORY = ROOT / ".tools" / "bin"
# PostgreSQL refuses to run as root.
UNPRIVILEGED_OPTIONS = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def run_compose(directory, *arguments, **environment):
    command = [
        TOOLS_DIRECTORY / "docker-compose",
        "--file",
        ROOT / "docker-compose.yml",
        "--project-directory",
        directory,
    ]
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env={"HOME": str(directory), **environment}
    )


def get_services(directory, **environment):
    result = run_compose(directory, "--profile", "*", "config", "--format", "json", **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def find_postgres_directory():
    """Prefers the system's binaries: under root the server runs as `nobody`, who may not read the checkout."""
    return max(Path("/usr/lib/postgresql").glob("1[5-9]/bin/initdb"), default=TOOLS_DIRECTORY / "initdb").parent


class TeamServer:
    def __init__(self, directory, **settings):
        self.directory, self.port, self.database_port = directory, find_free_port(), find_free_port()
        self.exports = subprocess.check_output(
            [sys.executable, ROOT / "deploy" / "make_env.py"], cwd=directory, text=True
        )
        self.secrets = dict(line.split("=") for line in (directory / ".env").read_text().splitlines())
        del self.secrets["DIGITLAB_USER"]  # only a uid and a gid
        self.services = get_services(directory, **settings)
        self.artifacts, self.log = directory / "artifacts", directory / "server.log"
        self.artifacts.mkdir()
        self.path = os.pathsep.join(map(str, (BIN, find_postgres_directory(), os.environ["PATH"])))
        self.superuser_environment = {"PATH": self.path, "PGHOST": "127.0.0.1", "PGPORT": str(self.database_port)}
        self.superuser_environment["PGPASSWORD"] = self.secrets["POSTGRES_PASSWORD"]
        self.process = None

    def to_host_value(self, text):
        """Maps container addresses and paths in `text` to those of this host."""
        for container_value, host_value in {
            "postgres:5432": f"127.0.0.1:{self.database_port}",
            "://mlflow:5000": f"://127.0.0.1:{self.port}",
            "127.0.0.1:5000": f"127.0.0.1:{self.port}",
            "/deploy/": f"{ROOT}/deploy/",
            "0.0.0.0": "127.0.0.1",
        }.items():
            text = text.replace(container_value, host_value)
        return {"5000": str(self.port), "5432": str(self.database_port), "/artifacts": str(self.artifacts)}.get(
            text, text
        )

    def get_environment(self, service):
        return {
            name: self.to_host_value(value) for name, value in self.services[service]["environment"].items() if value
        }

    def is_healthy(self, service):
        command = map(self.to_host_value, self.services[service]["healthcheck"]["test"][1:])
        return subprocess.run(list(command), env={"PATH": self.path}, capture_output=True).returncode == 0

    @contextlib.contextmanager
    def run(self, start_mlflow=True):
        postgres_directory = Path(tempfile.mkdtemp())
        (postgres_directory / "password").write_text(self.secrets["POSTGRES_PASSWORD"])
        if UNPRIVILEGED_OPTIONS:
            shutil.chown(postgres_directory, "nobody")
        run_options = {"env": {"PATH": self.path}, "stdout": subprocess.DEVNULL, "check": True, **UNPRIVILEGED_OPTIONS}
        initdb = ["initdb", "-U", "postgres", "-E", "UTF8", "-A", "scram-sha-256"]
        subprocess.run([*initdb, "--pwfile", postgres_directory / "password", postgres_directory / "db"], **run_options)
        control = ["pg_ctl", "-D", postgres_directory / "db", "-l", postgres_directory / "log"]
        options = f"-h 127.0.0.1 -p {self.database_port} -k {postgres_directory}"
        self.data_directory = postgres_directory / "db"
        self.start_database = lambda: subprocess.run([*control, "-o", options, "start"], **run_options)
        self.stop_database = lambda: subprocess.run([*control, "-m", "immediate", "stop"], **run_options)
        self.start_database()
        try:
            assert self.is_healthy("postgres")
            script = ["psql", "-qU", "postgres", "-v", "ON_ERROR_STOP=1", "-f", ROOT / "deploy" / "databases.sql"]
            subprocess.run(script, env=self.get_environment("postgres") | self.superuser_environment, check=True)
            if start_mlflow:
                self.start()
            yield self
        finally:
            self.stop()
            self.stop_database()
            shutil.rmtree(postgres_directory)

    def start(self):
        command = list(map(self.to_host_value, self.services["mlflow"]["command"]))
        environment = self.get_environment("mlflow") | {
            "PATH": self.path,
            "HOME": str(self.directory),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=self.directory, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self.is_healthy("mlflow"))
        assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        if self.process:
            kill_tree(self.process)

    def run_backup(self, action, directory):
        host_variables = {"IN_POSTGRES": "", "IN_MLFLOW": "", "ARTIFACTS": str(self.artifacts)}
        subprocess.run(
            [ROOT / "deploy" / "backup.sh", action, directory],
            env=self.superuser_environment | host_variables,
            check=True,
        )
