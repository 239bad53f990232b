"""What the checks are given, and what they give back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cluster.config.settings import Config, DeviceName, Group


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failure"]  # a pod runs despite a warning, but slower or with less
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    device: DeviceName
    checks: list[Finding]


@dataclass(frozen=True)
class Examined:
    """The node, and the pods that it is meant to run."""

    root: Path  # holds dev, sys and proc
    device: DeviceName
    config: Config
    groups: list[Group]  # those of the config that can land on this node, at least one

    @property
    def is_ascend(self) -> bool:
        return self.device in ("910b", "310p")

    @property
    def has_pool(self) -> bool:
        return self.config.tier != "off" and self.device != "310p"

    @property
    def has_peers(self) -> bool:
        return self.has_pool and self.config.peer_restore

    def read(self, path: str) -> str:
        """A file that is missing or unreadable counts as empty."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""


def ok(name: str, detail: str) -> Finding:
    return Finding(name, "ok", detail)


def warning(name: str, detail: str, fix: str) -> Finding:
    return Finding(name, "warning", detail, fix)


def failure(name: str, detail: str, fix: str) -> Finding:
    return Finding(name, "failure", detail, fix)
