"""Connections that have no key, and that try to keep their place at an endpoint."""

import asyncio
from contextlib import asynccontextmanager, suppress

DRIP_S = 0.5
HEALTH_WITH_BODY = b"GET /health HTTP/1.1\r\nhost: a\r\ncontent-length: 1000000\r\n\r\n"


def post(path, header="content-length: 1000000"):
    return f"POST {path} HTTP/1.1\r\nhost: a\r\n{header}\r\n\r\n".encode()


# What each kind sends at once, and what it then sends again and again.
KINDS = {
    "nothing": (b"", b""),
    "slow headers": (b"GET /health HTTP/1.1\r\n", b"a: b\r\n"),
    "slow headers of a second request": (b"GET /health HTTP/1.1\r\nhost: a\r\n\r\nGET / HTTP/1.1\r\n", b"a: b\r\n"),
    "nothing after a 401": (b"GET /v1/models HTTP/1.1\r\nhost: a\r\n\r\n", b""),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0\0\0\6\1\5\0\0\0\1\x82\x86\x84\1\1a", b""),
    "no body for the script": (post("/v1/completions"), b""),
    "a slow body for the script": (post("/v1/completions"), b" "),
    "a slow end of a body for the script": (post("/v1/completions") + b" " * 40_000, b" "),
    "no body for a router": (post("/v1/embeddings"), b""),
    "a slow body for a router": (post("/v1/embeddings"), b" "),
    "slow chunks": (post("/v1/completions", "transfer-encoding: chunked"), b"1\r\n \r\n"),
    "a slow body for /health": (HEALTH_WITH_BODY, b" "),
    "a long, slow body for /health": (HEALTH_WITH_BODY + b" " * 40_000, b" "),
    "a slow body for the proxy": (post("/-/routes"), b" "),
    "no body for Serve's own route": (post("/-/%68ealthz"), b""),
    "no body for an unknown route": (post("/nothing"), b""),
    "no body for a route that takes no POST": (post("/health"), b""),
    "no body for a route that redirects": (post("/warmpod/reload/"), b""),
    "no body, and no time": (post("/v1/embeddings", "content-length: 9\r\nx-request-timeout-seconds: 1e-9"), b""),
}


async def idle_until_closed(url, first, drip):
    reader, writer = await asyncio.open_connection(url.host, url.port)

    async def keep_sending():
        while drip:
            await asyncio.sleep(DRIP_S)
            writer.write(drip)

    writer.write(first)
    sending = asyncio.create_task(keep_sending())
    try:
        with suppress(ConnectionError):
            await reader.read()
    finally:
        sending.cancel()
        writer.transport.abort()


@asynccontextmanager
async def idlers(url, kinds):
    """Yields a task for each, which ends when the endpoint closes its connection."""
    tasks = [asyncio.create_task(idle_until_closed(url, *kind)) for kind in kinds]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
