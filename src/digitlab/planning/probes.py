"""Chooses which backbones and resolutions to try, from a budget and the validation results so far.

Costs are in units of the time that the default backbone takes to embed one image at the base resolution.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from digitlab.config.probe_recipe import DINOV2_BASE, DINOV2_SMALL, MOBILENET
from digitlab.planning.workload import Workload

BASE_RESOLUTION = 112
RESOLUTIONS = BASE_RESOLUTION, 168, 224
REFERENCE_RESOLUTION = 224
# At the reference resolution. MobileNet's is three times its count, because depthwise convolutions are inefficient.
DEFAULT_BACKBONE_FLOPS = {DINOV2_SMALL: 11.4e9, MOBILENET: 1.3e9, DINOV2_BASE: 44e9}
_UNIT_FLOPS = DEFAULT_BACKBONE_FLOPS[DINOV2_SMALL] * (BASE_RESOLUTION / REFERENCE_RESOLUTION) ** 2
PRESET_BUDGETS = {"quick": 2500, "standard": 9500, "best": 60_000}
_PRESET_IMAGE_COUNT = 6000
_MIN_LARGE_BACKBONE_BUDGET = 15_000  # below this, its download and its size of 170 MB are out of proportion
_FINE_TUNING_COST = 3.5  # of a training image, relative to embedding it
_MIN_FINE_TUNING_EPOCHS, _MAX_FINE_TUNING_EPOCHS = 3, 20
_DECISIVE_ERROR_RATIO, _LOSING_ERROR_RATIO = 0.5, 1.15


@dataclass(frozen=True)
class Candidate:
    backbone: str
    resolution: int
    flops: float  # of the backbone, for one image at the reference resolution

    @property
    def image_cost(self) -> float:
        return self.flops * (self.resolution / REFERENCE_RESOLUTION) ** 2 / _UNIT_FLOPS


def get_preset_budget(effort: str, image_count: int) -> float:
    """On a CPU. `standard` and `best` afford the first candidate and some screening, however many images there are."""
    return PRESET_BUDGETS[effort] * (1 if effort == "quick" else max(1, image_count / _PRESET_IMAGE_COUNT))


def list_ladders(requested: Candidate | None) -> list[list[Candidate]]:
    """Each ladder holds one kind of backbone in order of cost."""
    if requested:
        return [[replace(requested, resolution=resolution) for resolution in RESOLUTIONS]]
    transformers = [*((DINOV2_SMALL, resolution) for resolution in RESOLUTIONS), (DINOV2_BASE, 224)]
    return [
        [Candidate(name, resolution, DEFAULT_BACKBONE_FLOPS[name]) for name, resolution in ladder]
        for ladder in (transformers, [(MOBILENET, 224), (MOBILENET, 320)])
    ]


def list_next_candidates(
    ladders: Sequence[Sequence[Candidate]], tried: Collection[Candidate], contenders: Sequence[Candidate], budget: float
) -> list[Candidate]:
    """The start of each ladder, then the step above each of `contenders`: those tied with the best, best first."""
    candidates = [ladder[0] for ladder in ladders if ladder]
    for contender in contenders:
        candidates += [ladder[ladder.index(contender) + 1] for ladder in ladders if contender in ladder[:-1]]
    return [
        candidate
        for candidate in dict.fromkeys(candidates)
        if candidate not in tried
        and (not tried or candidate.backbone != DINOV2_BASE or budget >= _MIN_LARGE_BACKBONE_BUDGET)
    ]


def choose_resolution(candidates: Sequence[Candidate], budget: float, image_count: float) -> int:
    """The highest that `budget` affords, or else the lowest."""
    affordable = [candidate for candidate in candidates if candidate.image_cost * image_count <= budget]
    return (affordable[-1] if affordable else candidates[0]).resolution


def estimate_probe_cost(epochs: float, workload: Workload) -> float:
    """In images to embed."""
    epoch_cost = _FINE_TUNING_COST * workload.row_count + workload.val_row_count
    return workload.image_count + epochs * epoch_cost


def plan_fine_tuning_epochs(candidate: Candidate, error_rate: float, budget: float, workload: Workload) -> int:
    """0 if too few epochs fit in `budget`, or if the frozen probe has too few errors for a gain to be measurable."""
    scoring_cost = workload.image_count - workload.row_count  # the training rows' embeddings are cached
    epoch_cost = estimate_probe_cost(1, workload) - workload.image_count
    epochs = int((budget / candidate.image_cost - scoring_cost) / epoch_cost)
    is_worthwhile = epochs >= _MIN_FINE_TUNING_EPOCHS and not is_unbeatable(error_rate / 2, workload.val_row_count)
    return min(epochs, _MAX_FINE_TUNING_EPOCHS) if is_worthwhile else 0


def is_unbeatable(probe_error: float, val_row_count: int) -> bool:
    """Whether the probe is expected to make no error on the validation set, on which any network would be compared."""
    return probe_error * val_row_count < 1


def choose_probe_fraction(probe_error: float, network_error: float) -> float:
    """The fraction of the remaining time for probes, given the error of a short training from scratch.

    A full training removes up to half of the short one's errors.
    """
    if probe_error <= _DECISIVE_ERROR_RATIO * network_error:
        return 1.0
    return 0.0 if probe_error >= _LOSING_ERROR_RATIO * network_error else 0.5
