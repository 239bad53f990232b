"""The planner's view of the modelled pods. Unlike a router's, it is always current."""

from statistics import median

from cluster.prefix.holders import Holders
from cluster.protocol.pod_info import PodInfo, PoolInfo
from cluster.routing.cost import USUAL_ANSWER_TOKENS, Speed
from cluster.routing.expect import UnannouncedPrompts
from cluster.routing.fleet_view import PodLoad, ReadyPods
from cluster.sim.model.pods import SimulatedFleet
from cluster.sim.setup import Setup

ANY_CONTEXT_TOKENS = 1 << 62


class SimulatedView:
    """It is a `FleetView`. A pod's address is its id."""

    avoided = ()

    def __init__(self, fleet: SimulatedFleet, peers: bool) -> None:
        self.holders = {fleet.holders.layout: fleet.holders}
        self.stored_keys = fleet.store_keys
        self.unannounced = UnannouncedPrompts()
        self.reserved = dict.fromkeys(fleet.engines, 0)  # answers to come, whose prompts prefill pods have
        self.speed = _speed(fleet.setup)
        self._fleet = fleet
        self._peers = fleet.holders.everyone if peers else 0
        self._infos = [self._info(pod) for pod in fleet.engines]
        self._prefill_pods = {info.id for info in self._infos if info.role == "prefill"}

    def ready_pods(self) -> ReadyPods:
        self.speed.step_s = median(engine.decode_step_s for engine in self._fleet.engines.values())
        return ReadyPods(self._infos, dict.fromkeys(self._fleet.engines, self.speed), self.load)

    def load(self, pod: str) -> PodLoad:
        engine = self._fleet.engines[pod]
        requests = engine.requests + self.reserved[pod]
        answer_tokens = requests if pod in self._prefill_pods else requests * USUAL_ANSWER_TOKENS
        return PodLoad(
            weight=requests,
            queued_tokens=engine.queued_tokens,
            answer_tokens=answer_tokens,
            free_tokens=engine.free_tokens,
            cache_full=engine.cache.full,
            context_tokens=engine.context_tokens,
            cold_tokens=engine.cold_tokens,
            queued_restores_s=engine.queued_restores_s,
        )

    def predicts(self, info: PodInfo) -> bool:
        return True

    def namespaces(self, info: PodInfo) -> tuple[int, ...]:
        return self._fleet.namespaces

    def peers(self, holders: Holders, info: PodInfo) -> int:
        return self._peers

    def peer_address(self, pod: str) -> str:
        return pod

    def _info(self, pod: str) -> PodInfo:
        fleet = self._fleet
        setup = self._fleet.setup
        host_bytes = int(setup.host_ratio * setup.pages * setup.page_mib * 2**20)
        peer_space = "fleet" if self._peers else None
        pool = PoolInfo(space=None, partial_hits=True, host_bytes=host_bytes, peer_space=peer_space, peer_address=pod)
        return PodInfo(
            id=pod,
            model="",
            group="",
            role=fleet.role(pod),
            device="",
            node="",
            url="",
            context_tokens=ANY_CONTEXT_TOKENS,
            slots=setup.slots,
            layout=fleet.holders.layout,
            pool=pool if pod in fleet.pools else None,
        )


def _speed(setup: Setup) -> Speed:
    """That of each path with nothing else on it."""
    host = setup.bus_pages_per_s * setup.page_tokens
    peer = min(host, setup.link_pages_per_s * setup.page_tokens)
    store = min(peer, setup.store_pages_per_s * setup.page_tokens)
    return Speed(setup.prefill_tokens_per_s, setup.step_s, host, store, peer)
