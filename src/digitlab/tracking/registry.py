"""MLflow Model Registry access: registered models, their versions and the `champion` alias."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlflow import MlflowException
from mlflow.entities.model_registry import ModelVersion

from digitlab.errors import DigitlabError, MissingError
from digitlab.tracking import tags
from digitlab.tracking.client import create_client, ignore_already_exists, is_not_found, iterate_pages
from digitlab.tracking.formats import FORMAT_VERSION, validate_format
from digitlab.tracking.markdown import escape_markdown, format_description, format_run_link
from digitlab.tracking.models import get_model_uri
from digitlab.tracking.records import RunRecord, tag_run
from digitlab.tracking.store import Store

NAME_PREFIX = "digitlab-"
CHAMPION_ALIAS = "champion"
_LINEAGE_TAGS = (
    tags.ADAPTED_TO,
    tags.DATASET,
    tags.IDENTITY,
    tags.GROUPING,
    tags.EVIDENCE,
    tags.METRIC,
    tags.MEMBERS,
    tags.STUDY,
    tags.FORMAT,
)
# The versions list shows every tag, so those with these values are omitted.
_DEFAULT_TAGS = {tags.GROUPING: "none", tags.EVIDENCE: "measured", tags.METRIC: "log_loss"}
_MAX_DESCRIPTION_LENGTH = 4000  # MLflow's column has 5,000 characters


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    run_id: str | None = field(compare=False)
    source: str = field(default="", compare=False)
    tags: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def is_refit(self) -> bool:
        return self.tags.get(tags.EVIDENCE) == "inherited"

    @property
    def outcome(self) -> str | None:
        """The result of its most recent promotion attempt or rollback."""
        return self.tags.get(f"{tags.PROMOTION}outcome")


@dataclass(frozen=True)
class RegisteredModel:
    name: str
    first_identity: str
    champion_number: int | None


def list_registered_models(store: Store) -> list[RegisteredModel]:
    models = iterate_pages(create_client(store).search_registered_models, f"name LIKE '{NAME_PREFIX}%'")
    return [
        RegisteredModel(model.name, model.tags[tags.IDENTITY], int(model.aliases.get(CHAMPION_ALIAS, 0)) or None)
        for model in models
        if tags.IDENTITY in model.tags
    ]


def create_registered_model(store: Store, name: str, identity: str) -> bool:
    """Returns False if `name` already exists."""
    description = f"Models for all revisions of one dataset. The alias '{CHAMPION_ALIAS}' points to the best version."
    with ignore_already_exists():
        create_client(store).create_registered_model(name, {tags.IDENTITY: identity}, description)
        return True
    return False


def list_versions(store: Store, name: str | None) -> list[Version]:
    """Returns versions oldest first. If `name` is None, includes every registered model, even from other tools."""
    query = f'name = "{name}"' if name else ""
    model_versions = iterate_pages(create_client(store).search_model_versions, query, max_results=1000)
    return sorted(map(_convert_version, model_versions), key=lambda version: version.number)


def get_champion(store: Store, name: str) -> Version | None:
    """Reads the alias itself, so that changes made outside digitlab apply."""
    client = create_client(store)
    number = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
    return None if number is None else _convert_version(client.get_model_version(name, str(number)))


def set_champion(store: Store, name: str, number: int | None) -> None:
    if number is None:
        create_client(store).delete_registered_model_alias(name, CHAMPION_ALIAS)
    else:
        create_client(store).set_registered_model_alias(name, CHAMPION_ALIAS, str(number))


def resolve_version(store: Store, model: str) -> Version | None:
    """Resolves a registry URI to its current version. Returns None if `model` is not a registry URI."""
    match = re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@(.+)|/(latest))", model)
    if not match:
        return None
    client = create_client(store)
    name = match[1]
    number = match[2]
    alias = match[3] or match[4]
    try:
        return _convert_version(
            client.get_model_version(name, number) if number else client.get_model_version_by_alias(name, alias)
        )
    except MlflowException as error:
        if is_not_found(error):
            raise MissingError(f"{model} does not load: the registry has no such version") from None
        raise


def parse_run_id(model: str) -> str | None:
    match = re.fullmatch(r"(?:runs:/)?([0-9a-f]{32})(?:/[^/]+/?)?", model)
    return match[1] if match else None


def resolve_run_id(store: Store, model: str) -> str:
    """Returns the source run's ID. `model` is a run ID or any model URI."""
    if run_id := parse_run_id(model):
        return run_id
    if match := re.fullmatch(r"models:/(m-\w+)", model):
        return str(create_client(store).get_logged_model(match[1]).source_run_id)
    if version := resolve_version(store, model):
        return version.run_id or resolve_run_id(store, version.source)
    raise DigitlabError(f"model: {model!r} is not a run's id, models:/ID, models:/NAME/VERSION or models:/NAME@ALIAS")


def find_source_run_id(store: Store, model_uri: str) -> str | None:
    """Returns None for a model that was not logged to this store, such as a local directory."""
    if version := resolve_version(store, model_uri):
        return version.run_id
    return resolve_run_id(store, model_uri) if model_uri.startswith("models:/") else None


def add_version(store: Store, name: str, run: RunRecord) -> Version:
    """Idempotent: returns the existing version if `run` is already registered."""
    model_uri = get_model_uri(run)
    if existing_version := next((version for version in list_versions(store, name) if version.run_id == run.id), None):
        return existing_version
    scores = f"{escape_markdown(run.name)}: val_accuracy {run.metrics['val_accuracy']:.4f}"
    description = f"{scores}. Its {format_run_link(run, 'source run')} has the settings and reports."
    if run.is_refit:
        description += " Refitted on all rows: its validation scores are inherited from before the refit."
    version_tags = {
        key: run.tags[key] for key in _LINEAGE_TAGS if run.tags.get(key) not in (None, _DEFAULT_TAGS.get(key))
    }
    version_tags["val_accuracy"] = f"{run.metrics['val_accuracy']:.5f}"
    client = create_client(store)
    model_id = model_uri.removeprefix("models:/")
    model_version = client.create_model_version(
        name, model_uri, run.id, version_tags, description=description, model_id=model_id
    )
    registrations = json.loads(client.get_logged_model(model_id).tags.get(tags.REGISTERED_AS, "[]"))
    registered_as = json.dumps([*registrations, {"name": name, "version": model_version.version}])
    client.set_logged_model_tags(model_id, {tags.REGISTERED_AS: registered_as})
    version = _convert_version(model_version)
    if not run.is_deleted:
        tag_run(store, run.id, {tags.VERSION: version.uri})
    return version


def tag_version(store: Store, version: Version, values: Mapping[str, str]) -> None:
    for key, value in values.items():
        create_client(store).set_model_version_tag(version.name, str(version.number), key, value)


def prepend_description(store: Store, version: Version, paragraph: str) -> None:
    client = create_client(store)
    description = client.get_model_version(version.name, str(version.number)).description or ""
    if paragraph not in description:
        client.update_model_version(
            version.name, str(version.number), format_description([paragraph, description], _MAX_DESCRIPTION_LENGTH)
        )


def read_version_metrics(store: Store, version: Version) -> dict[str, float]:
    """Reads the logged model's metrics, which remain after its run is purged."""
    with contextlib.suppress(MlflowException):
        logged_model = create_client(store).get_logged_model(version.source.removeprefix("models:/"))
        return {metric.key: metric.value for metric in logged_model.metrics or []}
    return {}


def _convert_version(model_version: ModelVersion) -> Version:
    version = Version(
        model_version.name,
        int(model_version.version),
        model_version.run_id or None,
        model_version.source or "",
        {**_DEFAULT_TAGS, **model_version.tags} if tags.FORMAT in model_version.tags else model_version.tags,
    )
    validate_format(version.uri, version.tags.get(tags.FORMAT, FORMAT_VERSION))
    return version
