"""A proved connection to a slab, and what is said on it. Its calls block, and release the interpreter's lock."""

import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from cluster.pool.peer_port import HEADER, body_bytes, decode, encode
from cluster.pool.slab import Slab

Span = tuple[int, int, int]  # (offset in the source's slab, offset in ours, size in bytes)
Extent = tuple[int, int]  # (offset, size in bytes)

# A piece is summed while the processor's cache still holds it. Each piece takes the interpreter's lock twice.
PIECE_BYTES = 1 << 20
MAX_SILENCE_S = 60  # then either end hangs up


class Welcome(Struct):
    """A source's first message."""

    rdma_contact: bytes | None  # in NIXL's format; it holds the slab's RDMA key
    slab_address: int  # in the source's process


class Fetch(Struct):
    """The answer is the bytes of these extents, if they are wanted, and then a message with their checksum."""

    extents: list[Extent]
    with_bytes: bool


def pieces_of(slab: Slab, extents: Iterable[Extent]) -> Iterator[memoryview]:
    for offset, size_bytes in extents:
        extent = slab.view(offset, size_bytes)
        for start in range(0, size_bytes, PIECE_BYTES):
            yield extent[start : start + PIECE_BYTES]


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.setblocking(True)
        # The kernel's timeouts. With Python's, a piece would move in many calls, and each takes the interpreter's lock.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", MAX_SILENCE_S, 0))

    def send(self, message: object) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, content: bytes | memoryview) -> None:
        self._connection.sendall(content)

    def receive(self, message_type: Any) -> Any:
        header = bytearray(HEADER.size)
        self.receive_into(memoryview(header))
        body = bytearray(body_bytes(header))
        self.receive_into(memoryview(body))
        return decode(header, body, message_type)

    def receive_into(self, room: memoryview) -> None:
        while room:
            received_bytes = self._connection.recv_into(room, 0, socket.MSG_WAITALL)
            if not received_bytes:
                raise ConnectionError("the other end hung up")
            room = room[received_bytes:]

    def interrupt(self) -> None:
        """Ends another thread's call."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
