"""The HTTP client by which routers, pods and supervisors call a pod."""

import aiohttp

from cluster.protocol.pod_api import TOKEN_HEADER, token_for

CONNECT_S = 5
MAX_HEADER_BYTES = 64 << 10  # of a client's request; an answer can repeat one of its headers, such as the origin


def pod_client(secret: str, timeout_s: float | None = None) -> aiohttp.ClientSession:
    """It gives each address its own token, and passes bodies on as they are."""

    async def add_token(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        request.headers[TOKEN_HEADER] = token_for(secret, str(request.url))
        return await send(request)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=CONNECT_S),
        middlewares=[add_token],
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=MAX_HEADER_BYTES,
        auto_decompress=False,
        skip_auto_headers=("accept-encoding", "content-type", "user-agent"),
    )
