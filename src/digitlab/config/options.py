"""The options of each job. A class docstring is the help text of its command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from digitlab.config.base_options import (
    JobOptions,
    ModelOptions,
    NetworkOptions,
    ObjectiveSplitOptions,
    RecipeOptions,
    SingleModelOptions,
    SubmissionOptions,
    TimeLimitOptions,
    TrainingOptions,
    UnlabeledOptions,
    ValidationOptions,
    WarmStartOptions,
)
from digitlab.config.baseline_recipe import BASELINES
from digitlab.config.fields import POSITIVE, Condition, Group, InMemory, choice, declare_setting, validate_names
from digitlab.config.recipes import (
    BASELINE_RECIPES,
    CNN_RECIPES,
    MEMBER_COUNTS,
    MEMBER_RECIPES,
    MLP_RECIPES,
    NETWORK_RECIPES,
    PROBE_RECIPES,
    STUDENT_RECIPES,
    apply_overrides,
)
from digitlab.errors import DigitlabError


@dataclass(frozen=True, kw_only=True)
class Explore(JobOptions):
    """Report class balance, samples, pixel statistics, duplicates and overlap between splits."""


@dataclass(frozen=True, kw_only=True)
class Baseline(SingleModelOptions):
    """Tune and fit KNN, an SVM or a random forest."""

    recipes = BASELINE_RECIPES
    is_cpu_only = True
    model: str = declare_setting(Group.JOB, "all", choice(*BASELINES, "all"), "Baseline model: the classifier to fit.")

    @property
    def trains_single_model(self) -> bool:
        return self.folds == 1 and self.model != "all"


@dataclass(frozen=True, kw_only=True)
class Mlp(UnlabeledOptions, TimeLimitOptions, WarmStartOptions, NetworkOptions, SingleModelOptions):
    """Train a multilayer perceptron."""

    recipes = MLP_RECIPES


@dataclass(frozen=True, kw_only=True)
class Cnn(UnlabeledOptions, TimeLimitOptions, WarmStartOptions, NetworkOptions, SingleModelOptions):
    """Train a convolutional network."""

    recipes = CNN_RECIPES


@dataclass(frozen=True, kw_only=True)
class Probe(TimeLimitOptions, RecipeOptions):
    """Fit a linear head on a pretrained backbone: the best start for a few thousand photographs."""

    recipes = PROBE_RECIPES

    @property
    def trains_single_model(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Ablate(UnlabeledOptions, ObjectiveSplitOptions, NetworkOptions, RecipeOptions):
    """Run an ablation study: vary one setting at a time, over several seeds."""

    recipes = NETWORK_RECIPES
    vary: tuple[str, ...] = declare_setting(
        Group.JOB,
        (),
        click.STRING,
        "Ablated setting: as augment=true,false or recipe=worn,mine.yaml. Repeat it, or separate with ';'.",
        separator=";",
    )
    seeds: int = declare_setting(
        Group.JOB, 3, click.IntRange(1, 1000), "Seed count: runs per value. Confidence intervals need at least 2."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build_variants()

    def build_variants(self) -> dict[str, dict[str, Any]]:
        """Returns the recipe of each variant, keyed by setting name and then by value."""
        base = self.resolve_recipe()
        variants = {}
        for text in self.vary or [""]:
            name, _, value_list = text.partition("=")
            name = name.strip().replace("-", "_")
            values = [value.strip() for value in value_list.split(",")]
            if len(set(values)) < 2 or name in variants:
                raise DigitlabError(
                    f"vary: {text!r} is invalid; name each setting once, with two or more values, as augment=true,false"
                )
            if name == "recipe":
                variants[name] = {value: self.get_recipe(value) for value in values}
            else:
                validate_names([name], self.get_recipe_settings(), "a recipe")
                variants[name] = {value: apply_overrides(base, {name: value}) for value in values}
        return variants


@dataclass(frozen=True, kw_only=True)
class Search(UnlabeledOptions, ObjectiveSplitOptions, NetworkOptions, TrainingOptions):
    """Tune hyperparameters with Optuna. Running it again resumes the study."""

    recipes = NETWORK_RECIPES
    recipe: str | None = declare_setting(
        Group.JOB, None, click.STRING, "Base recipe: the one that trials vary. Unset: the search space's default."
    )
    space: str = declare_setting(
        Group.JOB, "default", choice("default", "architecture"), "Search space: the settings to tune."
    )
    trials: int = declare_setting(
        Group.JOB,
        20,
        click.IntRange(1, 100_000),
        "Trial count: the study's total of finished trials, including earlier ones.",
    )
    minutes: float | None = declare_setting(
        Group.JOB, None, POSITIVE, "Time limit: no trial starts after this many minutes."
    )
    study: str | None = declare_setting(
        Group.TRACKING,
        None,
        click.STRING,
        "Optuna study name: an existing study is resumed. Unset: derived from the data and settings.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_recipe(self.base)

    @property
    def base(self) -> str:
        """The name of the recipe that trials vary."""
        return self.recipe or {"default": "default", "architecture": "deep-5x5"}[self.space]

    def find_unused_settings(self, **context: Any) -> dict[str, str]:
        replaced_names = ("network", "layers") if self.space == "architecture" else ()
        reason = "the architecture search space generates the layers"
        return super().find_unused_settings(**context) | dict.fromkeys(replaced_names, reason)


@dataclass(frozen=True, kw_only=True)
class Ensemble(UnlabeledOptions, NetworkOptions, TimeLimitOptions):
    """Build an ensemble from new members or finished runs, and register it."""

    recipes = NETWORK_RECIPES
    recipe: tuple[str, ...] = declare_setting(
        Group.JOB,
        (),
        click.STRING,
        "Member recipes: assigned round-robin. Unset: the defaults for the image type.",
        separator=",",
        unused_if=[
            Condition(lambda options: len(options.recipe) > options.member_count, "it lists more recipes than members")
        ],
    )
    members: int | None = declare_setting(
        Group.JOB,
        None,
        click.IntRange(1, 1000),
        "Ensemble size: the members to train. Unset: 8, or 2 for objects and photographs.",
        unused_if=[Condition(lambda options: options.runs, "the runs are the members")],
    )
    study: str | None = declare_setting(
        Group.JOB, None, click.STRING, "Optuna study: adds members with the settings of its best trials."
    )
    runs: tuple[str, ...] = declare_setting(
        Group.JOB,
        (),
        click.STRING,
        "Existing members: IDs of finished runs to blend instead of training.",
        separator=",",
    )
    method: str = declare_setting(
        Group.JOB,
        "auto",
        choice("auto", "greedy", "all", "top-k"),
        "Weighting method: auto is greedy, unless another clearly scores better in validation.",
    )
    top_k: int = declare_setting(
        Group.JOB,
        3,
        click.IntRange(1, 1000),
        "Top-k size: the members that the top-k method keeps.",
        unused_if=[Condition(lambda options: options.method not in ("top-k", "auto"), "the method is {method}")],
    )
    refit: bool = declare_setting(
        Group.JOB,
        False,
        click.BOOL,
        "Refit on all data: retrains the selected members on all rows, including the validation set.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.runs and (self.recipe or self.study or self.overrides):
            raise DigitlabError(
                "runs: cannot be combined with recipe, study or recipe settings; finished runs are blended unchanged"
            )
        for name in self.recipe or MEMBER_RECIPES[self.profile.kind]:
            self.get_recipe(name)

    @property
    def member_count(self) -> int:
        return self.members or max(MEMBER_COUNTS[self.profile.kind], len(self.recipe))

    @property
    def skips_training(self) -> bool:
        return bool(self.runs) and not self.refit


@dataclass(frozen=True, kw_only=True)
class Compare(ValidationOptions):
    """Rank the runs on one dataset, and mark those statistically tied with the best."""


@dataclass(frozen=True, kw_only=True)
class Promote(ValidationOptions):
    """Move the champion alias to a model, if it outperforms the current champion."""

    model: str | None = declare_setting(
        Group.MODEL, None, click.STRING, "Challenger model: a model URI or run ID. Unset: the best registered version."
    )
    min_accuracy: float | None = declare_setting(
        Group.JOB,
        None,
        click.FloatRange(0, 1),
        "Minimum validation accuracy: as a fraction.",
        unused_if=[Condition(lambda options: options.force, "force skips every comparison")],
    )
    force: bool = declare_setting(
        Group.JOB, False, click.BOOL, "Forced promotion: promotes even a model that is not better, and records that."
    )
    require_promotion: bool = declare_setting(
        Group.JOB, False, click.BOOL, "Required promotion: the command exits with status 3 if the gate declines."
    )

    @property
    def uses_model_holdout(self) -> bool:
        return bool(self.model)


@dataclass(frozen=True, kw_only=True)
class Adapt(NetworkOptions, TrainingOptions, ModelOptions):
    """Adapt a model to one split's unlabeled images by semi-supervised self-training."""

    to: str = declare_setting(
        Group.JOB, "test", click.STRING, "Target split: its images are used without their labels."
    )


@dataclass(frozen=True, kw_only=True)
class Distill(UnlabeledOptions, NetworkOptions, TimeLimitOptions, RecipeOptions, ModelOptions):
    """Distill a model, by default the champion, into one small network."""

    recipes = STUDENT_RECIPES

    @property
    def trains_single_model(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Submit(SubmissionOptions, ModelOptions):
    """Write the Kaggle submission."""


@dataclass(frozen=True, kw_only=True)
class Evaluate(ModelOptions):
    """Evaluate a logged model on any labeled data."""


@dataclass(frozen=True, kw_only=True)
class Predict(ModelOptions):
    """Classify image files, directories of images, or tables of pixels."""

    inputs: tuple[str, ...] | InMemory = declare_setting(
        Group.JOB,
        (),
        click.STRING,
        "Inputs: the files and directories to classify.",
        separator="\n",
        accepts_object=True,
    )
    output: str | None = declare_setting(
        Group.JOB, None, click.STRING, "Output path: a CSV file for every label and probability."
    )
    figure: str | None = declare_setting(
        Group.JOB, None, click.STRING, "Figure path: a PNG of the preprocessed inputs beside their probabilities."
    )
    review_count: int | None = declare_setting(
        Group.JOB,
        None,
        click.IntRange(1, 10_000),
        "Active learning: writes this many images, those most worth labeling, to review.csv.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inputs:
            raise DigitlabError("inputs: is empty; expected at least one image file, directory or table")


@dataclass(frozen=True, kw_only=True)
class Export(ModelOptions):
    """Write a model as one ONNX file: uint8 images in, and calibrated probabilities out."""

    output: str = declare_setting(Group.JOB, "model.onnx", click.STRING, "Output path: the ONNX file to write.")
    quantize: str = declare_setting(
        Group.JOB, "none", choice("none", "int8"), "Quantization: int8 stores the weights in a quarter of the size."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (suffix := Path(self.output).suffix).lower() not in ("", ".onnx"):
            raise DigitlabError(f"output: {self.output!r} ends in {suffix}, but export writes only ONNX; use .onnx")


@dataclass(frozen=True, kw_only=True)
class Pipeline(UnlabeledOptions, SubmissionOptions, NetworkOptions, TimeLimitOptions):
    """Run every step, from exploring the data to a promoted model and a submission."""

    effort: str = declare_setting(
        Group.JOB,
        "standard",
        choice("quick", "standard", "best"),
        "Compute budget: a preset of the plan, for when --minutes is unset.",
        unused_if=[Condition(lambda options: options.minutes, "--minutes sets the budget")],
    )
    recipe: str | None = declare_setting(
        Group.JOB, None, click.STRING, "Reproduced run: the ID of a pipeline run whose options and plan to repeat."
    )
    pretrained: str = declare_setting(
        Group.MODEL,
        "auto",
        choice("auto", "true", "false"),
        "Pretrained backbones: auto tries them on anything but handwriting, if their weights can be had.",
    )
    backbone: str | None = declare_setting(
        Group.MODEL,
        None,
        click.STRING,
        "Pretrained backbone: timm:NAME, or a directory of weights, to try instead of the default ones.",
        unused_if=[Condition(lambda options: options.pretrained == "false", "pretrained is false")],
    )
    adapt: str = declare_setting(
        Group.JOB,
        "auto",
        choice("auto", "true", "false"),
        "Domain adaptation: self-training on the unlabeled test images. auto adapts if it detects distribution shift.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipe and self.origin.measurements is None:
            raise DigitlabError(f"recipe: {self.recipe!r} is invalid; expected the ID of a pipeline run")


JOBS: dict[str, type[JobOptions]] = {
    job.__name__.lower(): job
    for job in (
        Pipeline,
        Explore,
        Baseline,
        Mlp,
        Cnn,
        Probe,
        Ablate,
        Search,
        Ensemble,
        Adapt,
        Distill,
        Compare,
        Promote,
        Submit,
        Evaluate,
        Predict,
        Export,
    )
}
