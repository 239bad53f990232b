"""Computes a prompt on chosen pods, and sends each pinned prompt again to the pods that lack it."""

import asyncio
import copy
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import DecodeError, json
from redis import RedisError
from starlette.types import Message

from cluster.admin.changes import Changes
from cluster.errors import WarmpodError
from cluster.index import leases
from cluster.index.control_state import ControlState, Pin
from cluster.protocol.hints import PinHint
from cluster.protocol.pod_info import PinState, PodInfo
from cluster.protocol.summary import Summary
from cluster.router.handler import Handler
from cluster.router.refusal import Refusal
from cluster.router.runtime import Runtime
from cluster.routing.request import RoutedRequest

POLL_S = 0.5
TRY_EVERY_S = 15  # for each pin and pod, by all routers together
MAX_AT_ONCE = 4  # pods that restore one prompt from its first holder
SCOPE = {"method": "POST", "query_string": b"", "headers": [(b"content-type", b"application/json")]}

log = logging.getLogger(__name__)


@dataclass
class Warmer:
    handler: Handler
    changes: Changes
    runtime: Runtime
    pin_share: float
    _restoring: dict[tuple[str, str], asyncio.Task[None]] = field(default_factory=dict)  # by pin and pod

    def pods_for(self, model: str | None) -> list[PodInfo]:
        return self.handler.fleet.ready_for(model).infos

    async def warm(self, request: RoutedRequest, pods: list[PodInfo], pin: str | None) -> list[Summary | None]:
        """The first pod computes the prompt, so that the others can restore it."""
        places = asyncio.Semaphore(MAX_AT_ONCE)

        async def send_in_turn(pod: PodInfo) -> Summary | None:
            async with places:
                return await self._send(request, pod, pin)

        first = await self._send(request, pods[0], pin)
        return [first, *await asyncio.gather(*map(send_in_turn, pods[1:]))]

    def state_on(self, pod_id: str, name: str, model: str | None) -> PinState | None:
        """None also if the pod holds the prompt as an earlier version of its adapter computed it."""
        pod = self.changes.mirror.pods.get(pod_id)
        state = pod.info.pins.get(name) if pod else None
        return state if pod and state and state.version == _version(pod.info, model) else None

    def homes(self, pin: Pin) -> list[PodInfo]:
        return [pod for pod in self.pods_for(pin.model) if pin.pods is None or pod.id in pin.pods]

    async def keep_pins(self) -> None:
        while leases.not_cancelled():
            await asyncio.sleep(POLL_S)
            with suppress(RedisError, OSError):  # the mirror reports it
                for name, pin in self.changes.control.current.pins.items():
                    await self._follow_replacements(name, pin)
                    await self._restore_where_lost(name, pin)

    async def _follow_replacements(self, name: str, pin: Pin) -> None:
        """A chosen pod that is gone leaves its pins to one that has started since."""
        gone = [pod for pod in pin.pods or () if pod not in self.changes.mirror.pods]
        known = {*(pin.pods or ()), *pin.passed_over}
        successors = dict(zip(gone, sorted({pod.id for pod in self.pods_for(pin.model)} - known), strict=False))

        def move(control: ControlState) -> None:
            if control.pins.get(name) == pin:  # or else another router has done it
                control.pins[name].pods = [successors.get(pod, pod) for pod in pin.pods or ()]

        if successors:
            await self.changes.control.change(move)

    async def _restore_where_lost(self, name: str, pin: Pin) -> None:
        for pod in self.homes(pin):
            is_wanted = pod.can_pin and pin.model in (None, *pod.names) and (name, pod.id) not in self._restoring
            if not is_wanted or self.state_on(pod.id, name, pin.model):
                continue
            if await self.claim(name, pod):
                task = self._restoring[name, pod.id] = asyncio.create_task(self._restore(name, pin, pod))
                task.add_done_callback(lambda _, place=(name, pod.id): self._restoring.pop(place))  # type: ignore[misc]

    async def claim(self, name: str, pod: PodInfo) -> bool:
        """Whether it is this router's turn to send a pin to a pod."""
        key = self.changes.names.key("pins", name, pod.id)
        return bool(await self.changes.redis.set(key, 1, nx=True, ex=TRY_EVERY_S))

    async def _restore(self, name: str, pin: Pin, pod: PodInfo) -> None:
        try:
            if body := await self.runtime.find(name):
                await self._send(await self.handler.reader.parse(pin.path, body, pin.tenant), pod, name)
        except (Refusal, WarmpodError) as error:
            log.warning("Cannot restore the pin %s on the pod %s: %s", name, pod.id, error)

    async def _send(self, prompt: RoutedRequest, pod: PodInfo, pin: str | None) -> Summary | None:
        request = copy.copy(prompt)
        request.pinned = pod.id
        request.billed = False
        request.renderings = {}
        request.pin = PinHint(pin, self.pin_share, _version(pod, request.model)) if pin else None
        answer: list[Message] = []

        async def collect(message: Message) -> None:
            answer.append(message)

        await self.handler.answer(SCOPE, request, collect)
        if answer[0]["status"] != 200:
            raise Refusal(400, f"Pod {pod.id} refused the prompt: {_message_in(answer[1]['body'])}")
        return request.attempt.summary if request.attempt else None


def _version(pod: PodInfo, model: str | None) -> str:
    return pod.adapters[model].digest if model in pod.adapters else ""


def _message_in(body: bytes) -> str:
    with suppress(DecodeError, LookupError, TypeError):
        return str(json.decode(body)["error"]["message"])
    return body[:200].decode(errors="replace")
