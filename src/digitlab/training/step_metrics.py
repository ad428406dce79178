"""Step-level training metrics, so that even a single epoch has a learning curve."""

import torch

from digitlab.training.loop_state import LoopState

_POINT_COUNT = 40

type StepSnapshot = tuple[dict[str, float], int, torch.Tensor]  # a point, its step in the epoch, and the totals


class StepMetrics:
    """Snapshots the running totals of a `TrainStep` on the device. Only `compute_points` synchronizes."""

    def __init__(self, step_count: int) -> None:
        self._step_count = step_count
        self.snapshots: list[StepSnapshot] = []

    def record_step(self, state: LoopState, totals: torch.Tensor) -> None:
        """`totals` holds the sums of loss and accuracy over the current epoch's steps."""
        stride = max(1, (state.step_limit or self._step_count) // _POINT_COUNT)
        epoch_step, epoch_steps = state.epoch_step, state.steps_per_epoch[state.epoch]
        if epoch_step % stride == 0 or epoch_step == epoch_steps or state.step == state.step_limit:
            epoch = state.epoch + epoch_step / epoch_steps
            point = {"step": state.step, "epoch": epoch, "learning_rate": state.learning_rate}
            self.snapshots.append((point, epoch_step, totals.clone()))

    def compute_points(self) -> list[dict[str, float]]:
        """Each point has the mean loss and accuracy of the batches since the previous point."""
        points = []
        previous_step, previous_totals = 0, torch.zeros(2)
        for point, epoch_step, totals in self.snapshots:
            loss, accuracy = ((totals.cpu() - previous_totals) / (epoch_step - previous_step)).tolist()
            points.append(point | {"train_loss": loss, "train_accuracy": min(accuracy, 1)})
            is_epoch_end = point["epoch"] % 1 == 0  # the totals are reset after each epoch
            previous_step, previous_totals = (0, torch.zeros(2)) if is_epoch_end else (epoch_step, totals.cpu())
        return points
