"""The training loop, with validation, early stopping, divergence checks, a deadline and resume checkpoints."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from digitlab.data.image_view import Images
from digitlab.errors import TrainingError
from digitlab.planning.cost import plan_epochs
from digitlab.training.cpu_contention import monitor_cpu_contention
from digitlab.training.cuda_graph import StepSchedule, capture_cuda_graph
from digitlab.training.deadline import DeadlineMonitor
from digitlab.training.device_images import DeviceImages, StreamedImages, create_device_images
from digitlab.training.loop_state import LoopState
from digitlab.training.resume_state import ResumeCheckpoint, ResumeState, get_state_tensors, restore_state_tensors
from digitlab.training.step_metrics import StepMetrics
from digitlab.training.train_step import TrainStep


@dataclass(frozen=True)
class StepProgress:
    """Passed to `on_step` after every step. `scores` is set at the end of an epoch.

    A resumed training first repeats the `scores` of its earlier epochs.
    """

    step: int
    steps: int
    scores: dict[str, float] | None = None


@dataclass(frozen=True)
class LoopOptions:
    deadline: float | None = None  # a `time.time()` value
    resume_checkpoint: ResumeCheckpoint | None = None
    # Further scores of each epoch, from its validation probabilities.
    score_validation: Callable[[np.ndarray], dict[str, float]] | None = None


@dataclass(frozen=True)
class TrainingResult:
    network: nn.Module
    history: list[dict[str, float]]
    kept_epoch: int
    seconds: float
    images_seen: int
    step_metrics: list[dict[str, float]]
    step_count: int
    is_shortened: bool  # whether the deadline changed the schedule


def run_epochs(
    train_step: TrainStep,
    validation: tuple[Images, np.ndarray],
    on_step: Callable[[StepProgress], None],
    early_stopping: tuple[Images, np.ndarray] | None = None,
    options: LoopOptions | None = None,
) -> TrainingResult:
    hardware = train_step.hardware
    with monitor_cpu_contention(hardware.threads if hardware.device == "cpu" else 1) as check_contention:

        def after_step(progress: StepProgress) -> None:
            check_contention()
            on_step(progress)

        return _TrainingLoop(train_step, validation, after_step, early_stopping, options or LoopOptions()).run()


class _TrainingLoop:
    def __init__(
        self,
        train_step: TrainStep,
        validation: tuple[Images, np.ndarray],
        on_step: Callable[[StepProgress], None],
        early_stopping: tuple[Images, np.ndarray] | None,
        options: LoopOptions,
    ) -> None:
        recipe, device = train_step.recipe, train_step.hardware.device
        self.train_step, self.recipe, self.on_step, self.options = train_step, recipe, on_step, options
        self.validation = create_device_images(validation[0], device), validation[1]
        self.early_stopping = (
            (create_device_images(early_stopping[0], device), early_stopping[1]) if early_stopping else None
        )
        self.state = LoopState(plan_epochs(recipe, len(train_step.labels)))
        self.relabel_interval = train_step.get_relabel_interval(self.state.step_count)
        self.batch_indices = torch.empty(0)  # of the current epoch
        self.best_weights: dict[str, torch.Tensor] = {}
        self.step_metrics = StepMetrics(self.state.step_count)
        self.schedule = StepSchedule(max(self.state.steps_per_epoch), train_step.batch_size, device)
        self.run_step = self._build_step_function()
        self.start_time = time.perf_counter()
        self.synchronize = torch.get_device_module(device).synchronize
        self.deadline_monitor = None
        if options.deadline is not None:
            val_batches = sum(len(split[1]) for split in (validation, early_stopping) if split) / train_step.batch_size
            self.deadline_monitor = DeadlineMonitor(
                options.deadline, val_batches, recipe.settle_steps, self.synchronize
            )

    def run(self) -> TrainingResult:
        self._resume()
        train_step, state = self.train_step, self.state
        is_finished = False
        while not is_finished:
            if state.epoch_step == 0:
                state.move_anchor()
            while state.epoch_step < state.steps_per_epoch[state.epoch] and state.step < state.step_count:
                self._prepare_batches()
                self._run_steps()
            is_finished = self._finish_epoch() or state.step == state.step_count
        if train_step.loss_scaler and train_step.loss_scaler.has_diverged(state.step, is_finished=True):
            raise _build_divergence_error(state.epoch - 1)
        if self.best_weights:
            train_step.network.load_state_dict(self.best_weights)
        seconds = time.perf_counter() - self.start_time
        return TrainingResult(
            train_step.network.cpu().eval(),
            state.history,
            state.best_epoch + 1 if self.best_weights else state.epoch,
            seconds,
            state.step * train_step.batch_size,
            self.step_metrics.compute_points(),
            state.step,
            state.step_limit is not None,
        )

    def _build_step_function(self) -> Callable[[], None]:
        train_step, schedule = self.train_step, self.schedule

        def run_eager_step() -> None:
            train_step.step(*schedule.get_next_step())

        return capture_cuda_graph(run_eager_step) if train_step.hardware.cuda_graph else run_eager_step

    def _update_resolution(self) -> None:
        """A CUDA graph has static shapes, so each resolution needs its own."""
        is_low_resolution = self.state.get_progress(self.state.step) < self.recipe.low_resolution
        if is_low_resolution != self.train_step.is_low_resolution:
            self.synchronize()
            self.train_step.is_low_resolution = is_low_resolution
            self.run_step = self._build_step_function()

    def _prepare_batches(self) -> None:
        """Samples the epoch's batches at its start, and again whenever the pseudo-labels change."""
        state, train_step = self.state, self.train_step
        if is_due := self._is_relabeling_due():
            train_step.relabel(state.step / state.step_count)
        if is_due or state.epoch_step == 0:
            # A fractional last epoch takes the start of a whole one. A smaller sample would have only the hardest rows.
            step_count = state.steps_per_epoch[min(state.epoch, 1)]
            self.batch_indices = train_step.sample_batches(step_count, full_epoch_steps=state.steps_per_epoch[0])

    def _is_relabeling_due(self) -> bool:
        interval = self.relabel_interval
        return interval is not None and self.state.step > 0 and self.state.step % interval == 0

    def _run_steps(self) -> None:
        """Runs until the epoch ends, relabeling is due, or the deadline changes the step count."""
        state, checkpoint = self.state, self.options.resume_checkpoint
        step_count = state.step_count
        lr_multipliers, augmentation_scales = state.compute_multipliers(self.recipe)
        batch_indices = self.batch_indices[state.epoch_step :][: len(lr_multipliers)]
        self.schedule.start_epoch(batch_indices, lr_multipliers, augmentation_scales)
        images = self.train_step.images
        host_indices = batch_indices.cpu().numpy() if isinstance(images, StreamedImages) else ()
        for index, lr_multiplier in enumerate(lr_multipliers):
            if isinstance(images, StreamedImages):
                images.load_batch(host_indices[index])
            self._update_resolution()
            self.run_step()
            state.step += 1
            state.epoch_step += 1
            state.learning_rate = self.recipe.learning_rate * lr_multiplier
            self.step_metrics.record_step(state, self.train_step.totals)
            self.on_step(StepProgress(state.step, step_count))
            if checkpoint and checkpoint.is_due():
                self._save_checkpoint(checkpoint)
            if self.deadline_monitor and (step_limit := self.deadline_monitor.record_step(state)):
                state.step_limit = step_limit
                state.move_anchor()
                return
            if self._is_relabeling_due():
                return

    def _finish_epoch(self) -> bool:
        """Scores and reports the epoch. Returns whether early stopping ends the training."""
        state, recipe, train_step = self.state, self.recipe, self.train_step
        self.synchronize()
        epoch, end_time = state.epoch, time.time()
        if state.step == state.step_count and recipe.settle_steps:
            train_step.recalibrate_batch_norm()
        scores, probabilities = _score_epoch(train_step, state.epoch_step, *self.validation)
        score = -scores["train_loss"]
        if self.early_stopping:
            loss, accuracy, _ = _evaluate_split(train_step, *self.early_stopping)
            scores |= {"early_stopping_loss": loss, "early_stopping_accuracy": accuracy}
            score = accuracy if recipe.monitor == "accuracy" else -loss
        if not math.isfinite(sum(scores.values())):
            raise _build_divergence_error(epoch)
        if train_step.loss_scaler and train_step.loss_scaler.has_diverged(state.step, is_finished=False):
            raise _build_divergence_error(epoch)
        if epoch == 0:
            state.steps_per_epoch = plan_epochs(recipe, len(train_step.labels), 1 - scores["train_accuracy"])

        pause_time = time.perf_counter()
        further_scores = self.options.score_validation(probabilities) if self.options.score_validation else {}
        further_scores |= train_step.get_epoch_metrics()
        state.history.append({"epoch": epoch + 1, **scores, "learning_rate": state.learning_rate, **further_scores})
        state.epoch_step = 0
        self.on_step(StepProgress(state.step, state.step_count, state.history[-1]))
        self.start_time += time.perf_counter() - pause_time  # excludes the time spent logging
        if self.deadline_monitor:
            self.deadline_monitor.record_epoch_end(time.time() - end_time)

        if score > state.best_score:
            state.best_score, state.best_epoch = score, epoch
            if recipe.keep_best or recipe.patience:
                self.best_weights = copy.deepcopy(train_step.network.state_dict())
        elif epoch - state.best_epoch == recipe.patience:
            return True
        elif (epoch - state.best_epoch) % recipe.decay_epochs == 0:
            state.plateau_count += 1
        return False

    def _save_checkpoint(self, checkpoint: ResumeCheckpoint) -> None:
        self.state.seconds = time.perf_counter() - self.start_time
        tensors = get_state_tensors(self.train_step)
        checkpoint.save(
            ResumeState(
                self.state, self.batch_indices, self.best_weights, self.step_metrics.snapshots, tensors
            ).serialize()
        )

    def _resume(self) -> None:
        checkpoint = self.options.resume_checkpoint
        if not checkpoint or not (content := checkpoint.load()):
            return
        stored = ResumeState.deserialize(content)
        if stored.loop.step_limit is not None and self.options.deadline is None:
            return  # without a deadline, the result must be that of the full schedule
        if not restore_state_tensors(self.train_step, stored.tensors):
            return
        state = self.state = stored.loop
        self.batch_indices = stored.batch_indices.to(self.train_step.hardware.device)
        self.best_weights, self.step_metrics.snapshots = stored.best_weights, stored.step_snapshots
        checkpoint.report_resume(state.step, state.step_count)
        for scores, end_step in zip(state.history, itertools.accumulate(state.steps_per_epoch), strict=False):
            self.on_step(StepProgress(end_step, state.step_count, scores))
        self.start_time = time.perf_counter() - state.seconds


def _build_divergence_error(epoch_index: int) -> TrainingError:
    return TrainingError(
        f"the loss became NaN or infinite in epoch {epoch_index + 1}: "
        "lower learning_rate or muon_rate, or set precision to fp32"
    )


def _score_epoch(
    train_step: TrainStep, step_count: int, images: DeviceImages, labels: np.ndarray
) -> tuple[dict[str, float], np.ndarray]:
    """Returns the epoch's metrics and validation probabilities. Unlike a step, it synchronizes with the device."""
    train_loss, train_accuracy = (train_step.totals / step_count).tolist()
    train_step.totals.zero_()
    val_loss, val_accuracy, probabilities = _evaluate_split(train_step, images, labels)
    scores = {
        "train_loss": train_loss,
        "train_accuracy": train_accuracy,
        "val_loss": val_loss,
        "val_accuracy": val_accuracy,
    }
    return scores, probabilities


def _evaluate_split(train_step: TrainStep, images: DeviceImages, labels: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Returns the loss, the accuracy and the probabilities."""
    logits = train_step.predict_logits(images).cpu()
    if train_step.loss_scaler and not logits.isfinite().all():  # the exported model is fp32, where it may not overflow
        logits = train_step.predict_logits(images, is_exact=True).cpu()
    targets = torch.from_numpy(labels).long()
    accuracy = (logits.argmax(1) == targets).double().mean().item()
    return functional.cross_entropy(logits, targets).item(), accuracy, logits.softmax(1).numpy()
