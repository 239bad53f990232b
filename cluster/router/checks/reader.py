"""Reads, checks and tokenizes a client's request."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request

from cluster.config.settings import Limits
from cluster.router.checks.access import Access
from cluster.router.checks.body import model_of, parse_body, why_no_object
from cluster.router.checks.fit import check_fit, may_not_fit
from cluster.router.checks.forks import add_fork_anchors, shared_bytes_of
from cluster.router.checks.routes import RENDERED_ROUTES, generates, implied_route
from cluster.router.checks.service import class_of, priority_of, user_of
from cluster.router.checks.uploads import Uploads
from cluster.router.checks.weight import answer_limit, check_logprobs, weigh
from cluster.router.refusal import NO_POD, Refusal
from cluster.router.response_ids import STORED_PATH, ResponseIds
from cluster.router.tokenize.renderer import LARGE_BODY_BYTES, Renderer, TooLong
from cluster.routing.fleet_view import ReadyPods
from cluster.routing.request import RoutedRequest

BYTES_PER_TOKEN = 4  # to cost a request that was not rendered
UNLIMITED_TOKENS = 1 << 62
MAX_REFUSAL_LENGTH = 500

log = logging.getLogger(__name__)


@dataclass
class RequestReader:
    limits: Limits
    access: Access
    uploads: Uploads
    response_ids: ResponseIds
    renderer: Renderer
    ready_for: Callable[[str | None], ReadyPods]

    async def read(self, client: Request, tenant: str | None) -> RoutedRequest:
        """Call `release` when the request has ended."""
        path = client.scope["path"]
        request = await self._read_body(client, path, tenant)
        if path not in RENDERED_ROUTES or client.method != "POST":
            # These answers depend on the pod's context, so they go to a pod with the largest.
            request.prompt_tokens = 0
            request.answer_limit = UNLIMITED_TOKENS
        self._check_logprobs(request, prompt_tokens=0)
        body = request.body or {}
        request.request_class = class_of(client.headers, body, self.access.policy_of(tenant))
        request.priority = priority_of(client.headers, body)
        request.user = user_of(body)
        request.shared_bytes = shared_bytes_of(client.headers)
        return request

    def release(self, request: RoutedRequest) -> None:
        self.uploads.give_back(request.body_bytes)
        request.drop_body()

    async def parse(self, path: str, raw: bytes, tenant: str | None) -> RoutedRequest:
        """Also weighs it. The work on a large body is done on a thread."""
        is_large = len(raw) > LARGE_BODY_BYTES
        if is_large:
            request = await asyncio.to_thread(_parse, path, raw, tenant, self.limits)
        else:
            request = _parse(path, raw, tenant, self.limits)
        request.purged_at_ms = self.access.purged_at_ms(tenant)
        ready = self.ready_for(request.model)
        if request.body and ready.infos:
            request.weight = weigh(path, request.body, ready.pod_slots)
            if is_large and may_not_fit(request.body, len(raw), ready.context_tokens, self.limits):
                count_tokens = self.renderer.token_counter(ready.infos[0].render_settings)
                await asyncio.to_thread(check_fit, path, request.body, ready.context_tokens, self.limits, count_tokens)
        return request

    async def tokenize(self, request: RoutedRequest) -> None:
        """Whatever cannot be rendered is routed by load, and the engine answers it."""
        if not request.body or request.path not in RENDERED_ROUTES or request.stored_id:
            return
        schemes_by_render_settings = self.ready_for(request.model).schemes
        too_long: list[str] = []
        for render_settings, schemes in schemes_by_render_settings.items():
            try:
                render = partial(self.renderer.render, render_settings, request.path, tenant=request.cache_tenant)
                rendering = request.renderings[render_settings] = await render(request.raw, request.body, schemes)
                await add_fork_anchors(request, rendering, partial(render, schemes=schemes))
            except TooLong as error:
                too_long.append(str(error))
            except Exception as error:
                log.warning("Routing a request by load after %s in rendering", type(error).__name__)
            request.prompt_tokens = (
                sum(prompt.tokens for prompt in request.prompts(render_settings)) or request.prompt_tokens
            )
        if too_long and len(too_long) == len(
            schemes_by_render_settings
        ):  # a pod would spend as long again to say the same
            raise Refusal(400, too_long[0])
        self._check_logprobs(request, request.prompt_tokens)

    async def read_sample(self, client: Request) -> RoutedRequest:
        """A body that an operator gives to explain or to warm. The query may name its route and its tenant."""
        path = client.query_params.get("route", "")
        if path and path not in RENDERED_ROUTES:
            raise Refusal(400, f"route must be one of {', '.join(sorted(RENDERED_ROUTES))}.")
        request = await self._read_object(client, path, self.access.tenant_named(client.query_params.get("tenant")))
        request.path = path or implied_route(request.body or {})
        request.generates = generates(request.path, request.body or {})
        return request

    async def count_input_tokens(self, client: Request, tenant: str | None) -> int:
        request = await self._read_object(client, "/v1/responses", tenant)
        if _stored_id(request):
            raise Refusal(
                400, "Only a pod knows a stored response's tokens. Send the conversation's history in `input`."
            )
        await self.require_prompts(request)
        return request.prompt_tokens

    async def require_prompts(self, request: RoutedRequest) -> None:
        """Tokenizes a request that no engine will see, and so says itself what an engine would object to."""
        ready = self.ready_for(request.model)
        if not ready.infos:
            raise Refusal(503, NO_POD)
        await self.tokenize(request)
        if any(rendering.prompts for rendering in request.renderings.values()):
            return
        refusal = await self.renderer.refusal(ready.infos[0].render_settings, request.path, request.body or {})
        if not refusal:
            raise Refusal(400, f"The router finds no prompt in this body at {request.path}.")
        error = Refusal(400, f"The engine would refuse this body at {request.path}.")
        error.for_client += f" {refusal[:MAX_REFUSAL_LENGTH]}"
        raise error

    async def _read_object(self, client: Request, path: str, tenant: str | None) -> RoutedRequest:
        async with self.uploads.body_of(client) as raw:
            request = await self.parse(path, raw, tenant)
            if request.body is None:
                raise Refusal(400, await asyncio.to_thread(why_no_object, raw))
        return request

    async def _read_body(self, client: Request, path: str, tenant: str | None) -> RoutedRequest:
        pinned = client.headers.get("x-warmpod-pod")
        async with self.uploads.body_of(client) as raw:
            request = await self.parse(path, raw, tenant)
        request.stored_id = _stored_id(request)
        request.pinned = (
            self.response_ids.pod_of(request.stored_id, request.cache_tenant) if request.stored_id else pinned
        )
        return request

    def _check_logprobs(self, request: RoutedRequest, prompt_tokens: int) -> None:
        if request.body:
            context_tokens = self.ready_for(request.model).context_tokens
            check_logprobs(request.path, request.body, prompt_tokens, context_tokens, self.limits)


def _parse(path: str, raw: bytes, tenant: str | None, limits: Limits) -> RoutedRequest:
    body, raw = parse_body(path, raw, limits)
    request = RoutedRequest(path, raw, body, model_of(body, raw), len(raw) // BYTES_PER_TOKEN, tenant)
    request.body_bytes = len(raw)
    if body:
        skip_reading = body.get("skip_reading_prefix_cache")
        if not isinstance(skip_reading, bool | None):
            raise Refusal(400, "skip_reading_prefix_cache must be true or false.")
        request.skip_reading = bool(skip_reading)
        request.answer_limit = answer_limit(body)
        request.generates = generates(path, body)
    return request


def _stored_id(request: RoutedRequest) -> str | None:
    """The stored response that the request asks for, or goes on from."""
    if asked := STORED_PATH.fullmatch(request.path):
        return asked[1]
    if request.path == "/v1/responses" and request.body and request.body.get("previous_response_id"):
        return str(request.body["previous_response_id"])
    return None
