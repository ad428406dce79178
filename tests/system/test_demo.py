"""`digitlab demo`, in headless Chromium. Screenshots go to build/screenshots."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import COMMAND, ROOT, start_process
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from sample_data import load_mnist_digits

import digitlab
from digitlab.cli import main

SEVEN = "<b>7</b> **${1}**"  # HTML, Markdown and a template


@dataclass(frozen=True)
class Demo:
    url: str
    process: subprocess.Popen
    proxy: socket.socket
    temporary_directory: Path


def test_a_missing_extra_is_one_error_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    with pytest.raises(SystemExit, match="1"):
        main(["demo"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install 'digitlab[demo]'" in line


@pytest.fixture(scope="module")
def champion(shared_workspace):
    images, labels = load_mnist_digits()["train"]
    names = np.array([*"0123456", SEVEN, *"89"])[labels]
    options = {"layers": "c16k5s2 bn relu pool c32 bn relu pool d64 bn relu", "epochs": 3, "min_steps": 0, "threads": 1}
    return digitlab.promote(model=digitlab.cnn((images, names), batch_size=64, **options).run_id).version


@pytest.fixture(scope="module")
def demo(champion, tmp_path_factory):
    """Its environment asks for every unsafe feature. Requests that honor a proxy would arrive at `proxy`."""
    temporary_directory = tmp_path_factory.mktemp("demo")
    with socket.create_server(("127.0.0.1", 0)) as proxy, Path("demo.log").open("w") as log:
        proxy.setblocking(False)
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = os.environ | dict.fromkeys(("http_proxy", "https_proxy"), proxy_url)
        environment |= dict.fromkeys(("GRADIO_SHARE", "GRADIO_ANALYTICS_ENABLED", "GRADIO_VIBE_MODE"), "True")
        environment |= {"GRADIO_SERVER_NAME": "0.0.0.0", "no_proxy": "", "TMPDIR": str(temporary_directory)}
        with start_process([*COMMAND, "demo", "--json", "--browser", "false"], stderr=log, env=environment) as process:
            line = process.stdout.readline()
            assert line, Path("demo.log").read_text()
            assert json.loads(line)["model_uri"] == champion
            yield Demo(json.loads(line)["url"], process, proxy, temporary_directory)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        loopback_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[loopback_flag])


@pytest.fixture
def page(demo, browser, request):
    """Fails the test if the page refers to another host, even if its content security policy blocks the request."""
    page = browser.new_page(viewport={"width": 1200, "height": 1000})
    urls, console_messages = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(demo.url)
    expect(page.locator("#canvas canvas").first).to_be_visible(timeout=60_000)
    expect(page.get_by_text("select the draw tool")).to_be_hidden(timeout=30_000)
    yield page
    page.screenshot(path=ROOT / "build" / "screenshots" / f"{request.node.name}.png")
    page.close()
    assert [url for url in urls if not url.startswith((demo.url, "blob:", "data:"))] == []
    assert [text for text in console_messages if "Content Security Policy" in text] == []


def expect_result(page, text):
    expect(page.get_by_label("Result")).to_have_value(re.compile(re.escape(text)), timeout=30_000)


def upload_file(page, path):
    if (clear_button := page.locator("#upload").get_by_label("Clear")).count():
        clear_button.click()
    page.locator("#upload input[type=file]").set_input_files(path)


def classify_drawing(page, points):
    """Draws a line through `points`, which are relative to the center of the canvas."""
    box = page.locator("#canvas canvas").first.bounding_box()
    for index, (x, y) in enumerate(points):
        page.mouse.move(box["x"] + box["width"] / 2 + x, box["y"] + box["height"] / 2 + y, steps=4)
        if index == 0:
            page.mouse.down()
    page.mouse.up()
    page.get_by_role("button", name="Classify the drawing").click()


@pytest.mark.ui
def test_a_drawing_is_classified_and_a_cleared_canvas_is_reported_as_blank(page):
    classify_drawing(page, [(0, -100), (-10, 100)])
    expect_result(page, "1, with confidence")
    with page.expect_response(re.compile(r"file=.*\.png")):  # the new background
        page.get_by_label("Clear canvas").click()
    expect(page.get_by_text("select the draw tool")).to_be_hidden()
    classify_drawing(page, [])
    expect_result(page, "The canvas is blank")
    classify_drawing(page, [(-70, -90), (70, -90), (-20, 110)])
    expect_result(page, f"{SEVEN}, with confidence")
    expect_result(page, "In distribution")
    expect(page.locator("#probabilities")).to_contain_text(SEVEN)
    expect(page.locator("#preview img")).to_be_visible()


@pytest.mark.ui
def test_an_upload_gets_the_prediction_of_predict_or_a_clear_error(page):
    digit = load_mnist_digits()["test"][0][0]
    Image.fromarray(digit).save("digit.tiff")
    Image.fromarray(255 - digit).resize((300, 300)).convert("RGB").save("photograph.jpg")
    Image.fromarray(np.tile(digit, (1, 6))).resize((600, 100)).save("row.png")
    Image.new("L", (50, 50), 255).save("blank.png")
    Path("truncated.png").write_bytes(Path("row.png").read_bytes()[:200])
    Path("table.csv").write_text("a,b\n1,2\n")
    for name, message in {"blank.png": "is blank", "table.csv": "is not an image", "truncated.png": ""}.items():
        upload_file(page, name)
        expect_result(page, f"{name}: {message}")
        expect(page.locator("#preview img")).to_have_count(0)

    table = digitlab.predict(["row.png", "photograph.jpg", "digit.tiff"]).table
    assert table["familiar"].tolist() == [False, True, True]
    for row in table.itertuples():
        upload_file(page, row.image)
        flag = "In distribution" if row.familiar else "Out of distribution"
        expect_result(page, f"{row.label}, with confidence {row.confidence:.4f}\n{flag}")
    preview = page.request.get(page.locator("#preview img").get_attribute("src")).body()
    np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(preview)))[::8, ::8], digit)


@pytest.mark.ui
def test_a_port_in_use_is_one_error_line(champion, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit, match="1"):
        main(["demo", "--port", str(listener.getsockname()[1])])
    assert "choose another with --port" in capsys.readouterr().err


@pytest.mark.ui
def test_the_server_stays_on_loopback_and_stops_cleanly_with_a_page_open(demo, page):
    classify_drawing(page, [])
    expect_result(page, "The canvas is blank")
    config = page.evaluate("window.gradio_config")
    assert (config["analytics_enabled"], config["vibe_mode"]) == (False, False)
    server = psutil.Process(demo.process.pid)
    addresses = {address.ip for entry in server.net_connections() for address in (entry.laddr, entry.raddr) if address}
    assert (addresses, server.children()) == ({"127.0.0.1"}, [])
    assert page.request.get(demo.url, headers={"Host": "other.invalid"}).status == 400

    demo.process.send_signal(signal.SIGINT)
    assert (demo.process.wait(60), demo.process.stdout.read()) == (0, "")
    assert [line.split()[0] for line in Path("demo.log").read_text().splitlines()] == ["Model:", "Demo:"]
    assert list(demo.temporary_directory.glob("digitlab-*")) == []
    with pytest.raises(BlockingIOError):
        demo.proxy.accept()
