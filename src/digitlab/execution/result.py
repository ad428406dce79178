"""`Result`, the return value of every job in the Python API."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from digitlab.errors import DigitlabError
from digitlab.tracking import tags
from digitlab.tracking.loading import load_pyfunc
from digitlab.tracking.records import read_run
from digitlab.tracking.store import Store


@dataclass(frozen=True)
class Result:
    run_id: str
    metrics: dict[str, float]
    model_uri: str | None = None
    version: str | None = None  # a registered version's URI; from `promote` and `pipeline`, the champion's
    promoted: bool | None = None
    reason: str | None = None  # from `promote`: why the gate promoted or declined
    path: Path | None = None  # the submission, the predictions, the ONNX file, or a search's best recipe
    study: str | None = None  # a search's study name
    table: pd.DataFrame | None = field(default=None, repr=False)
    run: Any = field(default=None, repr=False)  # the mlflow.entities.Run

    @classmethod
    def from_run(cls, store: Store, run_id: str, **details: Any) -> Self:
        run = read_run(store, run_id)
        stored: dict[str, Any] = {
            "metrics": run.metrics,
            "model_uri": run.model_uri,
            "version": run.tags.get(tags.VERSION),
            "reason": run.tags.get(f"{tags.PROMOTION}reason"),
        }
        return cls(run_id, run=run.mlflow_run, **stored | details)

    def to_dict(self) -> dict[str, Any]:
        """The fields that `--json` prints: all but `run`, which `run_id` identifies."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "run"}

    @cached_property
    def model(self) -> Any:
        """The model as MLflow's pyfunc, loaded on first use."""
        if self.model_uri is None:
            raise DigitlabError(f"run {self.run_id} has no model")
        return load_pyfunc(self.model_uri)
