"""A source's side: it sends parts of its slab to the pods that ask."""

import socket
import threading
from contextlib import closing, suppress
from pathlib import Path

from xxhash import xxh3_64

from cluster.pool.peer_port import BACKLOG, Listener, PeerPort, receive
from cluster.pool.peers import Attach, slab_socket
from cluster.pool.slab import Slab
from cluster.pool.transport.link import Fetch, Link, Welcome, pieces_of
from cluster.pool.transport.rdma import Rdma
from cluster.protocol.reports import PoolSettings


class SlabServer:
    """On the scheduler's node it opens no port: the scheduler's port passes it the connections that are proved.

    Each connection has a thread, so a slow reader delays no other.
    """

    def __init__(
        self, slab: Slab, rdma: Rdma | None, settings: PoolSettings, rank: int, on_scheduler_node: bool
    ) -> None:
        self._slab = slab
        self._welcome = Welcome(rdma.contact if rdma else None, slab.address)
        self._links: set[Link] = set()
        self.address = ""
        if on_scheduler_node:
            self._listener = Listener(_listen_at(slab_socket(settings.folder, rank)), self._take_from_scheduler)
        else:
            self._listener = port = PeerPort(settings.peer_host, settings.peer_key, self._take_from_port)
            self.address = port.address

    def close(self) -> None:
        self._listener.close()
        for link in list(self._links):
            link.interrupt()

    async def _take_from_scheduler(self, scheduler: socket.socket) -> None:
        scheduler.setblocking(True)  # it sends straight after it has connected
        _, descriptors, _, _ = socket.recv_fds(scheduler, 1, 1)
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as connection:
                self._start_serving(connection)

    async def _take_from_port(self, connection: socket.socket) -> None:
        await receive(connection, Attach)
        self._start_serving(connection)

    def _start_serving(self, connection: socket.socket) -> None:
        link = Link(connection.dup())
        self._links.add(link)
        threading.Thread(target=self._serve, args=[link], name="warmpod-send", daemon=True).start()

    def _serve(self, link: Link) -> None:
        with closing(link), suppress(OSError, ValueError):  # the second is for an extent outside the slab
            link.send(self._welcome)
            while True:
                self._answer(link, link.receive(Fetch))
        self._links.remove(link)

    def _answer(self, link: Link, fetch: Fetch) -> None:
        checksum = xxh3_64()
        for piece in pieces_of(self._slab, fetch.extents):
            checksum.update(piece)
            if fetch.with_bytes:
                link.send_bytes(piece)
        link.send(checksum.intdigest())


def _listen_at(path: str) -> socket.socket:
    Path(path).unlink(missing_ok=True)  # a pod may start its engine again in the same folder
    return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
