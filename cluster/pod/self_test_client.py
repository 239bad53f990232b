"""Plays a router for the self-test: it sends requests through the pod's front, and keeps books of its own."""

import asyncio
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import torch
from fastapi import FastAPI
from msgspec import json, msgpack
from msgspec.structs import replace
from starlette.types import Message

from cluster.config.patching import replace_name
from cluster.index import leases
from cluster.index.publisher import Publisher
from cluster.index.schema import Names
from cluster.pod.front import Front, current_request
from cluster.pod.rank import Rank, RankCore
from cluster.pod.scores import Scores
from cluster.pod.spec import PodSpec
from cluster.pod.tracker import RequestTracker
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.hints import Hints, SchedulerHints
from cluster.protocol.pod_api import HINTS_HEADER, TOKEN_HEADER, token_for
from cluster.protocol.ranks import rank_path
from cluster.protocol.reports import EndedPrefill, Hello, Report

WAIT_S = 60  # for what follows an answer: its report, and its saves
POLL_S = 0.005
ANSWER_TOKENS = 2  # the most that any check asks for
MAX_LOGPROBS = 20
READING_TASKS = ("generate", "embed", "classify")  # the others pool over all tokens, and never read the cache
TASKS = (*READING_TASKS, "token_embed", "token_classify")


class CheckFailed(Exception):
    """The engine did other than a check expected. Its text says what."""


class NotServed(CheckFailed):
    """vLLM's API turned the request down before the engine saw it."""


@dataclass
class Computed:
    """What the engine made of one prompt."""

    prompt: list[int] = field(default_factory=list)
    salted: bool = False  # it reached the engine through the pod's front
    cached_tokens: int = 0
    answer: list[int] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)


class SelfTestClient:
    def __init__(
        self, engine: Any, app: FastAPI, front: Front, core: RankCore, spec: PodSpec, heartbeat: Heartbeat
    ) -> None:
        self.heartbeat = heartbeat
        self.engine = engine
        self.info = spec.info
        self.has_hook = spec.has_hook
        self.core = core
        self._front = front
        self._hook = core.hook
        self._secret = spec.secret
        # Of the pooling tasks that a model supports, vLLM serves only one.
        task = "generate" if "generate" in self.info.tasks else engine.model_config.get_pooling_task(self.info.tasks)
        self.task = task if task in TASKS else None
        self.reads_cache = engine.vllm_config.cache_config.enable_prefix_caching and self.task in READING_TASKS
        self.max_prompt_tokens = max(self.info.context_tokens - ANSWER_TOKENS, 1)
        self.tenant = f"self-test-{secrets.token_hex(8)}"  # an operator's connector may keep what it is given
        self.prefills: list[EndedPrefill] = []  # as the hook reported them
        self.stored: set[tuple[int, int]] = set()  # each engine group and key that the device ever held
        # It never runs, so Redis hears nothing. With one slot, three prompts are more than a request's share.
        self.publisher = Publisher(leases.connect(spec.redis_url), Names(spec.cluster), replace(self.info, slots=1))
        self._tracker = RequestTracker(self.publisher)
        self._computed: list[Computed] = []
        self._ended = False
        # vLLM's routes without the middleware, which may be the operator's own and turn a stranger away.
        routes = FastAPI(routes=app.routes)
        routes.state = app.state
        front.attach(routes, [Rank(core, self._tracker, self._read_reports)])

    async def begin(self) -> None:
        """vLLM has no request that its metrics leave out."""
        for method in ("generate", "encode"):
            replace_name(self.engine, method, partial(self._observe, getattr(self.engine, method)))
        if self.engine.logger_manager:
            replace_name(self.engine.logger_manager, "record", lambda *args, **options: None)
        if self.has_hook:
            await self.core.call("begin_self_test")

    async def end(self) -> None:
        """Leaves the engine as it was, and the hook's socket at the first report of a fresh pod."""
        if self.engine.vllm_config.cache_config.enable_prefix_caching:
            await self.reset_device_cache()
        if self.has_hook:
            await self.core.call("end_self_test")
            await self._wait_for(lambda: self._ended, "the hook did not end the self-test")
        del self.engine.generate, self.engine.encode
        if self.engine.logger_manager:
            del self.engine.logger_manager.record

    def new_prompt(self, tokens: int) -> list[int]:
        """As long as the context allows. Special tokens sit at either end of a vocabulary."""
        quarter = self.engine.model_config.get_vocab_size() // 4
        rng = Random()
        return [rng.randint(quarter, 2 * quarter) for _ in range(min(tokens, self.max_prompt_tokens))]

    def hints(self, **changes: Any) -> Hints:
        usual = Hints("self-test", "", restore=False, scheduler_hints=SchedulerHints(tenant=self.tenant))
        return replace(usual, **changes)

    async def send(self, prompt: object, hints: Hints, ids: Sequence[int] = (), **fields: object) -> list[Computed]:
        """Returns once the engine is idle again. `ids` go before the body, as a router's do."""
        body: dict[str, object]
        if self.task == "generate":
            path = "/v1/completions"
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
        else:
            path = "/pooling"
            body = {"input": prompt, "task": self.task}
        raw = array("I", ids).tobytes() + json.encode(body | fields | {"model": self.info.names[0]})
        self._computed = []
        self.prefills = []
        try:
            await self._post(path, raw, hints)
        except Exception as error:
            failure = CheckFailed if self._computed else NotServed
            raise failure(f"{path} failed: {error}") from error
        if not (self._computed and all(each.salted for each in self._computed)):
            raise CheckFailed("a request went past the place where its tenant's salt is added")
        if self.has_hook:
            await self._wait_for(self._is_reported, "the hook did not report a request")
            with self.heartbeat.blaming("pool"):
                await self._wait_for(lambda: not self.publisher.engine.storing, "a save did not end")
        return self._computed

    async def logprobs_fields(self) -> dict[str, object]:
        """What makes a request give `Computed.scores`. It is empty if the model needs nothing, or gives no logprobs."""
        if self.task != "generate":
            return {}
        allowed = self.engine.model_config.max_logprobs  # -1 stands for any number
        count = allowed if 0 <= allowed < MAX_LOGPROBS else MAX_LOGPROBS
        fields: dict[str, object] = {"logprobs": count, "return_tokens_as_token_ids": True}
        try:
            await self.send(self.new_prompt(2), self.hints(), (), **fields)
        except CheckFailed:
            return {}
        return fields

    async def reset_device_cache(self) -> None:
        deadline = time.monotonic() + WAIT_S
        while not await self.core.reset_cache():  # a connector may still hold some blocks
            if time.monotonic() > deadline:
                raise CheckFailed("the device's cache cannot be reset")
            await asyncio.sleep(10 * POLL_S)
        if self.info.layout:
            await self._wait_for(self.is_device_empty, "the hook did not report a reset")

    def _is_reported(self) -> bool:
        return len(self.prefills) >= len(self._computed) and not self.publisher.engine.requests

    def is_device_empty(self) -> bool:
        device, *_ = self.publisher.holdings
        return not any(device.entries())

    async def _wait_for(self, condition: Callable[[], bool], complaint: str) -> None:
        deadline = time.monotonic() + WAIT_S
        self._read_reports()
        while not condition():
            if time.monotonic() > deadline:
                raise CheckFailed(complaint)
            await asyncio.sleep(POLL_S)
            self._read_reports()

    async def _post(self, path: str, raw: bytes, hints: Hints) -> None:
        unread: list[Message] = [{"type": "http.request", "body": raw}]
        sent: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()  # this client never leaves

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [
            (b"content-type", b"application/json"),
            (TOKEN_HEADER.encode(), token_for(self._secret, self.info.url).encode()),
            (HINTS_HEADER.encode(), json.encode(hints)),
        ]
        path = rank_path(self.core.rank) + path
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        await self._front(scope, receive, send)
        if sent[0]["status"] != 200:
            text = b"".join(message.get("body", b"") for message in sent).decode(errors="replace")
            raise ValueError(f"status {sent[0]['status']}, {text[:300]}")

    async def _observe(self, call: Callable[..., Any], *args: Any, **options: Any) -> AsyncIterator[Any]:
        """An answer's `usage` would not do: pooling gives no cached tokens there, and a flag can leave them out."""
        computed = Computed()
        tracked = current_request.get()
        self._computed.append(computed)
        async for output in call(*args, **options):
            computed.prompt = list(output.prompt_token_ids or computed.prompt)
            computed.salted = bool(tracked and tracked.prompts)
            computed.cached_tokens = output.num_cached_tokens or 0
            if self.task == "generate":
                computed.answer += output.outputs[0].token_ids
                if logprobs := output.outputs[0].logprobs:
                    computed.scores = {token: each.logprob for token, each in logprobs[0].items()}
            elif self.reads_cache:
                computed.scores = dict(enumerate(torch.flatten(output.outputs.data).tolist()))
            yield output

    def _read_reports(self) -> None:
        while not self._ended and self._hook.poll(0):
            message = msgpack.decode(self._hook.recv(), type=Hello | Report)
            if isinstance(message, Hello):
                self._ended = True
                return
            self._tracker.apply(message)
            self.prefills += message.prefills
            for event in message.events:
                if (event.action, event.medium) == ("store", "device"):
                    self.stored.update((event.engine_group, key) for key in event.keys)
