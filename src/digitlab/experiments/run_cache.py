"""Run cache: finds finished runs by fingerprint, so that a rerun skips them."""

from digitlab.console import print_line
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.errors import MissingError
from digitlab.evaluation.metrics import get_metric
from digitlab.execution import provenance
from digitlab.tracking import tags
from digitlab.tracking.models import read_components
from digitlab.tracking.predictions import read_val_predictions
from digitlab.tracking.records import RunRecord, find_runs
from digitlab.tracking.store import Store


def compute_fingerprint(dataset: Dataset, *settings: object) -> str:
    """The cache key: a hash of the data, the split, `settings` and the code version.

    Every run logs every metric, so the metric changes a trained model only through decision offsets. A step that
    selects by the metric must pass its name in `settings`.
    """
    data = (
        provenance.get_data_tags(dataset),
        dataset.holdout_digest,
        dataset.preprocessor.to_manifest(),
        dataset.training_fingerprint,
        get_metric(dataset).fits_offsets and dataset.metric_name,
    )
    return compute_digest(data, provenance.get_version_tags(), *settings)


def find_cached_run(store: Store, fingerprint: str) -> RunRecord | None:
    """The newest finished run with `fingerprint` whose model is neither deleted nor corrupt."""
    runs = find_runs(store, "FINISHED", {tags.FINGERPRINT: fingerprint})
    intact_run = next((run for run in runs if tags.FAMILY not in run.tags or has_intact_model(run)), None)
    if runs and not intact_run:
        print_line(f"  The model of {runs[0].name} was deleted or damaged, so it is trained again")
    return intact_run


def has_intact_model(run: RunRecord) -> bool:
    if run.is_deleted or run.model_uri is None:
        return False
    try:
        read_components(run.model_uri)
        read_val_predictions(run.model_uri, run.id)
    except MissingError:
        return False
    return True
