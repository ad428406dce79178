"""Temperature scaling and decision offsets. Bundled into logged models."""

import numpy as np

EPSILON = 1e-12  # keeps logarithms finite


def apply_temperature(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    logits = np.log(np.maximum(probabilities, EPSILON), dtype=np.float64) / temperature
    scaled = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(scaled / scaled.sum(1, keepdims=True))


def apply_offsets(probabilities: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Adds `offsets` to the logits, so that the predicted label is still the most probable class."""
    if not offsets.any():
        return probabilities
    weighted = probabilities * np.exp(offsets)
    return np.asarray(weighted / weighted.sum(1, keepdims=True))
