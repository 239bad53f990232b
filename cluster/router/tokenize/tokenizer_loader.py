"""Keeps a tokenizer and a template loaded for each model that has a ready pod."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from cluster.errors import WarmpodError
from cluster.index.mirror import Mirror
from cluster.index.schema import RENEW_S
from cluster.index.waking import wait_at_most
from cluster.prefix.layout import Scheme
from cluster.protocol.pod_info import LoadedAdapter, PodInfo, RenderSettings
from cluster.router.tokenize.renderer import Renderer

RELOAD_AFTER_S = 30  # after a failure

log = logging.getLogger(__name__)


@dataclass
class _FailedLoad:
    error: str
    at: float


class TokenizerLoader:
    def __init__(self, renderer: Renderer, mirror: Mirror) -> None:
        self._renderer = renderer
        self._mirror = mirror
        self.phase = "importing vLLM"  # empty while it loads nothing
        self._context_tokens: dict[RenderSettings, int] = {}  # what each was loaded for
        self._failed: dict[RenderSettings, _FailedLoad] = {}
        self._adapters: dict[RenderSettings, dict[str, LoadedAdapter]] = {}  # what each was last given
        self._hashes_alike: dict[tuple[Scheme, tuple[int, ...]], bool] = {}  # by a pod's scheme and probes

    @property
    def tried_any(self) -> bool:
        """A router that has failed to load a pod's tokenizer still serves it, by load."""
        return any(map(self._has_tried, self._mirror.ready_infos()))

    @property
    def tried_all(self) -> bool:
        return all(map(self._has_tried, self._mirror.ready_infos()))

    def predicts(self, info: PodInfo) -> bool:
        if info.layout is None or info.render_settings not in self._context_tokens:
            return False
        hashing = info.layout.scheme, info.probes
        if hashing not in self._hashes_alike:
            self._hashes_alike[hashing] = self._renderer.knows(*hashing)
        return self._hashes_alike[hashing]

    def problems(self) -> list[str]:
        problems = [f"A router cannot render, and routes by load: {load.error}" for load in self._failed.values()]
        for info in (pod.info for pod in self._mirror.pods.values()):
            if info.layout and info.render_settings in self._context_tokens and not self.predicts(info):
                problems.append(
                    f"Pod {info.id} is routed by load: its vLLM hashes prompts in a way that the router does not know."
                )
        return problems

    async def run(self) -> None:
        """Each model needs a rendering of its own, and so does each version of one while it is being rolled out."""
        with suppress(Exception):  # the first load will meet the same fault, and report it
            await self._renderer.preload()
        new_infos = self._mirror.watch_infos()
        while True:
            new_infos.clear()
            by_context = sorted(self._mirror.ready_infos(), key=lambda info: info.context_tokens)
            widest = {info.render_settings: info for info in by_context}
            if widest:
                self._keep_only(set(widest))
            for info in widest.values():
                if self._needs_loading(info):
                    self.phase = "loading a tokenizer"
                    await self._load(info)
            self.phase = ""
            self._follow_adapters()
            await wait_at_most(new_infos, RENEW_S)  # a load that failed is tried again

    def _follow_adapters(self) -> None:
        """While pods differ, the one that is furthest on decides. Each pod salts by what it has itself."""
        following = sorted(self._mirror.ready_infos(), key=lambda info: (not info.reload_problems, info.control_number))
        for render_settings, adapters in {info.render_settings: info.adapters for info in following}.items():
            dry_run = self._renderer.dry_runs.get(render_settings)
            if dry_run and adapters != self._adapters.get(render_settings, {}):
                dry_run.use_adapters(adapters)
                self._adapters[render_settings] = adapters

    def _has_tried(self, info: PodInfo) -> bool:
        return info.render_settings in self._context_tokens or info.render_settings in self._failed

    def _keep_only(self, render_settings_used: set[RenderSettings]) -> None:
        for by_render_settings in (self._context_tokens, self._failed, self._adapters, self._renderer.dry_runs):
            for render_settings in by_render_settings.keys() - render_settings_used:
                del by_render_settings[render_settings]

    def _needs_loading(self, info: PodInfo) -> bool:
        failed = self._failed.get(info.render_settings)
        if failed and time.monotonic() - failed.at <= RELOAD_AFTER_S:
            return False
        return info.context_tokens > self._context_tokens.get(info.render_settings, 0)

    async def _load(self, info: PodInfo) -> None:
        try:
            await self._renderer.load(info.render_settings, info.tasks, info.context_tokens)
            self._context_tokens[info.render_settings] = info.context_tokens
            self._failed.pop(info.render_settings, None)
            self._adapters.pop(info.render_settings, None)
        except Exception as error:
            log.exception("Cannot load the renderer")
            self._failed[info.render_settings] = _FailedLoad(self._explain(error, info), time.monotonic())

    def _explain(self, error: Exception, info: PodInfo) -> str:
        reason = str(error) if isinstance(error, WarmpodError) else f"{type(error).__name__}: {error}"
        ours = self._renderer.vllm_version
        theirs = info.vllm_version
        if not (ours and theirs) or ours == theirs:
            return reason
        return f"{reason.rstrip('.')}. The router has vLLM {ours}, and the pods `{info.group}` have vLLM {theirs}."
