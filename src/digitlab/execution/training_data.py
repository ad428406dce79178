"""Finds a stored model's data, for commands that were given no `--data`."""

from digitlab.data.dataset import Dataset, build_dataset
from digitlab.data.raw_data import open_raw_data, resolve_location
from digitlab.data.read_options import ReadOptions
from digitlab.data.source import Source
from digitlab.errors import DigitlabError
from digitlab.execution.read_settings import get_run_read_options
from digitlab.execution.session import Session
from digitlab.tracking.records import RunRecord


def try_read_dataset(session: Session, location: str, reference_run: RunRecord | None) -> Dataset | None:
    """Reads `location` with the read options of `reference_run`. Returns None if it is missing or invalid."""
    try:
        read_options = get_run_read_options(reference_run) if reference_run else ReadOptions()
        raw_data = session.resources.enter_context(open_raw_data(resolve_location(location), read_options))
        return build_dataset(Source.from_raw_data(raw_data))
    except DigitlabError:
        return None
