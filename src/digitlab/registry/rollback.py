"""`digitlab history` and `digitlab rollback`: prints the alias history, and restores the previous champion."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from digitlab.console import print_line, print_table
from digitlab.errors import DigitlabError
from digitlab.registry.alias_history import ROLLED_BACK, AliasChange, AliasHistory, format_current_time
from digitlab.registry.gate import find_model_error
from digitlab.tracking import tags
from digitlab.tracking.registry import Version, list_versions, prepend_description, tag_version
from digitlab.tracking.store import Store


def report_history(store: Store, names: Sequence[str]) -> tuple[list[dict[str, Any]], dict[str, str | None]]:
    """Prints and returns the alias changes of the registered models `names`, and the URI of each one's champion."""
    all_changes, champion_uris = [], {}
    for name in names:
        if len(names) > 1:
            print_line(f"== {name} ==")
        history = AliasHistory(store, name)
        if changes := [{"name": name, **asdict(change)} for change in history.list_changes()]:
            table = pd.DataFrame(changes, dtype=object)
            print_table(table[["time", "user", "action", "before", "after", "reason"]], len(changes))
        all_changes += changes
        champion_uris[name] = history.champion.uri if history.champion else None
        print_line(f"Champion: {champion_uris[name] or 'none'}")
    return all_changes, champion_uris


def roll_back(store: Store, name: str) -> Version:
    while True:  # retries only if a concurrent promotion updated the alias
        history = AliasHistory(store, name)
        previous_champion = _find_previous_champion(history)
        if history.set_alias(previous_champion, ROLLED_BACK, ""):
            break
    if history.champion:
        tag_version(store, history.champion, {f"{tags.PROMOTION}outcome": ROLLED_BACK})
        prepend_description(store, history.champion, f"Rolled back at {format_current_time()}.")
    print_line(f"Champion: {previous_champion.uri}")
    return previous_champion


def _find_previous_champion(history: AliasHistory) -> Version:
    """Returns the most recent earlier champion that still exists and loads."""
    versions_by_number = {version.number: version for version in list_versions(history.store, history.name)}
    for number in reversed(_build_champion_stack(history.list_changes())):
        if number is None or versions_by_number.get(number, history.champion) == history.champion:
            continue
        if not (model_error := find_model_error(versions_by_number[number])):
            return versions_by_number[number]
        print_line(f"Skipping version {number}: {model_error}")
    raise DigitlabError(f"{history.name} has no earlier champion to roll back to")


def _build_champion_stack(changes: list[AliasChange]) -> list[int | None]:
    """A rollback pops the stack, so that repeated rollbacks go further back instead of alternating."""
    stack: list[int | None] = []
    for change in changes:
        if change.action == ROLLED_BACK and change.after in stack:
            del stack[len(stack) - stack[::-1].index(change.after) :]
        else:
            stack.append(change.after)
    return stack
