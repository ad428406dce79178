"""Writes format-N.zip, a small store in the current format. Run it once for each new format, and keep the old files.

usage: PYTHONPATH=tests python tests/stored/write_store.py [resized]

With `resized`, the models are trained at another size, on data that includes a validation split.
"""

import contextlib
import os
import socket
import sqlite3
import sys
import tempfile
import zipfile
from pathlib import Path

from harness import ROOT, TINY_NETWORK
from sample_data import load_small_digits, write_competition, write_validation_split

import digitlab
from digitlab.tracking.formats import FORMAT_VERSION

is_resized = sys.argv[1:] == ["resized"]
archive_path = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}{'-resized' * is_resized}.zip")
size = 6 if is_resized else None
os.environ["LOGNAME"] = "digitlab"
with (
    tempfile.TemporaryDirectory() as store_directory,
    contextlib.chdir(store_directory),
    zipfile.ZipFile(archive_path, "x", zipfile.ZIP_LZMA) as archive,
):
    write_competition(Path("data"))
    if is_resized:
        write_validation_split(Path("data"))
    network_options = TINY_NETWORK | {"layers": "c4 bn relu pool d16 bn relu", "epochs": 6, "workers": 1, "size": size}
    digitlab.promote(model=digitlab.cnn(**network_options).run_id)
    digitlab.search(study="kept", trials=1, **network_options)
    ensemble = digitlab.ensemble(study="kept", members=2, workers=1, size=size)
    digitlab.promote(model=ensemble.run_id, force=True)
    archive.writestr("answers.csv", ensemble.model.predict(load_small_digits()[0][1500:1520]).to_csv(index=False))

    def replace_machine_details(text):
        text = (
            text.replace(store_directory, "@HOME@")
            .replace(str(ROOT), "checkout")
            .replace(tempfile.gettempdir(), "scratch")
        )
        return text.replace(f'"host": "{socket.gethostname()}"', '"host": "host"')

    for name in ("mlflow.db", "studies/optuna.db"):
        with contextlib.closing(sqlite3.connect(name)) as database:
            archive.writestr(f"{name}.sql", replace_machine_details("\n".join(database.iterdump())))
    for path in Path("mlruns").rglob("*"):
        if path.name == "MLmodel":
            archive.writestr(str(path), replace_machine_details(path.read_text()))
        elif path.is_file() and not {"reports", "__pycache__"} & set(path.parts):
            archive.write(path)
