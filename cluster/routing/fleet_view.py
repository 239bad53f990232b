"""What the planner needs to know of a fleet. A router knows it from the index, and the simulator from its model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Protocol

from cluster.prefix.holders import Holders
from cluster.prefix.layout import Layout, Scheme
from cluster.protocol.pod_info import PodInfo, RenderSettings
from cluster.routing.cost import Candidate, Match, Speed
from cluster.routing.expect import UnannouncedPrompts


@dataclass(slots=True)
class PodLoad:
    """As a request meets it: lower classes count only in the last two fields."""

    weight: int  # of its requests
    queued_tokens: int  # uncached prompt tokens that it has yet to compute
    answer_tokens: int  # what its requests are expected to generate, in all
    free_tokens: int | None  # room on the device that its requests neither hold nor wait for
    cache_full: bool  # a new checkpoint would displace something
    context_tokens: int = 0  # of its requests' prompts, in all
    cold_tokens: int = 0  # the part of `queued_tokens` that gives way to warm requests
    queued_restores_s: float = 0
    lower_weight: int = 0
    lower_context_tokens: int = 0

    def candidate(
        self,
        pod: str,
        match: Match,
        speed: Speed,
        slots: int,
        last_chosen: int,
        checkpoints: Collection[int] = (),
        can_wait: bool = False,
    ) -> Candidate:
        return Candidate(
            pod=pod,
            match=match,
            speed=speed,
            queued_tokens=self.queued_tokens,
            requests=self.weight,
            answer_tokens=self.answer_tokens,
            slots=slots,
            free_tokens=self.free_tokens,
            last_chosen=last_chosen,
            checkpoints=checkpoints,
            context_tokens=self.context_tokens,
            cold_tokens=self.cold_tokens,
            queued_restores_s=self.queued_restores_s,
            lower_requests=self.lower_weight,
            lower_context_tokens=self.lower_context_tokens,
            can_wait=can_wait,
        )


class FleetView(Protocol):
    @property
    def holders(self) -> Mapping[Layout, Holders]:
        """Which pods hold which keys, on the device and in host memory."""

    @property
    def stored_keys(self) -> Container[int]:
        """What the shared store holds."""

    @property
    def unannounced(self) -> UnannouncedPrompts: ...

    @property
    def avoided(self) -> Collection[str]:
        """Pods that failed a moment ago, or that are silent."""

    def load(self, pod: str) -> PodLoad: ...

    def predicts(self, info: PodInfo) -> bool:
        """Whether a prompt's keys are known to equal that pod's own."""

    def namespaces(self, info: PodInfo) -> tuple[int, ...]:
        """That pod's part of `stored_keys`; none if it uses no store."""

    def peers(self, holders: Holders, info: PodInfo) -> int:
        """A mask of the pods whose host memory that pod can read."""

    def peer_address(self, pod: str) -> str: ...


class ReadyPods:
    """One model's ready pods, with what a request needs to know of them all. Requests share it for a moment."""

    def __init__(self, infos: list[PodInfo], speeds: Mapping[str, Speed], load: Callable[[str], PodLoad]) -> None:
        self.infos = infos
        self.speeds = speeds
        self.load = load
        self.by_id = {info.id: info for info in infos}
        self._prefilling: dict[tuple[str | None, str | None], ReadyPods] = {}  # by the other pod's role and space
        self._masks: dict[tuple[Holders, int], int] = {}
        self.slots = sum(info.slots for info in infos)
        self.pod_slots = max((info.slots for info in infos), default=0)
        self.context_tokens = max((info.context_tokens for info in infos), default=0)
        self.schemes: defaultdict[RenderSettings, set[Scheme]] = defaultdict(set)
        for info in infos:
            self.schemes[info.render_settings] |= {info.layout.scheme} if info.layout else set()

    def fitting(self, infos: Iterable[PodInfo], tokens: int, avoid: Collection[str]) -> list[PodInfo]:
        """What fits nowhere goes to a pod with the largest context, whose engine says what is wrong."""
        needed_tokens = min(tokens, self.context_tokens)
        return [info for info in infos if info.context_tokens >= needed_tokens and info.id not in avoid]

    @cached_property
    def answering(self) -> "ReadyPods":
        """Prefill pods answer only while no other pod is ready."""
        infos = [info for info in self.infos if info.role != "prefill"]
        return self._subset(infos) if 0 < len(infos) < len(self.infos) else self

    @cached_property
    def keep_alive_s(self) -> float:
        return min((info.keep_alive_s for info in self.infos if info.keep_alive_s), default=0)

    def prefilling_for(self, pod: PodInfo) -> "ReadyPods":
        """The pods that may compute a prompt for this one. Those with no role do so if there is no prefill pod."""
        name = pod.role, pod.peer_space
        if name not in self._prefilling:
            peers = [info for info in self.infos if pod.peer_space and info.peer_space == pod.peer_space]
            others = [info for info in peers if info.role not in (pod.role, "decode") and pod.role != "prefill"]
            self._prefilling[name] = self._subset([info for info in others if info.role] or others)
        return self._prefilling[name]

    def mask(self, holders: Holders) -> int:
        if (holders, holders.version) not in self._masks:
            self._masks[holders, holders.version] = holders.mask_of(self.by_id)
        return self._masks[holders, holders.version]

    def _subset(self, infos: list[PodInfo]) -> "ReadyPods":
        return ReadyPods(infos, self.speeds, self.load)

    @cached_property
    def mean_weight(self) -> float:
        return fmean(load.weight for load in self._loads.values())

    @cached_property
    def idlest(self) -> list[str]:
        """The quarter with the least work."""
        order = sorted(self._loads, key=lambda pod: _busyness(self._loads[pod]))
        return order[: len(order) // 4 + 1]

    @cached_property
    def _loads(self) -> dict[str, PodLoad]:
        return {pod: self.load(pod) for pod in self.by_id}


def _busyness(load: PodLoad) -> tuple[int, int, int]:
    return load.queued_tokens, load.weight, load.lower_weight
