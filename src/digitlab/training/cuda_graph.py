"""CUDA graph capture and replay of the train step, which must take no arguments and have static shapes."""

from collections.abc import Callable, Iterator, Sequence

import torch

_WARMUP_STEPS = 3  # kernel selection and workspace allocation cannot happen during capture


class StepSchedule:
    """An epoch's batch indices, LR multipliers and augmentation scales, in static device tensors with a cursor."""

    def __init__(self, max_steps: int, batch_size: int, device: torch.device | str) -> None:
        self._batch_indices = torch.zeros(max_steps, batch_size, dtype=torch.int64, device=device)
        self._multipliers = torch.zeros(max_steps, 2, device=device)
        self._step_index = torch.zeros(1, dtype=torch.int64, device=device)

    def start_epoch(
        self, batch_indices: torch.Tensor, lr_multipliers: Sequence[float], augmentation_scales: Sequence[float]
    ) -> None:
        self._batch_indices[: len(batch_indices)] = batch_indices
        self._multipliers[: len(batch_indices)] = torch.tensor([lr_multipliers, augmentation_scales]).T
        self._step_index.zero_()

    def get_next_step(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the next step's row indices, LR multiplier and augmentation scale."""
        rows = self._batch_indices.index_select(0, self._step_index)[0]
        lr_multiplier, augmentation_scale = self._multipliers.index_select(0, self._step_index)[0]
        self._step_index += 1
        return rows, lr_multiplier, augmentation_scale


def capture_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that runs one `step` per call. torch advances the CUDA RNG state between replays."""

    def iterate_steps() -> Iterator[None]:
        current_stream, capture_stream = torch.cuda.current_stream(), torch.cuda.Stream()
        for _ in range(_WARMUP_STEPS):
            capture_stream.wait_stream(current_stream)
            with torch.cuda.stream(capture_stream):
                step()
            current_stream.wait_stream(capture_stream)
            yield
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture_stream):
            step()
        while True:
            graph.replay()
            yield

    return iterate_steps().__next__
