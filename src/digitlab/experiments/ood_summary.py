"""Logs and prints the number of out-of-distribution (OOD) images."""

import pandas as pd

from digitlab.tracking.runs import Run


def report_ood_count(run: Run, predictions: pd.DataFrame, metric: str, image_description: str) -> None:
    if "familiar" not in predictions:  # format 1 models have no OOD detector
        return
    run.metrics[metric] = count = int((~predictions["familiar"]).sum())
    warning = ": they differ from the training images, so their predictions are unreliable"
    message = f"{count:,} of the {len(predictions):,} {image_description} are out of distribution"
    run.log_message(message + warning if count else message)
