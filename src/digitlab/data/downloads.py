"""Downloads named datasets, and caches each as one npz file in the user's cache directory."""

import http.client
import socket
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from digitlab.cache import get_cache_directory
from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.discovery import open_contents
from digitlab.errors import DigitlabError

KANNADA_URL = "https://github.com/vinayprabhu/Kannada_MNIST/raw/master/data/output_tensors/MNIST_format/"
_SOCKET_TIMEOUT_SECONDS = 20
SplitArrays = dict[str, tuple[np.ndarray, np.ndarray]]


def _download_torchvision(name: str, temporary_directory: Path, **options: str) -> SplitArrays:
    import torchvision

    arrays = {}
    for split in ("train", "test"):
        dataset = getattr(torchvision.datasets, name)(
            temporary_directory, train=split == "train", download=True, **options
        )
        images = np.asarray(dataset.data)
        # EMNIST images are stored transposed.
        arrays[split] = images.transpose(0, 2, 1) if name == "EMNIST" else images, np.asarray(dataset.targets)
    return arrays


def _download_kannada(temporary_directory: Path) -> SplitArrays:
    from torchvision.datasets.utils import download_url

    for subset in ("kannada_MNIST_train", "kannada_MNIST_test", "dig_MNIST"):
        for file_name in (f"X_{subset}-idx3-ubyte.gz", f"y_{subset}-idx1-ubyte.gz"):
            download_url(KANNADA_URL + file_name, temporary_directory, file_name)
    with open_contents(temporary_directory, ReadOptions()) as contents:
        return {name: (split.pixels, np.asarray(split.labels)) for name, split in contents.splits.items()}


def _download_cifar10(temporary_directory: Path) -> SplitArrays:
    from torchvision.datasets import CIFAR10

    datasets = {
        split: CIFAR10(temporary_directory, train=split == "train", download=True) for split in ("train", "test")
    }
    return {split: (dataset.data, np.array(dataset.classes)[dataset.targets]) for split, dataset in datasets.items()}


def _download_svhn(temporary_directory: Path) -> SplitArrays:
    from torchvision.datasets import SVHN

    datasets = {split: SVHN(temporary_directory, split, download=True) for split in ("train", "test")}
    return {split: (dataset.data, dataset.labels) for split, dataset in datasets.items()}


DOWNLOADS: dict[str, Callable[[Path], SplitArrays]] = {
    "mnist": partial(_download_torchvision, "MNIST"),
    "fashion": partial(_download_torchvision, "FashionMNIST"),
    "kmnist": partial(_download_torchvision, "KMNIST"),
    "usps": partial(_download_torchvision, "USPS"),
    "kannada": _download_kannada,
    "cifar10": _download_cifar10,
    "svhn": _download_svhn,
    **{
        f"emnist-{split}": partial(_download_torchvision, "EMNIST", split=split)
        for split in ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")
    },
}


def download_dataset(name: str) -> Path:
    """Returns the path of the cached npz file, which is created atomically after a complete download."""
    cache_directory = get_cache_directory()
    cache_path = cache_directory / f"{name}.npz"
    if cache_path.exists():
        return cache_path
    with (
        FileLock(cache_directory / f"{name}.lock"),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=cache_directory) as temporary_directory,
    ):
        if not cache_path.exists():
            arrays = _download_with_timeout(name, Path(temporary_directory))
            named_arrays = {
                f"{prefix}_{split}": pair[index] for split, pair in arrays.items() for index, prefix in enumerate("xy")
            }
            np.savez(temporary_path := Path(temporary_directory, cache_path.name), allow_pickle=False, **named_arrays)
            temporary_path.replace(cache_path)
    return cache_path


def _download_with_timeout(name: str, temporary_directory: Path) -> SplitArrays:
    # torchvision sets no timeout, so an unresponsive server would block it indefinitely.
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SOCKET_TIMEOUT_SECONDS)
    try:
        return DOWNLOADS[name](temporary_directory)
    except (OSError, RuntimeError, http.client.HTTPException, zipfile.BadZipFile, tarfile.TarError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise DigitlabError(
            f"could not download {name} ({cause}); check the network, or set --data to a local directory"
        ) from None
    finally:
        socket.setdefaulttimeout(previous_timeout)
