"""The requests that this router has sent: they count as load at once, and as cache until their pod announces them."""

import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from cluster.protocol.hints import Hints
from cluster.protocol.pod_info import RouterLoad
from cluster.routing.expect import UnannouncedPrompts
from cluster.routing.request import HashedPrompt

# An answer can overtake its announcement by a moment. With Redis away, the announcement never comes.
ANNOUNCEMENT_WAIT_S = 1.0


@dataclass
class InflightRequest:
    pod: str
    hints: Hints
    is_prefilling: bool = True
    ended_at: float | None = None


class InflightRequests:
    def __init__(self, router_id: str) -> None:
        self.router_id = router_id
        self.shares: defaultdict[str, RouterLoad] = defaultdict(RouterLoad)  # by pod
        self.prompts = UnannouncedPrompts()
        self._unannounced: dict[str, InflightRequest] = {}  # by ticket
        self._numbers = count(1)

    @property
    def any(self) -> bool:
        return bool(self.shares or self._unannounced)

    def open(self, pod: str, hints: Hints, prompts: list[HashedPrompt]) -> InflightRequest:
        """It gives the hints the ticket by which the pod will announce the request."""
        hints.router = self.router_id
        hints.ticket = f"{self.router_id}-{next(self._numbers)}"
        request = InflightRequest(pod, hints)
        self._unannounced[hints.ticket] = request
        self.prompts.add(pod, hints.ticket, prompts)
        share = self.shares[pod]
        share.count_request(hints, 1)
        share.count_prefill(hints, 1)
        return request

    def announce(self, ticket: str) -> None:
        """The index now has the request's blocks."""
        if request := self._unannounced.pop(ticket, None):
            self._end_prefill(request)
            self.prompts.remove(request.pod, ticket)

    def close(self, request: InflightRequest, served: bool) -> None:
        self._end_prefill(request)
        request.ended_at = time.monotonic()
        share = self.shares[request.pod]
        share.count_request(request.hints, -1)
        if not share.requests:
            del self.shares[request.pod]
        if not served:
            self.announce(request.hints.ticket)

    def expire(self) -> None:
        for ticket, request in list(self._unannounced.items()):
            if request.ended_at and time.monotonic() - request.ended_at > ANNOUNCEMENT_WAIT_S:
                self.announce(ticket)

    def _end_prefill(self, request: InflightRequest) -> None:
        if request.is_prefilling:
            self.shares[request.pod].count_prefill(request.hints, -1)
            request.is_prefilling = False
