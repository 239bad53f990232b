"""What the commands need of Ray. A router's actor supplies it."""

from dataclasses import dataclass
from typing import Protocol

from cluster.config.settings import Config


@dataclass
class GroupTarget:
    pods: int
    autoscales: bool
    message: str  # Serve's own, such as which resources a pod is waiting for


@dataclass
class Reread:
    config: Config
    has_flags: bool  # or else only the pods know their vLLM flags
    ignored: list[str]  # the settings that have changed too, and need a new launch


class Runtime(Protocol):
    """Each call raises `WarmpodError` with the cause if it fails."""

    launched_at: float  # when the keys in the router's own config were read

    async def target(self, group: str) -> GroupTarget: ...

    async def scale(self, group: str, pods: int) -> None: ...

    async def reread(self) -> Reread: ...

    async def keep(self, name: str, body: bytes | None) -> None:
        """Keeps a pinned prompt, or the control state, for as long as Ray's head lives. None deletes it."""

    async def find(self, name: str) -> bytes | None: ...
