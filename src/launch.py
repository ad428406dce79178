"""The entry point of `mlflow run`. As a script in src/, it imports the launched checkout, not an installed copy."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from digitlab.cli import DECLINED_EXIT_CODE, INTERRUPTED_EXIT_CODE, main
from digitlab.execution.process_lifetime import find_launcher, on_process_exit

_RUN_STATUSES = {DECLINED_EXIT_CODE: "FINISHED", INTERRUPTED_EXIT_CODE: "KILLED"}


def launch_job() -> None:
    launcher = find_launcher(f"{Path(__file__).name} {sys.argv[1]}")
    run_id = os.environ["MLFLOW_RUN_ID"]
    source_directory = Path(__file__).resolve().parent
    # MLflow starts this process in the project directory, which for a git URL is a temporary clone.
    # Relative input and output paths must resolve against the user's working directory instead.
    os.chdir(launcher.cwd())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    on_process_exit(launcher.pid, lambda: signal.raise_signal(signal.SIGTERM))
    try:
        main()
    except (SystemExit, KeyboardInterrupt) as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if status := _RUN_STATUSES.get(getattr(error, "code", INTERRUPTED_EXIT_CODE)):
            # After this process exits, MLflow's launcher overwrites any status with FAILED, because its check for
            # a terminated run never succeeds. Only a process that outlives this one can restore it.
            code = (
                "from digitlab.tracking.launcher_status import restore_run_status; "
                f"restore_run_status({run_id!r}, {status!r})"
            )
            subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(source_directory)})
        raise


if __name__ == "__main__":
    launch_job()
