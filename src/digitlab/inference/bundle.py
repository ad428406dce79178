"""Concatenates `inference.pyfunc` and the modules that it imports into the single source file of a logged model.

If they were logged as a package, an installed digitlab would shadow it, and an old model would run new code.
"""

import functools
import re
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INTERNAL_IMPORT = re.compile(r"^from digitlab\.([\w.]+) import (\([^)]*\)|.*)\n", re.MULTILINE)


@functools.cache
def bundle_model_code() -> str:
    sources: dict[str, str] = {}

    def add_module(module: str) -> None:
        source = _PACKAGE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
        for dependency, _ in _INTERNAL_IMPORT.findall(source):
            add_module(dependency)
        sources.setdefault(module, _INTERNAL_IMPORT.sub("", source))

    add_module("inference.pyfunc")
    return "\n\n".join(sources.values())
