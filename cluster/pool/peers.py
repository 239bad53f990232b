"""How pods ask each other about their host memory. The bytes themselves go by the transport.

A connection carries one question and its answer. Both ends run on a thread of their own, so that a pod answers
whether its scheduler is busy or asleep.
"""

import asyncio
import hmac
import logging
import socket
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack

from cluster.pool.host import HostMemory, Slots
from cluster.pool.store.names import entry_name

T = TypeVar("T")
ANSWER_S = 1.0
PAUSE_S = 2.0  # after a fault, so that each waiting request does not pay the deadline in turn
TOKEN_BYTES, LENGTH_BYTES = 32, 4
BACKLOG = 1024

log = logging.getLogger(__name__)


class PeerFault(Exception):
    pass


class Source(Struct):
    """What it takes to read slots that a pod has named."""

    address: str
    endpoints: list[bytes]  # of each rank's transport
    clock: int  # `HostMemory.clock` before the slots were looked up


class Find(Struct, tag=True):
    """Which entries of these blocks do you hold, in any group?"""

    hashes: list[bytes]


class Found(Struct):
    source: Source
    slots: dict[str, Slots]  # by entry


class Check(Struct, tag=True):
    """I have read these slots. Do they still hold what you said?"""

    slots: list[int]
    clock: int


class Spare(Struct, tag=True):
    """I hold these entries, and used them at this time."""

    entries: list[str]
    used_ns: int


class Offered(Struct, array_like=True):
    entry: str
    slots: Slots
    used_ns: int


class Offer(Struct):
    """Entries of a draining pod, from the most recently used, or of a prefill pod, from the prompt's start."""

    source: Source
    entries: list[Offered]
    displacing: bool = False  # they may evict entries that were used before them
    ahead: bool = False  # of a request that the other pod is about to get


def peer_key(secret: str) -> bytes:
    """An engine's processes get this in place of the cluster's secret."""
    return hmac.digest(secret.encode(), b"warmpod peers", "sha256")


def _token(key: bytes, address: str) -> bytes:
    """It opens one pod, so whoever listens at a dead pod's address learns nothing of use."""
    return hmac.digest(key, address.encode(), "sha256")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="warmpod-peers", daemon=True).start()
    return loop


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def _frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(LENGTH_BYTES)))


class PeerServer:
    """It reads nothing past the token from a caller that lacks it, and answers nothing."""

    LONGEST_CALL_S = 10.0

    def __init__(self, node: str, key: bytes, space: str, groups: int, host: HostMemory, endpoints: list[bytes]):
        self._space, self._groups, self._host, self._endpoints = space, groups, host, endpoints
        listener = socket.create_server((node, 0))
        self.address = f"{node}:{listener.getsockname()[1]}"
        self._token = _token(key, self.address)
        self._decoder = msgpack.Decoder(Find | Check | Spare)
        self._server = in_background(asyncio.start_server(self._serve, sock=listener, backlog=BACKLOG)).result()

    def source(self) -> Source:
        """Call it before looking slots up."""
        return Source(self.address, self._endpoints, self._host.clock)

    def close(self) -> None:
        async def close() -> None:
            self._server.close()

        in_background(close()).result()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(self.LONGEST_CALL_S):
                if hmac.compare_digest(await reader.readexactly(TOKEN_BYTES), self._token):
                    question = self._decoder.decode(await _read_frame(reader))
                    writer.write(_frame(self._answer(question)))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, DecodeError):
            writer.transport.abort()

    def _answer(self, question: Find | Check | Spare) -> Found | bool:
        match question:
            case Find(hashes):
                source = self.source()
                names = (entry_name(self._space, group, each) for group in range(self._groups) for each in hashes)
                return Found(source, self._host.find(names))
            case Check(slots, clock):
                return self._host.unchanged(slots, clock)
            case Spare(entries, used_ns):
                self._host.spare(entries, used_ns)
                return True


class PeerClient:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._paused_until: dict[str, float] = {}

    async def find(self, addresses: list[str], hashes: list[bytes]) -> list[Found]:
        """Asks all at once, and leaves out those that fail."""

        async def ask(address: str) -> Found | None:
            with suppress(PeerFault):
                return await self._ask(address, Find(hashes), Found)
            return None

        return [found for found in await asyncio.gather(*map(ask, addresses)) if found]

    async def unchanged(self, source: Source, slots: list[int]) -> bool:
        return await self._ask(source.address, Check(slots, source.clock), bool)

    async def tell_spare(self, address: str, entries: list[str], used_ns: int) -> None:
        with suppress(PeerFault):
            await self._ask(address, Spare(entries, used_ns), bool)

    def pause(self, address: str, error: Exception) -> None:
        log.warning("The pod at %s failed as a source: %r", address, error)
        self._paused_until[address] = time.monotonic() + PAUSE_S

    def refuse_if_paused(self, address: str) -> None:
        if time.monotonic() < self._paused_until.get(address, 0):
            raise PeerFault

    async def _ask(self, address: str, question: Struct, answer_type: type[T]) -> T:
        self.refuse_if_paused(address)
        node, _, port = address.rpartition(":")
        try:
            async with asyncio.timeout(ANSWER_S):
                reader, writer = await asyncio.open_connection(node, int(port))
                try:
                    writer.write(_token(self._key, address) + _frame(question))
                    return msgpack.decode(await _read_frame(reader), type=answer_type)
                finally:
                    writer.transport.abort()
        except (OSError, EOFError, DecodeError, ValueError) as error:  # TimeoutError is an OSError
            self.pause(address, error)
            raise PeerFault from error
