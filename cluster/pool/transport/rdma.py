"""Reads over RDMA, through NIXL and UCX. UCX gets only RDMA ports, so it opens no TCP port.

It uses NIXL's bindings directly, since `nixl_agent` fixes the progress thread's delay at 0, which spins a core.
All settings go to our agent alone, so the process's environment and its other agents stay as they are.
"""

import ctypes
import logging
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cluster.pool.slab import Slab
from cluster.pool.transport.link import Span

RDMA_DEVICES = Path("/sys/class/infiniband")
LOOPBACK = "127.0.0.1"
IDLE_WAKE_US = 100_000  # traffic wakes the progress thread at once
POLL_S = 0.0002
FORGET_S = 600  # a source is let go after this long without a read, since its pod may be gone
# A variable UCX_<name> in the environment wins over each of these.
UCX_SETTINGS = {
    "SHM_DEVICES": "",
    "ACC_DEVICES": "",  # the slab is host memory
    "USE_MT_MUTEX": "y",  # or waiting threads would spin
    "RCACHE_MAX_UNRELEASED": "1024",  # against a leak, as in vLLM's distributed/nixl_utils.py
    "WARN_INVALID_CONFIG": "n",  # about the port "none", which `_new_agent` adds
}
REMEDY = (
    "It needs warmpod's `nixl` extra, access to /dev/infiniband, and no limit on locked memory (`ulimit -l`, or "
    "IPC_LOCK for a container). To do without RDMA, set UCX_NET_DEVICES=none"
)

log = logging.getLogger(__name__)


class Rdma:
    def __init__(self, slab: Slab, ports: list[str]) -> None:
        # The RDMA drivers load the system's libnl. If that happens after NIXL has loaded its own copy, the two are
        # mixed up and the process crashes as it exits.
        with suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        from nixl import _bindings as nixl

        self._nixl = nixl
        self._slab = slab
        self._agent = _new_agent(nixl, ports)
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(slab.address, slab.size_bytes, 0, "")]), [])
        self.contact = bytes(self._agent.getLocalMD())
        self._lock = threading.Lock()
        self._sources: dict[bytes, tuple[bytes, float]] = {}  # by contact: its agent's name, and when it was last read
        self._failed: set[int] = set()  # hashes of contacts

    def read(self, contact: bytes, slab_address: int, spans: list[Span]) -> bool:
        """Returns whether the bytes have landed, once no more can. A source that fails is not tried again."""
        if hash(contact) in self._failed:
            return False
        nixl = self._nixl
        remote = nixl.nixlXferDList(nixl.DRAM_SEG, [(slab_address + theirs, size, 0) for theirs, _, size in spans])
        local = nixl.nixlXferDList(nixl.DRAM_SEG, [(self._slab.address + ours, size, 0) for _, ours, size in spans])
        try:
            self._finish(self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._connect(contact), "", []))
        except Exception as error:  # NIXL's errors have no base class of their own
            log.warning("A read over RDMA failed, so that source is now read over TCP: %r", error)
            self._failed.add(hash(contact))
            return False
        return True

    def _finish(self, request: int) -> None:
        """NIXL cannot cancel a read. It raises only when UCX has closed the connection, so nothing more arrives."""
        try:
            status = self._agent.postXferReq(request)
            while status == self._nixl.NIXL_IN_PROG:
                time.sleep(POLL_S)
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)

    def _connect(self, contact: bytes) -> bytes:
        now = time.monotonic()
        with self._lock:
            for other, (name, read_at) in list(self._sources.items()):
                if now - read_at > FORGET_S:
                    del self._sources[other]
                    with suppress(self._nixl.nixlNotFoundError):  # NIXL drops a source whose connection breaks
                        self._agent.invalidateRemoteMD(name)
            name = self._sources[contact][0] if contact in self._sources else self._agent.loadRemoteMD(contact)
            self._sources[contact] = (name, now)
            return name


def open_rdma(slab: Slab, host: str) -> tuple[Rdma | None, str]:
    """Gives no agent where there is no RDMA to use, and also the reason where it cannot be set up."""
    if host == LOOPBACK:
        return None, ""
    try:
        ports = rdma_ports()
        return Rdma(slab, ports) if ports else None, ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}. {REMEDY}"


def rdma_ports() -> list[str]:
    """The node's active ports that UCX_NET_DEVICES allows."""
    active = [port for port in sorted(RDMA_DEVICES.glob("*/ports/*")) if "ACTIVE" in (port / "state").read_text()]
    ports = [f"{port.parent.parent.name}:{port.name}" for port in active]
    chosen = os.environ.get("UCX_NET_DEVICES", "all")
    if chosen == "all":
        return ports
    if chosen.startswith("^"):
        return [port for port in ports if port not in chosen[1:].split(",")]
    return [port for port in ports if port in chosen.split(",")]


def _new_agent(nixl: Any, ports: list[str]) -> Any:
    config = nixl.nixlAgentConfig()
    config.useProgThread = True
    config.useListenThread = False
    config.pthrDelay = IDLE_WAKE_US
    config.syncMode = nixl.NIXL_THREAD_SYNC_RW
    options = {
        # NIXL appends ":1" to this list (src/plugins/ucx/ucx_utils.cpp), which would spoil the last real name.
        "device_list": ",".join([*ports, "none"]),
        "engine_config": ",".join(f"{name}={value}" for name, value in UCX_SETTINGS.items()),
        "ucx_error_handling_mode": "peer",
    }
    agent = nixl.nixlAgent(f"warmpod-{secrets.token_hex(8)}", config)
    agent.createBackend("UCX", options)
    return agent
