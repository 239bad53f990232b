"""An external pod's two ports. Its old clients keep vLLM's own, and routers get a second one in the same process."""

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.patching import replace_name
from cluster.pod.supervisor.child import KEEP_ALIVE_S
from cluster.protocol.heartbeat import find_heartbeat

FROM_ROUTERS_PORT = "warmpod.routers_port"  # a key of the ASGI scope, which no client can set
BACKLOG = 2048
KILL_S = 60  # a worker frees its device's memory before it is gone


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class ExternalServer:
    def __init__(self, start_again: Callable[[], NoReturn], folder: Path) -> None:
        self._start_again = start_again
        self._folder = folder
        self._has_served = False
        self._is_stopping = False

    def listen(self, node: str) -> str:
        """Returns the URL for routers. Its connections wait until `serve_routers`."""
        self._listener = socket.create_server((node, 0), backlog=BACKLOG)
        return "http://{}:{}".format(*self._listener.getsockname())

    def follow(self, engine: Any) -> None:
        """vLLM stops the engine by this call: after a drain, after SIGINT, and after SIGTERM during the start."""

        def note_and_shut_down(*args: Any, **options: Any) -> None:
            self._is_stopping = not engine.errored or self._is_stopping
            find_heartbeat().serving_pid = 0
            shut_down(*args, **options)

        shut_down = replace_name(engine, "shutdown", note_and_shut_down)

    async def serve_routers(self, api: ASGIApp) -> None:
        async def marked(scope: Scope, receive: Receive, send: Send) -> None:
            await api({**scope, FROM_ROUTERS_PORT: True}, receive, send)

        self._has_served = True
        find_heartbeat().serving_pid = os.getpid()
        # With any setting for logs, uvicorn would change those of vLLM's own server too.
        config = uvicorn.Config(marked, lifespan="off", ws="none", log_config=None, timeout_keep_alive=KEEP_ALIVE_S)
        await _Server(config).serve([self._listener])

    def fail(self) -> NoReturn:
        """Call it while the error is being handled."""
        if not (self._has_served or self._is_stopping):
            self._start_again()
        end_engine()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0 if self._is_stopping else 1)


def with_own_key(app: ASGIApp, args: Any) -> ASGIApp:
    """A router has proved itself by then, and does not know the server's `--api-key`."""
    key, *_ = args.api_key or [os.environ.get("VLLM_API_KEY")]

    async def keyed(scope: Scope, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["authorization"] = f"Bearer {key}"
        await app(scope, receive, send)

    return keyed if key else app


def end_engine() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, KILL_S)
