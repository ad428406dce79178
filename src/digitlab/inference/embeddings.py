"""Computes embeddings through a component's feature graphs, and caches them on disk by graph and image hash."""

import contextlib
import hashlib
import io
import time
import uuid
import zipfile
from collections.abc import Callable, Sequence

import numpy as np

from digitlab.cache import evict_least_recently_used, get_cache_directory, write_cache_file
from digitlab.console import show_progress
from digitlab.data.hashing import compute_digest, hash_images
from digitlab.inference.onnx_graph import OnnxRunner
from digitlab.inference.predictor import BACKBONE_BATCH_SIZE

_MAX_CACHE_BYTES = 4 * 2**30
_SHARD_SECONDS = 30  # the most work that a killed process loses

type Embedder = Callable[[np.ndarray], np.ndarray]  # from a batch of uint8 images


def compute_embeddings(
    feature_graphs: Sequence[bytes], images: np.ndarray, create_embedder: Callable[[], Embedder]
) -> np.ndarray:
    """Embeds each distinct image that is not cached. The graphs define the backbone and the preprocessing."""
    key = compute_digest([hashlib.sha256(graph).hexdigest() for graph in feature_graphs])
    hashes = hash_images(images).tolist()
    embeddings = _read_shards(key)
    missing_indices = list({value: index for index, value in enumerate(hashes) if value not in embeddings}.values())
    if missing_indices:
        embed, shard_time = create_embedder(), time.monotonic()
        shard: dict[int, np.ndarray] = {}
        with show_progress("embeddings") as advance:
            for start in range(0, len(missing_indices), BACKBONE_BATCH_SIZE):
                indices = missing_indices[start : start + BACKBONE_BATCH_SIZE]
                shard |= {
                    hashes[index]: row for index, row in zip(indices, embed(images.take(indices, 0)), strict=True)
                }
                advance(start + len(indices), len(missing_indices))
                if indices[-1] == missing_indices[-1] or time.monotonic() - shard_time > _SHARD_SECONDS:
                    _write_shard(key, shard)
                    embeddings |= shard
                    shard, shard_time = {}, time.monotonic()
    return np.array([embeddings[value] for value in hashes])


def create_onnx_embedder(feature_graphs: Sequence[bytes], threads: int) -> Embedder:
    stem, backbone = (OnnxRunner(graph, threads) for graph in feature_graphs)
    return lambda images: backbone(stem(images))


def _read_shards(key: str) -> dict[int, np.ndarray]:
    embeddings: dict[int, np.ndarray] = {}
    for path in get_cache_directory("embeddings").glob(f"{key}-*.npz"):
        # A damaged or evicted shard is a cache miss.
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
            with np.load(io.BytesIO(path.read_bytes())) as file:
                embeddings |= dict(zip(file["hashes"].tolist(), file["embeddings"], strict=True))
            path.touch()
    return embeddings


def _write_shard(key: str, shard: dict[int, np.ndarray]) -> None:
    directory, buffer = get_cache_directory("embeddings"), io.BytesIO()
    np.savez(buffer, hashes=np.array(list(shard), np.uint64), embeddings=np.array(list(shard.values())))
    write_cache_file(directory / f"{key}-{uuid.uuid4().hex}.npz", buffer.getvalue())
    evict_least_recently_used(directory, _MAX_CACHE_BYTES)
