"""The story of a batch job: read what is left, order it, and keep the fleet full of it."""

import asyncio
import heapq
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from cluster.cli.batch.answers import Answers
from cluster.cli.batch.client import BatchClient
from cluster.cli.batch.order import arrange
from cluster.cli.batch.requests import BadLine, BatchRequest, Bodies, read_requests
from cluster.cli.remote import base_url
from cluster.config.classes import CLASS_HEADER
from cluster.errors import WarmpodError, said_if_slow, say

LOOKAHEAD_WINDOWS = 2  # further ahead, a prefix might be evicted before its followers come
MAX_BYTES_IN_FLIGHT = 256 << 20
SPARE_FILES = 64
MAX_OPEN_FILES = 65536
CONNECT_S = 10
PROGRESS_EVERY_S = 10  # where no terminal shows a bar


def run_batch(file: Path, output: Path, url: str, key: str | None) -> None:
    if not file.exists():
        raise WarmpodError(f"Cannot read {file}: there is no such file")
    try:
        # The system's folder for temporary files may be in memory.
        with closing(Answers(output)) as answers, tempfile.TemporaryFile(dir=output.resolve().parent) as spool:
            bodies = Bodies(spool)
            with said_if_slow(f"Reading {file}"):
                requests, bad_lines, done = _read_what_is_left(file, answers, bodies)
                ordered = arrange(requests, bodies)
            answers.drop_errors()
            for bad_line in bad_lines:
                answers.add_bad_line(bad_line)
            total = done + len(bad_lines) + len(requests)
            with _progress(total - len(requests), total) as advance:
                if ordered:
                    asyncio.run(_send_all(_Job(ordered, bodies, answers, advance), base_url(url), key))
    except OSError as error:
        raise WarmpodError(f"Cannot write to {output}: {error.strerror}") from error
    outcome = f"{total - answers.errors:,} of {total:,} requests are answered in {output}."
    if answers.errors:
        outcome += f" The others have error rows. {answers.first_error}"
    if answers.errors == total:
        raise WarmpodError(outcome if total else f"{file} has no requests")
    print(outcome)


def _read_what_is_left(file: Path, answers: Answers, bodies: Bodies) -> tuple[list[BatchRequest], list[BadLine], int]:
    """Also returns how many are answered already."""
    requests = []
    bad_lines = []
    done = 0
    for item in read_requests(file):
        if isinstance(item, BadLine):
            bad_lines.append(item)
        elif answers.has(item[0]):
            done += 1
        else:
            bodies.add(*item)
            requests.append(item[0])
    return requests, bad_lines, done


class _Job:
    """A request waits for its leader's answer. So a leader goes ahead of its place, by as many as will follow it."""

    def __init__(self, ordered: list[BatchRequest], bodies: Bodies, answers: Answers, advance: Callable[[], None]):
        self._upcoming = enumerate(ordered)
        self._bodies = bodies
        self._answers = answers
        self._advance = advance
        self._ready: list[tuple[int, int, BatchRequest]] = []  # a heap
        self._following: defaultdict[BatchRequest, list[tuple[int, int, BatchRequest]]] = defaultdict(list)
        self._ahead = 0  # requests that are ready or following
        self._in_flight = 0
        self._bytes_in_flight = 0
        self._ended = asyncio.Event()

    async def run(self, client: BatchClient, max_connections: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                window = min(client.window, max_connections)
                self._look_ahead(window)
                if self._ready and self._in_flight < window and self._bytes_in_flight < MAX_BYTES_IN_FLIGHT:
                    *_, request = heapq.heappop(self._ready)
                    self._ahead -= 1
                    self._in_flight += 1
                    self._bytes_in_flight += request.body_bytes
                    tasks.create_task(self._answer(client, request))
                elif self._in_flight:
                    self._ended.clear()
                    await self._ended.wait()
                else:
                    return

    def _look_ahead(self, window: int) -> None:
        while self._ahead < LOOKAHEAD_WINDOWS * window and (upcoming := next(self._upcoming, None)):
            place, request = upcoming
            turn = place - min(request.followers, window), place, request
            self._ahead += 1
            if request.leader and not request.leader.done:
                self._following[request.leader].append(turn)
            else:
                heapq.heappush(self._ready, turn)

    async def _answer(self, client: BatchClient, request: BatchRequest) -> None:
        self._answers.add(request, *await client.send(request.route, self._bodies.read(request), request.shared_bytes))
        self._advance()
        request.done = True
        for turn in self._following.pop(request, ()):
            heapq.heappush(self._ready, turn)
        self._in_flight -= 1
        self._bytes_in_flight -= request.body_bytes
        self._ended.set()


async def _send_all(job: _Job, url: str, key: str | None) -> None:
    headers = {CLASS_HEADER: "batch", "content-type": "application/json"}
    headers |= {"authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_S)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as http:
        client = BatchClient(http, url)
        await client.greet()
        try:
            await job.run(client, _allow_connections())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _allow_connections() -> int:
    """A login may open 1024 files, and a fleet has more slots than that."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft_limit, min(MAX_OPEN_FILES, hard_limit))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return max(limit - SPARE_FILES, 1)


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Answering", total=total, completed=done)
        said_at = time.monotonic()

        def advance() -> None:
            nonlocal said_at
            progress.advance(task)
            if progress.disable and time.monotonic() - said_at > PROGRESS_EVERY_S:
                said_at = time.monotonic()
                say(f"{progress.tasks[0].completed:,} of {total:,} requests are done")

        if progress.disable and done < total:
            say(f"Sending {total - done:,} of {total:,} requests")
        yield advance
