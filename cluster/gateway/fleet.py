"""What one router knows of the fleet, and the background work that keeps it current."""

import asyncio
import logging
import secrets
import time
from collections.abc import Container
from contextlib import suppress

from redis import RedisError

from cluster.config import Config
from cluster.engine.render.renderer import Renderer
from cluster.gateway.claims import Claims
from cluster.index import leases
from cluster.index.mirror import Mirror, Pod
from cluster.index.schema import RENEW_S, STORE_LAYOUT, Card, Names, RouterState, Share
from cluster.prefix.holdings import DEVICE
from cluster.prefix.layout import Scheme

TICK_S = 0.05
RELOAD_AFTER_FAILURE_S = 30

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, config: Config, renderer: Renderer) -> None:
        assert config.redis
        self.id = secrets.token_hex(4)
        self.config, self.renderer = config, renderer
        self.redis, self.names = leases.connect(config.redis), Names(config.name)
        self.claims = Claims()
        self.mirror = Mirror(self.redis, self.names, self.claims.announce)
        self.store_mirror = Mirror(self.redis, self.names.of_store, self.claims.announce)
        self._rendering: tuple[tuple[str, ...], int] | None = None  # the tasks and context that it was loaded for
        self._render_error: str | None = None
        self._known: dict[tuple[Scheme, tuple[int, ...]], bool] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self.mirror.run(), self._keep_renderer(), self._keep_lease()):
                group.create_task(work)
            if self.config.store:
                group.create_task(self.store_mirror.run())

    @property
    def ready(self) -> bool:
        """A router that cannot render still serves, by load."""
        return bool(self._rendering or self._render_error)

    def ready_pods(self) -> list[Pod]:
        return [pod for pod in self.mirror.pods.values() if pod.card.state == "ready"]

    def stored_keys(self) -> Container[int]:
        holders = self.store_mirror.holders.get(STORE_LAYOUT)
        return holders.masks[DEVICE][0] if holders else ()

    def predicts(self, card: Card) -> bool:
        if card.layout is None or self._rendering is None:
            return False
        identity = card.layout.scheme, card.probes
        if identity not in self._known:
            self._known[identity] = self.renderer.knows(*identity)
        return self._known[identity]

    def load(self, pod: Pod) -> Share:
        """Our own requests as they are now, and other routers' as the pod last gave them."""
        shares = [share for router, share in pod.latest.shares.items() if router != self.id]
        shares.append(self.claims.shares.get(pod.card.id, Share()))
        return Share(
            sum(share.requests for share in shares),
            sum(share.queued_tokens for share in shares),
            sum(share.answer_tokens for share in shares),
        )

    def state(self) -> RouterState:
        pods = self.mirror.pods
        problems = [f"A router cannot render, and routes by load: {self._render_error}"] if self._render_error else []
        problems += [
            f"Pod {pod_id} is routed by load: its vLLM hashes prompts in a way that the router does not know."
            for pod_id, pod in pods.items()
            if pod.card.layout and self._rendering and not self.predicts(pod.card)
        ]
        return RouterState(
            ready=self.ready,
            busy=bool(self.claims.shares or self.claims.unannounced),
            applied={
                pod_id: pod.latest.number for pod_id, pod in (pods | self.store_mirror.pods).items() if pod.synced
            },
            unreadable_updates=self.mirror.unreadable_updates,
            problems=problems,
        )

    async def _keep_renderer(self) -> None:
        while True:
            try:
                await self.renderer.preload()
                while True:
                    cards = [pod.card for pod in self.ready_pods()]
                    widest = max(cards, key=lambda card: card.context_tokens, default=None)
                    if widest and (self._rendering is None or widest.context_tokens > self._rendering[1]):
                        await self.renderer.load(widest.tasks, widest.context_tokens)
                        self._rendering, self._render_error = (widest.tasks, widest.context_tokens), None
                    await asyncio.sleep(TICK_S)
            except Exception as error:
                log.exception("Cannot load the renderer")
                self._render_error = f"{type(error).__name__}: {error}"
                await asyncio.sleep(RELOAD_AFTER_FAILURE_S)

    async def _keep_lease(self) -> None:
        written, written_at = None, 0.0
        while True:
            state = self.state()
            # While we are busy the cluster is not settled, whatever we have applied.
            stale = state != written and not (written and state.busy and written.busy)
            if stale or time.monotonic() - written_at > RENEW_S:
                with suppress(RedisError, OSError):  # the mirror reports it
                    await leases.renew(self.redis.pipeline(), self.names, "routers", self.id, state).execute()
                    written, written_at = state, time.monotonic()
            await asyncio.sleep(TICK_S)
            self.claims.expire()
