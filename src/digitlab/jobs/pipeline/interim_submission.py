"""Keeps a valid submission on disk while the pipeline runs: that of the best model so far."""

import numpy as np

from digitlab.config.options import Pipeline
from digitlab.console import print_line
from digitlab.data.submission import format_submission
from digitlab.evaluation.duplicates import count_overlap, is_leak
from digitlab.execution.session import Session
from digitlab.inference.temperature import apply_offsets, apply_temperature
from digitlab.jobs import submit
from digitlab.output_files import list_data_files, resolve_output_path, write_atomically
from digitlab.registry.holdout_predictions import CandidateModel, LabeledRows
from digitlab.tracking.predictions import read_split_probabilities
from digitlab.tracking.records import RunRecord


class InterimSubmission:
    def __init__(self, options: Pipeline, session: Session) -> None:
        """Raises now the errors that would stop the final submission."""
        self._options, self._dataset = options, session.dataset
        self._test_split = self._dataset.evaluation_splits.get("test")
        self._best_key: tuple[float, ...] | None = None
        if self._test_split:
            self._schema = submit.get_submission_schema(options, session.open_data(), self._dataset.classes)
            submit.validate_no_test_leak(options, self._test_split.hashes, self._dataset.hashes, "this data")
            self._path = resolve_output_path(options.output, list_data_files(session.open_data()))
            if self._path.exists() and session.find_registered_model():
                self._test_split = None  # the file may be the champion's, which only the gate may replace

    def offer(self, run: RunRecord) -> None:
        """Writes the submission of `run` from its stored predictions, if it is the best model so far."""
        if self._test_split is None:
            return
        dataset, hashes = self._dataset, self._test_split.hashes
        blend = read_split_probabilities(run, "test", self._test_split.digest)
        if blend is None:
            return
        model = CandidateModel.from_run(run)
        predictions = model.predict_rows(LabeledRows.from_dataset(dataset).select_rows(dataset.is_val))
        has_leak = is_leak(count_overlap(hashes, model.hashes), len(hashes)) and not self._options.allow_overlap
        if has_leak or predictions.is_at_chance or (self._best_key and predictions.sort_key >= self._best_key):
            return
        self._best_key = predictions.sort_key
        probabilities = apply_temperature(blend, model.manifest.temperature)
        probabilities = apply_offsets(probabilities, np.array(model.manifest.offsets))
        write_atomically(self._path, format_submission(self._schema, dataset.classes, probabilities))
        print_line(f"  Interim submission, from {run.name}: {self._path}")
