"""A study survives a database that is locked or unreachable, and has one owner at a time."""

import contextlib
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from harness import TINY_NETWORK, format_flags, list_runs
from sample_data import write_competition
from team_server import TeamServer

import digitlab
from digitlab.cli import main
from digitlab.tracking.connection import connect
from digitlab.tracking.store import Store, build_sqlite_uri
from digitlab.tuning import storage, trials
from digitlab.tuning.study import Study

pytestmark = pytest.mark.usefixtures("undrawn")
POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.server)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("server")).run(start_mlflow=False) as server:
        yield server


@pytest.fixture
def backend(request, workspace, monkeypatch):
    monkeypatch.setattr(storage, "_BUSY_TIMEOUT_SECONDS", 0.05)
    if request.param == "sqlite":
        return None
    server = request.getfixturevalue("server")
    url = server.get_environment("trainer")["DIGITLAB_STUDY_STORAGE"]
    monkeypatch.setenv("DIGITLAB_STUDY_STORAGE", url)
    with connect_to_postgresql() as connection:
        connection.execute("DROP OWNED BY optuna")
    return server


def connect_to_postgresql():
    return psycopg.connect(os.environ["DIGITLAB_STUDY_STORAGE"].replace("+psycopg", ""))


@contextlib.contextmanager
def lock_database(server):
    if server:
        connection, statement = connect_to_postgresql(), "LOCK TABLE trials"
    else:
        connection, statement = sqlite3.connect("studies/optuna.db", check_same_thread=False), "BEGIN EXCLUSIVE"
    with contextlib.closing(connection):
        connection.execute(statement)
        yield


@contextlib.contextmanager
def stop_database(server):
    server.stop_database()
    try:
        yield
    finally:
        server.start_database()


FAULTS = [
    ("sqlite", lock_database),
    pytest.param("postgresql", lock_database, marks=pytest.mark.server),
    pytest.param("postgresql", stop_database, marks=pytest.mark.server),
]


@pytest.fixture
def options(workspace):
    return {"data": write_competition(workspace / "data", slice(0, 300)), "study": "s", **TINY_NETWORK, "epochs": 1}


def call_after_next_trial(monkeypatch, callback):
    submit_child = trials.submit_child

    def submit_and_call(*arguments):
        monkeypatch.setattr(trials, "submit_child", submit_child)
        future = submit_child(*arguments)
        callback()
        return future

    monkeypatch.setattr(trials, "submit_child", submit_and_call)


@pytest.mark.parametrize(("backend", "fault"), FAULTS, indirect=["backend"])
def test_a_search_waits_for_its_database(backend, fault, options, monkeypatch):
    with contextlib.ExitStack() as stack:
        timer = threading.Timer(1, stack.close)
        call_after_next_trial(monkeypatch, lambda: (stack.enter_context(fault(backend)), timer.start()))
        table = digitlab.search(trials=2, **options).table
        timer.join()
    assert table["state"].tolist() == ["complete", "complete"]


@pytest.mark.parametrize(("backend", "fault"), FAULTS, indirect=["backend"])
def test_a_persistent_fault_is_a_one_line_error_and_loses_no_trial(backend, fault, options, monkeypatch, capsys):
    monkeypatch.setattr(storage, "RETRY_TIMEOUT_SECONDS", 0.2)
    with contextlib.ExitStack() as stack:
        call_after_next_trial(monkeypatch, lambda: stack.enter_context(fault(backend)))
        with pytest.raises(SystemExit, match="1"):
            main(["search", "--trials", "1", *format_flags(options)])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: cannot use the study database at ")
    assert not backend or backend.secrets["POSTGRES_OPTUNA_PASSWORD"] not in line
    assert digitlab.search(trials=1, **options).table["run_id"].tolist() == [
        run.info.run_id for run in list_runs("trial")
    ]


class ClaimBlockedError(Exception):
    pass


def try_claim(study, run_id):
    def raise_blocked(owner):
        raise ClaimBlockedError

    with contextlib.suppress(ClaimBlockedError):
        study.claim(run_id, on_wait=raise_blocked)
        return True
    return False


@pytest.mark.parametrize("backend", ["sqlite", POSTGRESQL], indirect=True)
def test_concurrent_searches_on_a_new_database_get_one_study_and_one_owner(backend):
    """No claimant can see another's run, as when each has its own tracking store."""
    store, barrier = connect(), threading.Barrier(4, timeout=60)

    def open_and_claim(index):
        barrier.wait()
        study = Study(store, "s", create=True)
        study.validate_terms({"data": "same"})
        uid = study.uid
        barrier.wait()
        is_owner = try_claim(study, f"run-{index}")
        barrier.wait()
        study.release()
        return uid, is_owner

    with ThreadPoolExecutor(4) as executor:
        uids, ownerships = zip(*executor.map(open_and_claim, range(4)), strict=True)
    assert (len(set(uids)), sum(ownerships)) == (1, 1)
    successor = Study(store, "s", create=False)
    assert try_claim(successor, "successor")
    successor.release()


@pytest.mark.parametrize("backend", [POSTGRESQL], indirect=True)
def test_a_search_that_lost_its_study_in_a_restart_writes_nothing_more(backend, options, monkeypatch, empty_store):
    other_store = Store(build_sqlite_uri(Path(shutil.copy(empty_store, "other.db")).resolve()), "0")
    successor = Study(other_store, "s", create=True)

    def restart_and_claim():
        assert not try_claim(successor, "successor")
        with stop_database(backend):
            pass
        assert not try_claim(Study(connect(), "s", create=False), "same tracking store")
        assert try_claim(successor, "successor")

    call_after_next_trial(monkeypatch, restart_and_claim)
    with pytest.raises(digitlab.DigitlabError, match="run successor took over the study 's'"):
        digitlab.search(trials=2, **options)
    assert [trial.state.name for trial in successor.optuna.trials] == ["RUNNING"]
    successor.release()
