"""The storage format version. A release reads its own and all earlier formats, and rejects later ones."""

from digitlab.errors import NewerFormatError

FORMAT_VERSION = 3


def validate_format(description: str, version: int | str) -> None:
    if int(version) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{description} is stored in format {version}, but this digitlab reads up to format {FORMAT_VERSION}; "
            "upgrade digitlab"
        )
