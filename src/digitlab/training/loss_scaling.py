"""Dynamic loss scaling for fp16. All state is in device tensors, so that a CUDA graph can replay it."""

import math

import torch
from torch import nn

# fp16 overflows at 2**16. The margin covers the change of the gradient norm from one batch to the next.
_TARGET_GRADIENT_NORM = 2.0**12
_INITIAL_LOSS_SCALE = 2.0**10
_MIN_LOGIT_GRADIENT, _MAX_LOGIT_GRADIENT = 2.0**-20, 2.0**14
_MAX_LOSS_SCALE = 2.0**100  # finite in fp32 when the logit gradients are all 0
_BACKOFF_FACTOR = 2.0**-4
_LIMIT_GROWTH_FACTOR = 2.0 ** (1 / 25)  # undoes one backoff in 100 steps
# `overflow_level` gains 1 for a skipped step and loses this for any other, so it grows if over 20% are skipped.
_OVERFLOW_LEVEL_DECAY = 0.25
_MAX_OVERFLOW_LEVEL = 12  # more backoffs than span the range of the scale


class LossScaler:
    """Scales each batch so that its largest logit gradient has a given magnitude, and adapts that magnitude.

    `torch.amp.GradScaler` adapts the scale itself. On easy data the loss varies by 1e6 between batches, so one scale
    either underflows on the easy batches or overflows on the few hard ones, which matter most.
    """

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self._logit_gradient = torch.full((), _INITIAL_LOSS_SCALE / batch_size, device=device)
        self._limit = torch.full((), _MAX_LOGIT_GRADIENT, device=device)
        self._overflow_level = torch.zeros((), device=device)
        self.skipped_step_count = torch.zeros((), dtype=torch.int64, device=device)

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [self._logit_gradient, self._limit, self._overflow_level, self.skipped_step_count]

    def compute_gradients(self, loss: torch.Tensor, logits: torch.Tensor, network: nn.Module) -> torch.Tensor:
        """Sets the unscaled `grad` of each parameter. Returns a boolean scalar: whether the step overflowed."""
        (logit_gradients,) = torch.autograd.grad(loss, logits)
        scale = (self._logit_gradient / logit_gradients.abs().amax()).clamp(max=_MAX_LOSS_SCALE)
        logits.backward(logit_gradients * scale)
        gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        torch._foreach_div_(gradients, scale)
        is_loss_finite = loss.detach() < math.inf
        overflow = ~(is_loss_finite & (norm < math.inf))
        self._update_state(norm, overflow, is_loss_finite)
        return overflow

    def _update_state(self, norm: torch.Tensor, overflow: torch.Tensor, is_loss_finite: torch.Tensor) -> None:
        # An activation's gradient can overflow while `norm` is small, so an overflow also lowers the limit on growth.
        # A lower scale cannot prevent an overflow in the forward pass.
        limit = torch.where(
            overflow & is_loss_finite, self._logit_gradient * _BACKOFF_FACTOR, self._limit * _LIMIT_GROWTH_FACTOR
        )
        self._limit.copy_(limit.clamp(_MIN_LOGIT_GRADIENT, _MAX_LOGIT_GRADIENT))
        growth = torch.where(overflow | (norm == 0), 1.0, (_TARGET_GRADIENT_NORM / norm).clamp(_BACKOFF_FACTOR, 2))
        self._logit_gradient.copy_((self._logit_gradient * growth).minimum(self._limit).clamp(min=_MIN_LOGIT_GRADIENT))
        self._overflow_level.add_(torch.where(overflow, 1.0, -_OVERFLOW_LEVEL_DECAY)).clamp_(min=0)
        self.skipped_step_count += overflow

    def has_diverged(self, step_count: int, is_finished: bool) -> bool:
        """Whether overflows persist despite the backoff, or skipped most steps of a short run. Synchronizes."""
        if is_finished and 2 * self.skipped_step_count.item() > step_count:
            return True
        return self._overflow_level.item() > _MAX_OVERFLOW_LEVEL


class BufferSnapshot:
    """A copy of a network's buffers, such as batch norm's statistics, which the forward pass updates in place."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._saved = {dtype: torch.cat(buffers) for dtype, buffers in self._group_buffers().items()}

    def restore_if(self, condition: torch.Tensor) -> None:
        for dtype, buffers in self._group_buffers().items():
            current, saved = torch.cat(buffers), self._saved.get(dtype)
            if saved is not None and saved.shape == current.shape:  # a custom network may allocate a cache in forward
                values = torch.where(condition, saved, current)
                torch._foreach_copy_(buffers, values.split([len(buffer) for buffer in buffers]))

    def _group_buffers(self) -> dict[torch.dtype, list[torch.Tensor]]:
        """Flat views by dtype, so that the number of kernels does not depend on the number of layers."""
        groups: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in self._network.buffers():
            if buffer.is_contiguous():  # an expanded constant cannot be written to
                groups.setdefault(buffer.dtype, []).append(buffer.detach().view(-1))
        return groups
