"""From a request to a pod: render it, find each pod's hit, and choose by cost."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec import DecodeError, json

from cluster.engine.messages import Hints
from cluster.engine.render.renderer import Rendered, Rendering
from cluster.gateway.errors import Refusal
from cluster.gateway.fleet import Fleet
from cluster.gateway.matching import find_matches
from cluster.gateway.speeds import pod_speeds
from cluster.index.mirror import Pod
from cluster.index.schema import Card, Recipe
from cluster.routing.cost import Candidate, Match, Speed, choose

ANSWER_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
USUAL_ANSWER_TOKENS = 256  # clients' limits are often far above what is generated
BYTES_PER_TOKEN = 4  # to weigh a request that was not rendered
MODEL_IN_FORM = re.compile(
    rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,3}\r\n([^\r]{1,500})\r\n'
)  # audio comes as a form

log = logging.getLogger(__name__)


@dataclass
class Job:
    model: str | None
    prompt_tokens: int
    renderings: dict[Recipe, Rendering] = field(default_factory=dict)  # one, but for the time of a rollout
    answer_limit: int = 0
    skip_reading: bool = False  # the client's wish; the engine adds its own reasons

    def prompts(self, recipe: Recipe) -> list[Rendered]:
        return self.renderings[recipe].prompts if recipe in self.renderings else []

    @property
    def media_hash(self) -> int | None:
        return next((rendering.media_hash for rendering in self.renderings.values()), None)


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

    async def read(self, path: str, raw: bytes, render: bool = True) -> Job:
        """Whatever cannot be read or rendered is routed by load, and the engine answers it."""
        try:
            body = json.decode(raw, type=dict[str, Any])
        except (DecodeError, UnicodeDecodeError, RecursionError):
            body = {"model": form[1].decode(errors="replace")} if (form := MODEL_IN_FORM.search(raw)) else {}
            render = False
        job = Job(body["model"] if isinstance(body.get("model"), str) else None, len(raw) // BYTES_PER_TOKEN)
        if not render:
            return job
        skip_reading = body.get("skip_reading_prefix_cache")
        if not isinstance(skip_reading, bool | None):
            raise Refusal(400, "skip_reading_prefix_cache must be true or false.")
        job.skip_reading = bool(skip_reading)
        job.answer_limit = next((max(body[name], 0) for name in ANSWER_LIMITS if type(body.get(name)) is int), 0)
        cards = [pod.card for pod in self._fleet.pods_of(job.model)]
        for recipe in {card.recipe for card in cards}:
            schemes = {card.layout.scheme for card in cards if card.layout and card.recipe == recipe}
            try:
                job.renderings[recipe] = await self._fleet.renderer.render(recipe, path, raw, body, schemes)
            except Exception as error:
                log.warning("Routing a request by load after %s in rendering", type(error).__name__)
            job.prompt_tokens = sum(prompt.tokens for prompt in job.prompts(recipe)) or job.prompt_tokens
        return job

    def route(self, job: Job, pinned: str | None = None, avoid: Collection[str] = ()) -> Route:
        pods = self._eligible(job, pinned, avoid)
        matches: defaultdict[str, Match] = defaultdict(Match)
        for recipe in () if job.skip_reading else job.renderings:
            reading = [prompt for prompt in job.prompts(recipe) if prompt.reads_cache]
            matches |= find_matches(self._fleet, [pod for pod in pods if pod.card.recipe == recipe], reading)
        # The index cannot follow a chat past its first image, so such a chat keeps to one pod, taken to hold it all.
        home = _home(pods, job.media_hash) if matches else None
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
        exact = job.prompts(chosen.card.recipe) and job.media_hash is None and self._fleet.predicts(chosen.card)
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
        pods = self._fleet.pods_of(job.model)
        if pinned and not (pods := [pod for pod in self._fleet.ready_pods() if pod.card.id == pinned]):
            raise Refusal(404, f"No ready pod has the id {pinned}.")
        lengths = (prompt.tokens for recipe in job.renderings for prompt in job.prompts(recipe))
        longest = max(lengths, default=job.prompt_tokens)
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
