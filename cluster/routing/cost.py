"""Which pod gets a request: the longest prefix, unless waiting there costs more than computing elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

# A computed token delays this request and those that queue behind it, so it weighs more than a token waited for.
COMPUTE_WEIGHT = 2
# A pod with more requests than this share of the mean, plus the slack, costs the length of an answer. Engines have
# hundreds of slots, so without this a burst of long answers to one warm prefix would all decode on one pod.
CROWDED_SHARE = 1.25
CROWDED_SLACK = 4


@dataclass(slots=True)
class Candidate:
    pod: str
    hit_tokens: int
    queued_tokens: int  # uncached prompt tokens ahead of this request
    requests: int
    answer_tokens: int  # what those requests are expected to generate, in all
    slots: int
    free_tokens: int | None  # room in the cache that running requests do not hold
    prefill_tokens_per_s: float
    step_s: float
    last_chosen: int  # grows with time, so that cold prompts spread over idle pods


@dataclass(slots=True)
class Decision:
    pod: str
    hit_tokens: int
    reason: str


def choose(candidates: Sequence[Candidate], prompt_tokens: int) -> Decision:
    fair_requests = CROWDED_SHARE * fmean(candidate.requests for candidate in candidates) + CROWDED_SLACK
    best = min(candidates, key=lambda pod: (cost_s(pod, prompt_tokens, fair_requests), pod.requests, pod.last_chosen))
    longest = max(candidate.hit_tokens for candidate in candidates)
    reason = "load" if longest == 0 else "prefix" if best.hit_tokens == longest else "busy"
    return Decision(best.pod, best.hit_tokens, reason)


def cost_s(pod: Candidate, prompt_tokens: int, fair_requests: float) -> float:
    compute_tokens = prompt_tokens - pod.hit_tokens
    prefill_s = (pod.queued_tokens + COMPUTE_WEIGHT * compute_tokens) / pod.prefill_tokens_per_s
    if not pod.requests:
        return prefill_s
    out_of_blocks = pod.free_tokens is not None and pod.queued_tokens + compute_tokens > pod.free_tokens
    must_end = max(pod.requests + 1 - pod.slots, out_of_blocks)  # requests, before there is room for this one
    answers_waited = must_end / min(pod.requests, pod.slots) + (pod.requests >= fair_requests)
    return prefill_s + answers_waited * pod.answer_tokens / pod.requests * pod.step_s
