"""A registered model's selection metric. It is a tag of the champion, so that a rollback restores it."""

from digitlab.console import print_line
from digitlab.evaluation.metrics import LogLoss
from digitlab.registry.promotion import PromotionResult
from digitlab.tracking import tags
from digitlab.tracking.registry import Version, get_champion, list_versions, tag_version
from digitlab.tracking.store import Store


def inherit_metric(store: Store, name: str, candidate: Version | None = None) -> str:
    """The metric of the champion, else of `candidate`, else of the newest version. Prints it if it is unexpected."""
    version = get_champion(store, name) or candidate or next(reversed(list_versions(store, name)), None)
    metric_name = _get_metric_name(version)
    if metric_name != LogLoss.name or (candidate and _get_metric_name(candidate) != metric_name):
        print_line(f"  Metric: {metric_name}, from the registered model {name}; --metric overrides it")
    return metric_name


def record_metric(store: Store, promotion: PromotionResult, metric_name: str) -> None:
    """Stores the gate's metric on the champion, whether that is the candidate or the one that stays."""
    champion, previous_champion = promotion.champion, promotion.previous_champion
    if champion is None:
        return
    if _get_metric_name(champion) != metric_name:
        tag_version(store, champion, {tags.METRIC: metric_name})
    if _get_metric_name(previous_champion) != metric_name:
        print_line(f"Later commands on {champion.name} use --metric {metric_name} by default")


def _get_metric_name(version: Version | None) -> str:
    return version.tags.get(tags.METRIC, LogLoss.name) if version else LogLoss.name
