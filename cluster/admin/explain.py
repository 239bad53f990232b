"""The body of `POST /warmpod/explain`: how a request would be routed. Nothing is run, and nothing is remembered."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from cluster.admin.advice import HABIT_REMEDIES
from cluster.config.settings import Config
from cluster.prefix.layout import floor_to
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.tenancy import tenant_name
from cluster.router.checks.reader import RequestReader
from cluster.router.live_fleet import LiveFleet
from cluster.router.refusal import Refusal
from cluster.routing.cost import Candidate, Match, cost_s, fair_share
from cluster.routing.plan import Planner
from cluster.routing.reasons import split_computed
from cluster.routing.request import RoutedRequest


@dataclass
class Explainer:
    config: Config
    reader: RequestReader
    fleet: LiveFleet
    planner: Planner

    async def explain(self, client: Request) -> dict[str, Any]:
        request = await self.reader.read_sample(client)
        await self.reader.require_prompts(request)
        return self._describe(request)

    def _describe(self, request: RoutedRequest) -> dict[str, Any]:
        all_ready = self.fleet.ready_for(request.model)
        ready = all_ready.answering
        eligible = ready.fitting(ready.infos, request.context_tokens, avoid=())
        if not eligible:
            raise Refusal(503, "No pod can take the request now. `warmpod status` says why.")
        plan = self.planner.plan_among(request, ready, eligible, compared=ready.infos)
        prompts = request.prompts(plan.pod.render_settings)
        if not prompts:
            raise Refusal(503, f"The router cannot yet render requests for the pod {plan.pod.id}.")
        reads = not request.skip_reading and prompts[0].reads_cache
        prefill = self.planner.plan_prefill(request, all_ready, plan)
        computing = prefill or plan
        computed: Counter[str] = Counter()
        for bounds in computing.hints.miss_bounds:
            computed += split_computed(bounds, computing.pod.layout, bounds.restored, reads)
        habit = next((bounds.habit for bounds in computing.hints.miss_bounds if bounds.habit), None)
        fair_requests = fair_share(plan.candidates)
        pods: list[dict[str, Any]] = [
            {
                "id": candidate.pod,
                "hit_tokens": candidate.hit_tokens,
                "local_tokens": candidate.match.local_tokens,
                "restored_tokens": _restored_tokens(candidate),
                "limiting_group": self._limiting_group(request, ready.by_id[candidate.pod]) if reads else None,
                "queued_tokens": candidate.queued_tokens,
                "cost_s": cost_s(candidate, request.prompt_tokens, fair_requests),
            }
            for candidate in plan.candidates
        ]
        return {
            "route": request.path,
            "tenant": tenant_name(request.tenant),
            "prompt_tokens": request.prompt_tokens,
            "pod": plan.pod.id,
            "prefill_pod": prefill.pod.id if prefill else None,
            "reason": "split" if prefill else plan.hints.reason,
            "predicted_tokens": computing.hints.predicted_tokens,
            "sources": plan.sources,
            "computed": computed if len(prompts) == 1 else {},
            "habit": habit
            and {"cause": habit} | dict(zip(("title", "action", "setting"), HABIT_REMEDIES[habit], strict=True)),
            "pods": sorted(pods, key=lambda pod: (pod["id"] != plan.pod.id, pod["cost_s"])),
            "left_out": sorted(ready.by_id.keys() - {info.id for info in eligible}),
        }

    def _limiting_group(self, request: RoutedRequest, info: PodInfo) -> str | None:
        """The kind of the cache group that stops the first prompt's hit, unless that is as long as a hit can be."""
        fleet = self.fleet
        prompts = request.prompts(info.render_settings)
        layout = info.layout
        holders = fleet.holders.get(layout) if layout else None
        if not (prompts and layout and holders and info.id in holders.bit_of and fleet.predicts(info)):
            return None
        keys = prompts[0].keys.get(layout.scheme, [])
        tokens = prompts[0].tokens
        peers = fleet.peers(holders, info) & ~holders.mask_of(fleet.avoided)
        reaches = holders.reach_by_group(keys, tokens, info.id, fleet.stored_keys, fleet.namespaces(info), peers)
        if reaches[-1] == floor_to(tokens - 1, layout.match_tokens):
            return None
        return layout.groups[reaches.index(reaches[-1])].kind


def _restored_tokens(pod: Candidate) -> dict[str, int]:
    """By where they are read from. A restore starts at the last block edge of the hit on the device."""
    match = pod.match if pod.restores else Match()
    return {"host": match.host_tokens, "peer": match.peer_tokens, "store": match.store_tokens}
