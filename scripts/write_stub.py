"""Writes src/digitlab/__init__.pyi, which shows editors and type checkers the keywords that each job takes."""

import inspect
import subprocess
import sys
from pathlib import Path

import click

import digitlab
from digitlab.api import get_positional_option
from digitlab.config.options import JOBS

STUB = Path(__file__).parents[1] / "src" / "digitlab" / "__init__.pyi"
HEAD = """\
# Written by `make stub` from the declarations in config/. Do not edit.
from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict, Unpack

from digitlab.api import load_networks as load_networks
from digitlab.errors import DigitlabError as DigitlabError
from digitlab.execution.result import Result

__version__: str
type _Text = str | PathLike[str]
"""


def annotation(declared):
    kind = declared.metadata["kind"]
    if isinstance(kind, click.Choice):
        one = f"Literal{list(kind.choices)}" + (" | bool" if "true" in kind.choices else "")
    else:
        one = {"boolean": "bool", "integer": "int", "float": "float"}.get(kind.name.split()[0], "_Text")
    if declared.metadata["or_object"]:
        return "object"
    if not declared.metadata["many"]:
        return f"{one} | None"
    return f"{one} | Sequence[{one}] | None" if one == "_Text" else f"{one} | Sequence[{one}] | str | None"


def keyword_class(name, bases, declared):
    lines = [f"    {key}: {annotation(each)}" for key, each in declared.items()]
    return "\n".join([f"class {name}({', '.join(bases or ['TypedDict'])}, total=False):", *(lines or ["    ..."])])


def stub_text():
    """Keywords that several jobs share stand once, in a class named after the one that declares them."""
    classes, functions = {}, []
    for name, job in JOBS.items():
        bases, declared = [], job.get_declared_fields()
        for base in reversed(job.__mro__[1:]):
            own = {key: declared[key] for key in inspect.get_annotations(base) if key in declared}
            if own:
                bases.append(f"_{base.__name__}")
                classes[bases[-1]] = keyword_class(bases[-1], [], own)
        if job.recipes:
            bases.append(f"_{type(job.recipes['default']).__name__}")
            classes[bases[-1]] = keyword_class(bases[-1], [], job.get_recipe_settings())
        own = {key: declared[key] for key in inspect.get_annotations(job)}
        classes[name] = keyword_class(f"_{job.__name__}", bases, own)
        first = annotation(declared[get_positional_option(job)])
        signature = f"def {name}(given: {first} = None, /, **options: Unpack[_{job.__name__}]) -> Result:"
        functions.append(f'{signature}\n    """{job.__doc__}"""')
    text = "\n".join([HEAD, *classes.values(), *functions, "main = pipeline", f"__all__ = {digitlab.__all__}"])
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB]
    return subprocess.check_output(formatter, input=text, text=True)


if __name__ == "__main__":
    STUB.write_text(stub_text())
