"""The commands that maintain the store and the registry, and log no run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from digitlab.cli.command import BooleanOption, Command
from digitlab.cli.json_output import print_json
from digitlab.config.base_options import ModelOptions

if TYPE_CHECKING:
    from digitlab.execution.session import Session


def add_registered_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that select a registered model. Without them, the store's only model is selected."""
    command = click.option("--name", help="Registered model name: NAME in digitlab-NAME.")(command)
    return click.option("--data", help="Dataset: selects the model registered for it.")(command)


def open_command_session(**values: str | None) -> AbstractContextManager["Session"]:
    from digitlab.execution.session import open_session

    return open_session(ModelOptions.parse(values))


@click.command(cls=Command)
@click.argument("model", required=False)
@add_registered_model_options
def history(model: str | None, name: str | None, data: str | None) -> None:
    """Show every change of the champion alias, for one registered model or for all."""
    from digitlab.execution.champion_lookup import resolve_model_name
    from digitlab.registry.rollback import report_history
    from digitlab.tracking.registry import list_registered_models

    with open_command_session(data=data, name=model or name) as session:
        names = (
            [] if data or model or name else [registered.name for registered in list_registered_models(session.store)]
        )
        changes, champions = report_history(
            session.store, names or [resolve_model_name(session, allow_single_model=not data)]
        )
    print_json({"table": changes, "champions": champions})


@click.command(cls=Command)
@click.argument("model", required=False)
@add_registered_model_options
def rollback(model: str | None, name: str | None, data: str | None) -> None:
    """Move the champion alias back to the previous champion."""
    from digitlab.execution.champion_lookup import resolve_model_name
    from digitlab.registry.rollback import roll_back

    with open_command_session(data=data, name=model or name) as session:
        champion = roll_back(session.store, resolve_model_name(session, allow_single_model=not data))
    print_json({"model_uri": champion.uri, "version": champion.uri})


@click.command(cls=Command)
@click.argument("directory", type=click.Path(path_type=Path))
def recover(directory: Path) -> None:
    """Upload and register a model that was saved locally while the store was unreachable or full."""
    from digitlab.execution.result import Result
    from digitlab.registry.recovery import recover_and_register

    with open_command_session() as session:
        result = Result.from_run(session.store, recover_and_register(session.store, directory))
    print_json(result.to_dict())


@click.command(cls=Command)
@click.option("--yes", cls=BooleanOption, default=False, type=click.BOOL, help="Delete the models.")
def clean(yes: bool) -> None:
    """List the unreferenced logged models, with their size."""
    from digitlab.registry.garbage_collection import clean_store

    with open_command_session() as session:
        table = clean_store(session.store, delete=yes)
    print_json({"table": table, "deleted": yes})
