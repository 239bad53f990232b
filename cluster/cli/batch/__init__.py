"""`warmpod batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cluster.cli.remote import LOCAL_URL, Url


def batch(
    file: Annotated[Path, Argument(help="Requests in OpenAI's batch format, one to a line.")],
    output: Annotated[Path, Option(help="The answers' file. What it has answered already is not sent again.")],
    url: Url = LOCAL_URL,
    key: Annotated[
        str | None, Option(envvar=["WARMPOD_API_KEY", "WARMPOD_ADMIN_KEY"], help="The API key, or a tenant's key.")
    ] = None,
) -> None:
    """Run a file of requests in the class batch, with each shared prefix computed once."""
    from cluster.cli.batch.job import run_batch  # slow to import

    run_batch(file, output, url, key)
