"""`--json`, bare boolean flags and exit statuses."""

import dataclasses
import errno
import functools
import json
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from harness import (
    BIN,
    COMMAND,
    ROOT,
    TINY_NETWORK,
    find_free_port,
    format_flags,
    list_runs,
    run_command,
    start_process,
)
from mlflow import MlflowClient
from PIL import Image
from sample_data import load_small_digits, write_competition

import digitlab
from digitlab.cli import cli, main
from digitlab.cli.json_output import format_json
from digitlab.errors import PromotionDeclinedError
from digitlab.execution.result import Result

pytestmark = pytest.mark.usefixtures("undrawn")

RESULT_FIELDS = [field.name for field in dataclasses.fields(Result) if field.name != "run"]
VERBOSE_NETWORK = """\
import atexit, ctypes, os, subprocess, sys
from torch import nn

def make(shape, class_count):
    print("from print")
    print("from the original stream", file=sys.__stdout__)
    os.write(1, b"from the descriptor\\n")
    ctypes.CDLL(None).puts(b"from C")
    subprocess.run([sys.executable, "-c", "print('from a child process')"])
    atexit.register(print, "from atexit")
    return nn.Sequential(nn.Flatten(), nn.Linear(64, class_count))
"""


def parse_strict_json(text):
    assert (text.count("\n"), text.isascii()) == (1, True), text
    return json.loads(text, parse_constant=pytest.fail)


def run_json_command(capfd, *arguments):
    capfd.readouterr()
    main(list(map(str, arguments)))
    return parse_strict_json(capfd.readouterr().out)


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_has_the_json_option(name, capsys):
    main([name, "--help"])
    assert "--json true|false" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_json", "expected_skip", "expected_files"),
    [
        ("--json a.png", True, None, ("a.png",)),
        ("--json 0 1", True, None, ("0", "1")),
        ("a.png --json", True, None, ("a.png",)),
        ("--json true a.png", True, None, ("a.png",)),
        ("--json False a.png", False, None, ("a.png",)),
        ("--json --skip_unreadable a.png", True, "true", ("a.png",)),
        ("--skip-unreadable no a.png", False, "no", ("a.png",)),
        ("--json -- --json a.png", True, None, ("--json", "a.png")),
    ],
)
def test_a_bare_flag_does_not_consume_a_file(arguments, expected_json, expected_skip, expected_files):
    parent = cli.make_context("digitlab", ["predict"])
    params = cli.commands["predict"].make_context("predict", arguments.split(), parent).params
    assert (params["json"], params["skip_unreadable"], params["files"]) == (
        expected_json,
        expected_skip,
        expected_files,
    )


def test_values_without_a_json_form_become_null_records_or_text():
    table = pd.DataFrame(
        {"label": ["\u0ce6\n", None], "p": np.float32([0.5, np.nan]), "n": pd.array([None, 2]), "tied": [True, False]}
    )
    fields = {"metrics": {"a": float("inf"), "b": np.int64(1)}, "path": Path("/a b"), "table": table}
    assert parse_strict_json(format_json(fields) + "\n") == {
        "metrics": {"a": None, "b": 1},
        "path": "/a b",
        "table": [
            {"label": "\u0ce6\n", "p": 0.5, "n": None, "tied": True},
            {"label": None, "p": None, "n": 2, "tied": False},
        ],
    }


@functools.cache
def train_networks(directory):
    write_competition(directory / "data")
    return [digitlab.cnn(**TINY_NETWORK | {"epochs": epochs}).run_id for epochs in (0.5, 4)]


@pytest.fixture
def run_ids(shared_workspace, undrawn):
    """A worse and a better run. Not module-scoped, because `undrawn` would then not apply to the training."""
    return train_networks(shared_workspace)


@pytest.fixture
def champion(run_ids):
    """The better run, as the only version."""
    for model in MlflowClient().search_registered_models():
        MlflowClient().delete_registered_model(model.name)
    return digitlab.promote(model=run_ids[1], require_promotion=True).version


def test_a_job_prints_its_result_on_stdout_and_its_messages_on_stderr(champion, capfd):
    Image.fromarray(load_small_digits()[0][1500]).save("digit.png")
    Image.new("L", (8, 8)).save("blank.png")
    capfd.readouterr()
    main(["predict", "--json", "digit.png", "blank.png", "--output", "labels.csv"])
    print("after")
    stdout, stderr = capfd.readouterr()
    result = parse_strict_json(stdout.removesuffix("after\n"))
    assert list(result) == RESULT_FIELDS
    assert (result["model_uri"], result["path"]) == (champion, str(Path("labels.csv").resolve()))
    assert result["metrics"] == MlflowClient().get_run(result["run_id"]).data.metrics
    assert [row["confidence"] is None for row in result["table"]] == [False, True]
    assert f"Model: {champion}" in stderr


def test_an_error_leaves_stdout_empty(run_ids, capfd):
    with pytest.raises(SystemExit, match="1"):
        main(["evaluate", "--json", "--data", "nowhere"])
    stdout, stderr = capfd.readouterr()
    assert (stdout, stderr.startswith("Error: nowhere")) == ("", True)


@pytest.mark.parametrize("index", [0, 1], ids=["worse", "already champion"])
def test_a_declined_required_promotion_exits_with_3_after_its_json(index, run_ids, champion, capfd):
    capfd.readouterr()
    with pytest.raises(SystemExit) as raised:
        main(["promote", "--model", run_ids[index], "--require-promotion", "true", "--json"])
    stdout, stderr = capfd.readouterr()
    result = parse_strict_json(stdout)
    assert (raised.value.code, result["promoted"], result["version"]) == (3, False, champion)
    assert stderr.endswith(f"declined the candidate: {result['reason']}\n")
    assert MlflowClient().get_run(result["run_id"]).info.status == "FINISHED"


def test_a_declined_required_promotion_raises_in_python(run_ids, champion):
    with pytest.raises(PromotionDeclinedError, match="is higher than version") as raised:
        digitlab.promote(model=run_ids[0], require_promotion=True)
    assert (raised.value.result.promoted, raised.value.result.version) == (False, champion)


def test_history_rollback_and_clean_print_their_results(run_ids, champion, capfd):
    digitlab.promote(model=run_ids[0], force=True)
    assert run_json_command(capfd, "rollback", "--json", "digitlab-data")["version"] == champion
    history = run_json_command(capfd, "history", "--json")
    assert [change["action"] for change in history["table"][-2:]] == ["forced", "rolled back"]
    assert history["champions"] == {"digitlab-data": champion}

    unused = digitlab.cnn(**TINY_NETWORK | {"epochs": 0.2})
    MlflowClient().delete_run(unused.run_id)
    result = run_json_command(capfd, "clean", "--yes", "--json")
    assert [(row["model_uri"], row["category"]) for row in result["table"]] == [(unused.model_uri, "deleted runs")]
    assert run_json_command(capfd, "clean", "--json") == {"table": [], "deleted": False}


@pytest.mark.slow
def test_recover_prints_the_recovered_run(run_ids, capfd):
    error = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(MlflowClient, "log_artifacts", side_effect=error), pytest.raises(digitlab.DigitlabError):
        digitlab.cnn(**TINY_NETWORK)
    run_id = list_runs("cnn", "FAILED")[-1].info.run_id
    result = run_json_command(capfd, "recover", "--json", Path("digitlab-unsent", run_id))
    assert (result["run_id"], result["version"].startswith("models:/digitlab-data/")) == (run_id, True)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["explore", "compare"])
def test_a_jobs_table_becomes_records(job, run_ids, capfd):
    records = run_json_command(capfd, job, "--json")["table"]
    assert list(records[0]) == list(getattr(digitlab, job)().table.columns)


@pytest.mark.slow
def test_output_of_user_code_native_code_and_child_processes_goes_to_stderr(run_ids):
    Path("verbose.py").write_text(VERBOSE_NETWORK)
    options = {"network": "verbose.py:make", "threads": 1, "epochs": 1}
    process = run_command("cnn", "--json", *format_flags(options))
    assert process.returncode == 0, process.stderr
    assert parse_strict_json(process.stdout)["run_id"] == list_runs("cnn")[-1].info.run_id
    for source in ("print", "the original stream", "the descriptor", "C", "a child process", "atexit"):
        assert f"from {source}" in process.stderr


@pytest.mark.slow
def test_mlflow_run_prints_the_json_and_keeps_a_declined_run_finished(champion):
    command = [BIN / "mlflow", "run", ROOT, "-e", "promote", "--env-manager", "local"]
    command += ["-P", "json=true", "-P", "require_promotion=true", "-P", f"model={champion}"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    result = parse_strict_json(process.stdout)
    assert (process.returncode, result["promoted"]) == (1, False)
    assert MlflowClient().get_run(result["run_id"]).info.status == "FINISHED"


@pytest.mark.ui
def test_ui_prints_its_url_while_it_serves(run_ids):
    port = find_free_port()
    with start_process([*COMMAND, "ui", "--json", "--port", port, "--browser", "false"], stderr=None) as process:
        assert parse_strict_json(process.stdout.readline())["url"].startswith(f"http://127.0.0.1:{port}/#/")
