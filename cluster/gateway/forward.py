"""Sends a client's bytes to a pod, and passes the answer back unparsed and unbuffered."""

import time

import aiohttp
from msgspec import json
from starlette.datastructures import Headers
from starlette.types import Scope, Send

from cluster.engine.messages import HINTS_HEADER, SECRET_HEADER
from cluster.gateway.claims import Claims
from cluster.gateway.errors import Refusal
from cluster.gateway.job import Job
from cluster.gateway.router import Route, Router

HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
NOT_FOR_PODS = HOP_BY_HOP | {"host", "content-length", "expect", "authorization", "x-api-key"}
NOT_FOR_CLIENTS = {name.encode() for name in HOP_BY_HOP | {"date", "server"}}
ATTEMPTS = 3
SHUN_S = 2.0  # how long others are preferred to a pod that could not be reached


class Forwarder:
    def __init__(self, router: Router, claims: Claims, secret: str) -> None:
        self._router, self._claims = router, claims
        self._unreachable_at: dict[str, float] = {}
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={SECRET_HEADER: secret},
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept-encoding", "content-type", "user-agent"),
        )

    async def forward(self, scope: Scope, raw: bytes, job: Job, pinned: str | None, send: Send) -> None:
        """Cancelling it closes the connection to the pod, which stops the engine's work."""
        tried: set[str] = set()
        while len(tried) < ATTEMPTS:
            route = self._route(job, pinned, tried)
            claim = self._claims.open(route.card.id, route.hints, job.prompts(route.card.recipe))
            answered = False
            try:
                try:
                    reply = await self._send(scope, raw, route)
                except (aiohttp.ClientError, TimeoutError):
                    tried.add(route.card.id)
                    self._unreachable_at[route.card.id] = time.monotonic()
                    continue
                async with reply:
                    await self._relay(reply, route, send)
                answered = reply.ok
                return
            finally:
                self._claims.close(claim, answered)
        raise Refusal(502, f"{ATTEMPTS} pods in turn failed before they answered.")

    def _route(self, job: Job, pinned: str | None, tried: set[str]) -> Route:
        now = time.monotonic()
        self._unreachable_at = {pod: at for pod, at in self._unreachable_at.items() if now - at < SHUN_S}
        try:
            return self._router.route(job, pinned, tried | self._unreachable_at.keys())
        except Refusal:
            return self._router.route(job, pinned, tried)

    async def _send(self, scope: Scope, raw: bytes, route: Route) -> aiohttp.ClientResponse:
        headers = [
            (name, value)
            for name, value in Headers(scope=scope).items()
            if name not in NOT_FOR_PODS and not name.startswith("x-warmpod-")
        ]
        headers.append((HINTS_HEADER, json.encode(route.hints).decode()))
        query = scope["query_string"].decode("latin-1")
        url = route.card.url + scope["path"] + (f"?{query}" if query else "")
        return await self.http.request(scope["method"], url, data=raw or None, headers=headers, allow_redirects=False)

    async def _relay(self, reply: aiohttp.ClientResponse, route: Route, send: Send) -> None:
        headers = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in NOT_FOR_CLIENTS]
        headers += [
            (b"x-warmpod-pod", route.card.id.encode()),
            (b"x-warmpod-predicted-tokens", b"%d" % route.hints.predicted_tokens),
            (b"x-warmpod-reason", route.hints.reason.encode()),
        ]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        async for chunk in reply.content.iter_any():
            if reply.content.at_eof():
                return await send({"type": "http.response.body", "body": chunk})
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
