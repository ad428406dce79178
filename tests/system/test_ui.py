"""The real MLflow UI in headless Chromium, after a pipeline. Screenshots go to build/screenshots."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from harness import COMMAND, ROOT, find_free_port, list_runs, start_process, use_workspace
from playwright.sync_api import expect, sync_playwright
from sample_data import write_competition
from team_server import TeamServer

import digitlab

pytestmark = pytest.mark.ui
expect.set_options(timeout=20_000)
COMPARED_RUNS = "svm default", "mlp default", "cnn sprint", "cnn default"
FIRST_PIPELINE = re.compile("^pipeline on data, quick$")


@dataclass(frozen=True)
class Site:
    link: str
    login: dict | None
    pipeline: str  # the id of a second pipeline, which reused the first one's steps


@pytest.fixture(scope="module", params=["local", "team"])
def site(request, tmp_path_factory, empty_store):
    """`digitlab ui` on a local store, and the team's server behind its sign-in."""
    with contextlib.ExitStack() as stack:
        directory = tmp_path_factory.mktemp(request.param)
        stack.enter_context(use_workspace(directory, empty_store))
        login = None
        if request.param == "team":
            server = stack.enter_context(TeamServer(tmp_path_factory.mktemp("server")).run())
            stack.enter_context(mock.patch.dict(os.environ, server.get_environment("trainer")))
            login = {name: os.environ[f"MLFLOW_TRACKING_{name.upper()}"] for name in ("username", "password")}
        write_competition(directory / "data")
        digitlab.pipeline(effort="quick")
        with mock.patch.dict(os.environ, MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL="0.2"):
            digitlab.cnn(epochs=6, batch_size=64)
        with contextlib.suppress(digitlab.DigitlabError):
            digitlab.cnn(recipe="two-block", learning_rate=1e30, epochs=1)
        second_pipeline = digitlab.pipeline(effort="quick", answers="labels")
        with (directory / "ui.log").open("w") as log:
            ui = stack.enter_context(
                start_process([*COMMAND, "ui", "--port", find_free_port(), "--browser", "false"], stderr=log)
            )
        link = next(line for line in ui.stdout if line.startswith("Runs: ")).split()[1]
        yield Site(link, login, second_pipeline.run_id)


@pytest.fixture
def page(site, request):
    with sync_playwright() as playwright:
        loopback_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[loopback_flag])
        page = browser.new_page(viewport={"width": 1500, "height": 1100}, http_credentials=site.login)
        page.goto(site.link)
        page.get_by_role("button", name="Close", exact=True).click()  # MLflow's assistant panel
        expand_row(page, FIRST_PIPELINE)
        yield page
        page.screenshot(path=ROOT / "build" / "screenshots" / f"{request.node.name}.png")


def get_run_link(page, name):
    """A string matches the start of the name, because an ensemble's name contains its members' recipes."""
    pattern = re.compile(f"^{re.escape(name)}") if isinstance(name, str) else name
    return page.get_by_role("link", name=pattern).and_(page.locator("[href*='/runs/']"))


def get_row(page, name):
    return page.get_by_role("row").filter(has=get_run_link(page, name))


def expand_row(page, name):
    get_row(page, name).get_by_role("button").click()


def compare_runs(page):
    expand_row(page, "baselines")
    for name in COMPARED_RUNS:
        get_row(page, name).get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()


def test_the_printed_link_shows_scores_and_sorts_by_them(page):
    page.get_by_role("columnheader", name="val_accuracy").last.click()
    expect(page.get_by_role("button", name="Sort: val_accuracy")).to_be_visible()
    run = list_runs("ensemble")[0]
    assert read_metric_cell(page, run.info.run_name, "val_accuracy") == run.data.metrics["val_accuracy"]


def test_a_baseline_an_mlp_and_two_cnns_compare_side_by_side(page):
    compare_runs(page)
    for name in COMPARED_RUNS:
        expect(page.get_by_role("row", name="Run Name:")).to_contain_text(name)
    for key in ("settings.recipe", "val_accuracy", "dig_accuracy"):
        expect(page.get_by_role("main")).to_contain_text(key)


def test_the_curves_of_compared_runs_are_overlaid(page):
    compare_runs(page)
    page.get_by_role("link", name="epoch/val_loss").click()
    expect(page.locator(".scatterlayer .trace").first).to_be_attached()
    for name in COMPARED_RUNS[1:]:
        expect(page.get_by_text(re.compile(rf"{name}.* \(epoch/val_loss\)"))).to_be_visible()


def test_a_confusion_matrix_opens(page):
    get_run_link(page, "cnn default").click()
    page.get_by_role("tab", name="Artifacts").click()
    for name in ("reports", "val", "confusion_matrix.png"):
        page.get_by_text(name, exact=True).first.click()
    image = page.get_by_role("img", name=re.compile("confusion_matrix")).first
    expect(image).to_be_visible()
    assert image.evaluate("image => image.naturalWidth") > 500
    assert "ERROR" not in Path("ui.log").read_text()


def test_a_search_expands_into_its_trials(page):
    expand_row(page, "search default")
    expect(get_run_link(page, re.compile(r"^trial \d$"))).to_have_count(4)


def test_the_champion_links_to_its_run(page):
    page.get_by_role("link", name="Model registry").click()
    page.get_by_role("button", name="Try it now").click()  # MLflow's notice about aliases
    expect(page.get_by_role("row", name="digitlab-data")).to_contain_text("champion")
    page.get_by_role("link", name="Version 1").first.click()
    get_run_link(page, list_runs("ensemble")[0].info.run_name).first.click()
    expect(page).to_have_url(re.compile(list_runs("ensemble")[0].info.run_id))
    expect(page.get_by_text("Build an ensemble from new members or finished runs")).to_be_visible()


def follow_link(page, name):
    """A link in a description opens a new tab."""
    with page.expect_popup() as opened:
        page.get_by_role("link", name=name).first.click()
    return opened.value


def read_metric_cell(page, name, metric):
    row_id = get_row(page, name).get_attribute("row-id")
    return float(page.locator(f'[row-id="{row_id}"] [col-id="metrics.`{metric}`"]').inner_text())


def test_each_parent_row_shows_its_best_metrics(page):
    winners = {
        FIRST_PIPELINE: list_runs("ensemble"),
        "baselines": list_runs("baseline"),
        "search default": [run for run in list_runs("trial") if "val_log_loss" in run.data.metrics],
    }
    for name, candidates in winners.items():
        assert read_metric_cell(page, name, "val_log_loss") == min(
            run.data.metrics["val_log_loss"] for run in candidates
        )


def test_a_pipelines_page_says_what_won_why_and_where_the_submission_is(page):
    page.get_by_role("link", name=FIRST_PIPELINE).click()
    for text in ("Selected model:", "It wrote", "there was no champion"):
        expect(page.get_by_text(text)).to_be_in_viewport()
    page.screenshot(path=ROOT / "build" / "screenshots" / "pipeline.png")
    page.get_by_text("Show more").first.click()
    expect(follow_link(page, "submission.csv").get_by_role("main")).to_contain_text("Previewing the first")
    version = follow_link(page, "digitlab-data version 1")
    expect(version).to_have_url(re.compile("models/digitlab-data/versions/1"))
    expect(version.get_by_role("main")).to_contain_text("there was no champion")


def test_a_pipeline_links_to_all_its_runs_including_cached_ones(site, page):
    server = site.link.partition("#")[0]
    visited, pending = set(), [site.pipeline]
    parents = {run.info.run_id for job in ("pipeline", "search", "ensemble") for run in list_runs(job)}
    # Each pipeline has its own baseline parent run, and the second links to the first one's children.
    _, *baseline_models, baseline_parent = list_runs("baseline")
    assert len(baseline_models) == 3
    parents.add(baseline_parent.info.run_id)
    while pending:
        page.goto(f"{server}#/experiments/0/runs/{(run_id := pending.pop())}")
        expect(page.get_by_role("main")).to_contain_text(run_id)
        links = page.locator("li > a[href*='/runs/']")
        expect(links.first).to_be_attached()
        linked_ids = {re.search(r"runs/(\w+)", link.get_attribute("href"))[1] for link in links.all()}
        pending += (linked_ids - visited) & parents
        visited |= linked_ids
    expected_runs = [run for job in ("explore", "mlp", "trial", "member", "ensemble") for run in list_runs(job)]
    expected_runs += [baseline_parent, *baseline_models]
    assert {run.info.run_id for run in expected_runs} <= visited


def test_a_failed_runs_page_gives_the_cause(page):
    page.get_by_role("link", name="cnn two-block").click()
    expect(page.get_by_text("Failed:")).to_be_visible()
    expect(page.get_by_role("paragraph").filter(has_text="the loss became NaN")).to_be_visible()


def test_the_models_tab_names_each_model_and_shows_the_registered_one(site, page):
    page.goto(f"{site.link.partition('#')[0]}#/experiments/0/models?workflowType=machine_learning")
    expect(page.get_by_role("link", name="svm default").first).to_be_visible()
    expect(page.get_by_role("main")).to_contain_text("digitlab-data")


def test_the_runs_table_truncates_no_name(page):
    expand_row(page, "baselines")
    expect(get_run_link(page, "svm default")).to_be_visible()
    for link in page.locator(".ag-pinned-left-cols-container a[href*='/runs/']").all():
        assert link.evaluate("link => link.scrollWidth <= link.clientWidth"), link.inner_text()
    assert get_row(page, "svm default").bounding_box()["width"] > 500


def test_a_models_page_has_its_description_dataset_and_input_example(site, page):
    run = list_runs("ensemble")[0]
    page.goto(f"{site.link.partition('#')[0]}#/experiments/0/models/{run.outputs.model_outputs[0].model_id}")
    expect(page.get_by_role("paragraph").filter(has_text=f"{run.info.run_name}: val_accuracy")).to_be_visible()
    expect(page.get_by_role("main")).to_contain_text(run.inputs.dataset_inputs[0].dataset.digest)
    page.screenshot(path=ROOT / "build" / "screenshots" / "model.png")
    page.goto(f"{page.url.partition('?')[0]}/artifacts")
    expect(page.get_by_text("serving_input_example.json")).to_be_visible()


def test_the_versions_list_shows_no_markdown(site, page):
    page.goto(f"{site.link.partition('#')[0]}#/models/digitlab-data")
    expect(page.get_by_role("row").filter(has_text="Version 1")).to_contain_text("Promoted: there was no")


def test_a_runs_predictions_open_as_a_table(site, page):
    run_url = f"{site.link.partition('#')[0]}#/experiments/0/runs/{list_runs('ensemble')[0].info.run_id}"
    page.goto(f"{run_url}/artifacts/reports/dig/predictions.json")
    expect(page.get_by_role("columnheader", name="label_probability")).to_be_visible()


def test_a_run_has_system_metrics(page):
    get_run_link(page, "cnn default").click()
    page.get_by_role("tab", name="System metrics").click()
    expect(page.get_by_text("system/cpu_utilization_percentage")).to_be_visible()
