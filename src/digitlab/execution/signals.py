"""Signal handling: SIGINT, SIGTERM and SIGHUP raise `KeyboardInterrupt`, deferred until no query is running."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_DATABASE_MODULES = "sqlalchemy", "alembic", "mlflow.store.db", "optuna.storages"


@contextlib.contextmanager
def handle_termination_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup sets SIG_IGN
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {
        signal_number: signal.signal(signal_number, _handle_signal) for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    # An exception in the middle of a query leaves SQLite locked, even once its traceback is dropped, and the run
    # could then not be closed. Neither MLflow nor Optuna has a query hook, so the stack is inspected.
    module_names = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    if any(name.startswith(_DATABASE_MODULES) for name in module_names):
        # Not os.kill, which terminates the process on Windows.
        retry_timer = threading.Timer(0.02, signal.raise_signal, [signal_number])
        retry_timer.daemon = True
        retry_timer.start()
        return
    # After Ctrl-C, `mlflow run` sends SIGTERM too, just as the run is being closed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt(f"stopped by {signal.Signals(signal_number).name}")
