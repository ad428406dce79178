"""Logs a split's predictions and class scores as MLflow tables, which the UI sorts and compares across runs."""

import numpy as np
import pandas as pd

from digitlab.evaluation.scores import compute_classification_report
from digitlab.reports.model import SplitPredictions
from digitlab.tracking.runs import Run

_MAX_ROW_COUNT = 2000  # the UI loads the whole table of each run that it compares


def log_evaluation_tables(run: Run, predictions: SplitPredictions) -> None:
    predictions = predictions.select_known_classes()
    if len(predictions.labels):
        directory = f"reports/{predictions.split}"
        run.log_table(f"{directory}/predictions.json", _build_prediction_table(predictions))
        run.log_table(
            f"{directory}/classification_report.json",
            compute_classification_report(predictions.probabilities, predictions.labels, predictions.classes),
        )


def _build_prediction_table(predictions: SplitPredictions) -> pd.DataFrame:
    """The least probable labels first, so that a truncated table keeps the errors."""
    label_probabilities = predictions.probabilities[np.arange(len(predictions.labels)), predictions.labels]
    indices = np.argsort(label_probabilities, kind="stable")[:_MAX_ROW_COUNT]
    classes, probabilities = np.array(predictions.classes), predictions.probabilities[indices]
    return pd.DataFrame(
        {
            "row": predictions.rows[indices],
            "prediction": classes[probabilities.argmax(1)],  # by default, the UI compares runs on the second column
            "label": classes[predictions.labels[indices]],
            "confidence": probabilities.max(1),
            "label_probability": label_probabilities[indices],
            **({} if predictions.names is None else {"id": predictions.names[indices]}),
        }
    )
