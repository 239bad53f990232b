"""One rank's reads from the same rank of other pods."""

import time
from collections import deque
from collections.abc import Iterator

from cluster.pool.moves import Copy
from cluster.pool.peer_port import in_background
from cluster.pool.peers import PeerClient, PeerFault, Source
from cluster.pool.slots import SlotPages
from cluster.pool.transport import Read, Transport, TransportFault, WrongChecksum

Batch = tuple[Source, list[Copy]]

READ_AHEAD = 3
# A source is given up when a batch falls this far behind a speed that any recompute would beat.
READ_GRACE_S = 2.0
SLOWEST_BYTES_PER_S = 20e6


class SlotReused(Exception):
    pass


class PeerReader:
    def __init__(self, transport: Transport, client: PeerClient, pages: SlotPages, rank: int) -> None:
        self._transport = transport
        self._client = client
        self._pages = pages
        self._rank = rank

    def read(self, batches: list[Batch], begun: list[Read]) -> Iterator[list[Copy]]:
        """Yields each batch once its slots hold the right bytes, with the next ones on their way.

        Raises `PeerFault` or `SlotReused`. The reads that it adds to `begun` may then still be writing to their slots.
        """
        waiting = deque(batches)
        reading: deque[Read] = deque()
        for source, copies in batches:
            while waiting and len(reading) < READ_AHEAD:
                reading.append(self._begin(*waiting.popleft()))
                begun.append(reading[-1])
            self._finish(source, copies, reading.popleft())
            yield copies

    def _begin(self, source: Source, copies: list[Copy]) -> Read:
        self._client.refuse_if_paused(source.address)
        try:
            return self._transport.read(source.endpoints[self._rank], self._pages.spans(copies))
        except TransportFault as error:
            self._client.pause(source.address, error)
            raise PeerFault from error

    def _finish(self, source: Source, copies: list[Copy], read: Read) -> None:
        try:
            read.wait(time.monotonic() + READ_GRACE_S + self._pages.size_bytes(copies) / SLOWEST_BYTES_PER_S)
        except TransportFault as error:
            if isinstance(error, WrongChecksum):  # it is no fault if the source wrote to the slots as it sent them
                self._refuse_if_reused(source, copies)
            self._client.pause(source.address, error)
            raise PeerFault from error
        self._refuse_if_reused(source, copies)

    def _refuse_if_reused(self, source: Source, copies: list[Copy]) -> None:
        slots = [slot for copy in copies for slot in copy.peer_slots]
        if not in_background(self._client.unchanged(source, slots)).result():
            raise SlotReused
