"""Picklable tasks that record which process ran them. A separate module, so that a worker need not import MLflow."""

import os
import time


def append_pid(path, payload=None):
    with path.open("a") as file:
        file.write(f"{os.getpid()}\n")


def append_pid_and_sleep(path):
    append_pid(path)
    time.sleep(60)


def exit_in_worker(path, caller_pid):
    append_pid(path)
    if os.getpid() != caller_pid:
        os._exit(9)
