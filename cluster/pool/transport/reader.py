"""A reader's side: it brings spans of a source's slab into its own."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64

from cluster.pool.connections import IdleConnections
from cluster.pool.peers import Attach, attach
from cluster.pool.slab import Slab
from cluster.pool.transport.link import MAX_SILENCE_S, Fetch, Link, Span, Welcome, pieces_of
from cluster.pool.transport.rdma import Rdma

MAX_IDLE_S = MAX_SILENCE_S / 2  # so a connection is never used just as its source hangs up


class TransportFault(Exception):
    pass


class WrongChecksum(TransportFault):
    pass


class Read:
    """A read under way. Its part of the slab must not be reused before it has `ended`."""

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._fault: TransportFault | None = None

    @property
    def ended(self) -> bool:
        """Whether it is certain that no more bytes will land."""
        return self._ended.is_set()

    def wait(self, deadline: float) -> None:
        """Returns once the right bytes have landed. The deadline is on `time.monotonic`'s clock."""
        if not self._ended.wait(deadline - time.monotonic()):
            raise TransportFault("The source did not send its bytes in time")
        if self._fault:
            raise self._fault

    def cancel(self) -> None:
        """Ends the read, if that can be done."""


@dataclass
class _Connection:
    address: str
    link: Link
    welcome: Welcome | None = None

    def close(self) -> None:
        self.link.close()


class _ThreadedRead(Read):
    """It has its connection to itself, and gives it to `keep` if all went well."""

    def __init__(
        self,
        slab: Slab,
        rdma: Rdma | None,
        connection: _Connection,
        spans: list[Span],
        keep: Callable[[_Connection], None],
    ) -> None:
        super().__init__()
        self._slab = slab
        self._rdma = rdma
        self._connection = connection
        self._spans = spans
        self._keep = keep
        self._lock = threading.Lock()  # a cancel must not reach a connection that the next read has
        self._cancelled = False
        self._over_rdma = False
        threading.Thread(target=self._run, name="warmpod-receive", daemon=True).start()

    def cancel(self) -> None:
        with self._lock:
            if self.ended:
                return
            self._cancelled = True
            self._connection.link.interrupt()
            if self._over_rdma:
                return
        self._ended.wait()

    def _run(self) -> None:
        try:
            self._fetch()
        except TransportFault as fault:
            self._fault = fault
        except Exception as error:
            self._fault = TransportFault(f"The read from {self._connection.address} failed: {error!r}")
        with self._lock:
            if self._fault or self._cancelled:
                self._connection.close()
            else:
                self._keep(self._connection)
            self._ended.set()

    def _fetch(self) -> None:
        connection = self._connection
        link = self._connection.link
        connection.welcome = connection.welcome or link.receive(Welcome)
        by_rdma = self._read_over_rdma(connection.welcome)
        link.send(Fetch([(theirs, size_bytes) for theirs, _, size_bytes in self._spans], with_bytes=not by_rdma))
        checksum = xxh3_64()
        for piece in pieces_of(self._slab, [(ours, size_bytes) for _, ours, size_bytes in self._spans]):
            if not by_rdma:
                link.receive_into(piece)
            checksum.update(piece)
        if link.receive(int) != checksum.intdigest():
            raise WrongChecksum(f"The bytes from {connection.address} were damaged on their way")

    def _read_over_rdma(self, source: Welcome) -> bool:
        """Returns whether the bytes have landed."""
        if not (self._rdma and source.rdma_contact):
            return False
        with self._lock:
            if self._cancelled:
                return False
            self._over_rdma = True
        return self._rdma.read(source.rdma_contact, source.slab_address, self._spans)


class SlabReader:
    """Each read under way has a connection and a thread. A connection then waits for the next read from its source."""

    def __init__(self, slab: Slab, rdma: Rdma | None, key: bytes, rank: int) -> None:
        self._slab = slab
        self._rdma = rdma
        self._key = key
        self._rank = rank
        self._idle: IdleConnections[_Connection] = IdleConnections()

    def read(self, address: str, spans: list[Span]) -> Read:
        for _, ours, size_bytes in spans:
            self._slab.check_range(ours, size_bytes)
        connection = self._idle.take(address) or self._connect(address)
        return _ThreadedRead(self._slab, self._rdma, connection, spans, self._keep)

    def close(self) -> None:
        self._idle.close()

    def _connect(self, address: str) -> _Connection:
        try:
            return _Connection(address, Link(attach(self._key, address, Attach(self._rank))))
        except (OSError, ValueError) as error:
            raise TransportFault(f"Cannot reach the source at {address}: {error!r}") from error

    def _keep(self, connection: _Connection) -> None:
        self._idle.keep(connection.address, connection, until=time.monotonic() + MAX_IDLE_S)
