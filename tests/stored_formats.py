"""Unpacks the stores that earlier releases wrote."""

import contextlib
import sqlite3
import zipfile
from pathlib import Path

from click.testing import CliRunner
from mlflow.db import upgrade
from sample_data import write_competition


def unpack_store(name, directory):
    with zipfile.ZipFile(Path(__file__).parent / "stored" / name) as archive:
        archive.extractall(directory)
    for dump_path in directory.rglob("*.db.sql"):
        with contextlib.closing(sqlite3.connect(dump_path.with_suffix(""))) as database:
            database.executescript(
                f"PRAGMA synchronous = OFF; {dump_path.read_text().replace('@HOME@', str(directory))}"
            )
    # `mlflow db upgrade`, which MLflow requires after every upgrade.
    result = CliRunner().invoke(upgrade, [f"sqlite:///{directory / 'mlflow.db'}"])
    assert result.exit_code == 0, result.output
    write_competition(directory / "data")
    return directory
