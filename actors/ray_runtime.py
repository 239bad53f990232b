"""What a router's commands need of Ray: Serve's controller, a task where the settings came from, and Ray's store."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RpcError
from ray.experimental import internal_kv
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch.origin import Origin, read_again
from cluster.launch.serve_file import application_name, pods_deployment
from cluster.router.runtime import GroupTarget, Reread

CONTROLLER_S = 10
READING_S = 120
HEAD_RESOURCE = "node:__internal_head__"
# A call to Ray's store blocks while the head is away, and must not take the threads that requests need.
_store_thread = ThreadPoolExecutor(1, "ray-store")


class RayRuntime:
    """The router's `Runtime` under Ray Serve."""

    def __init__(self, config: Config, origin: Origin, pods_apart: bool) -> None:
        """With `pods_apart`, each group is an application of its own."""
        self.launched_at = origin.read_at
        self._origin = origin
        self._namespace = f"warmpod-{config.name}-kept"
        self._deployments = {
            group.name: (application_name(config, group if pods_apart else None), pods_deployment(group))
            for group in config.groups
        }

    async def target(self, group: str) -> GroupTarget:
        controller = await _controller()
        details = await _result(controller.get_deployment_details.remote(*self._deployments[group]), CONTROLLER_S)
        autoscaling = details.deployment_config.autoscaling_config
        return GroupTarget(details.target_num_replicas, isinstance(autoscaling, dict), details.message)

    async def scale(self, group: str, pods: int) -> None:
        application, deployment = self._deployments[group]
        controller = await _controller()
        await _result(
            controller.update_deployment_replicas.remote(DeploymentID(deployment, application), pods), CONTROLLER_S
        )

    async def reread(self) -> Reread:
        node = f"node:{self._origin.node}" if self._origin.node else HEAD_RESOURCE
        # It sets variables in its worker, which must then not be used again.
        task = ray.remote(num_cpus=0, resources={node: 0.001}, max_calls=1)(read_again).remote(self._origin)
        try:
            reread: Reread = await _result(task, READING_S)
        finally:
            ray.cancel(task)  # it would wait for ever for a node that is gone
        return reread

    async def keep(self, name: str, body: bytes | None) -> None:
        if body is None:
            call = _on_store_thread(internal_kv._internal_kv_del, name, namespace=self._namespace)
        else:
            call = _on_store_thread(internal_kv._internal_kv_put, name, body, namespace=self._namespace)
        await _result(call, CONTROLLER_S)

    async def find(self, name: str) -> bytes | None:
        call = _on_store_thread(internal_kv._internal_kv_get, name, namespace=self._namespace)
        body: bytes | None = await _result(call, CONTROLLER_S)
        return body


def _on_store_thread(function: Callable[..., Any], *args: Any, **options: Any) -> Awaitable[Any]:
    return asyncio.wrap_future(_store_thread.submit(function, *args, **options))


async def _controller() -> Any:
    return (await _result(asyncio.to_thread(_get_global_client), CONTROLLER_S))._controller


async def _result(call: Awaitable[Any], timeout_s: float) -> Any:
    try:
        async with asyncio.timeout(timeout_s):
            return await call
    except RayTaskError as error:
        raise WarmpodError(str(error.cause)) from error
    except (RayError, RpcError, TimeoutError) as error:
        raise WarmpodError(f"Ray does not answer. {error}".strip()) from error
