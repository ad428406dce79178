"""Detects model inputs that have no foreground."""

import numpy as np
import pandas as pd

from digitlab.data.preprocessor import Preprocessor


def mark_blank_images(images: np.ndarray, predictions: pd.DataFrame, preprocessor: Preprocessor) -> np.ndarray:
    """A uniform image counts as blank, and gets no label, unless the model's training data has such images."""
    is_blank = (np.ptp(images.reshape(len(images), -1), 1) == 0) & ~np.asarray(predictions.get("familiar", np.False_))
    is_blank[is_blank] = ~preprocessor.is_known(images[is_blank])
    return np.asarray(is_blank)
