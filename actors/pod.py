"""A pod: a Serve replica that owns its devices and one vLLM engine. Routers reach the engine on its own port."""

import os
import secrets
from pathlib import Path

import ray

from cluster.config import Config, PodGroup
from cluster.devices import host_tier_bytes, profile
from cluster.engine.messages import PoolSettings
from cluster.engine.server.process import PodProcess
from cluster.engine.server.spec import PodSpec
from cluster.index.schema import Card

DRAIN_S = 300


class Pod:
    async def __init__(self, config: Config, group: PodGroup, secret: str) -> None:  # type: ignore[misc]
        assert config.device and config.redis
        flags = config.vllm_flags + group.vllm_flags
        device = profile(config, group)
        card = Card(
            id=f"{group.name}-{secrets.token_hex(3)}",
            model=config.model,
            group=group.name,
            device=config.device,
            node=ray.util.get_node_ip_address(),
            url="",
        )
        spec = PodSpec(
            card=card,
            cluster=config.name,
            flags=device.flags + flags,
            redis_url=config.redis,
            secret=secret,
            pool=_pool(config, group),
        )
        self._serving = False
        self._process = PodProcess(spec, os.environ | device.environment, Path(config.log_dir).expanduser())
        await self._process.start()
        self._serving = True

    def check_health(self) -> None:
        if self._process.ended:
            raise RuntimeError(self._process.ended)

    async def __del__(self) -> None:
        # Serve does not count the requests on the engine's own port, and this is its only hook before a replica goes.
        if self._serving:
            self._serving = False
            await self._process.stop(DRAIN_S)


def _pool(config: Config, group: PodGroup) -> PoolSettings | None:
    if config.tier == "off":
        return None
    [node] = [node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id()]
    host_bytes = host_tier_bytes(config, group, node["Resources"].get("GPU", 0))
    return PoolSettings(host_bytes=int(host_bytes), store=config.store, partial_hits=config.enable_partial_hash_hits)
