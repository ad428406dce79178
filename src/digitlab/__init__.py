"""digitlab: trains, tracks, compares and promotes classifiers for small images."""

from digitlab.api import (
    ablate,
    adapt,
    baseline,
    cnn,
    compare,
    distill,
    ensemble,
    evaluate,
    explore,
    export,
    load_networks,
    mlp,
    pipeline,
    predict,
    probe,
    promote,
    search,
    submit,
)
from digitlab.config.environment import set_environment_defaults
from digitlab.errors import DigitlabError

set_environment_defaults()

main = pipeline
__version__ = "0.3.0"
__all__ = [
    "DigitlabError",
    "ablate",
    "adapt",
    "baseline",
    "cnn",
    "compare",
    "distill",
    "ensemble",
    "evaluate",
    "explore",
    "export",
    "load_networks",
    "main",
    "mlp",
    "pipeline",
    "predict",
    "probe",
    "promote",
    "search",
    "submit",
]
