"""The planner's view of a real fleet: the mirrored index, plus what this router has sent and seen."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from statistics import median

from cluster.config.classes import RequestClass
from cluster.config.settings import Config
from cluster.index.mirror import Mirror, MirroredPod
from cluster.index.schema import STORE_LAYOUT
from cluster.pool.store.names import namespaces
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE
from cluster.prefix.layout import Layout
from cluster.protocol.pod_info import Load, PodInfo, RouterLoad
from cluster.protocol.ranks import whole_id
from cluster.router.inflight import InflightRequests
from cluster.router.pod_watch import PodWatch
from cluster.routing.cost import USUAL_PREFILL_TOKENS_PER_S, Speed
from cluster.routing.fleet_view import PodLoad, ReadyPods

READY_PODS_KEPT_S = 0.25
FULL_SHARE = 0.9  # of a device's blocks in use: from here on, a checkpoint displaces something
# Until they have been measured:
USUAL_STEP_S = 0.02
HOST_SPEEDUP = 20  # of a restore, over prefill
PEER_SPEEDUP = 12
STORE_SPEEDUP = 10


class LiveFleet:
    """It is a `FleetView`."""

    def __init__(
        self,
        config: Config,
        mirror: Mirror,
        store_mirror: Mirror,
        inflight: InflightRequests,
        watch: PodWatch,
        predicts: Callable[[PodInfo], bool],
        count_routers: Callable[[], int],
    ) -> None:
        self.mirror = mirror
        self.unannounced = inflight.prompts
        self._predicts = predicts
        self._store_mirror = store_mirror
        self._inflight = inflight
        self._watch = watch
        self.models = list(dict.fromkeys(group.model for group in config.all_groups))
        self.count_routers = count_routers
        self._ready: dict[tuple[str | None, RequestClass], ReadyPods] = {}  # by a request's `model`
        self._peers: dict[tuple[Holders, int, str], int] = {}  # by the holders, their version and the peer space
        self._kept_version = mirror.version
        self._kept_at = 0.0
        self.cordoned: Container[str] = ()

    def cordon(self, pods: Container[str]) -> None:
        """These get no new requests, unless their model has no other pod."""
        self.cordoned = pods
        self._ready = {}

    def ready_for(self, model: str | None, request_class: RequestClass = "standard") -> ReadyPods:
        """With the loads that a request of that class meets."""
        self._forget_stale()
        if (model, request_class) not in self._ready:
            pods = self._pods_of(model)
            pods = [pod for pod in pods if whole_id(pod.info) not in self.cordoned] or pods
            load = partial(self.load, request_class=request_class)
            self._ready[model, request_class] = ReadyPods([pod.info for pod in pods], _speeds(pods), load)
        return self._ready[model, request_class]

    def slots(self, model: str) -> int:
        """Of the ready pods that answer for one of the config's models."""
        if len(self.models) == 1:
            return self.ready_for(None).answering.slots
        infos = [info for info in self.mirror.ready_infos() if info.model == model]
        infos = [info for info in infos if whole_id(info) not in self.cordoned] or infos
        return ReadyPods(infos, {}, self.load).answering.slots

    def own_slots(self, model: str) -> float:
        return self.slots(model) / self.count_routers()

    def model_of(self, name: str | None) -> str:
        """The config's model that serves a request with this `model`, or else the first."""
        infos = self.ready_for(name).infos
        return infos[0].model if infos and infos[0].model in self.models else self.models[0]

    def served_name(self, name: str | None) -> str:
        """As usage names a request's `model`. It is never a client's own text."""
        for info in self.ready_for(name).infos:
            return name if name and name in info.adapters else next(iter(info.names), info.model)
        return self.models[0]

    def has_priorities(self, model: str | None) -> bool:
        return any(info.has_priorities for info in self.ready_for(model).infos)

    def count_healthy(self, model: str | None, failed: Container[str]) -> int:
        avoided = self.avoided
        infos = self.ready_for(model).infos
        return len({whole_id(info) for info in infos if info.id not in avoided and info.id not in failed})

    @property
    def holders(self) -> Mapping[Layout, Holders]:
        return self.mirror.holders

    @property
    def stored_keys(self) -> Container[int]:
        holders = self._store_mirror.holders.get(STORE_LAYOUT)
        return holders.held_keys(DEVICE, 0) if holders else ()

    @property
    def avoided(self) -> set[str]:
        return self._watch.avoided

    def known_load(self, pod: MirroredPod, request_class: RequestClass = "batch") -> Load:
        """Our own requests as they are now, and other routers' as the pod last gave them, down to that class."""
        shares = [share for router, share in pod.latest.shares.items() if router != self._inflight.router_id]
        if ours := self._inflight.shares.get(pod.info.id):
            shares.append(ours)
        load = sum((share.ahead_of(request_class) for share in shares), Load())
        load.queued_tokens = max(load.queued_tokens - pod.latest.engine.prefilled_tokens, 0)
        return load

    def load(self, pod: str, request_class: RequestClass = "standard") -> PodLoad:
        """Routers see the same pods, so each of the others has likely just sent as much there as we have."""
        mirrored = self.mirror.pods[pod]
        latest = mirrored.latest
        known = self.known_load(mirrored, request_class)
        load = PodLoad(
            weight=known.weight,
            queued_tokens=known.queued_tokens,
            answer_tokens=known.answer_tokens,
            free_tokens=latest.engine.free_tokens,
            cache_full=latest.engine.cached_share >= FULL_SHARE,
            context_tokens=known.context_tokens,
            cold_tokens=min(known.cold_tokens, known.queued_tokens),
            queued_restores_s=known.queued_restores_s,
        )
        share = self._inflight.shares.get(pod) or RouterLoad()
        if request_class == "interactive" or share.by_class or any(each.by_class for each in latest.shares.values()):
            lower = self.known_load(mirrored) - known
            load.lower_weight = lower.weight
            load.lower_context_tokens = lower.context_tokens
        ours = share.ahead_of(request_class)
        if ours.requests and (other_routers := self.count_routers() - 1):
            reported = latest.shares.get(self._inflight.router_id, RouterLoad()).ahead_of(request_class)
            unseen_requests = other_routers * max(ours.requests - reported.requests, 0)
            load.weight += unseen_requests
            load.answer_tokens += unseen_requests * ours.answer_tokens // ours.weight
        return load

    def predicts(self, info: PodInfo) -> bool:
        return self._predicts(info)

    def namespaces(self, info: PodInfo) -> tuple[int, ...]:
        return namespaces(info.space, len(info.layout.groups)) if info.layout else ()

    def peers(self, holders: Holders, info: PodInfo) -> int:
        """Draining pods are among them."""
        if not (info.pool and info.pool.peer_space):
            return 0
        self._forget_stale()
        name = holders, holders.version, info.pool.peer_space
        if name not in self._peers:
            pools = {pod_id: pod.info.pool for pod_id, pod in self.mirror.pods.items()}
            members = (pod_id for pod_id, pool in pools.items() if pool and pool.peer_space == info.pool.peer_space)
            self._peers[name] = holders.mask_of(members)
        return self._peers[name]

    def peer_address(self, pod: str) -> str:
        pool = self.mirror.pods[pod].info.pool
        return pool.peer_address if pool else ""

    def _forget_stale(self) -> None:
        if self.mirror.version != self._kept_version or time.monotonic() - self._kept_at > READY_PODS_KEPT_S:
            self._ready = {}
            self._peers = {}
            self._kept_version = self.mirror.version
            self._kept_at = time.monotonic()

    def _pods_of(self, model: str | None) -> list[MirroredPod]:
        """The ready pods for a request's `model`, or else the first model's, whose engine refuses a wrong name."""
        pods = self.mirror.ready_pods()
        if named := [pod for pod in pods if model in pod.info.names]:
            return named
        if len(self.models) == 1:
            return pods
        if model and set(self.models) - {pod.info.model for pod in pods}:
            return []  # it may be the name of pods that are not ready
        return [pod for pod in pods if pod.info.model == self.models[0]]


def _speeds(pods: list[MirroredPod]) -> Mapping[str, Speed]:
    """Pods with the same flags and hardware share one measurement, lest noise beat a prefix."""
    alike: defaultdict[tuple[str, str], list[MirroredPod]] = defaultdict(list)
    for pod in pods:
        alike[pod.info.group, pod.info.hardware].append(pod)
    fleet_speed = _measured_speed(pods, USUAL_PREFILL_TOKENS_PER_S, USUAL_STEP_S)
    speeds: defaultdict[str, Speed] = defaultdict(lambda: fleet_speed)  # also for a pinned pod that is draining
    for members in alike.values():
        speed = _measured_speed(members, fleet_speed.prefill_tokens_per_s, fleet_speed.step_s)
        speeds.update((pod.info.id, speed) for pod in members)
    return speeds


def _measured_speed(pods: list[MirroredPod], usual_tokens_per_s: float, usual_step_s: float) -> Speed:
    engines = [pod.latest.engine for pod in pods]
    prefill = _median((engine.prefill_tokens_per_s for engine in engines), usual_tokens_per_s)
    return Speed(
        prefill_tokens_per_s=prefill,
        step_s=_median((engine.decode_step_s for engine in engines), usual_step_s),
        host_tokens_per_s=_median((engine.host_tokens_per_s for engine in engines), HOST_SPEEDUP * prefill),
        store_tokens_per_s=_median((engine.store_tokens_per_s for engine in engines), STORE_SPEEDUP * prefill),
        peer_tokens_per_s=_median((engine.peer_tokens_per_s for engine in engines), PEER_SPEEDUP * prefill),
    )


def _median(samples: Iterable[float | None], default: float) -> float:
    measured = [sample for sample in samples if sample]
    return median(measured) if measured else default
