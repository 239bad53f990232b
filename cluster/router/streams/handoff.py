"""The router's part in handing a stream to HAProxy. protocol/stream_handoff.py describes the whole exchange."""

import aiohttp
from starlette.datastructures import Headers
from starlette.types import Scope

from cluster.index.schema import StreamPath
from cluster.protocol.stream_handoff import (
    HELD_HEADER,
    IF_BROKEN_HEADER,
    PROXY_HEADER,
    PROXY_VERSION,
    REST_HEADER,
    REST_LATER,
    REST_PATH,
)
from cluster.router.streams.resume import Resumer, can_resume
from cluster.routing.request import RoutedRequest


class StreamPaths:
    """Chooses the path of each stream."""

    def __init__(self, behind_our_proxy: bool, resume_streams: bool) -> None:
        self._behind_our_proxy = behind_our_proxy  # only our proxy sees to it that no client sends its header
        self._resume_streams = resume_streams
        # The path of the last stream. Before the first stream, it is the one that the settings lead to.
        self.in_use: StreamPath = "haproxy" if behind_our_proxy and not resume_streams else "relay"
        self.carried_streams = 0

    def resumer_for(self, request: RoutedRequest) -> Resumer | None:
        if self._resume_streams and request.body and can_resume(request.path, request.body):
            return Resumer(request.body)
        return None

    def hands_off(self, scope: Scope, request: RoutedRequest, resumer: Resumer | None) -> bool:
        """A stream that can be resumed stays with the relay, since its resumer must see each token."""
        if not (request.body and request.body.get("stream")):
            return False
        self.in_use = "haproxy" if self.proxy_can_collect(scope) and resumer is None else "relay"
        return self.in_use == "haproxy"

    def proxy_can_collect(self, scope: Scope) -> bool:
        return self._behind_our_proxy and Headers(scope=scope).get(PROXY_HEADER) == PROXY_VERSION


def directions_to_rest(reply: aiohttp.ClientResponse, event_if_broken: bytes) -> dict[str, str]:
    """The headers that tell the proxy where the pod holds the rest of this stream."""
    first_bytes, ticket = reply.headers[HELD_HEADER].split()
    rest = f"{first_bytes} {reply.url.host} {reply.url.port} {REST_PATH}{ticket}"
    return _for_proxy(rest, event_if_broken)


def directions_later(event_if_broken: bytes) -> dict[str, str]:
    """The headers that tell the proxy to look for the directions in the stream itself."""
    return _for_proxy(REST_LATER, event_if_broken)


def _for_proxy(rest: str, event_if_broken: bytes) -> dict[str, str]:
    return {REST_HEADER: rest, IF_BROKEN_HEADER: event_if_broken.decode().replace("\n", r"\n")}
