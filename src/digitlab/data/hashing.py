"""Content hashes. Stored runs and models hold these values, so they must never change."""

import hashlib
import json
import math

import numpy as np

_HASH_BATCH_BYTES = 2**24


def hash_images(images: np.ndarray) -> np.ndarray:
    """The first 64 bits of the SHA-256 of each uint8 image."""
    image_bytes = math.prod(images.shape[1:])
    batch_size, digests = max(1, _HASH_BATCH_BYTES // image_bytes), []
    for start in range(0, len(images), batch_size):
        rows = np.ascontiguousarray(images[start : start + batch_size]).reshape(-1, image_bytes)
        digests += [hashlib.sha256(row).digest()[:8] for row in rows]
    return np.frombuffer(b"".join(digests), "<u8").copy()


def compute_digest(*components: object) -> str:
    """A digest of arrays and JSON values, as 32 hex digits."""
    hasher = hashlib.sha256()
    for component in components:
        content = (
            component.tobytes() if isinstance(component, np.ndarray) else json.dumps(component, sort_keys=True).encode()
        )
        hasher.update(hashlib.sha256(content).digest())
    return hasher.hexdigest()[:32]
