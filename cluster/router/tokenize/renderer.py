"""From a request to its prompts' keys, on threads of its own so that the router's streams keep flowing."""

import asyncio
import gc
import os
import threading
from array import array
from collections.abc import Callable, Collection, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop
from msgspec import json

from cluster.config.importing import importing_for_good
from cluster.config.vllm_app import stop_at_first_bad_item
from cluster.config.vllm_releases import installed_version
from cluster.prefix.keys import Call, engine_salt, probes_of, tenants_salt
from cluster.prefix.layout import Scheme
from cluster.protocol.images import HeldImage, media_name
from cluster.protocol.pod_info import RenderSettings
from cluster.router.tokenize.chat import probe_body, shape_of, shared_start
from cluster.router.tokenize.hashes import Hashes
from cluster.router.tokenize.image_prompt import ExpandedPrompt, RequestImages, unexpanded
from cluster.router.tokenize.media import without_media
from cluster.router.tokenize.shared_cache import SharedCache
from cluster.routing.placement import Anchor
from cluster.routing.request import HashedPrompt, Rendering, TokenIds
from cluster.routing.seen import Phrase, system_phrases

if TYPE_CHECKING:
    from cluster.router.tokenize.dry_run import DryRun

T = TypeVar("T")
Body = dict[str, Any]
CHAT_ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
LARGE_BODY_BYTES = 256 << 10  # larger ones are worked on apart, so that the others never wait behind one
LARGE_BODY_OBJECTS = 2000  # as are those with more, since an object costs far more than its bytes
LARGE_THREAD = "large-renderer"
LARGE_THREADS = 3
# The rest wait, so that a burst's first requests do not take the interpreter from those that must be refused.
MAX_ON_A_THREAD = 8
MAX_REPORTED_IMAGES = 200_000
MAX_SYSTEM_PROMPTS = 5000


class TooLong(Exception):
    """Its argument is vLLM's own message."""


class _RenderThread:
    """A thread with an event loop."""

    def __init__(self, name: str) -> None:
        self.running = 0
        self._places = asyncio.Semaphore(MAX_ON_A_THREAD)
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name=name, daemon=True).start()

    async def run(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        self.running += 1
        try:
            async with self._places:
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(*arguments), self._loop))
        finally:
            self.running -= 1


class Renderer:
    def __init__(self, placing: bool = True) -> None:
        self._placing = placing
        self.dry_runs: dict[RenderSettings, DryRun] = {}
        self._digest: Callable[[object], bytes]
        self._hashes = Hashes(lambda value: self._digest(value))
        self._reported_images: SharedCache[str, HeldImage] = SharedCache(MAX_REPORTED_IMAGES)
        self._phrases: SharedCache[int, tuple[Phrase, ...]] = SharedCache(MAX_SYSTEM_PROMPTS)
        self._thread = _RenderThread("renderer")
        self._loading_thread = _RenderThread("tokenizer-loader")  # a load blocks, and can wait for a download
        self._large_threads = [_RenderThread(LARGE_THREAD) for _ in range(LARGE_THREADS)]
        self.rendering = 0  # requests
        self.vllm_version = ""  # known once vLLM is imported

    async def preload(self) -> None:
        """Imports vLLM, which takes about as long as a pod takes to start."""
        await self._loading_thread.run(self._preload)

    async def load(self, render_settings: RenderSettings, tasks: tuple[str, ...], context_tokens: int) -> None:
        self.dry_runs[render_settings] = await self._loading_thread.run(
            self._load, render_settings, tasks, context_tokens
        )

    def knows(self, scheme: Scheme, probes: tuple[int, ...]) -> bool:
        """Whether our keys are those of the engine that gave these probes."""
        return probes == probes_of(scheme, self._digest)

    def learn_images(self, images: dict[str, HeldImage]) -> None:
        """Takes what a pod has reported, by source."""
        self._reported_images.update(images)

    async def render(
        self,
        render_settings: RenderSettings,
        path: str,
        raw: bytes,
        body: Body,
        schemes: Collection[Scheme],
        tenant: str | None = None,
    ) -> Rendering:
        """For a large body, it raises `TooLong` where the engine would refuse it for that."""
        if render_settings not in self.dry_runs or body.get("prompt_embeds") is not None:
            return Rendering([])
        is_large = len(raw) > LARGE_BODY_BYTES or raw.count(b"{") > LARGE_BODY_OBJECTS
        thread = min(self._large_threads, key=lambda each: each.running) if is_large else self._thread
        self.rendering += 1
        try:
            return await thread.run(self._render, render_settings, path, raw, body, schemes, tenant)
        finally:
            self.rendering -= 1

    async def refusal(self, render_settings: RenderSettings, path: str, body: Body) -> str:
        """Why the engine would refuse a request that gave no prompt. It is empty if that is not known."""
        if render_settings not in self.dry_runs:
            return ""
        dry_run = self.dry_runs[render_settings]
        thread = min(self._large_threads, key=lambda each: each.running)
        return await thread.run(dry_run.refusal, path, json.encode(without_media(body, "A").body))

    def token_counter(self, render_settings: RenderSettings) -> Callable[[str], int]:
        """Any thread may call it. Without a tokenizer, it counts nothing."""
        return self.dry_runs[render_settings].count_tokens if render_settings in self.dry_runs else lambda text: 0

    async def _preload(self) -> None:
        # A dry run must keep no response, and load no adapter.
        os.environ |= {"VLLM_ENABLE_RESPONSES_API_STORE": "0", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
        stop_at_first_bad_item()
        self.vllm_version = installed_version()
        with importing_for_good():
            from vllm.utils.hashing import sha256_cbor

            import cluster.router.tokenize.dry_run  # noqa: F401

            gc.collect()  # what requests have left meanwhile would be kept for good too
        self._digest = sha256_cbor

    async def _load(self, render_settings: RenderSettings, tasks: tuple[str, ...], context_tokens: int) -> "DryRun":
        from cluster.router.tokenize.dry_run import DryRun

        try:
            return await DryRun.load(render_settings.model, list(render_settings.flags), tasks, context_tokens)
        except SystemExit as error:  # argparse's way to refuse a flag; it would end this thread's loop
            raise ValueError("the router's vLLM refuses one of the flags") from error

    async def _render(
        self,
        render_settings: RenderSettings,
        path: str,
        raw: bytes,
        body: Body,
        schemes: Collection[Scheme],
        tenant: str | None,
    ) -> Rendering:
        dry_run = self.dry_runs[render_settings]
        follows_images = dry_run.sizer is not None
        plain, urls, media_hash = without_media(body, "A", follows_images)
        plain_raw = raw if plain is body else b""
        calls = await dry_run.calls(path, plain_raw, tenant, len(raw) > LARGE_BODY_BYTES, plain)
        expanded = await self._expand(render_settings, calls, urls, tenant)
        if media_hash is not None:
            # Two renderings with different stand-ins part where the first media would be.
            other_body = without_media(body, "z", follows_images).body
            others = await dry_run.calls(path, b"", tenant, fields=other_body)
            for each, call, other in zip(expanded, calls, others, strict=False):
                shared_tokens = each.position_of(shared_start(call.prompt.tokens, other.prompt.tokens))
                each.known_tokens = min(each.known_tokens, shared_tokens)

        prompts = [
            self._hash(each, call.reads_cache, schemes, tenant, render_settings)
            for each, call in zip(expanded, calls, strict=False)
        ]
        whole = media_hash is None and all(each.known_tokens == len(each.prompt.tokens) for each in expanded)
        rendering = Rendering(prompts, media_hash, whole=whole)
        if len(prompts) != 1:
            return rendering
        [call] = calls
        [prompt] = expanded
        rendering.images = prompt.questions
        if call.text_digest and media_hash is None:
            ids = array("I", call.prompt.tokens).tobytes()
            rendering.token_ids = TokenIds(dry_run.tokenizer, call.text_digest, ids)
        salt = tenants_salt(tenant, call.prompt.salt)
        text_bytes = len(raw) - sum(map(len, urls.values())) if media_hash is None else len(json.encode(plain))
        if not (shape := shape_of(plain, max(text_bytes, 1), salt)):
            return rendering
        rendering.system = self._phrases_of(shape.system, salt)
        rendering.last_share = shape.last_share
        if shape.later_role:
            rendering.merges_reminders = await self._merges(dry_run, path, body.get("model"), shape.later_role)
        if self._placing and path in CHAT_ROUTES:
            in_text = await dry_run.anchors.find(path, plain, shape, call.prompt.tokens, tenant)
            anchors = [Anchor(prompt.position_of(position), chance) for position, chance in in_text]
            rendering.anchors = [anchor for anchor in anchors if anchor.shared_tokens <= prompt.known_tokens]
        return rendering

    def _phrases_of(self, system: str, salt: str | None) -> tuple[Phrase, ...]:
        phrases = self._phrases.get(name := hash((system, salt)))
        if phrases is None:
            phrases = self._phrases[name] = system_phrases(system, salt)
        return phrases

    async def _expand(
        self, render_settings: RenderSettings, calls: list[Call], urls: dict[str, str], tenant: str | None
    ) -> list[ExpandedPrompt]:
        """Returns none if the prompts have images that cannot be followed."""
        dry_run = self.dry_runs[render_settings]
        if not any(call.images for call in calls):
            return list(map(unexpanded, calls))
        if dry_run.sizer is None:
            return []
        # Groups that process images alike share their reports, whatever their other flags.
        settings = media_name(render_settings.model, dry_run.processor_options, dry_run.sizer.usual)
        images = RequestImages(
            dry_run.sizer, self._reported_images, settings, dry_run.adapts_tower, dry_run.context_tokens, tenant, urls
        )
        return [await images.expand(call) if call.images else unexpanded(call) for call in calls]

    def _hash(
        self,
        expanded: ExpandedPrompt,
        reads_cache: bool,
        schemes: Collection[Scheme],
        tenant: str | None,
        render_settings: RenderSettings,
    ) -> HashedPrompt:
        prompt = expanded.prompt
        salt = engine_salt(tenant, prompt.salt, render_settings.own_connector)
        known = replace(prompt, tokens=prompt.tokens[: expanded.known_tokens], salt=salt)
        seed = id(self.dry_runs[render_settings])
        keys = {scheme: self._hashes.keys(known, scheme) for scheme in schemes}
        return HashedPrompt(len(prompt.tokens), keys, reads_cache, self._hashes.marks(known, seed))

    async def _merges(self, dry_run: "DryRun", path: str, model: object, role: str) -> bool:
        """Whether vLLM moves a later message of this role to the start, found by trying it."""
        if (path, role) not in dry_run.merges:
            calls = [call for text in "Az" for call in await dry_run.calls(path, probe_body(path, model, role, text))]
            tokens = [call.prompt.tokens for call in calls]
            dry_run.merges[path, role] = len(tokens) == 2 and shared_start(*tokens) < len(tokens[0]) / 2
        return dry_run.merges[path, role]
