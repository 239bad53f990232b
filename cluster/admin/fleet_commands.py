"""Scale, cordon, uncordon and reload."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from cluster.admin.changes import Changes
from cluster.config.flags import Adapter, adapters_in
from cluster.config.settings import Config
from cluster.index.control_state import ControlState, Keyring
from cluster.index.mirror import POLL_S
from cluster.protocol.pod_info import LoadedAdapter
from cluster.protocol.ranks import whole_id
from cluster.router.checks.access import Access, succeed
from cluster.router.live_fleet import LiveFleet
from cluster.router.refusal import Refusal
from cluster.router.runtime import Reread, Runtime

MAX_PODS = 10_000


@dataclass
class FleetCommands:
    config: Config
    access: Access
    fleet: LiveFleet
    changes: Changes
    runtime: Runtime

    async def scale(self, client: Request) -> dict[str, Any]:
        text = client.query_params.get("pods", "")
        group = self._group_named(client.query_params.get("group"))
        if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_PODS):
            raise Refusal(400, f"pods must be a whole number from 1 to {MAX_PODS:,}.")
        pods = int(text)
        before = await self.runtime.target(group)
        if before.autoscales:
            raise Refusal(
                409, f"The group {group} scales by itself. Change its `pods` and `max_pods`, and launch again."
            )
        if pods != before.pods:
            await self.changes.note(f"The group {group} is scaled from {before.pods} to {pods}.", "scaled", group=group)
            await self.runtime.scale(group, pods)
        await self.changes.make(lambda control: control.scaled.add(group), on_pods=False)
        return {"group": group, "pods": pods, "before": before.pods}

    async def cordon(self, client: Request) -> dict[str, Any]:
        pod = self._pod_named(client.path_params["id"])
        model = self.fleet.mirror.find(pod)[0].info.model
        taking = {whole_id(info) for info in self.fleet.mirror.ready_infos() if info.model == model}

        def add(control: ControlState) -> None:
            if taking - control.cordoned == {pod}:
                raise Refusal(409, f"Pod {pod} is the last that takes the requests for {model}.")
            control.cordoned = {each for each in control.cordoned if self.fleet.mirror.find(each)} | {pod}

        await self.changes.make(add, on_pods=False)
        await self.changes.note(f"Pod {pod} was cordoned.", pod=pod)
        return {"id": pod, "cordoned": True}

    async def uncordon(self, client: Request) -> dict[str, Any]:
        pod = self._pod_named(client.path_params["id"])
        await self.changes.make(lambda control: control.cordoned.discard(pod), on_pods=False)
        await self.changes.note(f"Pod {pod} was uncordoned.", pod=pod)
        return {"id": pod, "cordoned": False}

    async def reload(self, client: Request) -> dict[str, Any]:
        reread = await self.runtime.reread()
        grace_s = _seconds(client.query_params.get("grace_s"), reread.config.key_grace_s)
        keyring = self._new_keyring(reread.config)
        adapters = _adapters_by_group(reread)

        def renew(control: ControlState) -> None:
            control.take_keys(succeed(self.access.keyring, keyring, grace_s))
            control.reloads += 1
            control.adapters = adapters

        adapters_before = self._loaded_adapters()
        await self.changes.make(renew)
        if self._loaded_adapters() != adapters_before:
            await asyncio.sleep(2 * POLL_S)  # until every router has seen them
        await self.changes.note("The keys, tenants and adapters were read again.")
        infos = [pod.info for pod in self.fleet.mirror.pods.values()]
        if problems := {f"Pod {whole_id(info)} {problem}." for info in infos for problem in info.reload_problems}:
            raise Refusal(409, f"The keys and tenants were read again. {' '.join(sorted(problems))}")
        return {
            "tenants": keyring.tenants,
            "retiring_keys": sum(grant.until is not None for grant in self.access.keyring.grants.values()),
            "grace_s": grace_s,
            "adapters": {name: adapter.digest for info in infos for name, adapter in info.adapters.items()},
            "ignored": reread.ignored,
        }

    def _loaded_adapters(self) -> dict[str, dict[str, LoadedAdapter]]:
        return {pod_id: pod.info.adapters for pod_id, pod in self.fleet.mirror.pods.items()}

    def _new_keyring(self, config: Config) -> Keyring:
        """A reload neither opens the cluster nor locks its operator out."""
        old = self.access.keyring
        if old.grants and not config.has_keys:
            raise Refusal(409, "Nothing was changed: no key was found, and the cluster would be open to anyone.")
        new = self.access.keyring_of(config, max(time.time(), old.read_at))
        if not config.admin_key:
            admins = {digest: each for digest, each in old.grants.items() if each.role == "admin" and not each.until}
            if config.has_keys and not admins:
                raise Refusal(409, "Nothing was changed: with keys but no admin key, no command would work again.")
            new.grants = admins | new.grants
        return new

    def _group_named(self, name: str | None) -> str:
        names = [group.name for group in self.config.groups]
        if any(name == group.name for group in self.config.external_groups) or not (names or name):
            raise Refusal(409, "warmpod does not supervise an external group. Start or stop its servers yourself.")
        if name in names or (name is None and len(names) == 1):
            return name or names[0]
        if name is None:
            raise Refusal(400, f"Name one of the groups: {', '.join(names)}.")
        raise Refusal(404, f"No group is named {name}. The groups are {', '.join(names)}.")

    def _pod_named(self, pod_id: str) -> str:
        """A rank stands for its whole pod."""
        for pod in self.fleet.mirror.find(pod_id):
            return whole_id(pod.info)
        raise Refusal(404, f"No pod has the id {pod_id}.")


def _adapters_by_group(reread: Reread) -> dict[str, list[Adapter]]:
    try:
        return {group.name: adapters_in(group.flags) for group in reread.config.groups if reread.has_flags}
    except ValueError as error:
        raise Refusal(409, f"Nothing was changed: {error}") from error


def _seconds(text: str | None, default: float) -> float:
    try:
        seconds = default if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise Refusal(400, "grace_s must be a number of seconds.")
    return seconds
