"""The routers that a replay compares. Ours, and the hybrid index, call the product's own planner."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Literal

from cluster.config.settings import SPLIT_TOKENS
from cluster.prefix.hit import longest_hits
from cluster.prefix.holdings import DEVICE, HOST
from cluster.prefix.layout import Layout, floor_to
from cluster.prefix.recent import Recent
from cluster.protocol.pod_info import RenderSettings
from cluster.routing.cost import Match, choose, is_cold
from cluster.routing.order import Prefill
from cluster.routing.placement import SupersededCheckpoints
from cluster.routing.plan import Plan, Planner
from cluster.routing.request import HashedPrompt, Prefilled, Rendering, RoutedRequest
from cluster.routing.sources import Copies
from cluster.routing.split import tell_decode_pod
from cluster.sim.model.device_cache import Run
from cluster.sim.model.pods import Memory, SimulatedFleet
from cluster.sim.request import Request
from cluster.sim.results import Turn
from cluster.sim.setup import ATTENTION, Setup
from cluster.sim.split_requests import SplitRequest, SplitRequests
from cluster.sim.view import SimulatedView

Rule = Literal["round-robin", "least-loaded", "session", "text-tree", "attention-index", "hybrid-index", "ceiling"]
BASELINES: tuple[Rule, ...] = ("round-robin", "least-loaded", "session", "text-tree", "attention-index", "hybrid-index")
# A text tree's least share of the prompt matched, and the gap in requests between pods at which it goes by load.
TREE_SETTINGS = ((0.3, 64), (0.1, 8), (0.5, 3))
STORE_SHARES = (1.0, 0.75, 0.5)  # of the memory behind the devices, for a baseline with a store


@dataclass(frozen=True)
class RoutingPolicy:
    name: str
    rule: Rule
    memory: Memory = "device"
    placing: bool = False
    peers: bool = False  # pods restore from each other's host memory
    warm_first: bool = False  # cold sessions give way to those that are cached
    store_share: float = 0
    tree: tuple[float, int] = TREE_SETTINGS[0]


POLICIES = (
    RoutingPolicy("warmpod", "hybrid-index", "host", placing=True, peers=True, warm_first=True),
    RoutingPolicy("warmpod+disk", "hybrid-index", "disk", placing=True, peers=True, warm_first=True),
    RoutingPolicy("warmpod-no-placement", "hybrid-index", "host", peers=True, warm_first=True),
    RoutingPolicy("warmpod-host", "hybrid-index", "host", placing=True, warm_first=True),
    RoutingPolicy("warmpod-device", "hybrid-index", placing=True, warm_first=True),
    *(RoutingPolicy(rule, rule) for rule in BASELINES),
    *(RoutingPolicy(f"{rule}+host", rule, "host") for rule in BASELINES),
    *(RoutingPolicy(f"{rule}+disk", rule, "disk") for rule in BASELINES),
    RoutingPolicy("hybrid-index+store", "hybrid-index", "host", store_share=STORE_SHARES[0]),
    RoutingPolicy("ceiling", "ceiling", "endless", warm_first=True),
)
NAMED = {policy.name: policy for policy in POLICIES}


class SimulatedRouter:
    def __init__(self, policy: RoutingPolicy, setup: Setup, unit_tokens: int) -> None:
        """`unit_tokens` is the trace's."""
        if not policy.peers:  # a split is a restore from another pod
            setup = replace(setup, prefill_pods=0)
        self._units_a_key = 1 if setup.mamba_groups else setup.page_tokens // unit_tokens  # vLLM hashes whole pages
        layout = setup.layout(unit_tokens * self._units_a_key)
        fleet = SimulatedFleet(setup, layout, policy.memory, policy.store_share, policy.warm_first)
        self._policy = policy
        self.fleet = fleet
        self._layout = fleet.holders.layout
        self._view = SimulatedView(fleet, policy.peers)
        rng = Random(fleet.setup.seed)
        self._planner = Planner(
            self._view,
            policy.placing,
            True,
            rng,
            mark_tokens=self._layout.match_tokens,
            split_tokens=fleet.setup.split_tokens or SPLIT_TOKENS,
            warm_first=policy.warm_first,
        )
        self._splits = SplitRequests(fleet, self._view)
        # What the baselines remember.
        self._turns = count(1)
        self._last_chosen = dict.fromkeys(fleet.engines, 0)
        self._homes: dict[int, str] = {}  # by session
        self._trees = {pod: Recent(2 * fleet.pod_tokens // self._layout.match_tokens) for pod in fleet.engines}
        self._ever: set[int] = set()
        self._superseded = SupersededCheckpoints()

    def run_until(self, time_s: float) -> list[Run]:
        """Returns the runs that have ended since the last call."""
        self._splits.run_until(time_s)
        ended = self.fleet.ended.copy()
        self.fleet.ended.clear()
        for run in ended:
            run.keys = run.prefill.keys = ()  # a replay keeps every run, and these are most of its memory
        return ended

    def send(self, request: Request) -> Turn:
        pod, run = self._route(self._in_engine_units(request))
        self.fleet.engines[pod].add(run)
        return Turn(request.at_s, run)

    def _in_engine_units(self, request: Request) -> Request:
        """A trace keeps its keys packed, and a list is faster to read."""
        step = self._units_a_key
        keys = [*request.keys, *request.answer_keys][step - 1 :: step]
        prompt_keys = len(request.keys) // step
        return replace(request, keys=keys[:prompt_keys], answer_keys=keys[prompt_keys:])

    def _route(self, request: Request) -> tuple[str, Run]:
        """Gives the request's first leg. `SplitRequests` sends the second, if it has one."""
        for pod, engine in self.fleet.engines.items():
            while engine.announced:
                self._view.unannounced.remove(pod, engine.announced.pop())
        keys = list(request.keys)
        prompt = HashedPrompt(request.tokens, {self._layout.scheme: keys}, True, marks=keys)
        if self._policy.rule == "ceiling":
            pod, run = self._route_at_ceiling(request)
        else:
            pod, run = self._plan(request, prompt)
        self._last_chosen[pod] = turn = next(self._turns)
        run.ticket = str(turn)
        self._view.unannounced.add(pod, run.ticket, [prompt])
        return pod, run

    def _plan(self, request: Request, prompt: HashedPrompt) -> tuple[str, Run]:
        """A baseline chooses the pod itself. Its engines still know each hit, for the order of their queues."""
        rendering = Rendering([prompt], anchors=list(request.anchors))
        routed = RoutedRequest(prompt_tokens=request.tokens, renderings={RenderSettings(): rendering}, generates=True)
        ready = self._view.ready_pods()
        if self._policy.rule == "hybrid-index":
            plan = self._planner.plan(routed, ready)
            assert plan
        else:
            chosen = [ready.by_id[self._baselines_pod(request)]]
            plan = self._planner.plan_among(routed, ready, chosen, compared=chosen)
        self._planner.remember(routed, plan)
        if not plan.prefill:
            return plan.pod.id, self._leg(request, plan, request.answer_tokens)

        # Nothing fails in a replay, so what the decode pod will be told is known already.
        first = plan.prefill
        prefilled = Prefilled(first.pod, first.hints, saved=True, cached_tokens=first.hints.predicted_tokens)
        tell_decode_pod(plan.hints, plan.pod, prefilled, request.tokens)
        prefill_leg = self._leg(request, first, first.hints.answer_tokens)
        decode_leg = self._leg(request, plan, request.answer_tokens)
        prefill_leg.decode_leg = decode_leg
        decode_leg.ticket = str(next(self._turns))
        self._splits.add(SplitRequest(prompt, first.pod.id, prefill_leg, plan.pod.id, decode_leg))
        return first.pod.id, prefill_leg

    def _leg(self, request: Request, plan: Plan, answer_tokens: int) -> Run:
        scheduler_hints = plan.hints.scheduler_hints
        prefill = Prefill(
            request.keys,
            request.tokens,
            request.at_s,
            scheduler_hints.hit_tokens,
            scheduler_hints.checkpoints,
            scheduler_hints.placing,
            cold=scheduler_hints.cold,
        )
        superseded = (
            scheduler_hints.superseded
            if scheduler_hints.placing
            else self._superseded_by_vllm(request, scheduler_hints.hit_tokens)
        )
        copies = Copies(scheduler_hints.hot_tokens, scheduler_hints.holders)
        keys = [*request.keys, *request.answer_keys]
        run = Run(prefill, keys, answer_tokens, plan.hints.restore, superseded, scheduler_hints.sources, copies)
        run.expected_restore_s = plan.hints.restore_s
        return run

    def _superseded_by_vllm(self, request: Request, hit_tokens: int) -> list[int]:
        """Without placement, old checkpoints still go first, but only on the device, as vLLM 0.35 does by itself."""
        if not self.fleet.setup.mamba_groups:
            return []
        superseded = self._superseded.find(self._layout, request.keys, hit_tokens, (), self.fleet.held_checkpoints)
        self._superseded.note(self._layout, request.keys, hit_tokens, ())
        return superseded

    def _route_at_ceiling(self, request: Request) -> tuple[str, Run]:
        hit_tokens = self._ever_seen(request)
        self._ever.update(request.keys[hit_tokens // self._layout.match_tokens :], request.answer_keys)
        pod = self._cheapest(request, dict.fromkeys(self.fleet.engines, Match(hit_tokens, hit_tokens)))
        prefill = Prefill(request.keys, request.tokens, request.at_s, hit_tokens, reads=False)
        prefill.cold = is_cold(request.tokens, hit_tokens)
        return pod, Run(prefill, request.keys, request.answer_tokens)

    def _baselines_pod(self, request: Request) -> str:
        engines = self.fleet.engines
        least_loaded = min(engines, key=lambda pod: (engines[pod].requests, self._last_chosen[pod]))
        match self._policy.rule:
            case "round-robin":
                return min(engines, key=self._last_chosen.__getitem__)
            case "session":
                return self._homes.setdefault(request.session, least_loaded)
            case "text-tree":
                return self._tree(request, least_loaded)
            case "attention-index":
                return self._cheapest(request, self._attention_matches(request))
        return least_loaded

    def _cheapest(self, request: Request, matches: dict[str, Match]) -> str:
        self._view.ready_pods()  # it measures the speed
        candidates = [
            self._view.load(pod).candidate(pod, match, self._view.speed, self.fleet.setup.slots, self._last_chosen[pod])
            for pod, match in matches.items()
        ]
        return choose(candidates, request.tokens).pod

    def _attention_matches(self, request: Request) -> dict[str, Match]:
        local = self._attention(request, DEVICE)
        behind = self._attention(request, HOST)
        hits = {pod: max(local[pod], behind[pod]) for pod in self.fleet.engines}
        return {pod: Match(local[pod], hit, host_tokens=hit - local[pod]) for pod, hit in hits.items()}

    def _attention(self, request: Request, tier: int) -> dict[str, int]:
        holders = self.fleet.holders
        whole = self._layout
        layout = Layout(whole.scheme, whole.groups[:1], whole.block_tokens, whole.match_tokens)
        splits = longest_hits(layout, [holders.masks[tier][ATTENTION]], request.keys, request.tokens, holders.everyone)
        return {pod: hit for hit, pods in splits for pod in holders.pods_in(pods)}

    def _tree(self, request: Request, least: str) -> str:
        """It knows what it sent to each pod, and keeps as much of that as a pod can hold, but no engine's events."""
        min_share, gap = self._policy.tree
        engines = self.fleet.engines
        matched = {pod: _known(request.keys, tree) for pod, tree in self._trees.items()}
        pod = max(matched, key=lambda pod: (matched[pod], -engines[pod].requests))
        if matched[pod] <= min_share * len(request.keys) or engines[pod].requests - engines[least].requests > gap:
            pod = least
        self._trees[pod].add(request.keys)
        return pod

    def _ever_seen(self, request: Request) -> int:
        unit = self._layout.match_tokens
        return min(_known(request.keys, self._ever) * unit, floor_to(request.tokens - 1, unit))


def _known(keys: Sequence[int], known: Recent | set[int]) -> int:
    return bisect_left(keys, True, key=lambda key: key not in known)
