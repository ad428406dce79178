"""Markdown for descriptions in the MLflow UI: links to its pages, and escaping of user input.

The runs table and the versions list show the start of a description unrendered, so it must begin with plain text.
"""

import html
import re
from collections.abc import Iterable
from typing import Protocol
from urllib.parse import quote

from digitlab.console import sanitize_text

MAX_DESCRIPTION_LENGTH = 7500  # MLflow truncates a tag at 8,000 characters
# An underscore inside a word, as in val_accuracy, is literal in GitHub's Markdown, which the UI uses.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]|~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


class Linkable(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def experiment_id(self) -> str: ...


def escape_markdown(text: object) -> str:
    return html.escape(_SPECIAL_CHARACTER.sub(r"\\\g<0>", sanitize_text(str(text))), quote=False)


def format_run_link(run: Linkable, text: str | None = None) -> str:
    return f"[{escape_markdown(text or run.name)}]({_format_run_url(run)})"


def format_artifact_link(run: Linkable, path: str) -> str:
    return f"[{escape_markdown(path)}]({_format_run_url(run)}/artifacts/{quote(path)})"


def format_version_link(name: str, number: int) -> str:
    return f"[{escape_markdown(name)} version {number}](#/models/{quote(name)}/versions/{number})"


def format_bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def format_description(paragraphs: Iterable[str], max_length: int = MAX_DESCRIPTION_LENGTH) -> str:
    """Truncates to about `max_length`, at a line break if there is one, so that no link is split."""
    text = "\n\n".join(filter(None, paragraphs))
    if len(text) <= max_length:
        return text
    return text[:max_length].rsplit("\n", 1)[0] + "\n\nThe rest exceeds MLflow's limit on a description's length."


def _format_run_url(run: Linkable) -> str:
    return f"#/experiments/{run.experiment_id}/runs/{run.id}"
