"""The options that a session acts on, resolved once for any job."""

from dataclasses import dataclass, fields
from typing import Self

from digitlab.config.base_options import JobOptions, TrainingOptions
from digitlab.config.fields import InMemory
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.config.options import Explore, Pipeline, Probe

_PRETRAINED_SIDE_LENGTH = 224


@dataclass(frozen=True)
class SessionOptions:
    """An option that a job does not declare has its default here."""

    is_training: bool
    creates_models: bool  # so it chooses an input shape, and inherits no read options
    pretrained_side_length: int  # the input resolution of the job's pretrained weights, or 0
    name: str | None = None
    groups: str | InMemory | None = None
    balance: bool | None = None
    metric: str | None = None
    extra: str | InMemory | None = None
    unlabeled: str | InMemory | None = None
    kind: str = "auto"
    folds: int = 1
    network: str | InMemory | None = None
    init: str | None = None

    @classmethod
    def from_options(cls, options: JobOptions) -> Self:
        values = options.values()
        declared = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        creates_models = bool(options.recipes) or isinstance(options, Explore | Pipeline)
        side_length = _PRETRAINED_SIDE_LENGTH if str(values.get("network")).startswith(PRETRAINED_PREFIX) else 0
        if isinstance(options, Probe):
            side_length = max(_PRETRAINED_SIDE_LENGTH, options.resolve_recipe().resolution)
        return cls(isinstance(options, TrainingOptions), creates_models, side_length, **declared)
