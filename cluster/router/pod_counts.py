"""How many pods each group should have. After `warmpod scale`, that is Serve's number and no longer the config's."""

import asyncio
from contextlib import suppress

from cluster.config.settings import Group
from cluster.errors import WarmpodError
from cluster.index.control_state import ControlCopy
from cluster.router.runtime import GroupTarget, Runtime

ASK_EVERY_S = 2.0  # a later launch may set the number back


class PodCounts:
    def __init__(self, groups: list[Group], control: ControlCopy, runtime: Runtime) -> None:
        self._names = {group.name for group in groups}
        self._control = control
        self._runtime = runtime
        self._targets: dict[str, GroupTarget] = {}

    def wanted(self, group: Group) -> int:
        target = self._targets.get(group.name)
        return target.pods if target and not target.autoscales else group.min_pods

    def remark(self, group: Group) -> str:
        return self._targets[group.name].message if group.name in self._targets else ""

    async def refresh(self) -> None:
        for name in self._control.current.scaled & self._names:
            with suppress(WarmpodError):  # without the head, the last number stands
                self._targets[name] = await self._runtime.target(name)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ASK_EVERY_S)
            await self.refresh()
