"""The `warmpod` command. Every run imports these modules, so each imports what is slow only inside its commands."""

import signal
import sys
from typing import Annotated

import typer
from typer import Option

from cluster import __version__
from cluster.cli import changing, launching, simulate, viewing
from cluster.cli.batch import batch
from cluster.cli.usage import usage
from cluster.errors import WarmpodError, say
from cluster.launch.processes import STOP_SIGNALS

app = typer.Typer(
    help="Serve an LLM from several vLLM pods, routed by the exact cached prefix.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(launching.app)
app.add_typer(viewing.app)
app.add_typer(changing.app)
app.add_typer(simulate.app)
app.command()(usage)
app.command()(batch)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"warmpod {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print warmpod's version.")] = False,
) -> None:
    pass


def main() -> None:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        app(words[:split], obj=words[split + 1 :])
    except WarmpodError as error:
        say(f"warmpod: {error}")
        sys.exit(1)
