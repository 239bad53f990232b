"""Applies the control state to a pod, and reports in the pod's leases which version is applied."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace
from redis import RedisError

from cluster.index import leases
from cluster.index.control_state import ControlCopy, ControlState
from cluster.pod.adapters import LiveAdapters
from cluster.pod.rank import Rank


class ControlSync:
    def __init__(
        self, control: ControlCopy, ranks: Sequence[Rank], adapters: LiveAdapters | None, has_hook: bool
    ) -> None:
        self._control = control
        self._ranks = ranks
        self._adapters = adapters
        self._has_hook = has_hook
        self._applied = ControlState()
        self._problems: list[str] = []
        self._own_names = [
            name for name in ranks[0].publisher.info.names if not adapters or name not in adapters.loaded
        ]
        self._publish()

    async def run(self) -> None:
        while leases.not_cancelled():
            await self._control.wait_for_news()
            await self.catch_up()

    async def catch_up(self) -> None:
        with suppress(RedisError, OSError):  # the routers report a Redis that is away
            await self._control.read()
        wanted = self._control.current
        applied = self._applied
        if wanted.number == applied.number:
            return
        if self._has_hook and (wanted.purges, wanted.pins.keys()) != (applied.purges, applied.pins.keys()):
            for rank in self._ranks:
                await rank.core.call("apply_control", wanted.purges, list(wanted.pins))
                rank.read_reports()
        if wanted.reloads != applied.reloads:
            self._problems = await self._reload_adapters(wanted)
        self._applied = wanted
        self._publish()

    async def _reload_adapters(self, control: ControlState) -> list[str]:
        listed = control.adapters.get(self._ranks[0].publisher.info.group)
        if self._adapters is None:
            return ["cannot load adapters, since it was started without --enable-lora"] if listed else []
        if listed is not None:
            self._adapters.wanted = listed
        return await self._adapters.reload()

    def _publish(self) -> None:
        loaded = dict(self._adapters.loaded) if self._adapters else {}
        for rank in self._ranks:
            rank.publisher.info = replace(
                rank.publisher.info,
                control_number=self._applied.number,
                names=(*self._own_names, *loaded),
                adapters=loaded,
                reload_problems=tuple(self._problems),
            )
            rank.publisher.wake()
