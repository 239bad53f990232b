"""Lets the ranks of a pod on one node find each other through files that only the pod's user can read.

PyTorch's `TCPStore` listens on all interfaces, whichever host it is given, and lets any caller read and write it. Ranks
learn each other's addresses there, and then exchange tokens and pickles with whoever they were told of.
"""

import multiprocessing
import os
import socket
import tempfile
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import vllm  # noqa: F401  # it prepares the process for torch, so it comes first
from torch.distributed import FileStore, TCPStore
from vllm.utils import network_utils

from cluster.config.patching import replace_name

LOOPBACK = "127.0.0.1"
STORE_USERS = ("vllm.distributed.utils", "torch.distributed.rendezvous")
DEFAULT_TIMEOUT = timedelta(minutes=5)  # as that of `TCPStore`


def keep_rendezvous_private(pod_folder: str) -> None:
    """For the pod's server, before it starts the engine. It holds for all processes that the engine spawns.

    An engine core opens its first store before vLLM loads any plugin (`_init_data_parallel` in v1/engine/core.py). So
    the change travels in the settings that each spawned process unpickles first (multiprocessing/process.py).
    """
    stores = _replace_tcp_stores(tempfile.mkdtemp(prefix="rendezvous-", dir=pod_folder))
    process: Any = multiprocessing.current_process()
    process._config["warmpod_stores"] = stores


def _replace_tcp_stores(folder: str) -> "_PrivateStores":
    stores = _PrivateStores(folder)
    for module in STORE_USERS:
        replace_name(import_module(module), "TCPStore", stores.open)
    return stores


class _NumberedFileStore(FileStore):  # type: ignore[misc]
    """Its number stands for a port, which vLLM passes from one process to the next."""

    def __init__(self, folder: str, port: int) -> None:
        super().__init__(f"{folder}/{port}")
        self.port = port


class _PrivateStores:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _replace_tcp_stores, (self._folder,)

    def open(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = DEFAULT_TIMEOUT,
        master_listen_fd: int | None = None,
        **options: Any,
    ) -> Any:
        """It takes the arguments of `TCPStore`. Where only that will do, it listens on the given host alone."""
        # Up to vLLM 0.35, ROCm's own all-reduce takes no other kind of store.
        for_rocm = hasattr(network_utils, "aiter_requires_tcp_store") and network_utils.aiter_requires_tcp_store()
        if host_name != LOOPBACK or for_rocm:
            if is_master and master_listen_fd is None:
                listening = socket.create_server((host_name, port))
                port = listening.getsockname()[1]
                master_listen_fd = listening.detach()
            options["master_listen_fd"] = master_listen_fd
            return TCPStore(host_name, port, world_size, is_master, timeout, **options)
        if master_listen_fd is not None:
            os.close(master_listen_fd)
        store = _NumberedFileStore(self._folder, port or self._claim_number())
        store.set_timeout(timeout)
        return store

    def _claim_number(self) -> int:
        """These are far below the ports that the kernel gives vLLM."""
        numbers = count(1)
        while True:
            number = next(numbers)
            with suppress(FileExistsError):
                Path(self._folder, str(number)).touch(exist_ok=False)
                return number
