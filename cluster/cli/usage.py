"""The command `warmpod usage`."""

import csv
import json
import sys
from typing import Annotated, Any
from urllib.parse import urlencode

from rich.text import Text
from typer import Option

from cluster.cli.remote import LOCAL_URL, AnyKey, AsJson, Remote, Url
from cluster.cli.table import USAGE_COLUMNS, new_console, new_table
from cluster.errors import WarmpodError
from cluster.index.counters import USAGE_FIELDS
from cluster.router.records.ledger import parse_days

TEXT_FIELDS = ("day", "tenant", "model")
FORMULA_STARTS = ("=", "+", "-", "@")


def usage(
    first: Annotated[str | None, Option("--from", metavar="DAY", help="The first day, such as 2026-12-01.")] = None,
    last: Annotated[str | None, Option("--to", metavar="DAY", help="The last day, which is included.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    url: Url = LOCAL_URL,
    key: AnyKey = None,
) -> None:
    """Print the requests and tokens of each day (UTC), tenant and model."""
    if as_json and as_csv:
        raise WarmpodError("Give --json or --csv, not both")
    days = parse_days(first, last)
    rows = Remote(url, key).json(f"/warmpod/usage?{urlencode({'from': days.first, 'to': days.last})}")
    if as_json:
        print(json.dumps(rows, indent=2))
    elif as_csv:
        _print_csv(rows)
    else:
        _print_table(rows)


def _print_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(TEXT_FIELDS + USAGE_FIELDS)
    for row in rows:
        writer.writerow([_as_text(row[name]) for name in TEXT_FIELDS] + [row[name] for name in USAGE_FIELDS])


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = new_table(("Day (UTC)", *USAGE_COLUMNS), text_columns=len(TEXT_FIELDS))
    for row in rows:
        table.add_row(*(Text(row[name]) for name in TEXT_FIELDS), *(f"{row[name]:,}" for name in USAGE_FIELDS))
    table.add_row("total", "", "", *(f"{sum(row[name] for row in rows):,}" for name in USAGE_FIELDS), style="bold")
    new_console().print(table)
