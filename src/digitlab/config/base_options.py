"""Base classes for the options that several jobs share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import click

from digitlab.config.fields import (
    Condition,
    Group,
    InMemory,
    Settings,
    choice,
    declare_setting,
    format_setting,
    validate_names,
)
from digitlab.config.image_profile import KINDS, ImageProfile
from digitlab.config.initialization import Initialization
from digitlab.config.recipes import adjust_recipes, apply_overrides, resolve_recipe
from digitlab.errors import DigitlabError

METRIC_NAMES = "log_loss", "accuracy", "balanced_accuracy", "macro_f1", "auc", "top3_accuracy", "top5_accuracy"
_SKIPS_TRAINING = Condition(lambda options: options.skips_training, "nothing is trained")
_SINGLE_MODEL = Condition(lambda options: options.trains_single_model, "there is only one model to train")
_CPU_ONLY = Condition(lambda options: options.is_cpu_only, "baselines are fitted on the CPU")


@dataclass(frozen=True, kw_only=True)
class JobOptions(Settings):
    """The options of every job. A job with `recipes` also accepts each recipe setting as an override."""

    recipes: ClassVar[Mapping[str, Any]] = {}
    overrides: dict[str, Any] = field(default_factory=dict)
    profile: ImageProfile = field(default_factory=ImageProfile)  # MNIST's profile until the data is loaded
    origin: Initialization = field(default_factory=Initialization)

    data: str | InMemory | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Dataset: a directory, archive, file or name (sample, mnist, ...). Unset: ./data if it exists, else sample.",
        accepts_object=True,
    )
    label_column: str | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Label column: a table's column name, its number from 1, first or last; or directory, for class directories.",
    )
    label_pattern: str | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Label pattern: a regular expression whose first group in a file's stem is its label.",
    )
    skip_unreadable: bool = declare_setting(
        Group.DATA, False, click.BOOL, "Damaged files: lists them and continues without them, instead of stopping."
    )
    pixel_range: tuple[float, ...] = declare_setting(
        Group.DATA,
        (),
        click.FLOAT,
        "Pixel value range: the stored values of black and white, as LOW,HIGH.",
        separator=",",
    )
    size: tuple[int, ...] = declare_setting(
        Group.DATA,
        (),
        click.IntRange(4, 512),
        "Input size: resizes images to SIDE or HEIGHTxWIDTH. Unset: the original size, if small.",
        separator="x",
    )
    colour: str = declare_setting(
        Group.DATA,
        "auto",
        choice("auto", "true", "false"),
        "Color input: auto keeps color if the training images have it.",
    )
    transpose: bool | None = declare_setting(
        Group.DATA, None, click.BOOL, "Column-major storage: transposes each image. Unset: true only for EMNIST."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pixel_range and not (len(self.pixel_range) == 2 and self.pixel_range[0] < self.pixel_range[1]):
            raise DigitlabError(
                f"pixel_range: {format_setting(self.pixel_range)} is invalid; "
                "expected two numbers as LOW,HIGH with LOW < HIGH"
            )
        if len(self.size) > 2:
            raise DigitlabError(f"size: {self.size} has {len(self.size)} values; expected SIDE or HEIGHTxWIDTH")

    @property
    def job(self) -> str:
        return type(self).__name__.lower()

    @property
    def summary(self) -> str:
        return str(type(self).__doc__)

    @property
    def skips_training(self) -> bool:
        """Whether the options turn off a job's training."""
        return False

    def find_unused_settings(self, **context: Any) -> dict[str, str]:
        """Includes the recipe settings that --network or --init fixes. Lists a subclass's options first."""
        option = "--init" if self.origin.is_warm_start else "--network"
        reasons = super().find_unused_settings(**context)
        return dict.fromkeys(self.origin.fixed, f"{option} determines it") | dict(reversed(reasons.items()))

    def get_named_recipes(self) -> dict[str, Any]:
        named_recipes = {
            name: self.origin.adjust_recipe(recipe)
            for name, recipe in adjust_recipes(self.recipes, self.profile, bool(self.origin.unlabeled_count)).items()
        }
        return named_recipes | dict(self.origin.run_recipes)

    def get_recipe(self, name: str) -> Any:
        """Returns the recipe `name`, adjusted to the image profile and with `overrides` applied."""
        return replace(resolve_recipe(name, self.get_named_recipes(), self.overrides), **self.origin.fixed)

    def get_changed_options(self) -> dict[str, Any]:
        """Returns the recipe overrides and the options that differ from their defaults."""
        declared = self.get_declared_fields()
        changed = {name: value for name, value in self.values().items() if value != declared[name].default}
        return self.parse_overrides() | {
            name: value for name, value in changed.items() if name not in self.origin.inherited_options
        }

    def parse_overrides(self) -> dict[str, Any]:
        """Parses `overrides` as recipe settings, so that `4e-3` and `0.004` compare equal."""
        if not self.overrides:
            return {}
        recipe = apply_overrides(self.recipes["default"], self.overrides)
        return {name: getattr(recipe, name) for name in self.overrides}

    @classmethod
    def get_recipe_settings(cls) -> dict[str, Any]:
        declared = cls.recipes["default"].get_declared_fields() if cls.recipes else {}
        return {name: setting for name, setting in declared.items() if name != "made_by"}

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: Initialization | None = None) -> Self:
        """A value of None means unset, so that the recipe's value applies."""
        validate_names(values, [*cls.get_declared_fields(), *cls.get_recipe_settings()], cls.__name__.lower())
        overrides = {name: value for name, value in values.items() if value is not None}
        options = {name: overrides.pop(name) for name in cls.get_declared_fields() if name in overrides}
        return cls(**options, overrides=overrides, origin=origin or Initialization())


@dataclass(frozen=True, kw_only=True)
class RegistryOptions(JobOptions):
    name: str | None = declare_setting(
        Group.TRACKING,
        None,
        click.STRING,
        "Registered model name: NAME in digitlab-NAME. Unset: matched by the dataset's images.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None and not re.fullmatch(r"[\w.-]{1,100}", self.name):
            raise DigitlabError(f"name: {self.name!r} is invalid; expected 1 to 100 letters, digits, '.', '_' or '-'")


@dataclass(frozen=True, kw_only=True)
class ValidationOptions(RegistryOptions):
    groups: str | InMemory | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Grouped splitting: a file of filename,group or id,group lines, or a column of the data's table. No group "
        "is divided between training and validation.",
        accepts_object=True,
        ignored_if=[Condition(lambda options: options.uses_model_holdout, "the model's own validation set is used")],
    )
    balance: bool | None = declare_setting(
        Group.DATA, None, click.BOOL, "Class balancing: weights all classes equally, whatever their frequency."
    )
    metric: str | None = declare_setting(
        Group.JOB,
        None,
        choice(*METRIC_NAMES),
        "Selection metric: what search, blending, compare and the gate optimize. "
        "Unset: the registered model's, or log_loss.",
    )

    @property
    def uses_model_holdout(self) -> bool:
        """Whether the job validates on a logged model's validation set instead of splitting the data."""
        return False


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ValidationOptions):
    is_cpu_only: ClassVar[bool] = False

    extra: str | InMemory | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Extra training data: labeled rows that are never used for validation.",
        accepts_object=True,
        unused_if=[_SKIPS_TRAINING],
    )
    kind: str = declare_setting(Group.DATA, "auto", choice("auto", *KINDS), "Image type: selects the default recipes.")
    seed: int = declare_setting(
        Group.OPTIMIZATION,
        0,
        click.IntRange(0, 2**31),
        "Random seed: for training only; the validation split does not depend on it.",
        ignored_if=[_SKIPS_TRAINING],
    )
    device: str = declare_setting(
        Group.HARDWARE,
        "auto",
        choice("auto", "cpu", "cuda", "mps"),
        "Device: where networks are trained.",
        ignored_if=[_SKIPS_TRAINING, _CPU_ONLY],
    )
    precision: str = declare_setting(
        Group.HARDWARE,
        "auto",
        choice("auto", "fp32", "bf16", "fp16"),
        "Mixed precision: auto is the fastest that the device supports.",
        ignored_if=[_SKIPS_TRAINING, _CPU_ONLY],
    )
    cuda_graph: bool | None = declare_setting(
        Group.HARDWARE,
        None,
        click.BOOL,
        "CUDA graph: captures and replays the training step. Unset: off for a custom network.",
        ignored_if=[_SKIPS_TRAINING, _CPU_ONLY],
    )
    threads: int = declare_setting(
        Group.HARDWARE,
        0,
        click.IntRange(0, 1024),
        "CPU threads: per model. 0 divides the cores among the workers.",
        ignored_if=[_SKIPS_TRAINING],
    )
    workers: int = declare_setting(
        Group.HARDWARE,
        0,
        click.IntRange(0, 1024),
        "Parallel workers: models trained concurrently. 0 is as many as the cores or GPUs allow.",
        ignored_if=[_SKIPS_TRAINING, _SINGLE_MODEL],
    )
    cluster: str | None = declare_setting(
        Group.HARDWARE,
        None,
        click.STRING,
        "Ray cluster: the address at which to run the workers.",
        ignored_if=[_SKIPS_TRAINING, _SINGLE_MODEL],
    )

    @property
    def trains_single_model(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(TrainingOptions):
    recipe: str = declare_setting(
        Group.JOB,
        "default",
        click.STRING,
        "Hyperparameter preset: a recipe name, a YAML file of settings, or the ID of a run to reproduce.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_recipe()

    def resolve_recipe(self) -> Any:
        return self.get_recipe(self.recipe)


@dataclass(frozen=True, kw_only=True)
class SingleModelOptions(RecipeOptions):
    folds: int = declare_setting(
        Group.JOB, 1, click.IntRange(1, 100), "K-fold cross-validation: the fold count. 1 is a single 10% holdout."
    )

    @property
    def trains_single_model(self) -> bool:
        return self.folds == 1


@dataclass(frozen=True, kw_only=True)
class TimeLimitOptions(TrainingOptions):
    minutes: float | None = declare_setting(
        Group.JOB,
        None,
        click.FloatRange(0, 100_000, min_open=True),
        "Time limit: the wall-clock minutes of the whole command. The models are sized to use them.",
        unused_if=[_SKIPS_TRAINING],
    )


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(JobOptions):
    network: str | InMemory | None = declare_setting(
        Group.MODEL,
        None,
        click.STRING,
        "Custom or pretrained network: a factory, as file.py:make or package.module:make; or timm:NAME for "
        "transfer learning.",
        accepts_object=True,
        unused_if=[_SKIPS_TRAINING],
    )


@dataclass(frozen=True, kw_only=True)
class UnlabeledOptions(JobOptions):
    unlabeled: str | InMemory | None = declare_setting(
        Group.DATA,
        None,
        click.STRING,
        "Unlabeled images: for semi-supervised training of networks. Any labels that they have are ignored.",
        accepts_object=True,
        unused_if=[_SKIPS_TRAINING],
    )


@dataclass(frozen=True, kw_only=True)
class WarmStartOptions(JobOptions):
    init: str | None = declare_setting(
        Group.MODEL, None, click.STRING, "Warm start: fine-tunes the weights of this model URI or run ID."
    )


@dataclass(frozen=True, kw_only=True)
class ObjectiveSplitOptions(JobOptions):
    aim: str = declare_setting(
        Group.JOB,
        "val",
        click.STRING,
        "Objective split: the labeled split used for model selection, such as one of held-out writers.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aim in ("test", "dig"):
            raise DigitlabError(
                f"aim: {self.aim!r} is invalid, because {self.aim} labels cannot be used for model selection; "
                "pass 'val' or another labeled split"
            )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(RegistryOptions):
    model: str | None = declare_setting(
        Group.MODEL, None, click.STRING, "Model: a model URI or run ID. Unset: the champion."
    )


@dataclass(frozen=True, kw_only=True)
class SubmissionOptions(JobOptions):
    output: str = declare_setting(Group.JOB, "submission.csv", click.STRING, "Output path: the CSV file to write.")
    allow_overlap: bool = declare_setting(
        Group.JOB, False, click.BOOL, "Leakage override: submits even if the model was trained on the test images."
    )
    answers: str = declare_setting(
        Group.JOB,
        "auto",
        choice("auto", "labels", "probabilities"),
        "Submission format: auto follows the sample submission.",
    )
