"""Images for training: on the device if they fit, and otherwise read from the host one batch at a time."""

from collections.abc import Iterator

import numpy as np
import torch

from digitlab.data.image_view import Images, ImageView
from digitlab.training.tensors import move_channels_first, to_tensor

_MAX_GPU_MEMORY_FRACTION = 0.5  # of the free memory; the network and its activations need the rest
_UPLOAD_BATCH_SIZE = 256


class StreamedImages:
    """Indexing copies rows to the device, as a uint8 tensor of shape (N, C, H, W)."""

    def __init__(self, images: ImageView, device: torch.device | str) -> None:
        self._images, self._device = images, device
        self._buffer: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: slice | torch.Tensor) -> torch.Tensor:
        indices = rows if isinstance(rows, slice) else rows.cpu().numpy()
        return to_tensor(np.asarray(self._images[indices]), self._device)

    def load_batch(self, rows: np.ndarray) -> None:
        """Fills the buffer, whose address is fixed for CUDA graphs. Reading overlaps with a GPU's previous step."""
        batch = to_tensor(self._images.take(rows, 0))
        if self._buffer is None:
            self._buffer = torch.empty_like(batch, device=self._device)
        self._buffer.copy_(batch)

    def get_batch(self) -> torch.Tensor:
        """The rows of the last `load_batch`, in the memory format that `index_select` gives for a tensor."""
        assert self._buffer is not None
        return self._buffer.clone(memory_format=torch.contiguous_format)


type DeviceImages = torch.Tensor | StreamedImages


def create_device_images(images: Images, device: torch.device | str) -> DeviceImages:
    if not isinstance(images, ImageView):
        return to_tensor(images, device)
    if images.nbytes > _MAX_GPU_MEMORY_FRACTION * _get_free_gpu_bytes(torch.device(device)):
        return StreamedImages(images, device)
    return upload_images(images, device)


def _get_free_gpu_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0


def upload_images(images: ImageView, device: torch.device | str) -> torch.Tensor:
    """Equal to `to_tensor`, without a copy of all rows on the host."""
    pixels = torch.empty(images.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(images), _UPLOAD_BATCH_SIZE):
        batch = slice(start, start + _UPLOAD_BATCH_SIZE)
        pixels[batch] = torch.from_numpy(np.asarray(images[batch]))
    return move_channels_first(pixels)


def split_batches(images: DeviceImages, batch_size: int, rows: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
    """Batches of `rows`, or of all images."""
    if rows is not None:
        return (images[batch_rows] for batch_rows in rows.split(batch_size))
    return (images[start : start + batch_size] for start in range(0, max(len(images), 1), batch_size))
