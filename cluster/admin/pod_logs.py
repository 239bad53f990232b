"""A pod's engine log. It stays on the pod's node, and so outlives the pod."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from redis import RedisError

from cluster.index import leases
from cluster.index.mirror import Mirror
from cluster.index.schema import Names
from cluster.pod.supervisor.log_files import LogPart, read_log
from cluster.router.refusal import Refusal

ReadLog = Callable[[str, str, int], Awaitable[LogPart]]  # from a node, a path and an offset
TIMEOUT_S = 30


async def read_own_log(node: str, path: str, offset: int) -> LogPart:
    return read_log(path, offset)


@dataclass
class PodLogs:
    log_dir: str
    redis: leases.Client
    names: Names
    mirror: Mirror
    read: ReadLog

    async def fetch(self, pod_id: str, offset: int) -> LogPart:
        try:
            node = await self._node_of(pod_id)
            return await asyncio.wait_for(self.read(node, f"{self.log_dir}/{pod_id}.log", offset), TIMEOUT_S)
        except TimeoutError as error:
            raise Refusal(504, f"The node of pod {pod_id} does not answer, and its log is there.") from error
        except (OSError, RedisError) as error:
            raise Refusal(502, f"Cannot read the log of pod {pod_id}: {error}") from error

    async def _node_of(self, pod_id: str) -> str:
        if ranks := self.mirror.find(pod_id):
            return ranks[0].info.node
        node: bytes | None = await self.redis.get(self.names.node_of(pod_id))
        if not node:
            raise Refusal(404, f"No pod has had the id {pod_id} in the last week.")
        return node.decode()
