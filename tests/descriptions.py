"""Checks the descriptions of all runs, logged models and versions against the store."""

import html
import re
from urllib.parse import unquote

from harness import download_artifact, list_runs
from mlflow import MlflowClient

LINK = re.compile(r"\[((?:\\.|[^\]\\])*)\]\(#([^)]*)\)(?:: val_accuracy (\d\.\d+))?")
LINK_LABELS = "source run", "promotion run", "adapted to the test images"
UNRENDERED_LENGTH = 35  # the characters that the runs table and the versions list show


def validate_descriptions(min_start_time=0):
    """Every link resolves and has its target's name and score, and no table cell shows Markdown.

    `min_start_time` skips the runs of earlier tests in a shared store, whose links' targets may be deleted.
    """
    client = MlflowClient()
    for run in [run for run in list_runs() if run.info.start_time >= min_start_time]:
        description = run.data.tags["mlflow.note.content"]
        _validate_plain_start(description)
        _validate_links(description)
        status = run.info.status
        assert description.startswith(("Failed: ", "Killed: ")) == (status != "FINISHED"), description
        assert status == "FINISHED" or description.startswith(f"{status.capitalize()}: "), description
        if match := re.match(r"(?:Selected model: )?val_accuracy (\d\.\d+)", description):
            assert match[1] == f"{run.data.metrics['val_accuracy']:.4f}", description
    for model in client.search_logged_models(["0"]):
        _validate_links(model.tags["mlflow.note.content"])
    for version in client.search_model_versions():
        _validate_plain_start(version.description)
        _validate_links(version.description)


def list_linked_run_ids(description):
    return re.findall(r"/runs/(\w+)\)", description)


def _validate_plain_start(description):
    assert not re.search(r"[\\*\[\]]", description[:UNRENDERED_LENGTH]), description


def _validate_links(description):
    client, links = MlflowClient(), LINK.findall(description)
    assert len(links) == description.count("](#"), description
    for text, url, accuracy in links:
        text = html.unescape(re.sub(r"\\(.)", r"\1", text))
        if match := re.fullmatch(r"/models/(.+)/versions/(\d+)", url):
            version = client.get_model_version(unquote(match[1]), match[2])
            assert text == f"{version.name} version {version.version}"
            continue
        experiment_id, run_id, path = re.fullmatch(r"/experiments/(\d+)/runs/(\w+)(?:/artifacts/(.+))?", url).groups()
        run = client.get_run(run_id)
        assert run.info.experiment_id == experiment_id
        if path:
            assert text == unquote(path)
            assert download_artifact(run_id, text).is_file()
        else:
            assert text.removesuffix(", from earlier data") in (run.info.run_name, *LINK_LABELS), description
        assert not accuracy or accuracy == f"{run.data.metrics['val_accuracy']:.4f}", description
