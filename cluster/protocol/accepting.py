"""Makes uvicorn take a burst of connections at once.

libuv, which uvloop runs on, accepts one connection in each turn of the loop (`uv__server_io`). A loop that is busy with
streams turns slowly, so a burst would wait in the kernel's queue, where nothing can count, order or refuse it.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import uvicorn

from cluster.config.patching import replace_name

MAX_IN_A_TURN = 128  # so that streams and timers get their turns during a burst


@cache
def accept_in_bulk() -> None:
    """It holds for each server that this process starts from now on, since Serve gives no hold on its own."""

    async def start_with_acceptor(server: uvicorn.Server, sockets: list[socket.socket] | None = None) -> None:
        await start(server, sockets)
        if sockets and not server.config.ssl:
            # The loop calls this for each connection that it accepts.
            replace_name(server.config, "http_protocol_class", _Acceptor(server, sockets).make_protocol)

    start = replace_name(uvicorn.Server, "startup", start_with_acceptor)


class _Acceptor:
    def __init__(self, server: uvicorn.Server, listeners: list[socket.socket]) -> None:
        self._listeners = listeners  # the loop has made them non-blocking
        self._protocol_class: Callable[..., asyncio.Protocol] = server.config.http_protocol_class
        self._connecting: set[asyncio.Task[Any]] = set()

    def make_protocol(self, **arguments: Any) -> asyncio.Protocol:
        loop = asyncio.get_running_loop()

        def make() -> asyncio.Protocol:
            return self._protocol_class(**arguments)

        for connection in self._accept_waiting():
            task = loop.create_task(loop.connect_accepted_socket(make, connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        return make()

    def _accept_waiting(self) -> list[socket.socket]:
        connections: list[socket.socket] = []
        for listener in self._listeners:
            # The queue is empty, or no descriptor is left; the loop deals with that when it next accepts.
            with suppress(OSError):
                while len(connections) < MAX_IN_A_TURN:
                    connections.append(listener.accept()[0])
        return connections
