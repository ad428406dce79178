"""Resolves `distill`'s teacher, and the data options that its student inherits from the teacher's run."""

from collections.abc import Mapping
from typing import Any

from digitlab.config.base_options import ModelOptions
from digitlab.execution.champion_lookup import choose_model
from digitlab.execution.reproduce_run import read_data_options
from digitlab.execution.session import open_session
from digitlab.tracking.records import find_run
from digitlab.tracking.registry import find_source_run_id

_MODEL_OPTIONS = "size", "colour", "kind"  # the student chooses these anew


def inherit_teacher_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that `values` lacks or leaves unresolved."""
    explicit = {name: value for name, value in values.items() if value is not None}
    lookup_values = {name: explicit[name] for name in ModelOptions.get_declared_fields() if name in explicit}
    with open_session(ModelOptions.parse(lookup_values)) as session:
        uri = choose_model(session).uri
        run = find_run(session.store, find_source_run_id(session.store, uri))
        previous = read_data_options(run, session.store, explicit.get("data")) if run else {}
    return {name: value for name, value in previous.items() if name not in (*explicit, *_MODEL_OPTIONS)} | {
        "model": uri
    }
