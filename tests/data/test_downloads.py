"""Runs torchvision's download code against a mock HTTP server on the loopback interface."""

import bz2
import gzip
import hashlib
import http.server
import io
import pickle
import socket
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import scipy.io
from sample_data import encode_idx, load_mnist_digits, load_small_photographs, load_source
from torchvision import datasets

from digitlab.data import downloads
from digitlab.errors import DigitlabError

IMAGES, LABELS = (array[:30].astype(np.uint8) for array in load_mnist_digits()["train"])


def encode_gzipped_idx(array):
    return gzip.compress(encode_idx(array))


def build_emnist_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for split in ("train", "test"):
            archive.writestr(
                f"gzip/emnist-letters-{split}-images-idx3-ubyte.gz", encode_gzipped_idx(IMAGES.transpose(0, 2, 1))
            )
            archive.writestr(f"gzip/emnist-letters-{split}-labels-idx1-ubyte.gz", encode_gzipped_idx(LABELS))
    return file.getvalue()


def build_usps_file():
    lines = [
        f"{label + 1} "
        + " ".join(
            f"{index + 1}:{(value + 0.1) / 127.5 - 1:.6f}" for index, value in enumerate(image[6:22, 6:22].ravel())
        )
        for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    return bz2.compress("\n".join(lines).encode())


PHOTOS, _ = load_small_photographs(30, (32, 32))
CIFAR_BATCH = pickle.dumps({"data": PHOTOS.transpose(0, 3, 1, 2).reshape(30, -1), "labels": LABELS.tolist()})
CIFAR_META = pickle.dumps({"label_names": list("abcdefghij")})


def build_cifar_archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in (("batch", CIFAR_BATCH), ("batches.meta", CIFAR_META)):
            member = tarfile.TarInfo(f"{datasets.CIFAR10.base_folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def build_svhn_file():
    """SVHN stores the digit 0 as class 10."""
    scipy.io.savemat(
        file := io.BytesIO(), {"X": PHOTOS.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    )
    return file.getvalue()


MNIST_FILES = {
    f"{split}-{kind}-ubyte.gz": encode_gzipped_idx(array)
    for split in ("train", "t10k")
    for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS))
}
FILES = MNIST_FILES | {"gzip.zip": build_emnist_archive(), "usps.bz2": build_usps_file()}
FILES |= {"cifar.tar.gz": build_cifar_archive(), "svhn.mat": build_svhn_file()}
for subset in ("kannada_MNIST_train", "kannada_MNIST_test", "dig_MNIST"):
    FILES |= {
        f"X_{subset}-idx3-ubyte.gz": encode_gzipped_idx(IMAGES),
        f"y_{subset}-idx1-ubyte.gz": encode_gzipped_idx(LABELS),
    }


class DownloadHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(FILES[self.path[1:]])))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.download_count += 1
        content = FILES[self.path[1:]]
        self.wfile.write(content[: len(content) // 2] if self.server.truncates_responses else content)

    def log_message(self, *arguments):
        pass


def patch_download_urls(port, monkeypatch):
    url, md5 = f"http://127.0.0.1:{port}/", {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}
    for dataset_class in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST):
        monkeypatch.setattr(dataset_class, "mirrors", [url])
        monkeypatch.setattr(dataset_class, "resources", [(name, md5[name]) for name in MNIST_FILES])
    monkeypatch.setattr(datasets.EMNIST, "url", url + "gzip.zip")
    monkeypatch.setattr(datasets.EMNIST, "md5", md5["gzip.zip"])
    usps = [url + "usps.bz2", "usps.bz2", md5["usps.bz2"]]
    monkeypatch.setattr(datasets.USPS, "split_list", {"train": usps, "test": usps})
    svhn = [url + "svhn.mat", "svhn.mat", md5["svhn.mat"]]
    monkeypatch.setattr(datasets.SVHN, "split_list", {"train": svhn, "test": svhn})
    batches = [["batch", hashlib.md5(CIFAR_BATCH).hexdigest()]]
    cifar = {"url": url + "cifar.tar.gz", "tgz_md5": md5["cifar.tar.gz"], "train_list": batches, "test_list": batches}
    for name, value in (cifar | {"meta": datasets.CIFAR10.meta | {"md5": hashlib.md5(CIFAR_META).hexdigest()}}).items():
        monkeypatch.setattr(datasets.CIFAR10, name, value)
    monkeypatch.setattr(downloads, "KANNADA_URL", url)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("DIGITLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), DownloadHandler) as server:
        server.download_count, server.truncates_responses = 0, False
        patch_download_urls(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "fashion", "kmnist", "emnist-letters", "usps", "kannada"])
def test_named_dataset_is_cached_and_correctly_oriented(name, server):
    source = load_source(name)
    assert np.array_equal(source.splits["test"].images, IMAGES[:, 6:22, 6:22] if name == "usps" else IMAGES)
    assert np.array_equal(source.splits["train"].labels.astype(int), LABELS)
    assert ("dig" in source.splits) == (name == "kannada")
    initial_download_count = server.download_count
    assert load_source(name).raw.name == name
    assert server.download_count == initial_download_count


@pytest.mark.parametrize(("name", "classes"), [("cifar10", "abcdefghij"), ("svhn", "0123456789")])
def test_named_rgb_dataset_keeps_its_channels(name, classes, server):
    train = load_source(name).splits["train"]
    assert np.array_equal(train.images, PHOTOS)
    assert train.labels.tolist() == [classes[label] for label in LABELS]


@pytest.mark.parametrize("name", ["mnist", "kannada"])
def test_interrupted_download_leaves_no_partial_cache_file(name, server, tmp_path):
    server.truncates_responses = True
    with pytest.raises(DigitlabError):
        load_source(name)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
    server.truncates_responses = False
    assert len(load_source(name).splits["train"].images) == 30


def test_connection_failure_raises_one_line_error(server, monkeypatch):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        patch_download_urls(reserved_socket.getsockname()[1], monkeypatch)
        with pytest.raises(DigitlabError, match=r"^could not download mnist \(.*refused.*\); check the network[^\n]*$"):
            load_source("mnist")
