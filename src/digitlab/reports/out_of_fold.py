"""Writes `oof.csv`: a model's held-out probabilities, for stacking and error analysis."""

from pathlib import Path

import numpy as np
import pandas as pd

from digitlab.reports.model import SplitPredictions
from digitlab.reports.style import save_table


def save_out_of_fold(path: Path, predictions: SplitPredictions) -> None:
    """Rows are in file order. Data without ids is numbered from 1, as in a submission."""
    classes = np.array(predictions.classes)
    columns = {
        "id": predictions.rows + 1 if predictions.names is None else predictions.names,
        "row": predictions.rows,
        "label": classes[predictions.labels],
        "model_label": classes[predictions.probabilities.argmax(1)],
        **{f"p_{name}": values for name, values in zip(classes, predictions.probabilities.T, strict=True)},
    }
    save_table(path, pd.DataFrame(columns).sort_values("row"))
