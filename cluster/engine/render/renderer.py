"""From a request to its prompts' keys, on a thread of its own so that the router's streams keep flowing."""

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import json

from cluster.engine.keys import probes_of, prompt_keys
from cluster.engine.render.media import without_media
from cluster.index.schema import Recipe
from cluster.prefix.layout import Scheme

if TYPE_CHECKING:
    from cluster.engine.render.dry_run import DryRun

T = TypeVar("T")
Body = dict[str, Any]


@dataclass
class Rendered:
    tokens: int
    keys: dict[Scheme, list[int]]
    reads_cache: bool


@dataclass
class Rendering:
    prompts: list[Rendered]  # empty when the request could not be rendered
    media_hash: int | None = None  # set for a chat with media, whose keys stop before the first


class Renderer:
    def __init__(self) -> None:
        self.dry_runs: dict[Recipe, DryRun] = {}
        self._digest: Callable[[object], bytes]
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="renderer", daemon=True).start()

    async def preload(self) -> None:
        """Imports vLLM, which takes about as long as a pod takes to start."""
        await self._on_thread(self._preload())

    async def load(self, recipe: Recipe, tasks: tuple[str, ...], context_tokens: int) -> None:
        self.dry_runs[recipe] = await self._on_thread(self._load(recipe, tasks, context_tokens))

    def knows(self, scheme: Scheme, probes: tuple[int, ...]) -> bool:
        """Whether our keys are those of the engine that gave these probes."""
        return probes == probes_of(scheme, self._digest)

    async def render(self, recipe: Recipe, path: str, raw: bytes, body: Body, schemes: Collection[Scheme]) -> Rendering:
        if recipe not in self.dry_runs or body.get("prompt_embeds") is not None:
            return Rendering([])
        return await self._on_thread(self._render(self.dry_runs[recipe], path, raw, body, schemes))

    async def _on_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _preload(self) -> None:
        # A dry run must keep no response, and load no adapter.
        os.environ |= {"VLLM_ENABLE_RESPONSES_API_STORE": "0", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
        from vllm.utils.hashing import sha256_cbor

        import cluster.engine.render.dry_run  # noqa: F401

        self._digest = sha256_cbor

    async def _load(self, recipe: Recipe, tasks: tuple[str, ...], context_tokens: int) -> "DryRun":
        from cluster.engine.render.dry_run import DryRun

        try:
            return await DryRun.load(recipe.model, list(recipe.flags), tasks, context_tokens)
        except SystemExit as error:  # argparse's way to refuse a flag; it would end this thread's loop
            raise ValueError("the router's vLLM refuses one of the flags") from error

    async def _render(
        self, dry_run: "DryRun", path: str, raw: bytes, body: Body, schemes: Collection[Scheme]
    ) -> Rendering:
        text_only, media_hash = without_media(body, "A")
        calls = await dry_run.calls(path, raw if media_hash is None else json.encode(text_only))
        prompts = [call.prompt for call in calls]
        if media_hash is not None:
            # Two renderings with different stand-ins part where the first media would be.
            others = await dry_run.calls(path, json.encode(without_media(body, "z")[0]))
            prompts = [
                replace(prompt, tokens=_shared_start(prompt.tokens, other.prompt.tokens))
                for prompt, other in zip(prompts, others, strict=False)
            ]
        rendered = [
            Rendered(
                len(call.prompt.tokens),
                {scheme: prompt_keys(prompt, scheme, self._digest) for scheme in schemes},
                call.reads_cache,
            )
            for call, prompt in zip(calls, prompts, strict=False)
        ]
        return Rendering(rendered, media_hash)


def _shared_start(ours: Sequence[int], theirs: Sequence[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))]
