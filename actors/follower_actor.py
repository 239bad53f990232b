"""A pod's actor on each of its further nodes. Ray ends it with the pod's own actor, and its processes end with it."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RpcError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.environment import engine_environment
from cluster.config.devices import node_share, profile
from cluster.config.nodes import nodes_per_pod
from cluster.config.settings import Config, Group
from cluster.launch.serve_file import READY_FILE_VARIABLE
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.node_agent import Follower, FollowerNews

DRAIN_POLL_S = 5


class FollowerActor(Follower):
    def __init__(self, config: Config, group: Group, node_pods: int, token: str | None) -> None:
        environment = engine_environment(group, profile(group, node_pods), token)
        super().__init__(environment, Path(config.log_dir).expanduser())

    async def join(self) -> str:
        """Returns this node's address."""
        self._watching = asyncio.create_task(self._watch_node())
        return str(ray.util.get_node_ip_address())

    async def news(self, log_offset: int, known_files: list[str], serving: bool) -> FollowerNews:
        if serving and (ready_file := os.environ.get(READY_FILE_VARIABLE)):
            Path(ready_file).touch()
        return await super().news(log_offset, known_files, serving)

    async def _watch_node(self) -> None:
        """Serve moves a replica off a node that drains, but looks only at the node of the replica's own actor."""
        head = ray._private.worker.global_worker.gcs_client
        node_id = ray.get_runtime_context().get_node_id()
        while not self.leaving:
            await asyncio.sleep(DRAIN_POLL_S)
            with suppress(RpcError):  # a pod serves without the head
                self.leaving = node_id in await asyncio.to_thread(head.get_draining_nodes, timeout=DRAIN_POLL_S)


class ActorLink:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def join(self) -> str:
        return str(await self._actor.join.remote())

    async def launch(self, spec: PodSpec) -> None:
        await _result(self._actor.launch.remote(spec))

    async def news(self, log_offset: int, known_files: list[str], serving: bool) -> FollowerNews:
        news: FollowerNews = await _result(self._actor.news.remote(log_offset, known_files, serving))
        return news

    async def stop(self, log_offset: int) -> FollowerNews:
        news: FollowerNews = await _result(self._actor.stop.remote(log_offset))
        return news


def start_followers(config: Config, group: Group, node_pods: int, token: str | None) -> list[ActorLink]:
    """One in each further bundle of this replica's placement group. They inherit its container image."""
    links = []
    for bundle in range(1, nodes_per_pod(group.flags)):
        place = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)
        # A call that meets a network fault is sent again, until Ray declares the actor dead.
        options = node_share(config, group) | {"scheduling_strategy": place, "max_task_retries": -1}
        links.append(ActorLink(ray.remote(**options)(FollowerActor).remote(config, group, node_pods, token)))
    return links


async def _result(call: Any) -> Any:
    try:
        return await call
    except RayError as error:
        raise ConnectionError(str(error)) from error
