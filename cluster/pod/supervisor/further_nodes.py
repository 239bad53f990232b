"""The first node's hold on a pod's further nodes. It starts them, and brings their logs, files and endings here."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.node_agent import FollowerNews
from cluster.pod.supervisor.pod_log import PodLog
from cluster.protocol.ranks import ranks_per_node
from cluster.protocol.reports import write_whole

STOP_S = 5.0


class FollowerLink(Protocol):
    """The calls of a `Follower`. Each raises `ConnectionError` once that is gone for good."""

    async def launch(self, spec: PodSpec) -> None: ...

    async def news(self, log_offset: int, known_files: list[str], serving: bool) -> FollowerNews: ...

    async def stop(self, log_offset: int) -> FollowerNews: ...


@dataclass
class Ending:
    node: str
    exit_code: int | None  # none if the node or its actor was lost


@dataclass
class _Followed:
    link: FollowerLink
    node: str
    node_rank: int
    log_offset: int = 0
    log_problem: str | None = None
    files: list[str] = field(default_factory=list)
    stopped: bool = False


class Followers:
    """A pod on one node has none."""

    def __init__(self, links: Sequence[FollowerLink], log: PodLog, folder: Path) -> None:
        self._links = links
        self._log = log
        self._folder = folder
        self._followed: list[_Followed] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._ports = ExitStack()
        self.serving = False
        self.leaving = asyncio.Event()  # one of the nodes is about to be taken away
        self.ending: Ending | None = None  # of the first that ended by itself

    def launch(self, spec: PodSpec) -> PodSpec:
        """Returns the first node's own spec."""
        if not self._links:
            return spec
        for followed in self._followed:  # or the scheduler would read what the workers of an earlier try wrote
            for name in followed.files:
                (self._folder / name).unlink(missing_ok=True)
        self.ending = None
        node = spec.info.node
        flags = [*spec.flags, "--master-addr", node, "--master-port", str(self._reserve_port(node))]
        further_ranks = spec.info.ranks - ranks_per_node(spec.info)
        if further_ranks:
            flags += ["--data-parallel-rpc-port", str(self._reserve_port(node))]
        spec = replace(spec, flags=flags, hook_ports=[self._reserve_port(node) for _ in range(further_ranks)])
        self._followed = [_Followed(link, spec.info.nodes[rank], rank) for rank, link in enumerate(self._links, 1)]
        self._tasks = [asyncio.create_task(self._follow(each, _spec_for(each, spec))) for each in self._followed]
        return spec

    @property
    def stopped_on(self) -> str | None:
        return next((followed.node for followed in self._followed if followed.stopped), None)

    @property
    def log_problems(self) -> dict[str, str | None]:
        """By node."""
        return {followed.node: followed.log_problem for followed in self._followed}

    async def stop(self) -> None:
        tasks = self._tasks
        self._tasks = []
        if not tasks:
            return
        for task in tasks:
            task.cancel()
        await asyncio.gather(*map(self._stop, self._followed))
        self._ports.close()

    def _reserve_port(self, node: str) -> int:
        holder = self._ports.enter_context(reserve_port(node))
        return int(holder.getsockname()[1])

    async def _follow(self, followed: _Followed, spec: PodSpec) -> None:
        try:
            await followed.link.launch(spec)
            while not self.ending:
                news = await followed.link.news(followed.log_offset, followed.files, self.serving)
                self._take_files(followed, news.files)
                self._take(followed, news)
        except ConnectionError as error:
            self._lose(followed, error)

    async def _stop(self, followed: _Followed) -> None:
        try:
            self._take(followed, await asyncio.wait_for(followed.link.stop(followed.log_offset), STOP_S))
        except (ConnectionError, TimeoutError) as error:
            self._lose(followed, error)

    def _take_files(self, followed: _Followed, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            write_whole(self._folder / name, content)
            followed.files.append(name)

    def _take(self, followed: _Followed, news: FollowerNews) -> None:
        followed.log_offset = news.log_offset
        followed.log_problem = news.log_problem
        followed.stopped = news.stopped
        prefix = f"(Node{followed.node_rank} pid={news.pid}) ".encode()  # in the form that vLLM gives its own
        if news.log:
            self._log.write(b"".join(prefix + line + b"\n" for line in news.log.splitlines()))
        if news.leaving:
            self.leaving.set()
        if news.exit_code is not None:
            self.ending = self.ending or Ending(followed.node, news.exit_code)

    def _lose(self, followed: _Followed, error: OSError) -> None:
        reason = " ".join(str(error).split()) or "it does not answer"
        self._log.write(f"Lost the node {followed.node}: {reason}\n".encode())
        self.ending = self.ending or Ending(followed.node, None)


def reserve_port(node: str) -> socket.socket:
    """The kernel gives its port to nobody else while it is open. The pod can still listen there, as this does not."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((node, 0))
    return holder


def _spec_for(followed: _Followed, spec: PodSpec) -> PodSpec:
    """Its workers listen on their own node, and speak to neither routers nor the index."""
    pool = spec.pool
    if pool and pool.peer_host:
        pool = replace(pool, peer_host=followed.node)
    flags = [*spec.flags, "--node-rank", str(followed.node_rank)]
    return replace(spec, flags=flags, node_rank=followed.node_rank, pool=pool, secret="", redis_url="")
