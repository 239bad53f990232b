"""Turns a request and a view of the fleet into a decision. The router and the simulator both call it."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random

from cluster.config.settings import SPLIT_TOKENS
from cluster.protocol.hints import Hints, MissBounds, SchedulerHints
from cluster.protocol.pod_info import PodInfo
from cluster.routing.cost import USUAL_ANSWER_TOKENS, Candidate, Match, Speed, choose, is_cold
from cluster.routing.fleet_view import FleetView, ReadyPods
from cluster.routing.placement import BRANCH, Anchor, SupersededCheckpoints, chunk_stops, place, place_in_new_text
from cluster.routing.request import HashedPrompt, Rendering, RoutedRequest
from cluster.routing.request_hits import RequestHits
from cluster.routing.seen import STEP_TOKENS, SeenPrompts
from cluster.routing.shortlist import shortlist
from cluster.routing.split import can_split, is_worth_splitting, tell_prefill_pod

MAX_EXPLAINED_PROMPTS = 64  # of one request: their bounds travel in a header
MAX_REMEMBERED_PODS = 4096


@dataclass
class Plan:
    pod: PodInfo
    hints: Hints  # what the pod is told
    sources: list[str]  # the pods that it is told to restore from
    candidates: list[Candidate]  # every pod that was costed
    prefill: "Plan | None" = None  # for the pod that computes the prompt first

    @property
    def chosen(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.pod == self.pod.id)


class Planner:
    """`plan` changes nothing. Call `remember` for each plan that is carried out."""

    def __init__(
        self,
        fleet: FleetView,
        placing: bool,
        short_first: bool,
        rng: Random,
        mark_tokens: int = STEP_TOKENS,
        split_tokens: int = SPLIT_TOKENS,
        warm_first: bool = True,
    ) -> None:
        self._warm_first = warm_first and short_first
        self._split_tokens = split_tokens
        self._fleet = fleet
        self._placing = placing
        self._short_first = short_first
        self._rng = rng
        self._seen = SeenPrompts(mark_tokens)
        self._superseded = SupersededCheckpoints()
        self._turns = count(1)
        self._last_chosen: dict[str, int] = {}  # each pod's last turn, from the oldest

    def plan(self, request: RoutedRequest, ready: ReadyPods, failed: Collection[str] = ()) -> Plan | None:
        """Chooses among the pods that have not `failed` with this request. There is no plan if none can take it."""
        for avoid in ({*failed, *self._fleet.avoided}, failed):
            for pods in (ready.answering, ready):
                if plan := self._plan_avoiding(request, pods, avoid, failed):
                    plan.prefill = None if failed else self.plan_prefill(request, ready, plan)
                    return plan
        return None

    def plan_prefill(self, request: RoutedRequest, ready: ReadyPods, answer: Plan) -> Plan | None:
        """There is none if the pod that answers should compute the prompt itself."""
        if answer.hints.compute_tokens < self._split_tokens or not can_split(request, answer.pod):
            return None
        pods = ready.prefilling_for(answer.pod)
        if pods.context_tokens < request.context_tokens:
            return None
        plan = self._plan_avoiding(request, pods, self._fleet.avoided, failed=())
        if not (plan and is_worth_splitting(request.prompt_tokens, answer.chosen, plan.chosen)):
            return None
        tell_prefill_pod(plan.hints, answer.pod)
        return plan

    def _plan_avoiding(
        self, request: RoutedRequest, pods: ReadyPods, avoid: Collection[str], failed: Collection[str]
    ) -> Plan | None:
        for infos in (shortlist(request, pods, self._fleet, self._rng), pods.infos):
            if eligible := pods.fitting(infos, request.context_tokens, avoid):
                return self.plan_among(request, pods, eligible, compared=infos, failed=failed)
        return None

    def plan_among(
        self,
        request: RoutedRequest,
        ready: ReadyPods,
        eligible: list[PodInfo],
        compared: list[PodInfo],
        failed: Collection[str] = (),
    ) -> Plan:
        """Chooses one of the `eligible` pods. A longer hit on one of the `compared` explains a miss."""
        compared = list({info.id: info for info in (*compared, *eligible)}.values())  # a named pod may be cordoned
        hits = RequestHits(request, compared, self._fleet, {*failed, *self._fleet.avoided}, self._placing)
        matches = {info.id: hits.of(info.id).better(ready.speeds[info.id]) for info in eligible}

        # The index cannot follow a chat past a video, so such a chat keeps to one pod, taken to hold it all.
        media_home = _media_home(eligible, matches, request.media_hash) if hits.any_matched else None
        whole_prompt = Match(request.prompt_tokens, request.prompt_tokens)
        candidates = [
            self._candidate(info, whole_prompt if info is media_home else matches[info.id], ready, request)
            for info in eligible
        ]
        mean_weight = ready.mean_weight if len(compared) < len(ready.infos) else None
        decision = choose(candidates, request.prompt_tokens, mean_weight)
        pod = next(info for info in eligible if info.id == decision.pod)

        match = matches[pod.id]
        sources: list[str] = []
        if decision.restore and match.peer_tokens:
            sources, match = hits.name_sources(pod.id, self._rng)
        hit_tokens = match.hit_tokens if decision.restore else match.local_tokens

        miss_bounds = self._miss_bounds(request, pod, match.local_tokens, hit_tokens, hits.best_tokens)
        scheduler_hints = self._scheduler_hints(request, pod, ready.speeds[pod.id], hit_tokens, miss_bounds)
        copies = hits.copies(pod, hit_tokens)
        scheduler_hints.sources = [self._fleet.peer_address(source) for source in sources]
        scheduler_hints.holders = [self._fleet.peer_address(holder) for holder in copies.holders]
        scheduler_hints.hot_tokens = copies.hot_tokens
        rendering = request.renderings.get(pod.render_settings) or Rendering([])
        hints = Hints(
            router="",
            ticket="",
            skip_reading=request.skip_reading,
            predicted_tokens=hit_tokens,
            exact=rendering.is_exact and rendering.has_keys_for(pod) and self._fleet.predicts(pod),
            compute_tokens=request.prompt_tokens - hit_tokens,
            context_tokens=request.prompt_tokens,
            answer_tokens=min(request.answer_limit or USUAL_ANSWER_TOKENS, USUAL_ANSWER_TOKENS),
            weight=request.weight,
            images=rendering.images,
            billed=request.billed,
            restore=decision.restore,
            restore_s=match.restore_s(ready.speeds[pod.id]) if decision.restore else 0,
            reason=_reason(request, pod is media_home, decision.reason),
            miss_bounds=miss_bounds,
            scheduler_hints=scheduler_hints,
        )
        return Plan(pod, hints, sources, candidates)

    def remember(self, request: RoutedRequest, plan: Plan) -> None:
        if plan.prefill:
            self.remember(request, plan.prefill)
        pod = plan.pod
        scheduler_hints = plan.hints.scheduler_hints
        self._last_chosen.pop(pod.id, None)
        self._last_chosen[pod.id] = next(self._turns)
        if len(self._last_chosen) > MAX_REMEMBERED_PODS:
            del self._last_chosen[next(iter(self._last_chosen))]
        prompts = request.prompts(pod.render_settings)
        for prompt in prompts:
            self._seen.add(prompt.marks, request.renderings[pod.render_settings].system)
        if self._placing and pod.layout and len(prompts) == 1:
            keys = prompts[0].keys.get(pod.layout.scheme, [])
            self._superseded.note(pod.layout, keys, scheduler_hints.hit_tokens, scheduler_hints.checkpoints)

    def _candidate(self, info: PodInfo, match: Match, ready: ReadyPods, request: RoutedRequest) -> Candidate:
        last_chosen = self._last_chosen.get(info.id, 0)
        stops = chunk_stops(info.layout, request.prompt_tokens) if info.layout else ()
        load = ready.load(info.id)
        can_wait = request.request_class == "batch"
        return load.candidate(info.id, match, ready.speeds[info.id], info.slots, last_chosen, stops, can_wait)

    def _miss_bounds(
        self, request: RoutedRequest, pod: PodInfo, local_tokens: int, hit_tokens: int, best_tokens: int
    ) -> list[MissBounds]:
        """How far each kind of better luck would have reached. The pod counts its computed tokens by them."""
        prompts = request.prompts(pod.render_settings)
        if len(prompts) != 1:  # the hits given are sums over the prompts
            return [self._bounds_from_history(prompt, pod, 0) for prompt in prompts[:MAX_EXPLAINED_PROMPTS]]
        rendering = request.renderings[pod.render_settings]
        bounds = self._bounds_from_history(prompts[0], pod, hit_tokens)
        bounds.local = local_tokens
        bounds.restored = hit_tokens
        bounds.elsewhere = best_tokens
        bounds.habit, bounds.habit_end = rendering.habit(self._seen)
        return [bounds]

    def _bounds_from_history(self, prompt: HashedPrompt, pod: PodInfo, hit_tokens: int) -> MissBounds:
        fleet = self._fleet
        bounds = MissBounds(prompt.tokens, seen=self._seen.tokens(prompt.marks, prompt.tokens))
        if pod.layout and pod.layout in fleet.holders:
            holders = fleet.holders[pod.layout]
            keys = prompt.keys.get(pod.layout.scheme, [])
            namespaces = fleet.namespaces(pod)
            bounds.attention, bounds.once = holders.reach_with_no_eviction(
                keys, prompt.tokens, hit_tokens, fleet.stored_keys, namespaces
            )
        return bounds

    def _scheduler_hints(
        self, request: RoutedRequest, pod: PodInfo, speed: Speed, hit_tokens: int, miss_bounds: list[MissBounds]
    ) -> SchedulerHints:
        """The checkpoints that the pod should make, keep and let go."""
        fleet = self._fleet
        layout = pod.layout
        prompts = request.prompts(pod.render_settings)
        scheduler_hints = SchedulerHints(
            placing=self._placing, short_first=self._short_first, tenant=request.cache_tenant, pin=request.pin
        )
        scheduler_hints.request_class = request.request_class
        if len(prompts) != 1 or not layout or not fleet.predicts(pod):
            return scheduler_hints
        scheduler_hints.hit_tokens = hit_tokens
        scheduler_hints.cold = self._warm_first and is_cold(request.prompt_tokens, hit_tokens)
        if not self._placing:
            return scheduler_hints
        [bounds] = miss_bounds
        rendering = request.renderings[pod.render_settings]
        anchors = [Anchor(max(bounds.seen, bounds.attention), BRANCH), *rendering.anchors]
        if rendering.has_all_forks:
            scheduler_hints.reused_tokens = max(bounds.elsewhere, hit_tokens, *(each.shared_tokens for each in anchors))
        step_tokens = speed.step_s * speed.prefill_tokens_per_s
        cache_full = fleet.load(pod.id).cache_full
        scheduler_hints.checkpoints = place(layout, bounds.prompt_tokens, hit_tokens, anchors, step_tokens, cache_full)
        if pod.pool and pod.pool.host_bytes:
            scheduler_hints.checkpoints = place_in_new_text(
                layout, bounds.prompt_tokens, hit_tokens, scheduler_hints.checkpoints
            )
        kinds = [group.kind for group in layout.groups]
        if layout in fleet.holders and "mamba" in kinds:
            held_among = partial(
                fleet.holders[layout].held_among,
                group=kinds.index("mamba"),
                store=fleet.stored_keys,
                namespaces=fleet.namespaces(pod),
            )
            keys = prompts[0].keys.get(layout.scheme, [])
            scheduler_hints.superseded = self._superseded.find(
                layout, keys, hit_tokens, scheduler_hints.checkpoints, held_among
            )
        return scheduler_hints


def _reason(request: RoutedRequest, is_media_home: bool, by_cost: str) -> str:
    if request.stored_id:
        return "stored"
    if request.pinned:
        return "pinned"
    return "media" if is_media_home else by_cost


def _media_home(infos: list[PodInfo], matches: dict[str, Match], media_hash: int | None) -> PodInfo | None:
    """One of the pods with the longest hit. By rendezvous hashing, all routers choose the same one."""
    if media_hash is None:
        return None

    def rank(info: PodInfo) -> tuple[int, int, bytes]:
        match = matches[info.id]
        return match.hit_tokens, match.local_tokens, hashlib.sha256(f"{media_hash} {info.id}".encode()).digest()

    return max(infos, key=rank)
