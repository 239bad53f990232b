"""Reads from another pod's slab, over connections on which both ends have proved the cluster's secret.

A reader sends the spans that it wants. The source answers with their bytes and then their checksum. If both ends have
RDMA, NIXL carries the bytes, and the connection carries only the checksum. No request writes to a source's slab.
"""

from cluster.pool.slab import Slab
from cluster.pool.transport.link import Span
from cluster.pool.transport.rdma import open_rdma
from cluster.pool.transport.reader import Read, SlabReader, TransportFault, WrongChecksum
from cluster.pool.transport.server import SlabServer
from cluster.protocol.reports import PoolSettings

__all__ = ["Read", "Span", "Transport", "TransportFault", "WrongChecksum", "open_transport"]


class Transport:
    """Lets peers read this rank's slab, and reads the same rank of theirs into it. Any thread may call it."""

    engine = "tcp1"  # the wire format, which peers must share. Pods with and without RDMA are peers.

    def __init__(self, slab: Slab, settings: PoolSettings, rank: int, on_scheduler_node: bool) -> None:
        rdma, self.rdma_fault = open_rdma(slab, settings.peer_host)
        self._server = SlabServer(slab, rdma, settings, rank, on_scheduler_node)
        self._reader = SlabReader(slab, rdma, settings.peer_key, rank)
        self.address = self._server.address

    def read(self, address: str, spans: list[Span]) -> Read:
        """Starts a read. It may first wait a second to connect. If this raises, nothing was started."""
        return self._reader.read(address, spans)

    def close(self) -> None:
        self._server.close()
        self._reader.close()


def open_transport(slab: Slab, settings: PoolSettings, rank: int, on_scheduler_node: bool) -> Transport:
    try:
        return Transport(slab, settings, rank, on_scheduler_node)
    except OSError as error:
        raise TransportFault(f"Cannot listen for other pods: {error}") from error
