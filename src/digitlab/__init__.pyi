# Written by `make stub` from the declarations in config/. Do not edit.
from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict, Unpack

from digitlab.api import load_networks as load_networks
from digitlab.errors import DigitlabError as DigitlabError
from digitlab.execution.result import Result

__version__: str
type _Text = str | PathLike[str]

class _Options(TypedDict, total=False):
    data: object
    label_column: _Text | None
    pixel_range: float | Sequence[float] | str | None
    size: int | Sequence[int] | str | None
    colour: Literal["auto", "true", "false"] | bool | None
    transpose: bool | None

class _Named(TypedDict, total=False):
    name: _Text | None

class _Grouped(TypedDict, total=False):
    groups: object
    balance: bool | None

class _Training(TypedDict, total=False):
    extra: object
    kind: Literal["auto", "marks", "scans", "objects", "photographs"] | None
    seed: int | None
    device: Literal["auto", "cpu", "cuda", "mps"] | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    cuda_graph: bool | None
    threads: int | None
    workers: int | None
    cluster: _Text | None

class _TakesNetwork(TypedDict, total=False):
    network: object

class _Submitting(TypedDict, total=False):
    output: _Text | None
    allow_overlap: bool | None
    answers: Literal["auto", "labels", "probabilities"] | None

class _Pipeline(_Options, _Named, _Grouped, _Training, _TakesNetwork, _Submitting, total=False):
    effort: Literal["quick", "standard", "best"] | None
    adapt: Literal["auto", "true", "false"] | bool | None

class _Explore(_Options, total=False): ...

class _FromRecipe(TypedDict, total=False):
    recipe: _Text | None

class _OneModel(TypedDict, total=False):
    folds: int | None

class _BaselineRecipe(TypedDict, total=False):
    components: float | None
    forest_components: float | None
    blur: float | None
    grid_rows: int | None
    max_rows: int | None
    neighbors: int | Sequence[int] | str | None
    votes: Literal["uniform", "distance"] | None
    svm_c: float | Sequence[float] | str | None
    svm_gamma: _Text | Sequence[_Text] | None
    trees: int | Sequence[int] | str | None
    depths: int | Sequence[int] | str | None

class _Baseline(_Options, _Named, _Grouped, _Training, _FromRecipe, _OneModel, _BaselineRecipe, total=False):
    model: Literal["svm", "forest", "knn", "all"] | None

class _Continuing(TypedDict, total=False):
    init: _Text | None

class _NetworkRecipe(TypedDict, total=False):
    layers: _Text | None
    width: float | None
    dropout: float | None
    standardize: bool | None
    epochs: float | None
    min_steps: int | None
    batch_size: int | None
    focus: float | None
    optimizer: Literal["muon", "adam", "adamw", "sgd"] | None
    learning_rate: float | None
    muon_rate: float | None
    momentum: float | None
    weight_decay: float | None
    label_smoothing: float | None
    schedule: Literal["constant", "linear", "cosine", "step", "plateau"] | None
    warmup: float | None
    decay_factor: float | None
    decay_epochs: int | None
    min_rate: float | None
    monitor: Literal["accuracy", "loss"] | None
    patience: int | None
    keep_best: bool | None
    augment: bool | None
    augment_strength: float | None
    ground: Literal["black", "dark", "light", "none"] | None
    flip: bool | None
    rotate: float | None
    shift: float | None
    zoom: float | None
    stretch: float | None
    shear: float | None
    bend: float | None
    stroke: float | None
    crumble: float | None
    cut: float | None
    scratch: float | None
    fade: float | None
    settle_steps: int | None
    tta: int | None

class _Mlp(
    _Options,
    _Named,
    _Grouped,
    _Training,
    _FromRecipe,
    _OneModel,
    _TakesNetwork,
    _Continuing,
    _NetworkRecipe,
    total=False,
): ...
class _Cnn(
    _Options,
    _Named,
    _Grouped,
    _Training,
    _FromRecipe,
    _OneModel,
    _TakesNetwork,
    _Continuing,
    _NetworkRecipe,
    total=False,
): ...

class _Aimed(TypedDict, total=False):
    aim: _Text | None

class _Ablate(_Options, _Named, _Grouped, _Training, _FromRecipe, _TakesNetwork, _Aimed, _NetworkRecipe, total=False):
    vary: _Text | Sequence[_Text] | None
    seeds: int | None

class _Search(_Options, _Named, _Grouped, _Training, _TakesNetwork, _Aimed, _NetworkRecipe, total=False):
    recipe: _Text | None
    space: Literal["default", "architecture"] | None
    trials: int | None
    minutes: float | None
    study: _Text | None

class _Ensemble(_Options, _Named, _Grouped, _Training, _TakesNetwork, _NetworkRecipe, total=False):
    recipe: _Text | Sequence[_Text] | None
    members: int | None
    study: _Text | None
    runs: _Text | Sequence[_Text] | None
    method: Literal["auto", "greedy", "all", "top-k"] | None
    top_k: int | None
    refit: bool | None

class _UsesModel(TypedDict, total=False):
    model: _Text | None

class _Adapt(_Options, _Named, _UsesModel, _Grouped, _Training, _TakesNetwork, total=False):
    to: _Text | None

class _Compare(_Options, _Named, _Grouped, total=False): ...

class _Promote(_Options, _Named, _Grouped, total=False):
    model: _Text | None
    min_accuracy: float | None
    force: bool | None

class _Submit(_Options, _Named, _UsesModel, _Submitting, total=False): ...
class _Evaluate(_Options, _Named, _UsesModel, total=False): ...

class _Predict(_Options, _Named, _UsesModel, total=False):
    inputs: object
    output: _Text | None
    figure: _Text | None

class _Export(_Options, _Named, _UsesModel, total=False):
    output: _Text | None

def pipeline(given: object = None, /, **options: Unpack[_Pipeline]) -> Result:
    """Run everything: explore, baseline, mlp, cnn, search, ensemble, promote, adapt, compare and submit."""

def explore(given: object = None, /, **options: Unpack[_Explore]) -> Result:
    """Report class balance, samples, pixel statistics, duplicates and overlap between splits."""

def baseline(given: object = None, /, **options: Unpack[_Baseline]) -> Result:
    """Tune and fit KNN, an SVM or a random forest."""

def mlp(given: object = None, /, **options: Unpack[_Mlp]) -> Result:
    """Train a dense network."""

def cnn(given: object = None, /, **options: Unpack[_Cnn]) -> Result:
    """Train a convolutional network."""

def ablate(given: object = None, /, **options: Unpack[_Ablate]) -> Result:
    """Measure what each value of some settings changes, one setting at a time, over several seeds."""

def search(given: object = None, /, **options: Unpack[_Search]) -> Result:
    """Search for better settings with Optuna. Running it again resumes the study."""

def ensemble(given: object = None, /, **options: Unpack[_Ensemble]) -> Result:
    """Train members or take finished runs, blend them, and register the result."""

def adapt(given: object = None, /, **options: Unpack[_Adapt]) -> Result:
    """Tune a model to one split's images, without their labels."""

def compare(given: object = None, /, **options: Unpack[_Compare]) -> Result:
    """Rank the runs on one dataset, and say which cannot be told apart from the best."""

def promote(given: object = None, /, **options: Unpack[_Promote]) -> Result:
    """Move the champion alias to a model, if it beats the one that holds it."""

def submit(given: object = None, /, **options: Unpack[_Submit]) -> Result:
    """Write the Kaggle submission."""

def evaluate(given: object = None, /, **options: Unpack[_Evaluate]) -> Result:
    """Report on a logged model with any labelled data."""

def predict(given: object = None, /, **options: Unpack[_Predict]) -> Result:
    """Label pictures, folders of pictures, or tables of pixels."""

def export(given: object = None, /, **options: Unpack[_Export]) -> Result:
    """Write a model as one ONNX file: uint8 images in, and calibrated probabilities out."""

main = pipeline
__all__ = [
    "DigitlabError",
    "ablate",
    "adapt",
    "baseline",
    "cnn",
    "compare",
    "ensemble",
    "evaluate",
    "explore",
    "export",
    "load_networks",
    "main",
    "mlp",
    "pipeline",
    "predict",
    "promote",
    "search",
    "submit",
]
