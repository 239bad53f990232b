"""The server's ways to one rank's engine core: its methods, and the reports of its hook."""

import os
from typing import Any

import zmq

from cluster.pod.spec import PodSpec
from cluster.protocol.ranks import ranks_per_node


def hook_addresses(spec: PodSpec) -> list[str]:
    """Where each rank's hook reports to the server."""
    folder = os.environ["VLLM_RPC_BASE_PATH"]
    on_first_node = [f"ipc://{folder}/hook{rank}" for rank in range(ranks_per_node(spec.info))]
    return on_first_node + [f"tcp://{spec.info.node}:{port}" for port in spec.hook_ports]


def open_hooks(addresses: list[str]) -> list[zmq.Socket[bytes]]:
    hooks = []
    for address in addresses:
        hook: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        hook.rcvhwm, hook.linger = 0, 0
        hook.bind(address)
        hooks.append(hook)
    return hooks


class RankCore:
    """vLLM's own calls go to every rank, and give the first one's result (v1/engine/core_client.py)."""

    def __init__(self, engine: Any, rank: int, hook: zmq.Socket[bytes]) -> None:
        self.rank, self.hook = rank, hook
        self._engine, self._client = engine, engine.engine_core
        self._alone = engine.vllm_config.parallel_config.data_parallel_size == 1

    def claim(self, request: Any) -> None:
        """vLLM would choose a rank by load, and only some of its routes read the header that names one."""
        if not self._alone:
            request.data_parallel_rank = self.rank

    async def call(self, method: str, *args: object) -> Any:
        if self._alone:
            return await self._client.call_utility_async(method, *args)
        return await self._client._call_utility_async(method, *args, engine=self._client.core_engines[self.rank])

    async def reset_cache(self) -> bool:
        if self._alone:
            return bool(await self._engine.reset_prefix_cache())
        return bool(await self.call("reset_prefix_cache"))
