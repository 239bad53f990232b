"""`warmpod trace`."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def trace(
    context: typer.Context,
    log: Annotated[list[Path], Argument(help="JSON lines of request bodies, bare or as LiteLLM logs them.")],
    model: Annotated[str, Option(help="A name or a folder. Only its config and tokenizer are read.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: standard output.")] = None,
) -> None:
    """Turn a log of requests into a trace for `simulate`, with no text in it. vLLM's flags follow a --."""
    from cluster.cli.tracing.run import trace_logs

    logging.disable(logging.ERROR)  # vLLM warns about engines, and logs a traceback for a bad request
    trace_logs(log, model, context.obj or [], output)
