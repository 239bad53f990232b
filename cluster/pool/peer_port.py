"""Connections between pods, on which both ends have proved that they hold the cluster's secret.

The listener sends a random challenge. The caller answers with a challenge of its own and a proof, and only then does
the listener give its proof. A proof is an HMAC of both challenges, the prover's role and the listener's address. So it
is of no use on another connection, and whoever listens at a dead pod's address cannot pass it on to a live one.
"""

import asyncio
import hmac
import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from msgspec import DecodeError, msgpack
from xxhash import xxh3_64_intdigest

T = TypeVar("T")
Handler = Callable[[socket.socket], Awaitable[None]]

CHALLENGE_BYTES = 16
PROOF_BYTES = 32
HEADER = struct.Struct("!IQ")  # a message's length and checksum
MAX_MESSAGE_BYTES = 256 << 20
BACKLOG = 4096
MAX_CALL_S = 60.0  # then the listener hangs up
# Past this many callers that have yet to prove themselves, the oldest is dropped, once it has had the time to do so.
MAX_UNPROVED = 512
MIN_PROOF_S = 0.2
ACCEPT_RETRY_S = 0.1

log = logging.getLogger(__name__)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="warmpod-peers", daemon=True).start()
    return loop


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def encode(message: object) -> bytes:
    body = msgpack.encode(message)
    return HEADER.pack(len(body), xxh3_64_intdigest(body)) + body


def body_bytes(header: bytes | bytearray) -> int:
    size_bytes: int = HEADER.unpack(header)[0]
    if size_bytes > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {size_bytes:,} bytes is too long")
    return size_bytes


def decode(header: bytes | bytearray, body: bytes | bytearray, message_type: Any) -> Any:
    if HEADER.unpack(header)[1] != xxh3_64_intdigest(body):
        raise ConnectionError("a message was damaged on its way")
    try:
        return msgpack.decode(body, type=message_type)
    except DecodeError as error:
        raise ConnectionError(f"a message is unreadable: {error}") from error


async def send(connection: socket.socket, message: object) -> None:
    await _loop().sock_sendall(connection, encode(message))


async def receive(connection: socket.socket, message_type: Any) -> Any:
    header = await _receive_bytes(connection, HEADER.size)
    return decode(header, await _receive_bytes(connection, body_bytes(header)), message_type)


async def _receive_bytes(connection: socket.socket, size_bytes: int) -> bytes:
    """It reads no further, since another process may take the connection over."""
    received = bytearray()
    while len(received) < size_bytes:
        part = await _loop().sock_recv(connection, size_bytes - len(received))
        if not part:
            raise ConnectionError("the other end hung up")
        received += part
    return bytes(received)


def _proof(key: bytes, role: str, address: str, challenges: bytes) -> bytes:
    return hmac.digest(key, challenges + f"{role} {address}".encode(), "sha256")


async def connect(key: bytes, address: str) -> socket.socket:
    """Raises `OSError` unless a pod of this cluster is at the address, and `ValueError` if that is no address."""
    node, _, port = address.rpartition(":")
    connection = socket.socket()
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await _loop().sock_connect(connection, (node, int(port)))
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        challenges = await _receive_bytes(connection, CHALLENGE_BYTES) + challenge
        await _loop().sock_sendall(connection, challenge + _proof(key, "caller", address, challenges))
        proof = await _receive_bytes(connection, PROOF_BYTES)
        if not hmac.compare_digest(proof, _proof(key, "listener", address, challenges)):
            raise PermissionError("it does not hold the cluster's secret")
    except BaseException:
        connection.close()
        raise
    return connection


class Listener:
    """Runs `handle` for each connection to a listening socket, on the background thread, and then closes it."""

    def __init__(self, listening: socket.socket, handle: Handler) -> None:
        listening.setblocking(False)
        self._listening = listening
        self._handle = handle
        self._calls: set[asyncio.Task[None]] = set()
        in_background(self._start()).result()

    def close(self) -> None:
        in_background(self._stop()).result()

    async def _start(self) -> None:
        self._accepting = asyncio.create_task(self._accept_all())

    async def _stop(self) -> None:
        tasks = [self._accepting, *self._calls]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listening.close()

    async def _accept_all(self) -> None:
        while True:
            await self._make_room()
            try:
                connection, _ = await _loop().sock_accept(self._listening)
            except OSError as error:  # such as too many open files
                log.warning("Cannot accept another pod's connection: %r", error)
                await asyncio.sleep(ACCEPT_RETRY_S)
                continue
            call = asyncio.create_task(self._serve(connection))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            await asyncio.sleep(0)  # the call begins, and those under way go on however fast new ones come

    async def _make_room(self) -> None:
        pass

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # TimeoutError is an OSError
            async with asyncio.timeout(MAX_CALL_S):
                await self._handle(connection)


class PeerPort(Listener):
    """A TCP port that runs `handle` only for callers that have proved themselves. Others get only a challenge."""

    def __init__(self, node: str, key: bytes, handle: Handler) -> None:
        listening = socket.create_server((node, 0), backlog=BACKLOG)
        self.address = f"{node}:{listening.getsockname()[1]}"
        self._key = key
        self._handle_proved = handle
        self._unproved: dict[asyncio.Task[Any], float] = {}  # when each call began, from the oldest
        super().__init__(listening, self._admit)

    async def _make_room(self) -> None:
        while len(self._unproved) >= MAX_UNPROVED:
            oldest, began_at = next(iter(self._unproved.items()))
            if time.monotonic() - began_at >= MIN_PROOF_S:
                oldest.cancel()
            await asyncio.wait([oldest], timeout=MIN_PROOF_S)

    async def _admit(self, connection: socket.socket) -> None:
        call = asyncio.current_task()
        assert call
        self._unproved[call] = time.monotonic()
        try:
            await self._exchange_proofs(connection)
        finally:
            del self._unproved[call]
        await self._handle_proved(connection)

    async def _exchange_proofs(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        await _loop().sock_sendall(connection, challenge)
        answer = await _receive_bytes(connection, CHALLENGE_BYTES + PROOF_BYTES)
        challenges = challenge + answer[:CHALLENGE_BYTES]
        if not hmac.compare_digest(answer[CHALLENGE_BYTES:], _proof(self._key, "caller", self.address, challenges)):
            raise PermissionError
        await _loop().sock_sendall(connection, _proof(self._key, "listener", self.address, challenges))
