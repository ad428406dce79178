"""The `mlp` job: trains one multilayer perceptron."""

from digitlab.config.options import Mlp
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.single_model import train_single_model


def run(options: Mlp, session: Session) -> Result:
    return train_single_model(options, session, "mlp")
