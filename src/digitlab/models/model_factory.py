"""`ModelFactory`: loads a custom or pretrained network, pickles it for workers and reports errors in user code."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn

from digitlab.config.fields import InMemory
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError, TrainingError
from digitlab.models.pretrained import build_pretrained_network

_ACCEPTED_FORMS = "file.py:make, package.module:make, timm:NAME or, in Python, a function of (shape, classes)"
_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)


@dataclass(frozen=True)
class ModelFactory:
    title: str
    pickled: bytes = field(repr=False)  # the function and the user's modules, pickled by value for workers
    sources: dict[str, str] = field(default_factory=dict, repr=False)  # by file name
    import_directory: str | None = None  # added to `sys.path` while the function runs
    function: Callable[..., Any] | None = field(default=None, repr=False)  # the original, with its module globals

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelFactory, (self.title, self.pickled, self.sources, self.import_directory)

    def __call__(self, shape: Shape, class_count: int) -> nn.Module:
        with self.wrap_user_errors("could not be constructed"), _prepend_sys_path(self.import_directory):
            network = (self.function or cloudpickle.loads(self.pickled))(tuple(shape), class_count)
        if not isinstance(network, nn.Module):
            raise DigitlabError(f"network: {self.title} returned a {type(network).__name__}, not a torch.nn.Module")
        with self.wrap_user_errors(f"fails on images of shape {(2, *shape)}"), torch.no_grad():
            logits = network.cpu().eval()(torch.zeros(2, *shape))  # also materializes lazy layers
        output_shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        if output_shape != (2, class_count):
            raise DigitlabError(
                f"network: {self.title} must return logits of shape {(2, class_count)} for 2 images, not {output_shape}"
            )
        return network.train()

    def wrap_user_errors(self, description: str) -> contextlib.AbstractContextManager[None]:
        return _convert_user_errors(f"{self.title} {description}")


def load_model_factory(specification: str | InMemory, is_pretrained: bool = True) -> ModelFactory:
    """Executes the user's code. With `is_pretrained=False`, timm weights are not downloaded."""
    if isinstance(specification, InMemory):
        if isinstance(specification.value, nn.Module) or not callable(specification.value):
            raise DigitlabError(
                f"network: got a {type(specification.value).__name__}, but each run constructs a new network; "
                f"expected {_ACCEPTED_FORMS}"
            )
        return _create_factory_from_function(specification.value)
    if specification.startswith(PRETRAINED_PREFIX):
        builder = functools.partial(
            build_pretrained_network, specification.removeprefix(PRETRAINED_PREFIX), is_pretrained
        )
        return ModelFactory(specification, cloudpickle.dumps(builder))
    module_name, _, name = specification.rpartition(":")
    if not module_name or not name.isidentifier():
        raise DigitlabError(f"network: {specification!r} is invalid; expected {_ACCEPTED_FORMS}")
    path = Path(module_name).expanduser().resolve() if module_name.endswith(".py") else None
    if path and not path.is_file():
        raise DigitlabError(f"network: {module_name}: no such file")
    title, directory = (f"{path.name}:{name}", str(path.parent)) if path else (specification, str(Path.cwd()))
    with (
        _prepend_sys_path(directory),
        _isolate_user_modules() as list_imported_modules,
        _convert_user_errors(f"{title} could not be loaded"),
    ):
        module = _execute_file(path) if path else importlib.import_module(module_name)
        if not callable(function := getattr(module, name, None)):
            raise DigitlabError(f"network: {module_name} has no function {name!r}")
        modules = {*list_imported_modules(), module}
        return ModelFactory(title, _pickle_by_value(function, modules), _read_sources(modules), directory, function)


def _create_factory_from_function(builder: Callable[..., Any]) -> ModelFactory:
    function = getattr(builder, "func", builder)
    title = getattr(function, "__name__", type(function).__name__)
    referenced = {}
    if inspect.isfunction(function):
        closure = inspect.getclosurevars(function)
        referenced = {
            **closure.globals,
            **closure.nonlocals,
            "defaults": (function.__defaults__, function.__kwdefaults__),
        }
    referenced["arguments"] = getattr(builder, "args", ()), getattr(builder, "keywords", {})
    constant_lines = [f"# {name} = {value!r}" for name, value in referenced.items() if _is_literal(value)]
    definitions = [
        definition
        for definition in (*referenced.values(), function)
        if inspect.isfunction(definition) or inspect.isclass(definition)
    ]
    source = "\n".join([*constant_lines, *(get_source(definition) for definition in definitions)])
    modules = {
        module
        for definition in definitions
        if (module := inspect.getmodule(definition)) and module.__name__ != "__main__"
    }
    with _convert_user_errors(f"{title} could not be pickled for workers"):
        return ModelFactory(title, _pickle_by_value(builder, modules), {"network.py": source}, None, builder)


def get_source(definition: Any) -> str:
    """The source of a user's function or class. A notebook keeps the source of methods, but not of classes."""
    if _is_library_file(getattr(inspect.getmodule(definition), "__file__", None)):
        return ""
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(definition)
    if inspect.isclass(definition):
        return "\n".join(
            [f"class {definition.__name__}:", *map(get_source, filter(inspect.isfunction, vars(definition).values()))]
        )
    code = definition.__code__
    return f"# {definition.__name__} has no source: {code.co_code.hex()} {list(filter(_is_literal, code.co_consts))}"


def _is_literal(value: object) -> bool:
    if isinstance(value, dict):
        return _is_literal(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | None)


def _is_library_file(file: str | None) -> bool:
    return file is not None and any(Path(file).is_relative_to(str(directory)) for directory in _LIBRARY_DIRECTORIES)


def _is_user_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and Path(file).is_absolute() and file.endswith(".py") and not _is_library_file(file)


def _execute_file(path: Path) -> ModuleType:
    """Compiles from source, because the bytecode cache can miss an edit made within the same second."""
    module = sys.modules[f"digitlab_network_{path.stem}"] = ModuleType(f"digitlab_network_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _pickle_by_value(builder: Callable[..., Any], modules: set[ModuleType]) -> bytes:
    with contextlib.ExitStack() as stack:
        for module in filter(_is_user_module, modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(builder))


def _read_sources(modules: set[ModuleType]) -> dict[str, str]:
    files = sorted((module.__name__, Path(module.__file__ or "")) for module in modules if _is_user_module(module))
    return {
        f"{name.removeprefix('digitlab_network_')}.py": importlib.util.decode_source(file.read_bytes())
        for name, file in files
    }


@contextlib.contextmanager
def _isolate_user_modules() -> Iterator[Callable[[], list[ModuleType]]]:
    """Removes newly imported user modules from `sys.modules` on exit, so that the next call sees any edit."""
    existing_names = set(sys.modules)

    def list_imported_modules() -> list[ModuleType]:
        return [
            module
            for name, module in list(sys.modules.items())
            if name not in existing_names and _is_user_module(module)
        ]

    try:
        yield list_imported_modules
    finally:
        for module in list_imported_modules():
            sys.modules.pop(module.__name__, None)


@contextlib.contextmanager
def _prepend_sys_path(directory: str | None) -> Iterator[None]:
    sys.path[:0] = added = [directory] if directory else []
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)


@contextlib.contextmanager
def _convert_user_errors(description: str) -> Iterator[None]:
    """Converts an exception to a one-line `TrainingError` with the innermost location in the user's code."""
    try:
        yield
    except (DigitlabError, MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        cause: BaseException = error
        locations = []
        while True:
            frames = traceback.extract_tb(cause.__traceback__)
            locations += [
                (frame.filename, frame.lineno) for frame in frames if not frame.filename.startswith("<frozen")
            ]
            if cause.__cause__ is None:
                break
            cause = cause.__cause__
        locations += [(cause.filename or "", cause.lineno)] if isinstance(cause, SyntaxError) else []
        locations = [("your code" if file == "<dynamic-code>" else file, line) for file, line in locations]
        user_locations = [
            f" at {file}, line {line}" for file, line in locations if not _is_library_file(file) and "<eval" not in file
        ]
        message = str(cause).strip().partition("\n")[0][:300]
        raise TrainingError(
            f"network: {description}{user_locations[-1] if user_locations else ''}: {type(cause).__name__}: {message}"
        ) from None
