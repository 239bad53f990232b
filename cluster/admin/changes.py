"""Makes a change to the control state, and waits until it holds on every router and pod."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError

from cluster.index import leases
from cluster.index.control_state import ControlCopy, ControlState
from cluster.index.event_log import EventKind, add_event
from cluster.index.history import decode_all
from cluster.index.mirror import Mirror
from cluster.index.publisher import add_store_news
from cluster.index.schema import EvictorState, Names, RouterState
from cluster.protocol.reports import StoreNews
from cluster.router.refusal import Refusal

CONFIRM_S = 300.0  # a pod may have an adapter to download, and the evictor a store to scan
MIN_POLL_S = 0.005
MAX_POLL_S = 0.1


@dataclass
class Changes:
    redis: leases.Client
    names: Names
    control: ControlCopy
    mirror: Mirror

    async def make(self, edit: Callable[[ControlState], None], on_pods: bool = True) -> None:
        wanted = await self.control.change(edit)

        async def late() -> list[str]:
            return [name for name, number in (await self._applied(on_pods)).items() if number < wanted]

        await self._wait_for(late)

    async def wait_for_store(self, purged_ms: int) -> None:
        async def late() -> list[str]:
            evictors = decode_all(await leases.read(self.redis, self.names, "evictors"), EvictorState).values()
            return [] if any(each.purged_ms >= purged_ms for each in evictors) else ["the shared store"]

        pipe = self.redis.pipeline()
        add_store_news(pipe, self.names, [StoreNews()])  # it wakes the evictor
        await pipe.execute()
        await self._wait_for(late)

    async def note(
        self, message: str, kind: EventKind = "command", pod: str | None = None, group: str | None = None
    ) -> None:
        with suppress(RedisError, OSError):
            await add_event(self.redis, self.names, kind, message, pod, group)

    async def _applied(self, on_pods: bool) -> dict[str, int]:
        routers = decode_all(await leases.read(self.redis, self.names, "routers"), RouterState)
        applied = {f"the router {name}": state.control_number for name, state in routers.items()}
        if on_pods:
            applied |= {f"the pod {name}": pod.info.control_number for name, pod in self.mirror.pods.items()}
        return applied

    async def _wait_for(self, find_late: Callable[[], Awaitable[list[str]]]) -> None:
        began_at = time.monotonic()
        while late := await find_late():
            waited_s = time.monotonic() - began_at
            if waited_s > CONFIRM_S:
                message = f"The change is made, but has not yet reached {', '.join(late)}. It will when they answer."
                raise Refusal(504, message)
            await asyncio.sleep(min(MIN_POLL_S + waited_s / 10, MAX_POLL_S))
