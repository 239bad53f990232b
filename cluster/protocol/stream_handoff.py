"""How the rest of a stream goes from a pod to the proxy, past the router.

The pod sends a stream's first events to the router as ever, and holds the rest under a ticket. The router passes those
events on, and names the pod. The proxy (launch/proxy/carry.lua) then collects the rest there. The router's request to
the pod stays open and silent until the stream ends, so the router still knows its load and gets its summary.

A router that keeps a waiting stream alive has sent its head before it knows the pod. Its REST_HEADER then says `later`,
and the directions follow the keep-alive comments as one more comment: `: x-warmpod-rest DIRECTIONS`.
"""

from starlette.datastructures import Headers
from starlette.types import Message, Receive

CARRIED_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
PROXY_HEADER = "x-warmpod-proxy"  # on a request whose proxy can collect
PROXY_VERSION = "2"
HELD_HEADER = "x-warmpod-held"  # from the pod: the length of the first events, and the ticket
REST_HEADER = "x-warmpod-rest"  # from the router: that length, and the host, port and path of the rest
REST_LATER = "later"
IF_BROKEN_HEADER = "x-warmpod-if-broken"  # from the router: the event that ends a broken stream, with \n for line ends
REST_PATH = "/warmpod/rest/"  # of a pod, before a ticket; the ticket is the only key that it needs, and works once
CLIENT_LEFT_EVENT = b": warmpod-client-left\n\n"  # the last that a pod sends its router for an abandoned stream
KEEP_ALIVE_EVENT = b": keep-alive\n\n"  # as vLLM writes it (entrypoints/serve/utils/sse_keep_alive.py)
# An ending can overtake another that went by the other connection, so each side waits this long before it gives up.
OVERTAKING_S = 0.5


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def begins_stream(start: Message) -> bool:
    content_type = Headers(raw=start.get("headers", [])).get("content-type", "")
    return start["status"] == 200 and content_type.startswith("text/event-stream")
