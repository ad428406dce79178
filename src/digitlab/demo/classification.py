"""Classifies one image file, with the reader and the preprocessing of `predict`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from digitlab.data.read_options import ReadOptions
from digitlab.data.readers.files import to_object_array
from digitlab.data.readers.image_decoding import find_unreadable_images, is_image_file
from digitlab.errors import DigitlabError
from digitlab.execution.prediction_inputs import read_input_files
from digitlab.inference.blank_images import mark_blank_images
from digitlab.tracking.loading import LoadedModel


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]
    is_in_distribution: bool | None  # None if the model has no detector
    model_input: np.ndarray


def classify_file(model: LoadedModel, path: Path) -> Prediction:
    """An error's message omits `path`, which is a temporary copy of the user's file."""
    if not is_image_file(str(path)):
        raise DigitlabError("is not an image file; expected a format such as PNG or JPEG")
    for _, reason in find_unreadable_images(to_object_array([str(path)]), [path.name]):
        raise DigitlabError(reason)
    model_inputs = read_input_files([path], model, ReadOptions()).inputs
    images, table = model_inputs[model.shape], model.predictor.predict(model_inputs)
    if mark_blank_images(images, table, model.predictor.preprocessors[0]).any():
        raise DigitlabError("is blank: it has no foreground to classify")
    return Prediction(
        str(table["label"].item()),
        dict(zip(map(str, model.classes), model.get_probabilities(table)[0].tolist(), strict=True)),
        bool(table["familiar"].item()) if "familiar" in table else None,
        images[0],
    )
