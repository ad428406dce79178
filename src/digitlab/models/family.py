"""`ModelFamily`, the interface of every model type. Implementations import torch and scikit-learn lazily."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from digitlab.config.hardware import Hardware
from digitlab.data.dataset import Dataset
from digitlab.inference.onnx_graph import ModelComponent

if TYPE_CHECKING:
    from digitlab.models.checkpoint import Checkpoint
    from digitlab.training.resume_state import ResumeCheckpoint
    from digitlab.training.trainer import StepProgress


@dataclass(frozen=True)
class Range:
    """An interval to search. Integer bounds give integer values."""

    low: float
    high: float
    step: float | None = None
    log: bool = False


type SearchSpace = Mapping[str, Range | Sequence[Any]]


@dataclass(frozen=True)
class FitRequest:
    dataset: Dataset
    is_train: np.ndarray
    is_val: np.ndarray  # only scored, never fitted on
    hardware: Hardware
    seed: int
    checkpoint: "Checkpoint | None" = None  # the initial weights of a warm start
    on_step: Callable[["StepProgress"], None] = lambda progress: None
    deadline: float | None = None  # the `time.time()` by which `fit` should return
    resume_checkpoint: "ResumeCheckpoint | None" = None
    score_validation: Callable[[np.ndarray], dict[str, float]] | None = None  # see `LoopOptions`
    teacher_probabilities: np.ndarray | None = None  # of the `is_train` rows, then of the extra and unlabeled ones


@dataclass(frozen=True)
class FitResult:
    model: Any  # the argument of `ModelFamily.export`
    metrics: dict[str, float]  # `train_seconds` at least
    tags: dict[str, str]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # by file name
    step_metrics: list[dict[str, float]] = field(default_factory=list)
    out_of_fold: np.ndarray | None = None  # probabilities of the `is_train` rows, if the family `is_cross_validated`


@dataclass(frozen=True)
class ExportedModel:
    component: ModelComponent
    predict: Callable[[np.ndarray], np.ndarray]  # the ONNX graph's probabilities for uint8 images


@dataclass(frozen=True)
class ModelFamily(ABC):
    """A model type with its recipe."""

    uses_torch: ClassVar[bool] = True
    uses_unlabeled_images: ClassVar[bool] = False
    supports_cuda_graph: ClassVar[bool] = False

    name: str  # the value of the run's family tag
    recipe: Any

    @abstractmethod
    def fit(self, request: FitRequest) -> FitResult: ...

    @abstractmethod
    def export(self, model: Any, dataset: Dataset, hardware: Hardware, seed: int) -> ExportedModel: ...

    @abstractmethod
    def estimate_cost(self, row_count: int) -> float:
        """The training time, in units of the time that a small network takes to train on one image."""

    @abstractmethod
    def get_search_space(self) -> SearchSpace:
        """For each setting, a range of multipliers of the recipe's value or a grid of values."""

    def estimate_gpu_memory(self, pixel_count: int, data_bytes: int) -> float:
        """An upper bound in bytes. Infinite if unknown, so that the model does not share a GPU."""
        return float("inf")

    @property
    def is_cross_validated(self) -> bool:
        """Whether `fit` also predicts each training row from a model that was fitted without it."""
        return False

    def get_weights_key(self) -> str:
        """Identifies any initial weights that the recipe names only by their path."""
        return ""

    def get_sources(self) -> Mapping[str, str]:
        """The user's code that defines the model, by file name."""
        return {}
