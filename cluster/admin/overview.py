"""What the dashboard shows. Each figure is of the window and the pod that were asked for, or else it is left out."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import Any

from msgspec import to_builtins
from redis import RedisError

from cluster.admin.failing import LATEST_REQUESTS, LATEST_S, failing_requests
from cluster.admin.figures import advice_for, figures, service_rows, usage_rows
from cluster.admin.status import Status
from cluster.config.settings import Config
from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.history import History
from cluster.index.mirror import Mirror
from cluster.index.schema import SAMPLE_S, TOTALS, USAGE, Names, RequestRecord
from cluster.routing.reasons import LABELS

HOUR_S = 3600
MAX_POINTS = 120
SHOWN_REQUESTS = 30
EXAMPLE_REQUESTS = 1000  # an advice's example is one of the last so many
UNAVAILABLE = dict.fromkeys(
    [
        *("now", "since", "focus", "totals", "gone", "usage", "service", "outcomes"),
        *("series", "recent", "running", "advice", "events"),
    ]
)


@dataclass
class Choice:
    window_s: int  # 0 is all time
    pod: str  # empty for the whole cluster
    id_start: str  # the list then has the requests whose ids begin so, whatever their time, pod or outcome
    only_errors: bool = False  # in the list


class Overview:
    def __init__(self, config: Config, redis: leases.Client, names: Names, mirror: Mirror, status: Status) -> None:
        self._config = config
        self._mirror = mirror
        self._status = status
        self._history = History(redis, names)

    async def keep_history(self) -> None:
        """It samples the counters, and keeps their records in Redis whole."""
        while leases.not_cancelled():
            with suppress(RedisError, OSError):
                await self._status.read()
                if self._status.is_current:
                    await self._status.tidy_totals()
                    await self._history.add(self._status.all_counters())
                    await asyncio.sleep(SAMPLE_S - await self._history.now() % SAMPLE_S)
            await asyncio.sleep(0.1 if self._mirror.problem is None else 1)

    async def read(self, choice: Choice) -> dict[str, Any]:
        status = await self._status.read()
        view = status | UNAVAILABLE | {"name": self._config.name, "labels": LABELS}
        view["pods"] = [row | dict.fromkeys(figures(Counters())) for row in status["pods"]]
        with suppress(RedisError, OSError):  # the status says that it is away
            if self._status.is_current:
                view |= await self._figures(choice, status, self._status.all_counters())
        return view

    async def _figures(self, choice: Choice, status: dict[str, Any], ever: dict[str, Counters]) -> dict[str, Any]:
        history = self._history
        pod = choice.pod
        rows = status["pods"]
        now = await history.now()
        ever = {row["id"]: Counters() for row in rows} | ever  # a pod that is starting has none yet
        long_gone = None if pod in ever else self._status.totals.records.get(pod)
        if long_gone:
            ever[pod] = long_gone.row
        since, counters = await self._in_window(ever, now, choice.window_s)
        if long_gone and since and await history.first_moment(since, pod) is None:
            counters[pod] = Counters()  # its samples ended before the window
        view: dict[str, Any] = {
            "now": now,
            "since": since,
            "totals": figures(counters[TOTALS]),
            "pods": [row | figures(counters[row["id"]]) for row in rows],
            "gone": figures(counters[TOTALS] - sum((counters[row["id"]] for row in rows), Counters())),
            "usage": await self._usage_since(since, ever.get(USAGE)),
            "service": service_rows(counters[TOTALS]),
            "outcomes": counters[TOTALS].outcomes,
            "problems": status["problems"] + failing_requests(await history.recent(LATEST_REQUESTS, now - LATEST_S)),
            "events": [event for event in status["events"] if event["at"] >= since and _is_about(event, pod)],
        }
        if choice.id_start:
            view |= await self._find(choice.id_start, [router["id"] for router in status["routers"]])
        else:
            view["recent"] = to_builtins(await history.recent(SHOWN_REQUESTS, since, pod, choice.only_errors))
        if pod in counters and pod != USAGE:
            shown = [each for name, each in self._mirror.pods.items() if pod in ("", name)]
            view["focus"] = figures(counters[pod])
            view["advice"] = advice_for(counters[pod], shown, self._config.placement) if shown else None
            if view["advice"]:
                latest = await history.recent(EXAMPLE_REQUESTS, since, pod)
                view["advice"] = [each | {"example": _example(each["cause"], latest)} for each in view["advice"]]
            view["series"] = _series(await history.since(since or now - HOUR_S, pod) | {now: ever[pod]})
        return view

    async def _find(self, id_start: str, routers: list[str]) -> dict[str, Any]:
        """A request whose whole id was given comes first. The routers' lists of running requests lag by a second."""
        running = await self._history.find_running(id_start, routers)
        ended = await self._history.find_ended(id_start)
        ended_at = {each.request_id: each.at for each in reversed(ended)}
        running = [each for each in running if ended_at.get(each.request_id, 0) < each.at]
        running.sort(key=lambda each: (each.request_id != id_start, -each.total_s))
        ended.sort(key=lambda each: each.request_id != id_start)
        return {"running": to_builtins(running[:SHOWN_REQUESTS]), "recent": to_builtins(ended[:SHOWN_REQUESTS])}

    async def _usage_since(self, since: float, ever: Counters | None) -> list[dict[str, Any]] | None:
        """Usage is older than the samples, so a missing sample does not mean that there was none."""
        if ever is None:
            return None
        if not since:
            return usage_rows(ever)
        return usage_rows(ever - (await self._history.first_from(since, USAGE) or ever))

    async def _in_window(
        self, ever: dict[str, Counters], now: float, window_s: int
    ) -> tuple[float, dict[str, Counters]]:
        """Also returns when the window begins. That is later than asked if there is no sample from then."""
        if not window_s:
            return 0, ever
        since = await self._history.first_moment(now - window_s - SAMPLE_S, TOTALS)
        if since is None:
            return now, dict.fromkeys(ever, Counters())
        before = await self._history.last_before(since, list(ever))
        return since, {name: ever[name] - then for name, then in zip(ever, before, strict=True)}


def _example(cause: str, records: list[RequestRecord]) -> dict[str, Any] | None:
    """The request that the cause cost the most tokens."""

    def tokens(record: RequestRecord) -> int:
        return ((record.computed or {}) | (record.habits or {})).get(cause, 0)

    costliest = max(filter(tokens, records), key=tokens, default=None)
    if costliest is None:
        return None
    return {"request_id": costliest.request_id, "tenant": costliest.tenant, "tokens": tokens(costliest)}


def _is_about(event: dict[str, Any], pod: str) -> bool:
    """A rank's id begins with its pod's."""
    return not pod or event["pod"] == pod or pod.startswith(f"{event['pod']}-r")


def _series(samples: dict[float, Counters]) -> list[dict[str, Any]]:
    point_s = SAMPLE_S * ceil(len(samples) / (MAX_POINTS + 2))
    edges = sorted({min(samples), *{moment // point_s: moment for moment in samples}.values()})
    points = []
    for start, end in pairwise(edges):
        change = figures(samples[end] - samples[start])
        points.append(
            {
                "start": start,
                "end": end,
                "hbm": change["hbm"]["hit_tokens"],
                "external": change["external"]["hit_tokens"],
                "prompt": change["prompt_tokens"],
                "ttft_s": change["ttft_s"]["mean"],
            }
        )
    return points
