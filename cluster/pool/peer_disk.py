"""Reading another pod's disk over a proved connection. The reader checks each piece, as it does a store's."""

import socket
import threading
import time
from contextlib import closing, suppress

from cluster.pool.buffers import new_buffer
from cluster.pool.connections import IdleConnections
from cluster.pool.disk import Disk
from cluster.pool.peers import REUSE_S, AttachToDisk, attach
from cluster.pool.store.names import Piece
from cluster.pool.transport.link import Link


def serve_disk(disk: Disk, connection: socket.socket) -> None:
    """On a thread of its own, so that a disk that hangs holds up no other question."""
    threading.Thread(target=_serve, args=[disk, Link(connection.dup())], name="warmpod-disk", daemon=True).start()


def _serve(disk: Disk, link: Link) -> None:
    with closing(link), suppress(OSError):
        while True:
            piece = Piece.parse(link.receive(str))
            content = disk.backend.get(str(piece)) if piece and piece.entry in disk.table.entries else None
            link.send(len(content or b""))
            link.send_bytes(content or b"")


class PeerDisk:
    def __init__(self, key: bytes, address: str) -> None:
        self._key = key
        self._address = address
        self._idle: IdleConnections[Link] = IdleConnections()

    def get(self, name: str) -> memoryview | None:
        link = self._idle.take(self._address) or Link(attach(self._key, self._address, AttachToDisk()))
        try:
            link.send(name)
            content = new_buffer(link.receive(int))
            link.receive_into(content)
        except OSError:
            link.close()
            raise
        self._idle.keep(self._address, link, until=time.monotonic() + REUSE_S)
        return content or None
