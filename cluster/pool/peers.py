"""How pods ask each other about their host memory and disks. The bytes themselves go by the transport.

A connection carries one question at a time. Both ends run on a thread of their own, so that a pod answers
whether its scheduler is busy or asleep.
"""

import asyncio
import hmac
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar

from msgspec import Struct, field

from cluster.pool.connections import Breaker, IdleConnections
from cluster.pool.peer_port import MAX_CALL_S, PeerPort, connect, in_background, receive, send
from cluster.pool.store.names import entry_name
from cluster.pool.table import Slots, TierTable

T = TypeVar("T")
ANSWER_S = 1.0
REUSE_S = MAX_CALL_S / 2  # the proofs take longer than a question, so a connection serves for many


class PeerFault(Exception):
    pass


class Source(Struct):
    """What it takes to read slots that a pod has named."""

    address: str
    endpoints: list[str]  # the address at which each rank's slab is read
    clock: int  # `TierTable.clock` before the slots were looked up


class Find(Struct, tag=True):
    """Which entries of these blocks do you hold, in any group?"""

    hashes: list[bytes]


class Found(Struct):
    source: Source
    slots: dict[str, Slots]  # by entry
    on_disk: set[str] = field(default_factory=set)


class Check(Struct, tag=True):
    """I have read these slots. Do they still hold what you said?"""

    slots: list[int]
    clock: int


class Spare(Struct, tag=True):
    """I hold these entries, and used them at this time."""

    entries: list[str]
    used_ns: int


class Attach(Struct, tag=True):
    """Give this connection to a rank, whose slab I will read."""

    rank: int


class AttachToDisk(Struct, tag=True):
    """I will ask for pieces on your disk."""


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


def slab_socket(folder: str, rank: int) -> str:
    """Where a rank on the scheduler's node takes its readers' connections. Only the pod's user can enter the folder."""
    return f"{folder}/slab-{rank}"


def attach(key: bytes, address: str, request: Attach | AttachToDisk) -> socket.socket:
    """A connection to the slab of another pod's rank, or to its disk."""

    async def open_connection() -> socket.socket:
        async with asyncio.timeout(ANSWER_S):
            connection = await connect(key, address)
        await send(connection, request)
        return connection

    return in_background(open_connection()).result()


class PeerServer:
    """The one port of a scheduler and of the ranks on its node.

    `rank_addresses` has the address of each rank that is on another node, and so has a port of its own.
    """

    def __init__(
        self, node: str, key: bytes, space: str, groups: int, host: TierTable, folder: str, rank_addresses: list[str]
    ) -> None:
        self._space = space
        self._groups = groups
        self._host = host
        self._folder = folder
        self._disk = TierTable(0)
        self._serve_disk: Callable[[socket.socket], None] = lambda connection: None
        self._port = PeerPort(node, key, self._serve)
        self.address = self._port.address
        self._endpoints = [address or self.address for address in rank_addresses]

    def share_disk(self, table: TierTable, serve: Callable[[socket.socket], None]) -> None:
        self._disk = table
        self._serve_disk = serve

    def source(self) -> Source:
        """Call it before looking slots up."""
        return Source(self.address, self._endpoints, self._host.clock)

    def close(self) -> None:
        self._port.close()

    async def _serve(self, connection: socket.socket) -> None:
        while True:
            question = await receive(connection, Find | Check | Spare | Attach | AttachToDisk)
            if isinstance(question, AttachToDisk):
                return self._serve_disk(connection)
            if isinstance(question, Attach):
                return self._pass_to_rank(connection, question.rank)
            await send(connection, self._answer(question))

    def _pass_to_rank(self, connection: socket.socket, rank: int) -> None:
        with socket.socket(socket.AF_UNIX) as worker:
            worker.setblocking(False)  # a frozen worker must not hold this thread up
            worker.connect(slab_socket(self._folder, rank))
            socket.send_fds(worker, [b"+"], [connection.fileno()])

    def _answer(self, question: Find | Check | Spare) -> Found | bool:
        match question:
            case Find(hashes):
                source = self.source()
                names = [entry_name(self._space, group, each) for group in range(self._groups) for each in hashes]
                return Found(source, self._host.find(names), set(self._disk.find(names)))
            case Check(slots, clock):
                return self._host.unchanged(slots, clock)
            case Spare(entries, used_ns):
                self._host.spare(entries, used_ns)
                self._disk.spare(entries, used_ns)
                return True


class _Connection(NamedTuple):
    socket: socket.socket
    opened_at: float

    def close(self) -> None:
        self.socket.close()


class PeerClient:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._breakers: dict[str, Breaker] = {}  # by the address of each pod that has failed
        self._idle: IdleConnections[_Connection] = IdleConnections()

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
        self._breakers.setdefault(address, Breaker(f"The source pod at {address}")).trip(error)

    def refuse_if_paused(self, address: str) -> None:
        if address in self._breakers and self._breakers[address].paused:
            raise PeerFault

    async def _ask(self, address: str, question: Struct, answer_type: type[T]) -> T:
        self.refuse_if_paused(address)
        try:
            async with asyncio.timeout(ANSWER_S):
                with ExitStack() as on_failure:
                    connection = self._idle.take(address) or await self._connect(address)
                    on_failure.callback(connection.close)
                    await send(connection.socket, question)
                    answer: T = await receive(connection.socket, answer_type)
                    on_failure.pop_all()
        except (OSError, ValueError) as error:  # TimeoutError is an OSError
            self.pause(address, error)
            raise PeerFault from error
        self._idle.keep(address, connection, until=connection.opened_at + REUSE_S)
        return answer

    async def _connect(self, address: str) -> _Connection:
        opened_at = time.monotonic()
        return _Connection(await connect(self._key, address), opened_at)
