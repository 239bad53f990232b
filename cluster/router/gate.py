"""The way in for an inference request: which part answers it, and what every answer gets on its way out."""

import traceback
from dataclasses import dataclass
from functools import partial

import aiohttp
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from cluster.index.control_state import TenantPolicy
from cluster.protocol.tenancy import tenant_name
from cluster.router.browsers import ALLOW_ORIGIN, answer_preflight, origin_headers
from cluster.router.checks.access import Access
from cluster.router.checks.routes import INPUT_TOKENS_ROUTE, MODEL_PREFIX, OTHER_ROUTES, RENDERED_ROUTES
from cluster.router.handler import Handler
from cluster.router.models import find_model, list_models
from cluster.router.records.journal import Journal, JournalEntry
from cluster.router.refusal import Refusal
from cluster.router.response_ids import STORED_PATH
from cluster.router.router_lease import RouterLease
from cluster.router.streams.handoff import directions_later
from cluster.router.streams.keep_alive import KeepAlive
from cluster.router.streams.relay import pod_headers
from cluster.routing.request import RoutedRequest

BROKEN_OFF = "The router or the pod failed before this answer was complete."


def is_inference_route(path: str) -> bool:
    listed = path in RENDERED_ROUTES or path in OTHER_ROUTES
    return listed or path.startswith(MODEL_PREFIX) or bool(STORED_PATH.fullmatch(path))


@dataclass
class Gate:
    access: Access
    handler: Handler
    journal: Journal
    lease: RouterLease
    http: aiohttp.ClientSession

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = self.journal.begin(scope)
        client = Request(scope, receive)
        keep_alive = KeepAlive(send, scope["path"])
        send = partial(self._send, keep_alive.send, client, entry)
        try:
            await self._answer(client, entry, keep_alive, send)
        except Refusal as refusal:
            self.lease.refused[refusal.status] += 1
            entry.error = str(refusal)
            traceback.clear_frames(refusal.__traceback__)  # they hold the body, in a cycle through a task or future
            await refusal.response(scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            entry.error = f"The router failed with {type(error).__name__}."
            if keep_alive.is_waiting:
                await Refusal(500, entry.error).response(scope["path"])(scope, receive, send)
            entry.status = entry.status if entry.status < 400 else 500
            raise
        finally:
            keep_alive.stop()
            if entry.request and entry.request.carried:
                self.handler.streams.carried_streams += 1
            is_allowed_preflight = client.method == "OPTIONS" and entry.status == 200
            if not is_allowed_preflight:
                self.journal.end(entry)
            self.lease.woken.set()

    async def _answer(self, client: Request, entry: JournalEntry, keep_alive: KeepAlive, send: Send) -> None:
        if client.method == "OPTIONS":
            pods = self.handler.fleet.ready_for(None).infos or self.handler.fleet.mirror.ready_infos()
            return await answer_preflight(client.headers, pods)(client.scope, client.receive, send)
        is_pinned = bool(client.headers.get("x-warmpod-pod"))
        tenant = self.access.require_admin(client.headers) if is_pinned else self.access.require_client(client.headers)
        entry.tenant = tenant_name(tenant)
        entry.usual_class = (self.access.policy_of(tenant) or TenantPolicy()).request_class
        body = await self._own_answer(client, tenant, is_pinned)
        if body is not None:
            return await JSONResponse(body)(client.scope, client.receive, send)
        request = entry.request = await self.handler.read(client, tenant)
        if request.keep_alive_s:
            keep_alive.start(request.keep_alive_s, partial(self._early_headers, client, request))
        await self.handler.handle(client, request, send)

    async def _own_answer(self, client: Request, tenant: str | None, is_pinned: bool) -> object:
        """For the routes that no single pod can answer, or that vLLM lacks."""
        path = client.scope["path"]
        if path == INPUT_TOKENS_ROUTE:
            _require_method(client, "POST")
            tokens = await self.handler.reader.count_input_tokens(client, tenant)
            return {"object": "response.input_tokens", "input_tokens": tokens}
        if not path.startswith("/v1/models"):
            return None
        infos = self.handler.fleet.mirror.ready_infos()
        if path.startswith(MODEL_PREFIX):  # its rest is the client's own text, so it must never go on to a pod
            _require_method(client, "GET")
            return await find_model(self.http, infos, path.removeprefix(MODEL_PREFIX))
        if client.method == "GET" and not is_pinned and len({info.names for info in infos}) > 1:
            return await list_models(self.http, infos)
        return None

    async def _send(self, send: Send, client: Request, entry: JournalEntry, message: Message) -> None:
        if message["type"] == "http.response.start":
            entry.status = message["status"]
            headers = MutableHeaders(scope=message)
            if entry.request:
                headers.update(self.handler.headers_for(entry.request))
            if ALLOW_ORIGIN not in headers:
                headers.update(self._origin_headers(client))
        else:
            entry.note_sent(message.get("body", b""), is_last=not message.get("more_body"))
        await send(message)

    def _early_headers(self, client: Request, request: RoutedRequest) -> dict[str, str]:
        """For a stream whose first keep-alive comes before its answer."""
        headers = pod_headers(request) | self.handler.headers_for(request) | self._origin_headers(client)
        if self.handler.streams.proxy_can_collect(client.scope):
            headers |= directions_later(Refusal(502, BROKEN_OFF).event(request.path))
        return headers

    def _origin_headers(self, client: Request) -> dict[str, str]:
        origin = client.headers.get("origin")
        return origin_headers(origin, self.handler.fleet.mirror.ready_infos()) if origin else {}


def _require_method(client: Request, method: str) -> None:
    if client.method != method:
        raise Refusal(405, f"{client.scope['path']} takes only {method}.")
