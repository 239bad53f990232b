"""Which pod gets a request: the longest prefix, unless waiting there costs more than computing elsewhere."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

# A computed token delays this request and those that queue behind it, so it weighs more than a token waited for.
COMPUTE_WEIGHT = 2
# Each request that a pod has over this share of the mean, plus the slack, costs the length of an answer. Engines have
# hundreds of slots, so without this a burst of long answers to one warm prefix would all decode on one pod.
CROWDED_SHARE = 1.15
CROWDED_SLACK = 4
# A restore leaves the device free for other requests, and its measure is noisy, so it gives way only when far slower.
SLOWEST_RESTORE = 2
# A moved prefix evicts others from its new pod at once, while its old copy leaves later. So however fast the link,
# a move is priced at no less than this share of computing it.
MIN_MOVE_SHARE = 0.125
# A restore is reported with the output of the step in which it ends, and by then the next step has been launched.
RESTORE_STEPS = 2
PREEMPTION_STEPS = 2  # until a preempted request's blocks are free
# Attention makes a token dearer as its context grows. In a hybrid of 9B parameters it doubles the cost at about here.
DOUBLING_TOKENS = 131_072
COLD_TOKENS = 16_384  # the least that a cold request computes
COLD_DELAY_TOKENS = 16_384  # two of a GPU's usual steps
USUAL_PREFILL_TOKENS_PER_S = 10_000  # until a pod has been measured
USUAL_ANSWER_TOKENS = 256  # clients' limits are often far above what is generated


def is_cold(prompt_tokens: int, hit_tokens: int) -> bool:
    """Whether a request brings a session into the cache, and does not go on with one that is there."""
    return prompt_tokens - hit_tokens >= max(COLD_TOKENS, hit_tokens)


def work_tokens(start: int, end: int, doubling_tokens: int = DOUBLING_TOKENS) -> float:
    """How many tokens at a prompt's start take as long to compute as these."""
    return (end - start) * (1 + (start + end) / 2 / doubling_tokens)


@dataclass(slots=True)
class Speed:
    prefill_tokens_per_s: float
    step_s: float
    host_tokens_per_s: float
    store_tokens_per_s: float
    peer_tokens_per_s: float


@dataclass(slots=True)
class Match:
    local_tokens: int = 0  # the hit on the device alone
    hit_tokens: int = 0  # the hit with a restore, which copies these:
    host_tokens: int = 0
    store_tokens: int = 0
    peer_tokens: int = 0

    def __add__(self, other: "Match") -> "Match":
        return Match(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def restore_s(self, speed: Speed) -> float:
        return (
            self.host_tokens / speed.host_tokens_per_s
            + self.store_tokens / speed.store_tokens_per_s
            + self.peer_tokens / speed.peer_tokens_per_s
        )


class Matches(NamedTuple):
    """A pod's match if the router names no peers to restore from, and if it does."""

    alone: Match
    with_peers: Match

    def better(self, speed: Speed) -> Match:
        """Peers are left out where they are far slower than computing, or slower than a store that has as much."""
        if not self.with_peers.peer_tokens:
            return self.alone
        spared_s = (self.with_peers.hit_tokens - self.alone.hit_tokens) / speed.prefill_tokens_per_s
        added_s = self.with_peers.restore_s(speed) - self.alone.restore_s(speed)
        return self.with_peers if added_s <= SLOWEST_RESTORE * spared_s else self.alone


@dataclass(slots=True)
class Candidate:
    pod: str
    match: Match
    speed: Speed
    queued_tokens: int  # uncached prompt tokens ahead of this request
    requests: int
    answer_tokens: int  # what those requests are expected to generate, in all
    slots: int
    free_tokens: int | None  # room on the device that its requests neither hold nor wait for
    last_chosen: int  # grows with time, so that cold prompts spread over idle pods
    checkpoints: Collection[int] = ()  # each of those above the hit ends a chunk, and so takes a step
    context_tokens: int = 0  # of its requests' prompts, in all
    cold_tokens: int = 0  # the part of `queued_tokens` that gives way to warm requests
    queued_restores_s: float = 0
    # Requests of lower classes are in none of the figures above, but for `free_tokens`. They can be preempted.
    lower_requests: int = 0
    lower_context_tokens: int = 0
    can_wait: bool = False  # batch work would rather wait some steps than compute
    restore_s: float = field(init=False)
    restore_wait_s: float = field(init=False)  # for the steps of other requests
    restores: bool = field(init=False)
    hit_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        match = self.match
        copied_tokens = match.host_tokens + match.store_tokens + match.peer_tokens
        self.restore_s = match.restore_s(self.speed)
        waits = copied_tokens and self.requests and not self.can_wait
        self.restore_wait_s = RESTORE_STEPS * self.speed.step_s if waits else 0
        computing_s = copied_tokens / self.speed.prefill_tokens_per_s
        self.restores = self.restore_s + self.restore_wait_s <= SLOWEST_RESTORE * computing_s
        self.hit_tokens = match.hit_tokens if self.restores else match.local_tokens


@dataclass(slots=True)
class Decision:
    pod: str
    hit_tokens: int
    restore: bool
    reason: str


def choose(candidates: Sequence[Candidate], prompt_tokens: int, mean_requests: float | None = None) -> Decision:
    """`mean_requests` is the fleet's, when the candidates are only some of it."""
    fair_requests = fair_share(candidates, mean_requests)

    def rank(pod: Candidate) -> tuple[float, int, int, int]:
        return cost_s(pod, prompt_tokens, fair_requests), pod.requests, pod.lower_requests, pod.last_chosen

    best = min(candidates, key=rank)
    longest = max(candidate.hit_tokens for candidate in candidates)
    if best.hit_tokens > best.match.local_tokens:
        reason = "restore"
    else:
        reason = "load" if longest == 0 else "prefix" if best.hit_tokens == longest else "busy"
    return Decision(best.pod, best.hit_tokens, best.restores, reason)


def fair_share(candidates: Sequence[Candidate], mean_requests: float | None = None) -> float:
    if mean_requests is None:
        mean_requests = sum(candidate.requests for candidate in candidates) / len(candidates)
    return CROWDED_SHARE * mean_requests + CROWDED_SLACK


def steps_s(pod: Candidate) -> float:
    """The steps that a restore and the checkpoints add. They delay no other request."""
    checkpoint_steps = sum(position > pod.hit_tokens for position in pod.checkpoints)
    return checkpoint_steps * pod.speed.step_s + (pod.restore_wait_s if pod.restores else 0)


def cost_s(pod: Candidate, prompt_tokens: int, fair_requests: float) -> float:
    own_s = work_tokens(pod.hit_tokens, prompt_tokens) / pod.speed.prefill_tokens_per_s
    waited_s = steps_s(pod) + _queue_s(pod, prompt_tokens) + _room_s(pod, prompt_tokens, fair_requests)
    if pod.lower_requests:
        waited_s += _preemption_s(pod, prompt_tokens)
    if pod.restores and pod.restore_s:
        own_s += max(pod.restore_s, MIN_MOVE_SHARE * pod.match.peer_tokens / pod.speed.prefill_tokens_per_s)
        waited_s += pod.queued_restores_s
    return waited_s + COMPUTE_WEIGHT * own_s


def _queue_s(pod: Candidate, prompt_tokens: int) -> float:
    """For the prefills ahead of it. A warm request passes the cold ones, but for the chunks that they have begun."""
    tokens = pod.queued_tokens
    if not is_cold(prompt_tokens, pod.hit_tokens):
        tokens = max(tokens - pod.cold_tokens, 0) + min(pod.cold_tokens, COLD_DELAY_TOKENS)
    mean_context = pod.context_tokens // max(pod.requests, 1)
    return tokens * (1 + mean_context / DOUBLING_TOKENS) / pod.speed.prefill_tokens_per_s


def _preemption_s(pod: Candidate, prompt_tokens: int) -> float:
    """For lower classes to give way. A preempted request's context must later be restored."""
    lacking_tokens = 0 if pod.free_tokens is None else min(prompt_tokens - pod.free_tokens, pod.lower_context_tokens)
    if lacking_tokens > 0:
        return PREEMPTION_STEPS * pod.speed.step_s + lacking_tokens / pod.speed.host_tokens_per_s
    return pod.speed.step_s if pod.requests + pod.lower_requests >= pod.slots else 0


def _room_s(pod: Candidate, prompt_tokens: int, fair_requests: float) -> float:
    """For answers that must end before it has a slot and room for its whole context, and for crowding the pod."""
    if not pod.requests:
        return 0
    must_end: float = pod.requests + 1 - pod.slots
    if pod.free_tokens is not None and prompt_tokens > (room_tokens := pod.free_tokens + pod.lower_context_tokens):
        mean_context = max(pod.context_tokens / pod.requests, 1)
        must_end = max(must_end, ceil((prompt_tokens - room_tokens) / mean_context))
    answers_waited = max(must_end, 0) / min(pod.requests, pod.slots) + max(pod.requests + 1 - fair_requests, 0)
    return answers_waited * pod.answer_tokens / pod.requests * pod.speed.step_s
