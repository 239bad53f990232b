"""Counts a request's tokens from the state that vLLM keeps of each sequence, so a streamed token costs nothing more."""

import asyncio
from typing import Any

from cluster.index.publisher import Publisher
from cluster.pod.tracker import TrackedRequest
from cluster.protocol.summary import Summary
from cluster.protocol.tenancy import tenant_name

LOOK_EVERY_S = 0.1  # at a background response, which outlives its request


class Meter:
    def __init__(self, engine: Any) -> None:
        self._engine, self._unfinished = engine, engine.output_processor.request_states
        self._late: dict[TrackedRequest, asyncio.Task[None]] = {}

    def add(self, tracked: TrackedRequest, publisher: Publisher, request: Any) -> None:
        """Call it for each sequence that goes to the engine."""
        if state := self._unfinished.get(request.request_id):
            tracked.sequences.setdefault(request.external_req_id, []).append(state)
            tracked.sequence_ids.append(request.request_id)
            tracked.adapter = request.lora_request and request.lora_request.lora_name
        if tracked.closed:
            self.bill(tracked, publisher)

    def is_finished(self, tracked: TrackedRequest) -> bool:
        return bool(tracked.sequence_ids) and not any(map(self._unfinished.__contains__, tracked.sequence_ids))

    def bill(self, tracked: TrackedRequest, publisher: Publisher) -> None:
        """What a dead engine did is not billed, since the router sends that request to another pod."""
        if not (tracked.sequences and tracked.hints.billed) or tracked in self._late or self._engine.errored:
            return
        if not self.is_finished(tracked):
            self._late[tracked] = asyncio.create_task(self._bill_later(tracked, publisher))
            return
        summary = summarize(tracked)
        tracked.sequences, tracked.sequence_ids = {}, []
        if summary.prompt_tokens:
            model = tracked.adapter or next(iter(publisher.info.names), publisher.info.model)
            tokens = summary.prompt_tokens, summary.cached_tokens, summary.output_tokens
            publisher.add_usage(tenant_name(tracked.hints.scheduler_hints.tenant), model, [1, *tokens])

    async def _bill_later(self, tracked: TrackedRequest, publisher: Publisher) -> None:
        while not self.is_finished(tracked):
            await asyncio.sleep(LOOK_EVERY_S)
        del self._late[tracked]
        self.bill(tracked, publisher)


def computed_prompts(tracked: TrackedRequest) -> list[Any]:
    """The first sequence of each prompt that the engine got through. A prompt's other sequences hit what it cached."""
    return [first for first, *_ in tracked.sequences.values() if not first.is_prefilling]


def summarize(tracked: TrackedRequest) -> Summary:
    prompts, states = computed_prompts(tracked), [state for each in tracked.sequences.values() for state in each]
    computed = tracked.counted.computed
    summary = Summary(
        prompt_tokens=sum(state.prompt_len for state in prompts),
        cached_tokens=sum(state.num_cached_tokens for state in prompts),
        output_tokens=sum(state.detokenizer.num_output_tokens() for state in states if state.detokenizer),
        miss=max(computed, key=computed.__getitem__, default=None),
    )
    if times := [state.stats for state in states if state.stats and state.stats.scheduled_ts]:
        scheduled_at, first_token_at = (
            min(each.scheduled_ts for each in times),
            min(each.first_token_ts for each in times),
        )
        summary.queue_s = scheduled_at - min(each.queued_ts for each in times)
        summary.prefill_s = max(first_token_at - scheduled_at, 0)
        summary.decode_s = max(each.last_token_ts for each in times) - first_token_at
    return summary
