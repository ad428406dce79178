"""Builds run names from non-default options, so that chart legends have unique entries."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from digitlab.config.base_options import JobOptions, TrainingOptions
from digitlab.config.fields import format_setting
from digitlab.config.options import Ensemble
from digitlab.data.hashing import compute_digest
from digitlab.tracking import tags
from digitlab.tracking.records import RunRecord
from digitlab.tracking.ui import MAX_RUN_NAME_LENGTH

# These appear in the job's title or in a column of the runs table, or do not affect the model.
_EXCLUDED_OPTIONS = {
    *("data", "name", "recipe", "model", "folds", "members", "refit", "study", "effort", "vary", "to", "runs"),
    *("resolution", "output", "device", "cuda_graph", "threads", "workers", "cluster"),
}
_PATH_OPTIONS = "groups", "extra", "unlabeled", "network", "backbone"
_MAX_VALUE_LENGTH = 24
_MAX_MEMBER_LABELS = 3


def build_run_name(title: str, options: JobOptions, omitted_settings: Collection[str] = ()) -> str:
    settings = _format_changed_options(options, omitted_settings) if isinstance(options, TrainingOptions) else []
    # `title` may contain another run's name, including its settings.
    settings = [setting for setting in settings if setting not in title.split(", ")]
    full_name = name = ", ".join([title, *settings])
    # The runs table would hide the end of a longer name, so a hash replaces its last settings.
    for count in reversed(range(len(settings))):
        if len(name) > MAX_RUN_NAME_LENGTH:
            name = ", ".join([title, *settings[:count], f"{len(settings) - count} more {_hash_briefly(full_name)}"])
    return name if len(name) <= MAX_RUN_NAME_LENGTH else _truncate_text(full_name, MAX_RUN_NAME_LENGTH)


def build_ensemble_name(options: Ensemble, members: Sequence[RunRecord], trained_ids: Collection[str]) -> str:
    """Describes the blend of `members`. The recipe overrides apply only to those in `trained_ids`."""
    labels = list(dict.fromkeys(map(_get_member_label, members)))
    if len(labels) > _MAX_MEMBER_LABELS:
        labels[_MAX_MEMBER_LABELS - 1 :] = ["others"]
    title = ", ".join([f"ensemble of {len(members)}", *(["refitted"] if options.refit else []), " + ".join(labels)])
    are_all_trained = all(member.id in trained_ids for member in members)
    return build_run_name(title, options, () if are_all_trained else options.overrides)


def format_recipe_name(name: str, values: object) -> str:
    """A recipe file's name gets a hash of `values`, because the file may be edited between runs."""
    return _shorten_recipe_name(name) + (f" {_hash_briefly(values)}" if Path(name).suffix else "")


def _format_changed_options(options: TrainingOptions, omitted_settings: Collection[str]) -> list[str]:
    excluded_names = {*_EXCLUDED_OPTIONS, *omitted_settings}
    if options.job == "probe":  # its title names the backbone
        excluded_names.add("backbone")
    changed = {name: value for name, value in options.get_changed_options().items() if name not in excluded_names}
    changed |= {name: Path(str(changed[name])).name for name in _PATH_OPTIONS if name in changed}
    if "size" in changed:
        changed["size"] = "x".join(map(str, changed["size"]))
    texts = {name: format_setting(value).removesuffix(".0") for name, value in sorted(changed.items())}
    return [f"{name}={_truncate_text(text, _MAX_VALUE_LENGTH)}" for name, text in texts.items()]


def _get_member_label(member: RunRecord) -> str:
    if match := re.search(r"\btrial \d+$", member.name):
        return match[0]
    family = member.tags[tags.FAMILY]
    return f"{family} {_shorten_recipe_name(member.settings['recipe'])}" if family in ("cnn", "mlp") else family


def _shorten_recipe_name(name: str) -> str:
    """`name` is a named recipe, a file's path or a run ID."""
    return f"as {name[:8]}" if re.fullmatch(r"[0-9a-f]{32}", name) else Path(name).name


def _hash_briefly(value: object) -> str:
    return compute_digest(value)[:4]


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 5]}…{_hash_briefly(text)}"
