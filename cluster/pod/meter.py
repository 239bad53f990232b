"""Reads the state that vLLM keeps of each sequence, so a streamed token costs nothing more."""

from typing import Any

from cluster.pod.tracker import TrackedRequest
from cluster.protocol.reports import EndedPrefill
from cluster.protocol.summary import Summary


class Meter:
    def __init__(self, engine: Any) -> None:
        self._unfinished = engine.output_processor.request_states

    def add(self, tracked: TrackedRequest, request: Any) -> None:
        """Call it for each sequence that goes to the engine."""
        if state := self._unfinished.get(request.request_id):
            tracked.sequences[request.request_id] = state
            tracked.adapter = request.lora_request and request.lora_request.lora_name

    def is_running(self, tracked: TrackedRequest) -> bool:
        return any(map(self._unfinished.__contains__, tracked.sequences))


def unreported_prefills(tracked: TrackedRequest) -> list[EndedPrefill]:
    """Those that have given output before the hook's report came. vLLM's state does not tell the tiers apart."""
    states = {name: tracked.sequences[name] for name in tracked.waiting & tracked.sequences.keys()}
    return [
        EndedPrefill(name, state.prompt_len + tracked.hints.answered_tokens, state.num_cached_tokens, 0)
        for name, state in states.items()
        if not state.is_prefilling
    ]


def created_cache_tokens(tracked: TrackedRequest) -> int:
    """A prompt's other sequences hit what its first one cached."""
    firsts = tracked.sequences.keys() & tracked.prompts.values()
    return sum(tracked.sequences[name].num_cache_creation_tokens for name in firsts)


def add_output(summary: Summary, tracked: TrackedRequest) -> None:
    states = tracked.sequences.values()
    summary.output_tokens = sum(state.detokenizer.num_output_tokens() for state in states if state.detokenizer)
    times = [state.stats for state in states if state.stats and state.stats.scheduled_ts and state.stats.first_token_ts]
    if times:
        scheduled_at = min(each.scheduled_ts for each in times)
        first_token_at = min(each.first_token_ts for each in times)
        summary.queue_s = scheduled_at - min(each.queued_ts for each in times)
        summary.prefill_s = max(first_token_at - scheduled_at, 0)
        summary.decode_s = max(each.last_token_ts for each in times) - first_token_at
        summary.preemptions = sum(each.num_preemptions for each in times)
        if gaps := sum(max(each.num_generation_tokens - 1, 0) for each in times):
            summary.token_gap_s = sum(each.last_token_ts - each.first_token_ts for each in times) / gaps
