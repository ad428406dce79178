"""The commands that serve a page on loopback until they are interrupted."""

import contextlib
import importlib.util
import webbrowser

import click

from digitlab.cli.command import BooleanOption, Command
from digitlab.cli.json_output import print_json
from digitlab.cli.store_commands import add_registered_model_options, open_command_session
from digitlab.errors import DigitlabError

_PORT = click.IntRange(1, 65535)
_add_browser_option = click.option(
    "--browser", cls=BooleanOption, default=True, type=click.BOOL, help="Open the page in a browser."
)


@click.command(cls=Command)
@click.option("--port", type=_PORT, help="Server port. Unset: 5000, or a free port if it is in use.")
@_add_browser_option
def ui(port: int | None, browser: bool) -> None:
    """Open the MLflow UI on the table of runs."""
    from digitlab.tracking.ui import HOST, choose_port, get_runs_page_url, start_local_server

    with open_command_session() as session, contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        store = session.store
        port = port or choose_port()
        server = None if store.is_server else stack.enter_context(start_local_server(store, port))
        page_url = get_runs_page_url(store, f"http://{HOST}:{port}" if server else store.uri)
        _report_page("Runs", page_url, opens_browser=browser, is_served=server is not None)
        if server:
            server.wait()


@click.command(cls=Command)
@click.option("--model", help="Model: a model URI or run ID. Unset: the champion.")
@add_registered_model_options
@click.option("--port", type=_PORT, help="Server port. Unset: a free port.")
@_add_browser_option
def demo(model: str | None, name: str | None, data: str | None, port: int | None, browser: bool) -> None:
    """Serve a local page on which to draw or upload an image and see the model's prediction."""
    if importlib.util.find_spec("gradio") is None:
        raise DigitlabError("demo requires Gradio, from the extra digitlab[demo]; run: pip install 'digitlab[demo]'")
    from digitlab.console import print_line
    from digitlab.demo.server import create_demo_server
    from digitlab.execution.champion_lookup import choose_model

    with open_command_session(model=model, name=name, data=data) as session:
        loaded_model = choose_model(session)
        print_line(f"Model: {loaded_model.uri}")
        with create_demo_server(loaded_model, port) as server, contextlib.suppress(KeyboardInterrupt):
            _report_page("Demo", server.url, opens_browser=browser, is_served=True, model_uri=loaded_model.uri)
            server.serve_forever()


def _report_page(title: str, url: str, *, opens_browser: bool, is_served: bool, **fields: str) -> None:
    from digitlab.console import print_line, redact_secrets

    print_line(f"{title}: {url}" + (" (Ctrl-C stops the server)" if is_served else ""))
    print_json({"url": redact_secrets(url), **fields})
    if opens_browser:
        webbrowser.open(url)
