"""A progress bar for replays that run in other processes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Manager
from queue import Queue

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


@contextmanager
def replay_progress(expected_replays: int) -> Iterator[Queue[str] | None]:
    """Yields a queue for the name of each replay that ends. There is none if no terminal would show the bar."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    progress = Progress(*Progress.get_default_columns()[:3], TimeElapsedColumn(), console=console, transient=True)
    with Manager() as manager, progress:
        replays: Queue[str] = manager.Queue()
        task = progress.add_task("Replaying", total=expected_replays)

        def follow() -> None:
            for ended, name in enumerate(iter(replays.get, ""), 1):
                total = max(expected_replays, ended + 1)
                progress.update(task, description=f"Replayed {name}", completed=ended, total=total)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        yield replays
        replays.put("")
        follower.join()
