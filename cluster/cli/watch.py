"""`warmpod status --watch`. A terminal gets one table that changes; a pipe gets each in turn."""

import json
import time
from contextlib import suppress

from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from cluster.cli.remote import Remote
from cluster.cli.table import new_console, status_view
from cluster.errors import WarmpodError

EVERY_S = 1


def watch_status(remote: Remote, as_json: bool) -> None:
    console = new_console()
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            view: RenderableType
            try:
                status = remote.status()
                view = status_view(status)
            except WarmpodError as error:
                status = {"error": str(error)}
                view = Text(f"{error}. Trying again.", "yellow")
            if as_json:
                print(json.dumps(status), flush=True)
            elif console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(EVERY_S)
