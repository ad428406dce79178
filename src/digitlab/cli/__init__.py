"""The `digitlab` command-line interface: its group of commands, error reporting and exit statuses."""

import atexit
import gc
import sys

import click

from digitlab import __version__
from digitlab.api import GC_THRESHOLD
from digitlab.cli.job_commands import JobCommand
from digitlab.cli.json_output import JsonOutput
from digitlab.cli.server_commands import demo, ui
from digitlab.cli.store_commands import clean, history, recover, rollback
from digitlab.config.debugging import is_debugging
from digitlab.config.options import JOBS
from digitlab.errors import DigitlabError, OutputClosedError, PromotionDeclinedError

DECLINED_EXIT_CODE = 3
INTERRUPTED_EXIT_CODE = 130
_BROKEN_PIPE_EXIT_CODE = 141


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


# `mlflow run` forwards `-P batch_size=64` as `--batch_size 64`.
@click.group(
    cls=_OrderedGroup,
    commands=[*(JobCommand(name, job) for name, job in JOBS.items()), ui, demo, history, rollback, recover, clean],
    context_settings={
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
    },
)
@click.version_option(__version__, prog_name="digitlab")
def cli() -> None:
    """Train, track, compare and promote classifiers for small images, and write a Kaggle submission."""


def main(arguments: list[str] | None = None) -> None:
    """Reports each user error as one line on stderr, with a nonzero exit code."""
    # A garbage collection of the libraries' million objects takes almost a second, at job end or interpreter exit.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_final_gc)
    json_output = JsonOutput()
    try:
        cli.main(arguments, "digitlab", standalone_mode=False, obj=json_output)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except PromotionDeclinedError as error:
        _exit_with_error(str(error), DECLINED_EXIT_CODE)
    except DigitlabError as error:
        if is_debugging():
            raise
        _exit_with_error(str(error), 1)
    except click.Abort as abort:
        if isinstance(abort.__cause__, OutputClosedError):
            sys.exit(_BROKEN_PIPE_EXIT_CODE)
        _exit_with_error("interrupted", INTERRUPTED_EXIT_CODE)
    finally:
        # A process entry point keeps the redirection, because atexit handlers and C's stdio buffers write later.
        if arguments is not None:
            json_output.restore_stdout()


def _skip_final_gc() -> None:
    if "triton" not in sys.modules:  # torch's exporter imports it, and it reports uncollected objects as leaks
        gc.freeze()


def _exit_with_error(message: str, exit_code: int) -> None:
    from digitlab.console import sanitize_text

    click.echo(f"Error: {sanitize_text(message)}", err=True)
    sys.exit(exit_code)
