"""`digitlab recover`: uploads and registers a model that was saved to disk after a failed upload."""

from pathlib import Path

from digitlab.console import print_line
from digitlab.registry.lineage import register_run
from digitlab.tracking.records import read_run
from digitlab.tracking.store import Store
from digitlab.tracking.uploads import recover_run


def recover_and_register(store: Store, directory: Path) -> str:
    """Returns the run's ID."""
    run = read_run(store, recover_run(store, directory))
    print_line(f"Run {run.id} is recovered, and {directory} can be deleted")
    if run.job != "fold":
        version = register_run(store, run, None)
        print_line(f"Registered as {version.uri}; 'digitlab promote' compares it with the champion")
    return run.id
