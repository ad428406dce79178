"""Serializes updates of the `champion` alias, and records their history.

MLflow has no compare-and-set for aliases, but a journal entry is write-once. The process that writes the next numbered
entry may update the alias; the others reload and retry.
"""

import json
import time
import uuid
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from digitlab.console import print_line
from digitlab.tracking import tags
from digitlab.tracking.journal import Journal
from digitlab.tracking.registry import Version, get_champion, list_versions, set_champion
from digitlab.tracking.runs import get_user_name
from digitlab.tracking.store import Store

ABANDON_TIMEOUT_SECONDS = 30
MANUAL_CHANGE, ROLLED_BACK = "moved by hand", "rolled back"
PROMOTED_AT_TAG = f"{tags.PROMOTION}won_at"


@dataclass(frozen=True)
class AliasChange:
    action: str  # promoted, forced, rolled back or moved by hand
    before: int | None
    after: int | None
    reason: str = ""
    user: str = ""
    time: str = ""


class AliasHistory:
    """A snapshot of the champion and its history. `set_alias` succeeds only if the snapshot is still current."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self._journal = Journal(store, name)
        self._refresh()
        if not self._entries:
            self._rebuild_from_tags()
        # Records a manual change on detection, because a second one would otherwise hide it.
        while (recorded_number := self._get_recorded_number()) != self._get_champion_number():
            self._record_change(
                AliasChange(
                    MANUAL_CHANGE, recorded_number, self._get_champion_number(), f"seen at {format_current_time()}"
                )
            )

    def list_changes(self) -> list[AliasChange]:
        changes: list[AliasChange] = []
        previous_number = None
        for change in self._get_changes().values():
            if change.before != previous_number:  # format 1 did not record manual changes
                changes.append(AliasChange(MANUAL_CHANGE, previous_number, change.before))
            changes.append(change)
            previous_number = change.after
        return changes

    def list_rolled_back_versions(self) -> list[Version]:
        """Returns the versions that were rolled back or replaced manually, and have not been promoted since."""
        versions = list_versions(self.store, self.name)
        numbers = {version.number for version in versions if version.outcome == ROLLED_BACK}
        for change in self.list_changes():
            if change.action in (ROLLED_BACK, MANUAL_CHANGE) and change.before and change.after:
                numbers.add(change.before)
            elif change.after and change.action != MANUAL_CHANGE:
                numbers.discard(change.after)
        return [version for version in versions if version.number in numbers and version != self.champion]

    def set_alias(self, target: Version, action: str, reason: str) -> bool:
        key = self._claim_entry(
            AliasChange(
                action, self._get_champion_number(), target.number, reason, get_user_name(), format_current_time()
            )
        )
        if key is None:
            return False
        if get_champion(self.store, self.name) != self.champion or f"{key}.state" in self._journal.read():
            self._journal.write_once(f"{key}.state", "abandoned")
            return False
        set_champion(self.store, self.name, target.number)
        if self._journal.write_once(f"{key}.state", "done"):
            return True
        self._revert_late_change(key, target)
        return False

    def _revert_late_change(self, key: str, target: Version) -> None:
        """Restores the alias after this process stalled, its entry was abandoned, and it overwrote a later change."""
        self._refresh()
        expected_number = None
        for entry_key, change in self._get_changes().items():
            is_caused_by_late_write = (
                entry_key > key and change.action == MANUAL_CHANGE and change.after == target.number
            )
            if not is_caused_by_late_write:
                expected_number = change.after
        if self.champion == target and expected_number != target.number:
            set_champion(self.store, self.name, expected_number)

    def _rebuild_from_tags(self) -> None:
        """Rebuilds a purged journal from the promotion tags of the versions."""
        versions = list_versions(self.store, self.name)
        promoted_versions = [
            version
            for version in versions
            if PROMOTED_AT_TAG in version.tags or version.outcome in ("promoted", "forced")
        ]
        for version in sorted(promoted_versions, key=lambda version: version.tags.get(PROMOTED_AT_TAG, "")):
            if version.outcome != ROLLED_BACK and version.number != self._get_recorded_number():
                reason = "rebuilt from the version's tags"
                self._record_change(
                    AliasChange(
                        "promoted",
                        self._get_recorded_number(),
                        version.number,
                        reason,
                        "",
                        version.tags.get(PROMOTED_AT_TAG, ""),
                    )
                )
        if promoted_versions:
            print_line(f"The history of {self.name} had been deleted, and was rebuilt from its versions' tags")

    def _record_change(self, change: AliasChange) -> None:
        """Records a change that has already been applied to the alias."""
        if key := self._claim_entry(change):
            self._journal.write_once(f"{key}.state", "done")
        self._journal = Journal(self.store, self.name)
        self._refresh()

    def _claim_entry(self, change: AliasChange) -> str | None:
        key = f"move.{len(self._entries) // 2 + 1:06}"
        # MLflow accepts a repeated write of the same value, so `writer` makes each value unique.
        value = json.dumps({**asdict(change), "writer": uuid.uuid4().hex})
        return key if self._journal.write_once(key, value) else None

    def _refresh(self) -> None:
        while True:
            self._entries = self._wait_for_entries()
            self.champion = get_champion(self.store, self.name)
            if self._journal.read() == self._entries:
                return

    def _wait_for_entries(self) -> dict[str, str]:
        """Waits for a pending change, and closes it after `ABANDON_TIMEOUT_SECONDS` if its writer died or stalled."""
        waiting_since: dict[str, float] = {}
        while len(entries := self._journal.read()) % 2:
            key = max(entries)
            if time.monotonic() - waiting_since.setdefault(key, time.monotonic()) > ABANDON_TIMEOUT_SECONDS:
                champion = get_champion(self.store, self.name)
                is_applied = champion and champion.number == json.loads(entries[key])["after"]
                self._journal.write_once(f"{key}.state", "done" if is_applied else "abandoned")
            time.sleep(0.1)
        return entries

    def _get_changes(self) -> dict[str, AliasChange]:
        completed_keys = sorted(key for key in self._entries if self._entries.get(f"{key}.state") == "done")
        entries = {key: json.loads(self._entries[key]) for key in completed_keys}
        return {
            key: AliasChange(**{name: entry[name] for name in entry if name != "writer"})
            for key, entry in entries.items()
        }

    def _get_recorded_number(self) -> int | None:
        return next((change.after for change in reversed(self._get_changes().values())), None)

    def _get_champion_number(self) -> int | None:
        return self.champion.number if self.champion else None


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(" ", "seconds")
