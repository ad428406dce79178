"""Hardware: the device, precision and thread count for training one model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """`auto` is resolved on the training machine: immediately for a local run, and in the worker on a cluster."""

    device: str
    precision: str
    threads: int
    cuda_graph: bool = False

    @property
    def is_resolved(self) -> bool:
        return "auto" not in (self.device, self.precision)

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.device} ({self.precision}, {threads}{', CUDA graph' if self.cuda_graph else ''})"


BASELINE_HARDWARE = Hardware("cpu", "fp32", 1)
