"""Plans the pipeline's steps from scratch: which of them run, and with which options."""

import math
from dataclasses import dataclass, field
from typing import Any

from digitlab.config.efforts import EFFORTS, get_effort_steps
from digitlab.planning.workload import Workload

# The training time that `--effort` stands for on a GPU, where the CPU's fixed recipes would end in seconds.
GPU_PRESET_SECONDS = {"standard": 120, "best": 900}
BEST_TO_STANDARD_RATIO = 5  # of the ensemble's training time on a CPU
_EXPLORE_FRACTION, _BASELINE_FRACTION, _FIRST_NETWORK_FRACTION = 0.03, 0.06, 0.2
_BACKGROUND_FRACTION = 0.5  # beside a GPU's training, baselines only have to end before it does
_SEARCH_FRACTION = 0.25
_MIN_TRIALS, _MAX_TRIALS = 8, 40  # the first five trials are random
_FINAL_STEP_COUNT = 2.5  # blending, promotion, the leaderboard and the submission, in units of logging one model


@dataclass(frozen=True)
class PipelinePlan:
    """`steps` holds the options of each step before the ensemble, and the ensemble's own if they are fixed."""

    steps: dict[str, dict[str, Any]]
    skip_reasons: dict[str, str] = field(default_factory=dict)
    has_background_baselines: bool = False  # they run on the CPU while the GPU trains


def plan_preset(effort: str, workload: Workload, is_gpu: bool) -> PipelinePlan:
    """Without a time limit. `best`, and `standard` on a GPU, size their ensemble as a time limit does."""
    steps: dict[str, dict[str, Any]] = {"explore": {}, "baseline": {}, "mlp": {}, "cnn": {}}
    steps |= get_effort_steps(effort, workload.profile.kind)
    skip_reasons = {}
    if workload.profile.kind == "photographs":
        steps["baseline"] = EFFORTS["quick"]["baseline"]
        skip_reasons["mlp"] = "it cannot win on photographs"
    if effort == "best" or (is_gpu and effort == "standard"):
        skip_reasons["search"] = "longer training gains more than tuning a built-in recipe"
        del steps["ensemble"]
    kept_steps = {name: options for name, options in steps.items() if name not in skip_reasons}
    return PipelinePlan(kept_steps, skip_reasons, is_gpu)


def plan_time_limit(seconds: float, workload: Workload, is_gpu: bool, first_network_seconds: float) -> PipelinePlan:
    """Each step but the ensemble buys a report, a fallback or an early submission, so it gets a small fraction."""
    steps: dict[str, dict[str, Any]] = {}
    too_slow = "it would take too much of the time limit"
    skip_reasons = {"mlp": "it rarely adds to an ensemble of convolutional networks"}
    if workload.logging_seconds <= _EXPLORE_FRACTION * seconds:
        steps["explore"] = {}
    if first_network_seconds <= _FIRST_NETWORK_FRACTION * seconds:
        steps["cnn"] = EFFORTS["quick"]["cnn"]
    baseline_seconds = (_BACKGROUND_FRACTION if is_gpu else _BASELINE_FRACTION) * seconds
    short_options = EFFORTS["quick"]["baseline"]
    if workload.profile.kind == "photographs":
        skip_reasons["baseline"] = "it cannot win on photographs"
    elif workload.estimate_baseline_seconds() <= baseline_seconds:
        steps["baseline"] = {}
    elif workload.estimate_baseline_seconds(short_options["max_rows"]) <= baseline_seconds:
        steps["baseline"] = short_options
    skipped_names = [name for name in ("explore", "cnn", "baseline") if name not in steps]
    return PipelinePlan(steps, dict.fromkeys(skipped_names, too_slow) | skip_reasons, is_gpu)


def plan_trial_count(seconds: float, trial_seconds: float) -> int:
    """For a custom network, whose learning rates nobody has tuned. 0 if too few trials fit for a search to pay."""
    trial_count = min(_MAX_TRIALS, math.floor(_SEARCH_FRACTION * seconds / trial_seconds))
    return trial_count if trial_count >= _MIN_TRIALS else 0


def estimate_final_seconds(workload: Workload) -> float:
    """From the end of training to the end of the pipeline, without adaptation."""
    return _FINAL_STEP_COUNT * workload.logging_seconds
