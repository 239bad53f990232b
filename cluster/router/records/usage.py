"""A router's part in usage: it adds up its requests' records by day, and sends the running sums to the ledger."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from cluster.errors import WarmpodError
from cluster.index.counters import USAGE_FIELDS, Counters
from cluster.index.waking import wait_at_most
from cluster.router.records.ledger import NOTHING, Counts, Days, Ledger, RunningSum, add_counts

# It takes the name of a method of `Ledger` and its arguments, and raises `WarmpodError` if the ledger is away.
CallLedger = Callable[..., Awaitable[Any]]
OpenLedger = Callable[[str], CallLedger]  # from its path
SAVE_EVERY_S = 0.1
CHECK_EVERY_S = 1.0  # while there is nothing new, or a problem
TOTALS_TIMEOUT_S = 5
SAVE_TIMEOUT_S = 10
ROWS_TIMEOUT_S = 30


def in_this_process(path: str) -> CallLedger:
    """For a router that runs without Ray."""
    ledger = Ledger(path)
    return lambda method, *arguments: asyncio.to_thread(getattr(ledger, method), *arguments)


def utc_day(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).date().isoformat()


@dataclass
class _Day:
    day: str
    source: str = field(default_factory=lambda: secrets.token_hex(8))
    counts: dict[tuple[str, str], Counts] = field(default_factory=dict)  # by tenant and model


class Usage:
    def __init__(self, call_ledger: CallLedger) -> None:
        self.totals: Counters | None = None  # of all days and routers, as last read
        self._call_ledger = call_ledger
        self._today = _Day("")
        self._unsaved: dict[tuple[str, str, str], RunningSum] = {}  # kept until they are on disk
        self._added = asyncio.Event()
        self._disk_problem: str | None = None
        self._absence: str | None = None  # why the ledger does not answer
        self._read_problem: str | None = None

    @property
    def problem(self) -> str | None:
        return self._absence or self._disk_problem or self._read_problem

    @property
    def busy(self) -> bool:
        return bool(self._unsaved) and not self.problem

    def add(self, at: float, tenant: str, model: str, counts: Counts) -> None:
        if self._today.day != (day := utc_day(at)):
            self._today = _Day(day)
        today = self._today
        today.counts[tenant, model] = add_counts(today.counts.get((tenant, model), NOTHING), counts)
        self.put(RunningSum(today.source, day, tenant, model, today.counts[tenant, model]))

    def put(self, running_sum: RunningSum) -> None:
        self._unsaved[running_sum.source, running_sum.tenant, running_sum.model] = running_sum
        self._added.set()

    async def run(self) -> None:
        while True:
            await self.save()
            await asyncio.sleep(CHECK_EVERY_S if self._absence else SAVE_EVERY_S)
            await wait_at_most(self._added, CHECK_EVERY_S)

    async def save(self) -> None:
        self._added.clear()
        sent = dict(self._unsaved)
        try:
            self._disk_problem = await self._call(SAVE_TIMEOUT_S, "save", list(sent.values()))
        except WarmpodError as error:
            self._absence = f"{error} Routers keep new usage in memory meanwhile."
            return
        self._absence = None
        if not self._disk_problem:
            self._unsaved = {key: each for key, each in self._unsaved.items() if sent.get(key) is not each}

    async def read_totals(self) -> None:
        """If they cannot be read, the last ones stay."""
        if self._absence:
            return
        try:
            totals = await self._call(TOTALS_TIMEOUT_S, "totals")
        except WarmpodError as error:
            self._read_problem = str(error)
            return
        self._read_problem = None
        self.totals = Counters(usage={f"{tenant} {model}": list(counts) for (tenant, model), counts in totals.items()})

    async def rows(self, days: Days, tenant: str | None) -> list[dict[str, Any]]:
        """The body of `GET /warmpod/usage`. Raises `WarmpodError` rather than give a part of it."""
        if self.busy:
            await self.save()
        found = await self._call(ROWS_TIMEOUT_S, "by_day", days, tenant)
        return [
            {"day": day, "tenant": name, "model": model} | dict(zip(USAGE_FIELDS, counts, strict=True))
            for (day, name, model), counts in sorted(found.items())
        ]

    async def _call(self, timeout_s: float, method: str, *arguments: object) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._call_ledger(method, *arguments)
        except TimeoutError as error:
            raise WarmpodError("The usage ledger on the head does not answer.") from error
