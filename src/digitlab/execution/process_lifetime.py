"""Finds a process's launcher, and runs a callback when a process exits."""

import contextlib
import threading
import time
from collections.abc import Callable

import psutil


def find_launcher(command: str) -> psutil.Process:
    """The nearest ancestor that is not a wrapper of `command`, such as a shell or a Windows venv's python.exe."""
    return next(ancestor for ancestor in psutil.Process().parents() if command not in " ".join(ancestor.cmdline()))


def on_process_exit(pid: int, callback: Callable[[], object]) -> None:
    def wait_for_exit() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        callback()

    threading.Thread(target=wait_for_exit, daemon=True).start()
