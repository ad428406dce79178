"""`TrainStep`: batch sampling, augmentation, the forward and backward passes and the optimizer update."""

import contextlib
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.image_view import Images
from digitlab.data.shape import Shape
from digitlab.planning.architecture import choose_low_resolution_shape
from digitlab.training.augmentation import Augmentation
from digitlab.training.device import DTYPES, use_fast_kernels
from digitlab.training.device_images import DeviceImages, StreamedImages, create_device_images, split_batches
from digitlab.training.introspection import choose_memory_format, find_head
from digitlab.training.loss_scaling import BufferSnapshot, LossScaler
from digitlab.training.optimizers import build_optimizers

EVAL_BATCH_SIZE = 256
MIN_UNCERTAINTY = 0.05  # easy rows are still sampled, so that the network does not forget them


class TrainStep:
    """A network, its optimizers and its training data, all on the device. No method synchronizes with CUDA.

    The exception is `StreamedImages`, which are too large for the device: their `load_batch` must precede each `step`.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: NetworkRecipe,
        images: Images,
        labels: np.ndarray,
        hardware: Hardware,
        balance: bool = False,
    ) -> None:
        self.recipe, self.hardware = recipe, hardware
        device = torch.device(hardware.device)
        self.images = create_device_images(images, device)
        self.labels = torch.from_numpy(labels).to(device, torch.int64)
        self.network = network.to(device)
        self.memory_format = choose_memory_format(network, self.images[:2])
        head = find_head(network, self.images[:2])
        self.optimizers = build_optimizers(network, head, recipe, DTYPES[hardware.precision])
        self.batch_size = min(recipe.batch_size, len(labels))
        is_streamed = isinstance(self.images, StreamedImages)
        # Where memory is scarce, validation must not need more of it than a step.
        self.eval_batch_size = min(EVAL_BATCH_SIZE, self.batch_size) if is_streamed else EVAL_BATCH_SIZE
        shape = Shape.from_images(images)
        self.augmentation = Augmentation(recipe, shape, device)
        self.low_resolution_shape = choose_low_resolution_shape(recipe, shape)
        self.is_low_resolution = False  # a captured CUDA graph keeps the value that it had
        self.uncertainty = torch.ones(len(labels), device=device)
        self.totals = torch.zeros(2, device=device)
        self.loss_scaler = None
        if hardware.precision == "fp16":
            self.loss_scaler = LossScaler(self.batch_size, device)
            class_count = self._count_classes()
            # The loss and accuracy of the last batch with a finite loss; at first, those of uniform probabilities.
            self._last_metrics = torch.tensor([math.log(class_count), 1 / class_count], device=device)
        # Fully balanced oversampling would overfit rare classes. So rows are weighted by 1 / sqrt(class count), and
        # logit adjustment (Menon et al., 2021) corrects the remaining imbalance.
        self.sampling_weights = self.logit_adjustment = None
        if balance:
            class_counts = torch.from_numpy(np.bincount(labels, minlength=self._count_classes()))
            sqrt_counts = class_counts.clamp(min=1).sqrt().to(device)
            self.sampling_weights, self.logit_adjustment = 1 / sqrt_counts[self.labels], sqrt_counts.log()

    def get_state_tensors(self) -> list[torch.Tensor]:
        """Every tensor outside the network that training updates. Only pseudo-labels change `labels`."""
        tensors = [self.labels, self.uncertainty, self.totals]
        if self.loss_scaler:
            tensors += [self._last_metrics, *self.loss_scaler.get_state_tensors()]
        return tensors + [tensor for optimizer in self.optimizers for tensor in optimizer.get_state_tensors()]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.network(
            images if self.memory_format == torch.channels_last else images.contiguous()
        )
        return logits

    def _count_classes(self) -> int:
        return self.predict_logits(self.images[:2]).shape[1]

    def get_epoch_metrics(self) -> dict[str, float]:
        """What a subclass adds to each epoch's scores."""
        return {}

    def get_relabel_interval(self, step_count: int) -> int | None:
        """The steps between calls of `relabel` in a training of `step_count` steps, or None for no calls."""
        return None

    def relabel(self, progress: float) -> None:
        """Updates any pseudo-labels. `progress` is the fraction of the training that is done."""

    def sample_batches(self, step_count: int, full_epoch_steps: int) -> torch.Tensor:
        """Samples row indices of shape (`step_count`, batch size), weighted by uncertainty (hard-example sampling).

        Without class balancing, it samples without replacement from enough copies of the data for `full_epoch_steps`.
        """
        row_count, batch_size = len(self.labels), self.batch_size
        if self.sampling_weights is not None:
            weights = self.sampling_weights * (self.uncertainty + MIN_UNCERTAINTY)
            return weights.multinomial(step_count * batch_size, replacement=True).view(step_count, batch_size)
        copy_count = math.ceil(full_epoch_steps * batch_size / row_count)
        uniform = torch.rand(copy_count, row_count, device=self.uncertainty.device)
        sampling_keys = uniform.log() / (self.uncertainty + MIN_UNCERTAINTY)
        rows = sampling_keys.flatten().topk(step_count * batch_size).indices % row_count
        return rows[torch.randperm(len(rows), device=rows.device)].view(step_count, batch_size)

    def step(self, rows: torch.Tensor, lr_multiplier: torch.Tensor, augmentation_scale: torch.Tensor) -> None:
        """For CUDA graph replay, all per-step inputs are tensors and all state is updated in place."""
        pixels = (
            self.images.get_batch() if isinstance(self.images, StreamedImages) else self.images.index_select(0, rows)
        )
        images, labels = pixels / 255, self.labels.index_select(0, rows)
        if self.recipe.augment:
            images = self.augmentation(images, augmentation_scale)
        if self.is_low_resolution:
            images = functional.interpolate(images, self.low_resolution_shape.image_size, mode="bilinear")
        snapshot = BufferSnapshot(self.network) if self.loss_scaler else None
        with use_fast_kernels(self.hardware):
            logits = self.forward(images)
        logits = logits.float() if self.logit_adjustment is None else logits.float() + self.logit_adjustment
        loss = self._compute_loss(logits, labels, rows)
        metrics = torch.stack([loss.detach(), (logits.detach().argmax(1) == labels).mean(dtype=torch.float32)])
        overflow = None
        if self.loss_scaler and snapshot:
            overflow = self.loss_scaler.compute_gradients(loss, logits, self.network)
            snapshot.restore_if(overflow)
            metrics = self._last_metrics.copy_(torch.where(metrics[0] < math.inf, metrics, self._last_metrics))
        else:
            loss.backward()
        self._update_weights(lr_multiplier, overflow)
        self.totals += metrics
        if self.recipe.focus:
            logits = logits.detach()
            target_logits = logits.gather(1, labels[:, None])
            max_other_logits = logits.scatter(1, labels[:, None], -math.inf).amax(1, keepdim=True)
            uncertainty = (max_other_logits - target_logits).sigmoid().squeeze(1)
            if overflow is not None:
                uncertainty = torch.where(overflow, self.uncertainty.index_select(0, rows), uncertainty)
            self.uncertainty.index_copy_(0, rows, uncertainty)

    def _compute_loss(self, logits: torch.Tensor, labels: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing)

    def _update_weights(self, lr_multiplier: torch.Tensor, overflow: torch.Tensor | None) -> None:
        is_skipped = False
        # On MPS, the fused optimizers of older torch releases ignore or reject `found_inf`. MPS has no graph to replay.
        if overflow is not None and overflow.device.type == "mps":
            is_skipped, overflow = bool(overflow), None
        for optimizer in self.optimizers:
            if not is_skipped:
                optimizer.step(lr_multiplier, overflow)
            for weight in optimizer.weights:
                weight.grad = None

    @torch.no_grad()
    def recalibrate_batch_norm(self) -> None:
        """Updates batch norm statistics on uniformly sampled, unaugmented images, to match those at inference."""
        with use_fast_kernels(self.hardware):
            for rows in self._sample_typical_rows(self.recipe.settle_steps, self.recipe.batch_size):
                snapshot = BufferSnapshot(self.network) if self.loss_scaler else None
                logits = self.forward(self.images[rows] / 255)
                if snapshot:
                    snapshot.restore_if(~logits.isfinite().all())

    def _sample_typical_rows(self, batch_count: int, batch_size: int) -> torch.Tensor:
        return torch.randint(len(self.labels), (batch_count, batch_size), device=self.labels.device)

    @torch.inference_mode()
    def predict_logits(self, images: DeviceImages, is_exact: bool = False) -> torch.Tensor:
        self.network.eval()
        with contextlib.nullcontext() if is_exact else use_fast_kernels(self.hardware):
            logits = torch.cat([self.forward(batch / 255) for batch in split_batches(images, self.eval_batch_size)])
        self.network.train()
        return logits.float()
