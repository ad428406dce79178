"""Serves the demo page on loopback, with no connection to any other host."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from digitlab.config.environment import override_environment
from digitlab.errors import DigitlabError
from digitlab.temp_directories import create_temporary_directory
from digitlab.tracking.loading import LoadedModel
from digitlab.tracking.ui import HOST

# These variables can enable analytics, trace export, further servers, a code editor, and access to local files.
_IGNORED_VARIABLE_PREFIXES = "GRADIO_", "FASTAPI_", "OTEL_"
# The browser then blocks any other host, whichever fonts or scripts a Gradio release refers to.
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_MAX_UPLOAD_SIZE = "256mb"
_SHUTDOWN_TIMEOUT_SECONDS = 1  # an open page never closes its event stream


@dataclass(frozen=True)
class DemoServer:
    app: Any
    listener: socket.socket  # queues connections until `serve_forever` accepts them

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.listener.getsockname()[1]}/"

    def serve_forever(self) -> None:
        """On SIGINT or SIGTERM, uvicorn shuts down and then raises the signal again."""
        import uvicorn

        config = uvicorn.Config(
            self.app,
            headers=[("Content-Security-Policy", _CONTENT_SECURITY_POLICY)],
            log_level="critical",  # it logs a traceback for each event stream that the shutdown cancels
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        uvicorn.Server(config).run([self.listener])


@contextlib.contextmanager
def create_demo_server(model: LoadedModel, port: int | None) -> Iterator[DemoServer]:
    """Uploaded and drawn images are deleted when the context exits."""
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError as error:
        raise DigitlabError(
            f"port {port} is unavailable ({os.strerror(error.errno or 0)}); choose another with --port"
        ) from None
    with listener, create_temporary_directory() as upload_directory, _isolate_environment(upload_directory):
        yield DemoServer(_create_app(model), listener)


def _isolate_environment(upload_directory: Path) -> contextlib.AbstractContextManager[None]:
    ignored = dict.fromkeys(name for name in os.environ if name.startswith(_IGNORED_VARIABLE_PREFIXES))
    values = {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": str(upload_directory)}
    return override_environment(**ignored | values)


def _create_app(model: LoadedModel) -> Any:
    """`Blocks.launch` would request its own URL through any HTTP_PROXY, so the page is mounted instead."""
    import gradio  # reads the environment at import time
    from fastapi import FastAPI
    from fastapi.middleware.trustedhost import TrustedHostMiddleware

    from digitlab.demo.page import build_page

    app = FastAPI(openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])  # against DNS rebinding
    return gradio.mount_gradio_app(
        app,
        build_page(model),
        "/",
        server_name=HOST,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        max_file_size=_MAX_UPLOAD_SIZE,
    )
