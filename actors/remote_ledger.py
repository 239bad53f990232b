"""A router's way to the usage ledger's actor."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from actors.ledger_actor import LedgerActor
from actors.ray_runtime import HEAD_RESOURCE
from cluster.errors import WarmpodError
from cluster.router.records.ledger import FORMAT_VERSION

NAMESPACE = f"warmpod-usage-v{FORMAT_VERSION}"
MAX_PENDING_CALLS = 100  # of one router, while the head is away


class RemoteLedger:
    """A `CallLedger`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._finding: asyncio.Task[Any] | None = None  # it blocks a thread for as long as the head is away

    async def __call__(self, method: str, *arguments: object) -> Any:
        finding = self._finding = self._finding or asyncio.create_task(asyncio.to_thread(self._find_or_start))
        try:
            actor = await asyncio.shield(finding)
            return await actor.call.remote(method, *arguments)
        except RayTaskError as error:
            raise WarmpodError(str(error.cause)) from error
        except Exception as error:  # Ray raises built-in errors too, and none of them may stop a router
            if self._finding is finding and (finding.exception() or isinstance(error, RayActorError)):
                self._finding = None
            raise WarmpodError(f"The usage ledger on the head does not answer ({type(error).__name__}).") from error

    def _find_or_start(self) -> Any:
        actor = ray.remote(LedgerActor).options(
            name=self._path,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources={HEAD_RESOURCE: 0.001},
            max_pending_calls=MAX_PENDING_CALLS,
            enable_task_events=False,
        )
        return actor.remote(self._path)
