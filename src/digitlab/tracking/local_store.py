"""The local SQLite store: atomic creation, and relocation of artifact paths after its directory is moved or copied."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from urllib.request import url2pathname

from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking.store import build_sqlite_uri
from digitlab.tracking.store_database import (
    has_data,
    read_experiment_locations,
    read_model_ids,
    read_run_and_model_locations,
    replace_artifact_roots,
)

_ARTIFACT_ROOT_PATTERN = r"(?:file:|/|[A-Za-z]:[/\\]).*[/\\]mlruns"


def create_database_atomically(database: Path, create: Callable[[str], object]) -> None:
    """Calls `create` on a temporary URI and renames the result, unless `database` exists and is complete."""
    if database.exists() and has_data(database):
        return
    temporary_path = database.with_name(f".{database.name}.part")
    with create_temporary_directory() as temporary_directory:
        create(build_sqlite_uri(temporary_directory / database.name))
        try:
            shutil.copyfile(temporary_directory / database.name, temporary_path)
            temporary_path.replace(database)
        finally:
            temporary_path.unlink(missing_ok=True)


def relocate_artifact_paths(database: Path) -> bool:
    """Points moved artifact paths at the `mlruns` next to `database`. Returns True if any artifacts had moved."""
    new_root = database.parent / "mlruns"
    old_roots = [root for root in _list_artifact_roots(database) if _has_moved(root, database)]
    if old_roots:
        replace_artifact_roots(database, old_roots, _format_location(new_root))
    return bool(old_roots) and new_root.exists()


def is_under_artifact_root(root_directory: Path, location: str) -> bool:
    """True if `location` is in `root_directory/mlruns`. That directory may be a symlink, but nothing below it."""
    match = re.fullmatch(
        rf"({_ARTIFACT_ROOT_PATTERN})[/\\](\d+[/\\]models[/\\]m-\w+[/\\]artifacts)", location, re.DOTALL
    )
    if not match:
        return False
    artifact_root = _parse_location(match[1])
    has_symlink = _parse_location(location).resolve() != artifact_root.resolve() / match[2]
    return artifact_root.parent.resolve() == root_directory.resolve() and not has_symlink


def read_shared_model_ids(root_directory: Path, database: Path | None) -> set[str]:
    """Returns the model IDs in the other databases next to `root_directory/mlruns`, with symlinks resolved.

    `database` may be a copy of one of them. `mlflow.db` owns the adjacent `mlruns`, so its backups are ignored.
    """
    directory = (root_directory / "mlruns").resolve().parent
    if database == directory / "mlflow.db":
        return set()
    model_ids: set[str] = set()
    for path in [*directory.glob("*.db"), *directory.glob("*.sqlite*")]:
        if path.resolve() != database and _is_sqlite_file(path):
            model_ids |= read_model_ids(path)
    return model_ids


def _is_sqlite_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(15) == b"SQLite format 3"


def _list_artifact_roots(database: Path) -> set[str]:
    pattern = re.compile(rf"({_ARTIFACT_ROOT_PATTERN})[/\\]\d+", re.DOTALL)
    return {match[1] for match in map(pattern.fullmatch, read_experiment_locations(database)) if match}


def _has_moved(root: str, database: Path) -> bool:
    """A different `root` is not enough, because an experiment can be configured to store its artifacts elsewhere."""
    new_root, old_root = database.parent / "mlruns", _parse_location(root)
    if old_root.resolve() == new_root.resolve():
        return False
    locations = read_run_and_model_locations(database)
    relative_paths = [location[len(root) + 1 :] for location in locations if location.startswith(root)]
    if any((new_root / path.replace("\\", "/")).exists() for path in relative_paths):
        return True
    is_moved_or_copied = not old_root.parent.exists() or (old_root.parent / database.name).exists()
    return (
        is_moved_or_copied
        and not any((old_root / path).exists() for path in relative_paths)
        and (not relative_paths or new_root.exists())
    )


def _parse_location(location: str) -> Path:
    """Matches MLflow, which URL-decodes even a plain path."""
    return Path(url2pathname(urlsplit(location).path) if location.startswith("file:") else unquote(location))


def _format_location(path: Path) -> str:
    """MLflow parses a plain path as a URI, so a path that needs escaping is stored as a `file:` URI."""
    return str(path) if quote(str(path)) == str(path) else path.as_uri()
