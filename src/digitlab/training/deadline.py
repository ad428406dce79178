"""Measures the step rate, and limits the step count so that training ends by a deadline."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from digitlab.training.loop_state import LoopState

_WARMUP_STEPS = 5  # kernel selection and CUDA graph capture make these slow
_WINDOW_COUNT = 10  # the rate is measured over this many recent windows of steps
# Fractions of the time between the start of training and the deadline.
_WINDOW_FRACTION = 0.01
_MAX_WARMUP_FRACTION = 0.1
_MAX_OBSERVATION_FRACTION = 0.25  # after this, fewer than `_WINDOW_COUNT` windows suffice
_FORWARD_PASS_COST = 1 / 3  # of a training step


class DeadlineMonitor:
    def __init__(self, deadline: float, val_batches: float, final_batches: int, synchronize: Callable[[], None]):
        """Forward passes over `val_batches` end each epoch, and over `final_batches` more the last one."""
        self._deadline, self._synchronize = deadline, synchronize
        self._val_batches, self._final_batches = val_batches, final_batches
        self._start_time = self._window_start_time = time.time()
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW_COUNT)
        self._epoch_end_seconds: deque[float] = deque(maxlen=3)
        self._warmup_steps = _WARMUP_STEPS
        self._window_steps, self._window_size = 0, 1

    def record_epoch_end(self, seconds: float) -> None:
        """`seconds` is the time between two epochs, which is not part of any step."""
        self._epoch_end_seconds.append(seconds)
        self._window_start_time += seconds

    def record_step(self, state: LoopState) -> int | None:
        """Returns a new value for `state.step_limit`, or None if it should stay as it is."""
        self._window_steps += 1
        if self._window_steps < self._window_size:
            return None
        self._synchronize()  # a GPU runs behind the host
        now, available_seconds = time.time(), self._deadline - self._start_time
        step_seconds = max(1e-9, (now - self._window_start_time) / self._window_steps)
        self._window_start_time, self._window_steps = now, 0
        if self._warmup_steps:
            is_overdue = now - self._start_time > _MAX_WARMUP_FRACTION * available_seconds
            self._warmup_steps = 0 if is_overdue else self._warmup_steps - 1
            return None
        self._step_seconds.append(step_seconds)
        self._window_size = math.ceil(min(_WINDOW_FRACTION * available_seconds / step_seconds, 4 * self._window_size))
        self._window_size = max(1, self._window_size)
        is_early = now - self._start_time < _MAX_OBSERVATION_FRACTION * available_seconds
        if state.step == state.step_count or (is_early and len(self._step_seconds) < _WINDOW_COUNT):
            return None
        epoch_steps = state.get_remaining_epoch_steps()
        # The first change needs an overrun even at the fastest recent rate, so that noise changes no result.
        if state.step_limit is None and self._count_feasible_steps(epoch_steps, min) >= sum(epoch_steps):
            return None
        step_limit = state.step + max(1, self._count_feasible_steps(epoch_steps, statistics.median))
        return step_limit if step_limit != state.step_count else None

    def _count_feasible_steps(self, epoch_steps: list[int], aggregate: Callable[[Sequence[float]], float]) -> int:
        step_seconds = aggregate(self._step_seconds)
        forward_seconds = _FORWARD_PASS_COST * step_seconds
        epoch_end_seconds = aggregate(self._epoch_end_seconds or [self._val_batches * forward_seconds])
        remaining_seconds = self._deadline - time.time() - self._final_batches * forward_seconds
        feasible_count = 0
        for step_count in epoch_steps:
            remaining_seconds -= epoch_end_seconds
            if remaining_seconds < step_count * step_seconds:
                return feasible_count + int(max(0, remaining_seconds) / step_seconds)
            remaining_seconds -= step_count * step_seconds
            feasible_count += step_count
        return feasible_count
