"""A port for Redis in cluster mode, which listens on a second one too. Only Redis 7 lets that one be chosen."""

import socket
from contextlib import suppress

from cluster.launch.processes import free_port

CLUSTER_BUS_OFFSET = 10_000


def free_cluster_port():
    while True:
        port = free_port()
        with suppress(OSError, OverflowError):
            reserve(port + CLUSTER_BUS_OFFSET)
            return port


def reserve(port):
    """Leaves it in TIME_WAIT, as `free_port` does."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", port))
        # Only after the bind, which would otherwise take a port that another test has reserved.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen()
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
