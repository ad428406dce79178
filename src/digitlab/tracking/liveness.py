"""Run heartbeats, and detection of orphaned runs: those with status RUNNING whose process has exited."""

import contextlib
import functools
import json
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from digitlab.data.hashing import compute_digest
from digitlab.tracking import tags
from digitlab.tracking.client import create_client
from digitlab.tracking.markdown import escape_markdown, format_description
from digitlab.tracking.records import RunRecord, find_runs, tag_run
from digitlab.tracking.store import STORE_ERRORS, Store

HEARTBEAT_INTERVAL_SECONDS = 60
HEARTBEAT_TIMEOUT_SECONDS = 15 * 60  # longer than the 4 minutes for which MLflow retries a request


def get_owner_tags() -> dict[str, str]:
    process = psutil.Process()
    owner = {
        "host": socket.gethostname(),
        "machine": _compute_machine_id(),
        "pid": process.pid,
        "started": process.create_time(),
    }
    return {tags.OWNER: json.dumps(owner), tags.HEARTBEAT: str(int(time.time()))}


@contextlib.contextmanager
def send_heartbeats(store: Store, run_id: str) -> Iterator[None]:
    stop_event = threading.Event()

    def send_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(*STORE_ERRORS):
                create_client(store).set_tag(run_id, tags.HEARTBEAT, int(time.time()))

    threading.Thread(target=send_until_stopped, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def mark_orphans(store: Store) -> int:
    orphans = [run for run in find_runs(store, "RUNNING", {}) if is_orphan(run)]
    for run in orphans:
        _mark_killed(store, run, "its process exited without ending the run", _get_last_activity_ms(run))
    return len(orphans)


def close_children(store: Store, run_id: str) -> None:
    for child in find_runs(store, "RUNNING", {tags.PARENT: run_id}):
        _mark_killed(store, child, "its worker was stopped or lost")


def is_orphan(run: RunRecord) -> bool:
    """Checks the process if the run's owner is on this machine, and otherwise the age of the last heartbeat."""
    if tags.OWNER not in run.tags:
        return False
    owner = json.loads(run.tags[tags.OWNER])
    if owner.get("machine") != _compute_machine_id():
        # The same host name with another machine ID most likely means that this machine was rebooted.
        timeout = 3 * HEARTBEAT_INTERVAL_SECONDS if owner["host"] == socket.gethostname() else HEARTBEAT_TIMEOUT_SECONDS
        return time.time() - int(run.tags[tags.HEARTBEAT]) > timeout
    try:
        process = psutil.Process(owner["pid"])
        # PIDs are reused, so the start time must match too. The tolerance covers clock adjustments.
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - owner["started"]) > 60
    except psutil.NoSuchProcess:
        return True


@functools.cache
def _compute_machine_id() -> str:
    """Identifies the PID namespace. The host name is not enough: containers and cloned machines share it."""
    if sys.platform == "linux":
        identifiers = [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    else:
        identifiers = [str(uuid.getnode())]
    return compute_digest(socket.gethostname(), identifiers)


def terminate_with_error(
    store: Store, run_id: str, status: str, reason: str, summary: str, end_time_ms: int | None = None
) -> None:
    create_client(store).set_terminated(run_id, status, end_time_ms)
    headline = f"{status.capitalize()}: {escape_markdown(reason[:2000])}"
    tag_run(store, run_id, {tags.ERROR: reason[:2000], tags.DESCRIPTION: format_description([headline, summary])})


def _mark_killed(store: Store, run: RunRecord, reason: str, end_time_ms: int | None = None) -> None:
    terminate_with_error(store, run.id, "KILLED", reason, run.tags.get(tags.DESCRIPTION, ""), end_time_ms)


def _get_last_activity_ms(run: RunRecord) -> int:
    """An orphan may be detected days later, which must not count as its duration."""
    return max(int(run.mlflow_run.info.start_time), 1000 * int(run.tags.get(tags.HEARTBEAT, 0)))
