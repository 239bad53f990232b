"""Warm, pin, unpin and purge."""

import asyncio
import hashlib
import time
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from cluster.admin.changes import Changes
from cluster.admin.warming import Warmer
from cluster.index.control_state import ControlState, Pin
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import whole_id
from cluster.protocol.tenancy import tenant_name
from cluster.router.checks.access import Access
from cluster.router.checks.body import encode_body
from cluster.router.checks.reader import RequestReader
from cluster.router.checks.routes import ANSWERING_ROUTES
from cluster.router.checks.weight import ANSWER_LIMITS, count_sequences
from cluster.router.refusal import Refusal
from cluster.router.runtime import Runtime
from cluster.router.tokenize.chat import SYSTEM_ROLES
from cluster.routing.request import RoutedRequest

POLL_S = 0.02
REPORT_S = 10  # from a pod's answer until the index has its pins
ABOUT_THE_ANSWER = (*ANSWER_LIMITS, "min_tokens", "n", "stream", "stream_options", "background", "store")


@dataclass
class CacheCommands:
    access: Access
    reader: RequestReader
    changes: Changes
    warmer: Warmer
    runtime: Runtime
    has_store: bool

    async def warm(self, client: Request) -> dict[str, Any]:
        request = await self._read_prompt(client)
        pods = self._choose_pods(request, client.query_params.getlist("pod"))
        pinning = client.query_params.get("pin", "false").lower() not in ("false", "0")
        name = await self._add_pin(request, pods, chosen="pod" in client.query_params) if pinning else None
        try:
            summaries = await self.warmer.warm(request, pods, name)
            shares = [await self._pinned_share(name, request, pod) if name else None for pod in pods]
        except Refusal:
            if name:
                await self._remove_pins({name})
            raise
        if name:
            await self.changes.note(f"A prompt of {request.prompt_tokens:,} tokens was pinned as {name}.")
        rows = [
            {"id": pod.id, "cached_tokens": summary and summary.cached_tokens, "pinned_share": share}
            for pod, summary, share in zip(pods, summaries, shares, strict=True)
        ]
        return {"prompt_tokens": request.prompt_tokens, "pin": name, "pin_share": self.warmer.pin_share, "pods": rows}

    async def unpin(self, client: Request) -> dict[str, Any]:
        name = client.path_params["id"]
        if name not in self.changes.control.current.pins:
            raise Refusal(404, f"No pin has the id {name}.")
        await self._remove_pins({name})
        await self.changes.note(f"The pin {name} was removed.")
        return {"id": name, "pinned": False}

    async def purge(self, client: Request) -> dict[str, Any]:
        name = client.query_params.get("tenant")
        changes = self.changes
        if not name:
            raise Refusal(400, f"Name the tenant, as in ?tenant=NAME. That of the other keys is {tenant_name(None)}.")
        if name not in changes.control.current.former_tenants:
            self.access.tenant_named(name)
        pins = {pin_id for pin_id, pin in changes.control.current.pins.items() if tenant_name(pin.tenant) == name}

        def start_anew(control: ControlState) -> None:
            control.purges[name] = max(int(time.time() * 1000), max(control.purges.values(), default=0) + 1)
            control.pins = {pin_id: pin for pin_id, pin in control.pins.items() if pin_id not in pins}

        await changes.make(start_anew)
        await changes.note(f"The cache of the tenant {name} was purged.")
        for pin_id in pins:
            await self.runtime.keep(pin_id, None)
        if self.has_store:
            await changes.wait_for_store(changes.control.current.purges[name])
        return {"tenant": name, "purged": True}

    async def _read_prompt(self, client: Request) -> RoutedRequest:
        given = await self.reader.read_sample(client)
        if given.path not in ANSWERING_ROUTES:
            raise Refusal(400, f"route must be one of {', '.join(sorted(ANSWERING_ROUTES))}.")
        assert given.body is not None
        request = await self.reader.parse(given.path, encode_body(_for_warming(given.path, given.body)), given.tenant)
        await self.reader.require_prompts(request)
        return request

    def _choose_pods(self, request: RoutedRequest, ids: list[str]) -> list[PodInfo]:
        pods = self.warmer.pods_for(request.model)
        for unknown in set(ids) - {name for pod in pods for name in (pod.id, whole_id(pod))}:
            raise Refusal(404, f"No pod that takes this model's requests has the id {unknown}.")
        return [pod for pod in pods if not ids or pod.id in ids or whole_id(pod) in ids]

    async def _add_pin(self, request: RoutedRequest, pods: list[PodInfo], chosen: bool) -> str:
        if count_sequences(request.path, request.body or {}) > 1:
            raise Refusal(400, "A pin holds one prompt. Pin each of these by itself.")
        for pod in pods:
            if not pod.can_pin:
                raise Refusal(409, f"Pod {pod.id} cannot pin. `warmpod status` says what is off in it.")
        name = hashlib.sha256(f"{tenant_name(request.tenant)} {request.path} ".encode() + request.raw).hexdigest()[:12]
        pin = Pin(request.tenant, request.model, request.path, request.prompt_tokens, pods=None)
        if chosen:
            pin.pods = [pod.id for pod in pods]
            pin.passed_over = [pod.id for pod in self.warmer.pods_for(request.model) if pod.id not in pin.pods]
        await self.runtime.keep(name, request.raw)
        for pod in pods:
            await self.warmer.claim(name, pod)  # so that no router sends it a second time
        await self.changes.make(lambda control: control.pins.update({name: pin}))
        return name

    async def _pinned_share(self, name: str, request: RoutedRequest, pod: PodInfo) -> float:
        deadline = time.monotonic() + REPORT_S
        while not (state := self.warmer.state_on(pod.id, name, request.model)):
            if time.monotonic() > deadline:
                raise Refusal(502, f"Pod {pod.id} computed the prompt, but does not hold it. Its cache may be full.")
            await asyncio.sleep(POLL_S)
        if not state.held:
            raise Refusal(
                409,
                f"The prompt was computed, but not pinned. It takes {state.share:.1%} of the device cache of the pod "
                f"{pod.id}, where all pins together may take {self.warmer.pin_share:.1%}. Unpin another, or raise "
                "`pin_share`.",
            )
        return state.share

    async def _remove_pins(self, names: set[str]) -> None:
        def remove(control: ControlState) -> None:
            control.pins = {name: pin for name, pin in control.pins.items() if name not in names}

        await self.changes.make(remove)
        for name in names:
            await self.runtime.keep(name, None)


def _for_warming(path: str, body: dict[str, Any]) -> dict[str, Any]:
    """It asks for one token. A system prompt by itself gets a user's turn, before which its checkpoint then lies."""
    body = {name: value for name, value in body.items() if name not in ABOUT_THE_ANSWER}
    if path == "/v1/responses":
        return {"input": "."} | body | {"max_output_tokens": 1, "store": False}
    messages = body.get("messages", [])
    only_system = isinstance(messages, list) and all(
        isinstance(message, dict) and message.get("role") in SYSTEM_ROLES for message in messages
    )
    if path != "/v1/completions" and only_system:
        body["messages"] = [*messages, {"role": "user", "content": "."}]
    return body | {"max_tokens": 1}
