"""The `cnn` job: trains one convolutional network."""

from digitlab.config.options import Cnn
from digitlab.console import print_line
from digitlab.execution.result import Result
from digitlab.execution.session import Session
from digitlab.experiments.single_model import train_single_model

_MAX_SMALL_ROW_COUNT = 20_000


def run(options: Cnn, session: Session) -> Result:
    result = train_single_model(options, session, "cnn")
    is_small = options.profile.kind == "photographs" and len(session.dataset.labels) <= _MAX_SMALL_ROW_COUNT
    if is_small and session.options.job == "cnn" and not session.resolved_options.pretrained_side_length:
        print_line("On so few photographs, a pretrained backbone is usually far more accurate: try 'digitlab probe'")
    return result
