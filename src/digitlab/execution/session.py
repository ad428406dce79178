"""`Session`: a command's data, tracking store and executors, each initialized lazily."""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from digitlab.config.base_options import JobOptions, ObjectiveSplitOptions, TrainingOptions, ValidationOptions
from digitlab.config.debugging import is_debugging
from digitlab.config.fields import InMemory
from digitlab.console import print_line, redact_secrets
from digitlab.data.dataset import Dataset, build_dataset
from digitlab.data.input_shape import choose_input_shape
from digitlab.data.raw_data import VALIDATION_SPLIT, DataLocation, RawData, open_raw_data, resolve_location
from digitlab.data.read_options import ReadOptions
from digitlab.data.shape import Shape
from digitlab.data.source import Source
from digitlab.errors import DigitlabError
from digitlab.evaluation.metrics import LogLoss, get_metric
from digitlab.execution.executors import ExecutorProvider
from digitlab.execution.extra_data import read_extra_rows, read_unlabeled_rows
from digitlab.execution.prediction_inputs import ModelReader, fill_row_layout
from digitlab.execution.provenance import log_sources, open_job_run
from digitlab.execution.read_settings import find_last_training, get_read_options, inherit_read_options
from digitlab.execution.run_names import build_run_name
from digitlab.execution.session_options import SessionOptions
from digitlab.execution.signals import handle_termination_signals
from digitlab.execution.warm_start import WarmStart, exclude_trained_rows, read_warm_start
from digitlab.models.custom_model import validate_model_factory
from digitlab.registry.lineage import find_registered_model
from digitlab.registry.previous_split import attach_lineage
from digitlab.registry.registered_metric import inherit_metric
from digitlab.registry.task_match import LabeledHashes
from digitlab.reports.background import start_drawing_workers
from digitlab.temp_directories import remove_abandoned_directories
from digitlab.tracking import tags
from digitlab.tracking.connection import connect, get_tracking_uri, silence_mlflow, validate_reachable
from digitlab.tracking.liveness import mark_orphans
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.records import RunRecord
from digitlab.tracking.registry import RegisteredModel
from digitlab.tracking.runs import Run
from digitlab.tracking.store import STORE_ERRORS, Store

if TYPE_CHECKING:
    from digitlab.models.model_factory import ModelFactory

_HARDWARE_OPTIONS = "device", "precision", "cuda_graph", "threads", "workers"  # logged after the hardware is resolved
_JOBS_WITH_SPLIT_REPORTS = "cnn", "mlp", "probe", "baseline", "adapt", "distill", "ensemble", "pipeline"


class Session:
    """Shared by all the steps of one command."""

    def __init__(self, options: JobOptions, start_time: float | None = None) -> None:
        self.options, self.start_time = options, start_time or time.time()
        self.resolved_options = SessionOptions.from_options(options)
        self.resources = contextlib.ExitStack()
        self._open_runs: list[Run] = []
        self._providers: list[ExecutorProvider] = []  # at most one, shared with `with_training_data` copies
        self._background_providers: list[ExecutorProvider] = []
        self._raw_data: RawData | None = None

    @cached_property
    def location(self) -> DataLocation:
        location = resolve_location(self.options.data)
        print_line(
            f"Data: {location}" + (" (5,000 MNIST digits; choose your own with --data)" if location == "sample" else "")
        )
        return location

    @cached_property
    def read_options(self) -> ReadOptions:
        read_options = get_read_options(self.options)
        return inherit_read_options(read_options, self._last_training) if self._last_training else read_options

    @cached_property
    def _last_training(self) -> RunRecord | None:
        """Commands that use existing models inherit this run's settings, so that those models match the data."""
        return None if self.resolved_options.creates_models else find_last_training(self.store, self.location)

    def open_data(self, model: LoadedModel | None = None) -> RawData:
        """`model` gives the layout of flat rows, unless the data is open already."""
        if self._raw_data is None:
            read_options = fill_row_layout(self.read_options, model) if model else self.read_options
            self._raw_data = raw = self.resources.enter_context(open_raw_data(self.location, read_options))
            for note in raw.notes:
                print_line(f"  {note}")
        return self._raw_data

    def create_model_reader(self, model: LoadedModel) -> ModelReader:
        overrides = get_read_options(self.options)
        if model.manifest.is_legacy:  # these formats store `transpose` only in the run
            overrides = replace(overrides, transpose=self.read_options.transpose or overrides.transpose)
        return ModelReader(model, self.open_data(model).loader, overrides)

    @cached_property
    def source(self) -> Source:
        """At the input shape of the job's new models, or else at the hash shape."""
        source = Source.from_raw_data(self.open_data())
        if self.warm_start:
            source = source.with_shape(self.warm_start.get_input_shape(self.read_options))
        elif self.resolved_options.creates_models:
            source = source.with_shape(choose_input_shape(source, self.resolved_options.pretrained_side_length))
        sizes = ", ".join(f"{name} {len(split.images):,}" for name, split in source.splits.items())
        print_line(
            f"  {source.shape} images: {sizes}" if self.resolved_options.creates_models else f"  Images: {sizes}"
        )
        for line in source.describe_transforms() if self.resolved_options.creates_models else ():
            print_line(f"  {line}")
        return source

    @cached_property
    def dataset(self) -> Dataset:
        resolved = self.resolved_options
        dataset = attach_lineage(self.store, build_dataset(self.source, resolved.groups), resolved.name)
        for note in dataset.notes:
            print_line(f"  {note}")
        balance = resolved.balance
        if balance is None and self._last_training and self._last_training.settings.get("balance") == "true":
            print_line("  Classes are weighted equally, as in the last training; --balance false weights by frequency")
            balance = True
        metric_name = resolved.metric or LogLoss.name
        if isinstance(self.options, ValidationOptions) and not resolved.metric and dataset.registered_name:
            metric_name = inherit_metric(self.store, dataset.registered_name)
        dataset = replace(dataset, is_balanced=bool(balance), metric_name=metric_name)
        if self.warm_start:
            dataset = exclude_trained_rows(self.warm_start, dataset, resolved.folds)
        if resolved.is_training:
            dataset = _add_training_images(dataset, resolved.extra, resolved.unlabeled)
            dataset = replace(dataset, requested_kind=resolved.kind)
            print_line(
                f"  Image profile: {dataset.profile}" + ("; --kind overrides it" if resolved.kind == "auto" else "")
            )
        if metric_name != LogLoss.name:
            get_metric(dataset).validate_class_count(len(dataset.classes))
            get_metric(dataset).validate_labels(dataset.labels[dataset.is_val], "val")
        return dataset

    def with_training_data(
        self,
        shape: Shape,
        extra: str | InMemory | None = None,
        is_balanced: bool | None = None,
        unlabeled: str | InMemory | None = None,
    ) -> "Session":
        """A copy of the session for models trained with another `shape`, `extra` or class weighting.

        At another shape, it has unlabeled images only if `unlabeled` is given, because most models do not use them.
        """
        dataset = _add_training_images(self.dataset.with_shape(shape), self.resolved_options.extra or extra, unlabeled)
        if is_balanced not in (None, dataset.is_balanced):
            dataset = replace(dataset, is_balanced=bool(is_balanced))
        return self.with_dataset(dataset)

    def with_model_metric(self, model: LoadedModel) -> "Session":
        """For a model derived from `model`, whose metric applies unless `--metric` or a registered model sets one."""
        dataset, metric_name = self.dataset, model.manifest.metric_name
        if self.resolved_options.metric or dataset.registered_name or dataset.metric_name == metric_name:
            return self
        return self.with_dataset(replace(dataset, metric_name=metric_name))

    def with_dataset(self, dataset: Dataset) -> "Session":
        session = copy.copy(self)
        session.dataset = dataset
        return session

    @cached_property
    def warm_start(self) -> WarmStart | None:
        return read_warm_start(self.store, self.resolved_options.init) if self.resolved_options.init else None

    @cached_property
    def model_factory(self) -> "ModelFactory | None":
        if not self.resolved_options.network:
            return None
        from digitlab.models.model_factory import load_model_factory

        return load_model_factory(self.resolved_options.network)

    @cached_property
    def _factory_name(self) -> str:
        return validate_model_factory(self.model_factory, self.dataset) if self.model_factory else ""

    def resolve_options[AnyOptions: JobOptions](self, options: AnyOptions) -> AnyOptions:
        """Resolves `options` against the data's image profile and any warm-start or custom network."""
        fixed: dict[str, Any] = {}
        if self.warm_start:
            fixed = self.warm_start.architecture
            if self.model_factory and not fixed["made_by"]:
                raise DigitlabError(
                    f"network: would have no effect, because {self.warm_start.uri} uses built-in layers"
                )
        if SessionOptions.from_options(options).network:
            fixed |= {"layers": "", "made_by": self._factory_name}
        if (
            isinstance(options, ObjectiveSplitOptions)
            and options.aim == VALIDATION_SPLIT
            and self.dataset.is_shipped_val.any()
        ):
            options = replace(options, aim="val")
        origin = replace(options.origin, fixed=fixed, is_warm_start=self.warm_start is not None)
        origin = replace(origin, unlabeled_count=len(self.dataset.unlabeled_hashes))
        return replace(options, profile=self.dataset.profile, origin=origin)

    @cached_property
    def labeled_dataset(self) -> Dataset | None:
        """`dataset`, or None if the data has no training split with at least two classes."""
        raw = self.open_data()
        labels = raw.splits[raw.training_split].labels if raw.training_split else None
        return self.dataset if labels is not None and len(set(labels)) > 1 else None

    def find_registered_model(self) -> RegisteredModel | None:
        """The registered model that matches the dataset."""
        return find_registered_model(self.store, LabeledHashes.from_dataset(self.dataset), self.resolved_options.name)

    @cached_property
    def store(self) -> Store:
        store = connect()
        if orphan_count := mark_orphans(store):
            print_line(f"Marked {orphan_count} run(s) as KILLED, because their process exited without closing them")
        return store

    @property
    def executors(self) -> ExecutorProvider:
        """Workers hold one dataset, so a change of `dataset` stops them."""
        assert isinstance(self.options, TrainingOptions)
        if not self._providers or self._providers[0].dataset is not self.dataset:
            for provider in self._providers:
                provider.stop()
            self._providers[:] = [ExecutorProvider(self.options, self.dataset, self.store)]
        return self._providers[0]

    def add_executors(self, provider: ExecutorProvider) -> None:
        """Registers workers that run beside those of `executors`, so that they also stop when a run fails."""
        self._background_providers.append(provider)

    def stop_workers(self) -> None:
        for provider in (*self._providers, *self._background_providers):
            provider.stop()

    @contextlib.contextmanager
    def start_run(
        self,
        options: JobOptions,
        name: str,
        dataset: Dataset | None,
        resolved_settings: Mapping[str, Any] | None = None,
    ) -> Iterator[Run]:
        """Opens a job's run, nested in any open run. `resolved_settings` are derived from `options`."""
        settings = options.values() | options.parse_overrides() | dict(resolved_settings or {})
        if self.warm_start:
            settings["init"] = self.warm_start.uri  # resolved, because an alias may be reassigned
        hardware_settings = {name: settings.pop(name) for name in _HARDWARE_OPTIONS if name in settings}
        parent = self._open_runs[-1].id if self._open_runs else None
        name = build_run_name(name, options)
        name_tags = {tags.NAME: self.resolved_options.name} if self.resolved_options.name else {}
        with open_job_run(self.store, options.job, name, options.summary, parent, dataset, settings, name_tags) as run:
            self._open_runs.append(run)
            if self.model_factory and SessionOptions.from_options(options).network:
                log_sources(run, self.model_factory.sources)
            try:
                yield run
                run.log_settings(hardware_settings)
            except BaseException:
                self.stop_workers()  # first, so that no worker opens a run after its parent has closed
                raise
            finally:
                self._open_runs.pop()


def _add_training_images(dataset: Dataset, extra: str | InMemory | None, unlabeled: str | InMemory | None) -> Dataset:
    if extra and dataset.extra is None:
        dataset = replace(dataset, extra=read_extra_rows(extra, dataset))
    if unlabeled and dataset.unlabeled is None:
        dataset = replace(dataset, unlabeled=read_unlabeled_rows(unlabeled, dataset))
    return dataset


@contextlib.contextmanager
def open_session(options: JobOptions, start_time: float | None = None) -> Iterator[Session]:
    remove_abandoned_directories()
    session = Session(options, start_time)
    with convert_store_errors(), handle_termination_signals(), session.resources:
        if options.job in _JOBS_WITH_SPLIT_REPORTS:  # early, so that their imports finish before training starts
            session.resources.enter_context(start_drawing_workers())
        try:
            validate_reachable(get_tracking_uri())
            yield session
        finally:
            session.stop_workers()


@contextlib.contextmanager
def convert_store_errors() -> Iterator[None]:
    """Converts a tracking store or disk error into a one-line `DigitlabError` with secrets redacted."""
    try:
        with silence_mlflow():
            yield
    except (DigitlabError, *STORE_ERRORS) as error:
        if is_debugging():
            raise
        error_class = type(error) if isinstance(error, DigitlabError) else DigitlabError
        raise error_class(redact_secrets(" ".join(str(error).split()))[:800]) from None
