"""What a pod tells routers: what it is, and how loaded."""

from operator import add, sub
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from cluster.config.classes import RequestClass
from cluster.config.settings import Role
from cluster.prefix.layout import Layout
from cluster.protocol.hints import Hints

MIXED_WEIGHTS = "Different weights answer"  # how that problem begins in status


class PoolInfo(Struct, frozen=True):
    """What stands behind a pod's device cache."""

    space: str | None  # its part of the shared store, if it uses one
    partial_hits: bool
    host_bytes: int  # 0 for an operator's own connector
    peer_space: str | None = None  # pods with the same one restore from each other's host memory
    peer_address: str = ""  # where they ask this one
    disk_bytes: int = 0


class RenderSettings(Struct, frozen=True):
    """All that a router needs to render a request as a pod will."""

    model: str = ""
    flags: tuple[str, ...] = ()
    revision: str | None = None
    own_connector: bool = False  # the operator's, in place of the pool


class LoadedAdapter(Struct, frozen=True):
    path: str
    digest: str  # of its content


class Weights(Struct, frozen=True):
    digest: str  # of the files' content
    load_format: str = ""  # set if it chooses among several sets of files of one model


class PinState(Struct, frozen=True):
    held: bool  # or else the budget had no room for it
    share: float  # of the device's blocks
    version: str


class TraceExport(Struct, frozen=True):
    """Where an engine sends its OpenTelemetry spans."""

    endpoint: str
    protocol: str


class Cors(Struct, frozen=True):
    """What a browser may do, by vLLM's `--allowed-origins` and the flags beside it."""

    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False


class PodInfo(Struct, kw_only=True):
    """A pod's lease: what it is and where."""

    id: str
    model: str
    names: tuple[str, ...] = ()  # those that a request may give as its `model`, adapters included
    render_settings: RenderSettings = RenderSettings()
    group: str
    external: bool = False  # the operator has started it, so it has no supervisor
    launch: str = ""  # a group has pods of two launches only during a rollout
    weights: Weights | None = None
    role: Role | None = None  # without one it does both
    ranks: int = 1  # its pod's data-parallel size
    rank: int | None = None  # set if this is the lease of one of several ranks (ranks.py)
    state: Literal["starting", "ready", "draining", "gone"] = "starting"
    phase: str = ""  # what a starting pod is doing
    device: str
    hardware: str = ""
    vllm_version: str = ""
    node: str
    nodes: tuple[str, ...] = ()  # of a pod across nodes, beginning with `node`
    pid: int = 0
    url: str
    tasks: tuple[str, ...] = ()
    context_tokens: int = 0
    slots: int = 0
    has_priorities: bool = False  # vLLM's priority scheduling is on
    keep_alive_s: float = 0  # vLLM's `--sse-keep-alive-interval`
    layout: Layout | None = None  # without one the pod is routed by load
    pool: PoolInfo | None = None
    tokenizer: str = ""  # its fingerprint, if the pod takes a router's token ids
    probes: tuple[int, ...] = ()  # the engine's keys for a few fixed prompts
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # worth telling the operator at start, but no fault
    cors: Cors = Cors()
    traces: TraceExport | None = None
    control_number: int = 0  # of the last control state that it has applied
    adapters: dict[str, LoadedAdapter] = field(default_factory=dict)
    reload_problems: tuple[str, ...] = ()
    has_unclaimed: bool = False  # summaries that wait for any router (summary.py)
    can_pin: bool = False
    pins: dict[str, PinState] = field(default_factory=dict)

    @property
    def all_nodes(self) -> tuple[str, ...]:
        return self.nodes or (self.node,)

    @property
    def space(self) -> str | None:
        return self.pool.space if self.pool else None

    @property
    def peer_space(self) -> str | None:
        return self.pool.peer_space if self.pool else None


class EngineLoad(Struct):
    requests: int = 0
    prefilled_tokens: int = 0  # computed so far for the prompts that are not finished
    free_tokens: int | None = None  # on the device, less what its prefills have yet to take
    prefill_tokens_per_s: float | None = None
    decode_step_s: float | None = None
    storing: bool = False
    host_bytes: int = 0
    host_tokens_per_s: float | None = None
    disk_bytes: int = 0
    disk_tokens_per_s: float | None = None
    store_tokens_per_s: float | None = None
    lacking_bytes: int = 0  # that its last tier would have needed more, to keep what was computed again
    held_share: float = 0  # of the device's blocks, by running requests
    cached_share: float = 0
    peer_tokens_per_s: float | None = None


class Load(Struct):
    """Some requests on one pod."""

    requests: int = 0
    queued_tokens: int = 0
    answer_tokens: int = 0
    extra_weight: int = 0  # what the requests weigh beyond one each
    context_tokens: int = 0
    cold_tokens: int = 0  # the part of `queued_tokens` that gives way to warm requests
    queued_restores_s: float = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(add, self._figures, other._figures))

    def __sub__(self, other: "Load") -> "Load":
        return Load(*map(sub, self._figures, other._figures))

    @property
    def _figures(self) -> tuple[float, ...]:
        return astuple(self)[: len(Load.__struct_fields__)]

    @property
    def weight(self) -> int:
        return self.requests + self.extra_weight


class RouterLoad(Load):
    """One router's requests on one pod."""

    by_class: dict[RequestClass, Load] = field(default_factory=dict)  # the parts of it that are not `standard`

    def count_request(self, hints: Hints, sign: int) -> None:
        """`sign` is 1 when it begins, and -1 when it ends."""
        for load in self._loads_with(hints):
            load.requests += sign
            load.extra_weight += sign * (hints.weight - 1)
            load.answer_tokens += sign * hints.answer_tokens * hints.weight
            load.context_tokens += sign * hints.context_tokens

    def count_prefill(self, hints: Hints, sign: int) -> None:
        for load in self._loads_with(hints):
            load.queued_tokens += sign * hints.compute_tokens
            load.queued_restores_s += sign * hints.restore_s
            if hints.scheduler_hints.cold:
                load.cold_tokens += sign * hints.compute_tokens

    def ahead_of(self, request_class: RequestClass) -> Load:
        """The requests of that class and of higher ones. The others give way to it."""
        if request_class == "interactive":
            return self.by_class.get("interactive") or Load()
        if request_class == "standard" and "batch" in self.by_class:
            return self - self.by_class["batch"]
        return self

    def _loads_with(self, hints: Hints) -> list[Load]:
        request_class = hints.scheduler_hints.request_class
        if request_class == "standard":
            return [self]
        return [self, self.by_class.setdefault(request_class, Load())]
