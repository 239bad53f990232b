"""Applies the control state to a router. Keys, purges and cordons are read straight from its copy."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace
from redis import RedisError

from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.control_state import ControlCopy, ControlState
from cluster.index.schema import RENEW_S
from cluster.index.waking import wait_at_most
from cluster.router.admission import AdmissionQueues
from cluster.router.checks.access import Access, succeed
from cluster.router.live_fleet import LiveFleet
from cluster.router.pod_counts import PodCounts
from cluster.router.runtime import Runtime


@dataclass
class ControlSync:
    control: ControlCopy
    access: Access
    fleet: LiveFleet
    queues: AdmissionQueues
    counts: PodCounts
    runtime: Runtime
    key_grace_s: float
    on_applied: Callable[[], None]
    applied: int = 0

    async def start(self) -> None:
        """Keys may have been taken away since the launch, and Redis may be away or emptied. Without Ray it raises."""
        self.control.take(await self.runtime.find(self.control.key))
        await self.catch_up()

    async def keep_copy(self) -> None:
        """Every router gives Ray each new record, so the last to arrive there is the latest."""
        kept_number = 0
        while True:
            self.control.moved_on.clear()
            current = self.control.current
            if current.number != kept_number:
                with suppress(WarmpodError):  # without the head, no router starts either
                    await self.runtime.keep(self.control.key, self.control.record_of(current))
                    kept_number = current.number
            await wait_at_most(self.control.moved_on, RENEW_S)

    async def run(self) -> None:
        while leases.not_cancelled():
            await self.control.wait_for_news()
            await self.catch_up()

    async def catch_up(self) -> None:
        with suppress(RedisError, OSError):  # the mirror reports it
            await self.control.keep()
            if self.access.keyring is self.access.launched:
                await self.control.change(self._bring_launched_keys)
        current = self.control.current
        if current.number != self.applied:
            self.fleet.cordon(current.cordoned)
            self.queues.share_among_tenants(bool(self.access.keyring.tenants))
            await self.counts.refresh()
            self.applied = current.number
            self.on_applied()

    def _bring_launched_keys(self, control: ControlState) -> None:
        """A launch with other keys rotates them as a reload does. Its pods' flags name their adapters."""
        launched = self.access.launched
        shared = control.keyring
        if shared is None:
            control.keyring = replace(launched)
        elif shared.read_at < launched.read_at:
            control.take_keys(succeed(shared, launched, self.key_grace_s))
            control.adapters = {}
