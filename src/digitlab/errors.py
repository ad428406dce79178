"""The exception classes for errors that are reported to the user."""

from typing import Any


class DigitlabError(Exception):
    """An error that the user can fix. Its message is one line that names the cause."""


class TrainingError(DigitlabError):
    """One model diverged or ran out of memory. Other settings may work, so a search continues."""


class BackboneUnavailableError(DigitlabError):
    """Pretrained weights cannot be downloaded. The pipeline then trains from scratch."""


class NewerFormatError(DigitlabError):
    """A later release wrote the stored data. It is intact, so it must never be skipped as corrupt."""


class MissingError(DigitlabError):
    """An object definitely does not exist in the store. Callers for which it is optional continue."""


class DamagedError(MissingError):
    """A stored file exists, but its content is invalid. Unlike a deleted champion, a damaged one is not replaced."""


class PromotionDeclinedError(DigitlabError):
    """The gate declined under `require_promotion`. `result` is the `Result` of the finished `promote` run."""

    result: Any


class OutputClosedError(KeyboardInterrupt):
    """Interrupts a job, like Ctrl-C, when its stdout pipe is closed."""
