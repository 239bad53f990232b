"""The commands that look at a running cluster."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from cluster.cli.logs import print_log
from cluster.cli.remote import LOCAL_URL, AdminKey, AsJson, Remote, Url, ViewKey
from cluster.cli.request_files import read_body
from cluster.cli.table import new_console, new_table, print_explanation, print_status
from cluster.cli.verify import verify as run_checks
from cluster.cli.watch import watch_status
from cluster.errors import say

app = typer.Typer()


@app.command()
def status(
    url: Url = LOCAL_URL,
    key: ViewKey = None,
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Keep it current until Ctrl-C.")] = False,
) -> None:
    """Print each pod's hit rates, why tokens were computed, and what to change."""
    answer = Remote(url, key).status()
    if watch:
        watch_status(Remote(url, key), as_json)
    elif as_json:
        print(json.dumps(answer, indent=2))
    else:
        print_status(answer)


@app.command()
def explain(
    file: Annotated[
        typer.FileBinaryRead, Argument(help="A chat or completion body as JSON; - is standard input.")
    ] = "-",  # type: ignore[assignment]
    tenant: Annotated[str | None, Option(help="Whose cache to look in. Default: that of the API key.")] = None,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Show each pod's hit, limiting group and cost for a request. Nothing is run."""
    answer = Remote(url, key).json("/warmpod/explain", read_body(file), tenant=tenant)
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        print_explanation(answer)


@app.command()
def logs(
    pod: str,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the pod is gone.")] = False,
    url: Url = LOCAL_URL,
    key: AdminKey = None,
) -> None:
    """Print a pod's engine log, also after it has died."""
    print_log(Remote(url, key), pod, follow)


@app.command()
def verify(url: Url = LOCAL_URL, key: AdminKey = None) -> None:
    """Check exact hits, restores and output on each pod of a live cluster."""
    table = new_table(("Pod", "Check", "Result", "Detail"), text_columns=4)
    failed = False
    say("Sending test prompts to each pod")
    for result in run_checks(Remote(url, key)):
        say(f"{result.pod}: {result.check}")
        table.add_row(
            result.pod, result.check, {True: "pass", False: "FAIL", None: "n/a"}[result.passed], result.detail
        )
        failed |= result.passed is False
    new_console().print(table)
    raise typer.Exit(int(failed))
