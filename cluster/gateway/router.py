"""From a request to a pod: render it, find each pod's hit, and choose by cost."""

import hashlib
import logging
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec import DecodeError, json

from cluster.engine.messages import Hints
from cluster.engine.render.renderer import Rendering
from cluster.gateway.errors import Refusal
from cluster.gateway.fleet import Fleet
from cluster.gateway.matching import find_matches
from cluster.gateway.speeds import pod_speeds
from cluster.index.mirror import Pod
from cluster.index.schema import Card
from cluster.routing.cost import Candidate, Match, Speed, choose

ANSWER_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
USUAL_ANSWER_TOKENS = 256  # clients' limits are often far above what is generated
BYTES_PER_TOKEN = 4  # to weigh a request that was not rendered

log = logging.getLogger(__name__)


@dataclass
class Job:
    rendering: Rendering
    prompt_tokens: int
    answer_limit: int = 0
    skip_reading: bool = False  # the client's wish; the engine adds its own reasons


@dataclass
class Route:
    card: Card
    reason: str
    hints: Hints


class Router:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._tickets = count(1)
        self._last_chosen: dict[str, int] = {}

    async def read(self, path: str, raw: bytes) -> Job:
        """Whatever cannot be read or rendered is routed by load, and the engine answers it."""
        job = Job(Rendering([]), len(raw) // BYTES_PER_TOKEN)
        try:
            body = json.decode(raw, type=dict[str, Any])
        except (DecodeError, UnicodeDecodeError, RecursionError):
            return job
        skip_reading = body.get("skip_reading_prefix_cache")
        if not isinstance(skip_reading, bool | None):
            raise Refusal(400, "skip_reading_prefix_cache must be true or false.")
        job.skip_reading = bool(skip_reading)
        job.answer_limit = next((max(body[name], 0) for name in ANSWER_LIMITS if type(body.get(name)) is int), 0)
        schemes = {layout.scheme for layout in self._fleet.mirror.holders}
        try:
            job.rendering = await self._fleet.renderer.render(path, raw, body, schemes)
        except Exception as error:
            log.warning("Routing a request by load after %s in rendering", type(error).__name__)
        if job.rendering.prompts:
            job.prompt_tokens = sum(prompt.tokens for prompt in job.rendering.prompts)
        return job

    def route(self, job: Job, pinned: str | None = None, avoid: Collection[str] = ()) -> Route:
        pods = self._eligible(job, pinned, avoid)
        reading = [] if job.skip_reading else [prompt for prompt in job.rendering.prompts if prompt.reads_cache]
        matches = find_matches(self._fleet, pods, reading)
        # The index cannot follow a chat past its first image, so such a chat keeps to one pod, taken to hold it all.
        home = _home(pods, job.rendering.media_hash) if reading else None
        whole, speeds = Match(job.prompt_tokens, job.prompt_tokens), pod_speeds(pods)
        candidates = [
            self._candidate(pod, whole if pod is home else matches[pod.card.id], speeds[pod.card.id]) for pod in pods
        ]
        decision = choose(candidates, job.prompt_tokens)
        chosen = self._fleet.mirror.pods[decision.pod]
        hit_tokens = matches[decision.pod].hit_tokens if chosen is home else decision.hit_tokens
        ticket = next(self._tickets)
        self._last_chosen = {pod: turn for pod, turn in self._last_chosen.items() if pod in self._fleet.mirror.pods}
        self._last_chosen[decision.pod] = ticket
        exact = job.rendering.prompts and job.rendering.media_hash is None and self._fleet.predicts(chosen.card)
        hints = Hints(
            router=self._fleet.id,
            ticket=f"{self._fleet.id}-{ticket}",
            skip_reading=job.skip_reading,
            predicted_tokens=hit_tokens,
            exact=bool(exact),
            compute_tokens=job.prompt_tokens - hit_tokens,
            answer_tokens=min(job.answer_limit or USUAL_ANSWER_TOKENS, USUAL_ANSWER_TOKENS),
            restore=decision.restore,
        )
        return Route(chosen.card, "pinned" if pinned else "media" if chosen is home else decision.reason, hints)

    def _eligible(self, job: Job, pinned: str | None, avoid: Collection[str]) -> list[Pod]:
        pods = [pod for pod in self._fleet.ready_pods() if pinned in (None, pod.card.id)]
        if pinned and not pods:
            raise Refusal(404, f"No ready pod has the id {pinned}.")
        longest = max((prompt.tokens for prompt in job.rendering.prompts), default=job.prompt_tokens)
        # What fits nowhere goes to a pod with the largest context, whose engine says what is wrong.
        needed = min(longest + max(job.answer_limit, 1), max((pod.card.context_tokens for pod in pods), default=0))
        pods = [pod for pod in pods if pod.card.context_tokens >= needed and pod.card.id not in avoid]
        if not pods:
            raise Refusal(503, "No pod can take the request now. `warmpod status` says why.")
        return pods

    def _candidate(self, pod: Pod, match: Match, speed: Speed) -> Candidate:
        load, engine = self._fleet.load(pod), pod.latest.engine
        return Candidate(
            pod=pod.card.id,
            match=match,
            speed=speed,
            queued_tokens=max(load.queued_tokens - engine.prefilled_tokens, 0),
            requests=load.requests,
            answer_tokens=load.answer_tokens,
            slots=pod.card.slots,
            free_tokens=engine.free_tokens,
            last_chosen=self._last_chosen.get(pod.card.id, 0),
        )


def _home(pods: list[Pod], media_hash: int | None) -> Pod | None:
    """Rendezvous hashing: all routers agree, and few chats move when a pod comes or goes."""
    if media_hash is None:
        return None
    return max(pods, key=lambda pod: hashlib.sha256(f"{media_hash} {pod.card.id}".encode()).digest())
