"""Takes split requests from their prefill pods to their decode pods, as the router's handler and `PrefillLeg` do."""

from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf

from cluster.routing.request import HashedPrompt
from cluster.sim.model.device_cache import Run
from cluster.sim.model.pods import SimulatedFleet
from cluster.sim.model.tier import Entry
from cluster.sim.setup import ATTENTION
from cluster.sim.view import SimulatedView


@dataclass(eq=False)
class SplitRequest:
    prompt: HashedPrompt
    prefill_pod: str
    prefill_leg: Run
    decode_pod: str
    decode_leg: Run
    offered_pages: int = 0
    unsent: deque[list[Entry]] = field(default_factory=deque)  # the pages of each chunk
    reading: list[Entry] = field(default_factory=list)  # those that the decode pod is reading

    @property
    def prefilled(self) -> bool:
        return self.prefill_leg.first_token_s is not None


class SplitRequests:
    def __init__(self, fleet: SimulatedFleet, view: SimulatedView) -> None:
        self._fleet = fleet
        self._view = view
        self._prefilling: dict[str, list[SplitRequest]] = {}  # by prefill pod, for those that have any
        self._reads: list[tuple[float, int, SplitRequest]] = []  # a heap, by the time at which each ends
        self._numbers = count()

    def add(self, request: SplitRequest) -> None:
        """Its answer counts as the decode pod's load from now on."""
        self._prefilling.setdefault(request.prefill_pod, []).append(request)
        self._view.reserved[request.decode_pod] += 1

    def run_until(self, time_s: float) -> None:
        """Runs the fleet, and stops it wherever a prefill pod's step or a read ends."""
        engines = self._fleet.engines
        while self._prefilling or self._reads:
            read_end_s = self._reads[0][0] if self._reads else inf
            now_s = min(time_s, read_end_s, *(engines[pod].now_s for pod in self._prefilling))
            self._fleet.run_until(now_s)
            for pod in [pod for pod in self._prefilling if engines[pod].now_s <= now_s]:
                self._follow_step(pod, now_s)
                engines[pod].advance(time_s)  # only once a step has begun is its end known
            while self._reads and self._reads[0][0] <= now_s:
                self._end_read(heappop(self._reads)[2], now_s)
            if now_s == time_s:
                break
        self._fleet.run_until(time_s)

    def _follow_step(self, pod: str, now_s: float) -> None:
        for request in self._prefilling.pop(pod):
            if not request.prefilled:
                self._prefilling.setdefault(pod, []).append(request)
                self._offer_new_pages(request)
            if not request.reading:
                self._go_on(request, now_s)

    def _offer_new_pages(self, request: SplitRequest) -> None:
        leg = request.prefill_leg
        layout = self._fleet.holders.layout
        if leg.listed_pages > request.offered_pages:
            units = layout.block_tokens // layout.match_tokens
            pages = range(request.offered_pages, leg.listed_pages)
            request.unsent.append([(ATTENTION, leg.keys[(page + 1) * units - 1]) for page in pages])
            request.offered_pages = leg.listed_pages

    def _end_read(self, request: SplitRequest, now_s: float) -> None:
        self._fleet.pools[request.decode_pod].host.save([(entry, True) for entry in reversed(request.reading)])
        request.reading = []
        self._go_on(request, now_s)

    def _go_on(self, request: SplitRequest, now_s: float) -> None:
        """One chunk moves at a time. What is unsent when the prompt ends, the decode pod reads in its restore."""
        if request.prefilled:
            self._send_to_decode_pod(request, now_s)
        elif request.unsent:
            request.reading = request.unsent.popleft()
            end_s = self._fleet.pools[request.decode_pod].read_ahead(request.reading, request.prefill_pod, now_s)
            heappush(self._reads, (end_s, next(self._numbers), request))

    def _send_to_decode_pod(self, request: SplitRequest, now_s: float) -> None:
        pod = request.decode_pod
        leg = request.decode_leg
        leg.prefill.arrived_s = now_s
        self._view.reserved[pod] -= 1
        self._view.unannounced.add(pod, leg.ticket, [request.prompt])
        self._fleet.engines[pod].add(leg)
