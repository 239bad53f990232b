"""A pod: a Serve replica that owns its devices and one vLLM engine. Routers reach the engine on its own port."""

import asyncio
import os
import secrets
from contextlib import suppress
from pathlib import Path

import aiohttp
import ray
from ray import serve
from ray.util.metrics import Gauge

from actors import directory
from actors.environment import engine_environment
from actors.follower_actor import start_followers
from cluster.config.devices import data_parallel_size, host_tier_bytes, profile
from cluster.config.flags import flag_values, has_own_connector, without_flag
from cluster.config.settings import Config, Group
from cluster.launch.serve_file import READY_FILE_VARIABLE
from cluster.pod.spec import DRAIN_S, PodSpec, pool_settings
from cluster.pod.supervisor.process import PodProcess
from cluster.protocol.pod_info import PodInfo, RenderSettings
from cluster.protocol.ranks import rank_infos


class PodActor:
    async def __init__(self, config: Config, group: Group, node_pods: int, secret: str, token: str | None) -> None:  # type: ignore[misc]
        assert group.device and config.redis
        self._serving = False
        self._hit_rate = Gauge(
            "warmpod_hit_rate", "Hit tokens over query tokens since the pod started.", ("pod", "tier")
        )
        device = profile(group, node_pods, config.pods_per_gpu)
        node = ray.util.get_node_ip_address()
        followers = start_followers(config, group, node_pods, token)
        further_nodes = [await follower.join() for follower in followers]
        info = PodInfo(
            id=f"{group.name}-{secrets.token_hex(3)}",
            model=group.model,
            names=tuple(flag_values(group.flags, "--served-model-name")),  # until the engine gives them
            render_settings=RenderSettings(
                model=group.model,
                flags=tuple(without_flag(group.model_flags, "--hf-token")),
                revision=group.revision,
                own_connector=has_own_connector(group.flags),
            ),
            group=group.name,
            launch=serve.get_replica_context().code_version or "",
            role=group.role,
            ranks=data_parallel_size(group.flags),
            device=group.device,
            node=node,
            nodes=(node, *further_nodes) if followers else (),
            url="",
            notes=tuple(device.notes),
        )
        spec = PodSpec(
            info=info,
            cluster=config.name,
            flags=device.flags,
            redis_url=config.redis,
            secret=secret,
            pool=pool_settings(config, group, _host_bytes(config, group, node_pods), node, secret),
            stored_responses=config.stored_responses,
            fine_unit=device.fine_unit,
            allow_untested_vllm=config.allow_untested_vllm,
        )
        environment = engine_environment(group, device, token)
        self._process = PodProcess(spec, environment, Path(config.log_dir).expanduser(), followers)
        await self._process.start()
        self._serving = True
        self._urls = [rank.url for rank in rank_infos(self._process.spec.info)]
        await asyncio.to_thread(directory.enter, config.name, self._urls)

    async def check_health(self) -> None:
        if self._process.ended:
            raise RuntimeError(self._process.ended)
        if ready_file := os.environ.get(READY_FILE_VARIABLE):
            Path(ready_file).touch()  # its age tells a readiness probe whether this node has a pod that serves
        with suppress(aiohttp.ClientError, TimeoutError):
            gauges = await self._process.gauges()
            info = self._process.spec.info
            for tier in ("hbm", "external"):
                self._hit_rate.set(gauges[f"{tier}_hit_rate"], {"pod": info.id, "tier": tier})

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return await self._process.gauges()

    async def __del__(self) -> None:
        # Serve does not count the requests on the engine's own port, and this is its only hook before a replica goes.
        if self._serving:
            self._serving = False
            await self._process.stop(DRAIN_S)
            await asyncio.to_thread(directory.leave, self._process.spec.cluster, self._urls)


def _host_bytes(config: Config, group: Group, node_pods: int) -> int:
    [node] = [node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id()]
    return host_tier_bytes(config, group, node["Resources"], node_pods)
