"""The MLflow pyfunc model. `bundle.py` concatenates it with its imports, so a logged model needs no digitlab."""

import json
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from digitlab.errors import DigitlabError
from digitlab.inference.predictor import Predictor
from digitlab.inference.request_parsing import preprocess_request


class DigitModel(PythonModel):
    """Maps pixel arrays or image files to label, confidence, class probabilities and `familiar` (in-distribution)."""

    # `preprocess_request` accepts more input types than a type hint can express. MLflow has no public switch for
    # that: with any hint it converts or rejects inputs, and with none it warns at every load.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        directory = Path(context.artifacts["parts"])
        self.predictor = Predictor(directory, json.loads((directory / "manifest.json").read_text("utf-8")))

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        try:
            inputs = preprocess_request(model_input, self.predictor.preprocessors)
        except DigitlabError as error:  # the scoring server returns HTTP 400
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return self.predictor.predict(inputs)


set_model(DigitModel())
