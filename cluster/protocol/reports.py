"""What a pod's server and its engine tell each other."""

import secrets
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from cluster.prefix.layout import Layout
from cluster.protocol.pod_info import EngineLoad, PinState, PoolInfo

POOL_VARIABLE = "WARMPOD_POOL"  # not in vLLM's config, which is logged: a store's URL may hold a password
HOOK_ADDRESS_VARIABLE = "WARMPOD_HOOK_ADDRESS"  # a line for each data-parallel rank
NO_HOOK_VARIABLE = "WARMPOD_NO_HOOK"
# Workers leave these for the scheduler in the pod's folder. The pod's actors copy them over from its further nodes.
RANK_FILE = "rank-{}"
PIN_PROBLEM_FILE = "pin-problem"
PARTIAL_SUFFIX = ".partial"  # of a file that is being written, or whose writer was killed


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """A reader finds all of the file, or no file."""
    partial = path.with_name(secrets.token_hex(8) + PARTIAL_SUFFIX)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class PoolSettings(Struct, kw_only=True):
    host_bytes: int  # in an engine, the share of each data-parallel rank
    disk_folder: str = ""
    disk_bytes: int = 0  # in an engine, a share too
    store: str | None = None
    partial_hits: bool | None = None
    adapters: list[str] = field(default_factory=list)  # the paths of the LoRA adapters that go with a kind of media
    hardware: str = ""
    folder: str = ""  # only the pod's own processes can read it
    peer_host: str = ""  # where it listens for other pods; nowhere if `peer_restore` is off
    peer_key: bytes = b""


class Hello(Struct, tag=True):
    """The hook's first message."""

    layout: Layout | None
    probes: tuple[int, ...]
    problems: list[str]
    pool: PoolInfo | None = None


class Event(Struct):
    action: Literal["store", "remove", "clear"]
    engine_group: int = 0
    keys: list[int] = field(default_factory=list)
    medium: str = "device"  # `host` and `disk` are ours; any other is an operator's connector


class EndedPrefill(Struct):
    """A prompt whose prefill has ended."""

    request_id: str
    prompt_tokens: int
    local_tokens: int
    external_tokens: int


class StoreNews(Struct):
    """What a pod did to the store, or found there. Names are those of pieces."""

    used: list[tuple[str, int]] = field(default_factory=list)  # with the size in bytes, if it was written just now
    lost: list[str] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)  # the names of whole entries, to evict first


class LegProgress(Struct):
    """News of a prompt that is computed for a decode pod."""

    request_id: str
    offer: bytes = b""  # an encoded `Offer` of the pages that have reached host memory since the last
    saved: bool = False  # all of it has, and nothing more will come


class Report(Struct, tag=True):
    events: list[Event]
    prefills: list[EndedPrefill]
    load: EngineLoad
    counts: dict[str, int] = field(default_factory=dict)  # to add, by the field of `Counters`
    store_news: StoreNews = field(default_factory=StoreNews)
    problems: list[str] = field(default_factory=list)  # that may have come after the hello; each report has them all
    legs: list[LegProgress] = field(default_factory=list)
    pins: dict[str, PinState] | None = None  # all of them, if any has changed
    failed_restores: list[str] = field(default_factory=list)  # the ids of their requests
