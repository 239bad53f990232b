"""What pods and routers write to Redis. It holds hashes and figures, never a prompt's text or its tokens."""

from dataclasses import dataclass
from typing import Literal

from msgspec import DecodeError, Raw, Struct, field, msgpack
from msgspec.structs import asdict, replace

from cluster.config.classes import RequestClass
from cluster.index.counters import Counters
from cluster.prefix.holdings import Change
from cluster.prefix.key_log import STEP_KEYS, Steps, in_steps
from cluster.prefix.layout import CacheGroup, Layout, Scheme
from cluster.protocol.images import HeldImage
from cluster.protocol.pod_info import EngineLoad, RouterLoad

VERSION = 1  # part of every key: raise it with any change that an older reader would misread
LEASE_S = 10
RENEW_S = 1.0
SAMPLE_S = 10
HISTORY_SAMPLES = 370
RECENT_REQUESTS = 10_000
# These two stand beside the pods' ids in the history.
TOTALS = ""
USAGE = "(usage)"
REDIS_AWAY = "Redis is away, so the index is out of date"
UNREADABLE = (DecodeError, UnicodeDecodeError, RecursionError)  # what decoding a damaged record raises
DAY_S = 24 * 3600
RECORDS_KEPT_S = DAY_S  # after the cluster's last pod
PODS_KEPT_S = 7 * DAY_S  # a dead pod's own counters, and the node of its log
STEP_BYTES = 9 * STEP_KEYS  # MessagePack takes 9 bytes for a key
GONE_PODS = "(gone)"  # in `progress`
STORE_LAYOUT = Layout(Scheme(1, b""), (CacheGroup("full", 1, (0,)),), 1, 1)  # the store is one plain set of keys
StreamPath = Literal["haproxy", "relay"]
# `error`: through no fault of its own. `invalid`: it was turned down for what it asked. `refused`: it got 429.
Outcome = Literal["answered", "left", "error", "invalid", "refused"]
FAILED_OUTCOMES = ("error", "invalid", "refused")


@dataclass(frozen=True)
class Names:
    """The keys of one cluster."""

    cluster: str

    def key(self, *parts: str) -> str:
        return ":".join(("warmpod", f"v{VERSION}", self.cluster, *parts))

    def snapshot(self, pod: str) -> str:
        return self.key("pods", pod, "snapshot")

    def updates(self, pod: str) -> str:
        return self.key("pods", pod, "updates")

    @property
    def progress(self) -> str:
        """A hash from a pod's or router's id to `Progress`. `GONE_PODS` has the sum of those that are long gone."""
        return self.key("progress")

    def node_of(self, pod: str) -> str:
        """The address of the node that holds the pod's log."""
        return self.key("nodes", pod)

    def history(self, name: str) -> str:
        """A stream of `Counters` over the last hour: a pod's, or those of `TOTALS` or `USAGE`."""
        return self.key("samples", name)

    @property
    def recent(self) -> str:
        """A list of `RequestRecord`, from the newest."""
        return self.key("requests")

    @property
    def control_news(self) -> str:
        """A stream whose one entry each change of the control state replaces. It wakes those who follow that."""
        return self.key("news")

    def running(self, router: str) -> str:
        """A router's `RunningRequest`s, as one value."""
        return self.key("running", router)

    @property
    def events(self) -> str:
        """A list of `ClusterEvent`, from the newest."""
        return self.key("events")

    @property
    def store_inbox(self) -> str:
        """A stream of `StoreNews`, from the pods to the store's evictor."""
        return self.key("store", "news")

    @property
    def of_store(self) -> "Names":
        """The evictor publishes the store's contents as the only pod of a cluster of its own."""
        return Names(f"{self.cluster}:store")


class RequestRecord(Struct, kw_only=True):
    """A request as its router saw it, for the recent list and the access log. What is not known is none."""

    at: float  # when it ended
    request_id: str
    trace_id: str | None = None
    tenant: str | None = None
    request_class: RequestClass | None = field(default=None, name="class")
    user: str | None = None  # as the body names them
    model: str | None = None
    route: str
    status: int
    outcome: Outcome | None = None
    error: str | None = None
    pod: str | None = None
    prefill_pod: str | None = None
    reason: str | None = None
    prompt_tokens: int | None = None
    predicted_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    miss: str | None = None  # the reason for most of its computed tokens
    computed: dict[str, int] | None = None  # tokens by reason
    habits: dict[str, int] | None = None
    preemptions: int | None = None
    retries: int = 0  # how often it was sent again, after a pod had failed with it
    ttft_s: float | None = None
    token_gap_s: float | None = None  # the mean time between its tokens
    queue_s: float | None = None
    retry_s: float | None = None  # on pods that failed, before its last sending
    prefill_s: float | None = None
    decode_s: float | None = None
    total_s: float


class RunningRequest(Struct):
    """A request that had not ended `at` that time, with the fields of `RequestRecord` that are known so far."""

    at: float
    request_id: str
    tenant: str | None
    request_class: RequestClass | None = field(name="class")
    user: str | None
    model: str | None
    pod: str | None
    total_s: float


class Update(Struct):
    """An entry of a pod's stream, whose id is `number`. A snapshot is an update whose changes start from nothing."""

    number: int = 0
    changes: list[Change] = field(default_factory=list)
    announced: list[str] = field(default_factory=list)  # tickets whose prompts the changes so far cover
    engine: EngineLoad = field(default_factory=EngineLoad)
    shares: dict[str, RouterLoad] = field(default_factory=dict)
    at: float = 0  # by the pod's clock
    images: dict[str, HeldImage] = field(default_factory=dict)  # by source; a snapshot has the latest
    has_new_info: bool = False  # the pod's lease has changed, so routers read it at once


class _PackedUpdate(Update):
    changes: list[Raw] = field(default_factory=list)  # type: ignore[assignment]


def encode_update(update: Update) -> bytes:
    """A long change travels as several short ones. To decode millions of keys in one call would stop a router."""
    parts = []
    for change in update.changes:
        if len(change.added) + len(change.removed) <= STEP_KEYS:
            parts.append(change)
        else:
            parts += [Change(change.group, keys, [], change.tier) for keys in in_steps(change.added)]
            parts += [Change(change.group, [], keys, change.tier) for keys in in_steps(change.removed)]
    return msgpack.encode(replace(update, changes=parts))


def decode_update(record: bytes) -> Steps[Update]:
    if len(record) <= STEP_BYTES:
        return msgpack.decode(record, type=Update)
    packed = msgpack.decode(record, type=_PackedUpdate)
    changes = []
    for change in packed.changes:
        changes.append(msgpack.decode(change, type=Change))
        yield
    fields = asdict(packed)
    fields["changes"] = changes
    return Update(**fields)


class Progress(Struct):
    """The running sums of a pod or a router. A request enters the totals by the router that logs it."""

    number: int
    counters: Counters  # its part of the totals
    entries: list[list[int]] = field(default_factory=list)  # for each tier, in each group of its layout
    served: Counters = field(default_factory=Counters)  # a pod's requests, for its own row
    at: float = 0  # when it was written; its owner writes it again with each lease

    @property
    def row(self) -> Counters:
        return self.counters + self.served


class RouterState(Struct):
    """A router's lease."""

    ready: bool
    busy: bool
    applied: dict[str, int]  # the id of a pod, or of the evictor, to the number of its last update
    unreadable_updates: int
    problems: list[str]
    lag_s: float = 0  # from a pod's writing of an update to this router's applying it, for the last one
    waiting: int = 0
    refused: dict[int, int] = field(default_factory=dict)  # requests since it started, by status
    progress: int = 0  # the number of its last `Progress`
    control_number: int = 0  # of the last control state that it has applied
    phase: str = ""  # what it is loading, if anything
    cpu_share: float = 0  # of one core, lately
    carried_streams: int = 0  # those since it started whose rest the proxy took from the pod
    stream_path: StreamPath = "relay"


class EvictorState(Struct):
    """The evictor's lease."""

    entries: int
    used_bytes: int
    budget_bytes: int
    problem: str | None
    purged_ms: int = 0  # the store holds nothing that the purges up to this time cover


class Failure(Struct):
    """Why a group's engine last died."""

    pod: str
    message: str
