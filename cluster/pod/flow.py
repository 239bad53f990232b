"""The flow of sequences to the engine's core and of outputs from it, arranged so that no request shuts others out."""

import asyncio
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from cluster.config.patching import replace_name
from cluster.protocol.heartbeat import Heartbeat

SLOTS_SHARE = 0.75  # of the engine's, for the choices and prompts of one request
BRIEF_SLOTS_SHARE = 2  # a sequence that ends with its prefill frees its slot at once, and the next must be there


@dataclass
class _Sequences:
    """Those of one request."""

    max_sent: int
    sent: set[str] = field(default_factory=set)
    held: deque[Any] = field(default_factory=deque)


class Flow:
    def __init__(self, engine: Any, slots: int, heartbeat: Heartbeat, local_ranks: int = 1) -> None:
        core = engine.engine_core
        self.slots = slots
        self._heartbeat = heartbeat
        self._local_ranks = local_ranks
        self._unfinished = engine.output_processor.request_states
        self._add_request = core.add_request_async
        self._by_owner: dict[Hashable, _Sequences] = {}
        self._holding: set[Hashable] = set()
        # vLLM has no bound on one request's sequences, and no back-pressure from its server on its core.
        self._get_output = replace_name(core, "get_output_async", self._next_output)

    async def add(self, owner: Hashable | None, request: Any) -> None:
        """Sends a sequence to the core, now or when one of its owner's has ended. Call `forget` after the last."""
        if owner is None:
            return await self._add_request(request)  # type: ignore[no-any-return]
        sequences = self._by_owner.setdefault(owner, _Sequences(self._max_sequences(request)))
        if len(sequences.sent) < sequences.max_sent and not sequences.held:
            await self._send(sequences, request)
        else:
            sequences.held.append(request)
            self._holding.add(owner)

    def forget(self, owner: Hashable) -> None:
        self._by_owner.pop(owner, None)
        self._holding.discard(owner)

    def _max_sequences(self, request: Any) -> int:
        brief = request.sampling_params is None or request.sampling_params.max_tokens == 1
        return max(int(self.slots * (BRIEF_SLOTS_SHARE if brief else SLOTS_SHARE)), 1)

    async def _send(self, sequences: _Sequences, request: Any) -> None:
        sequences.sent.add(request.request_id)
        await self._add_request(request)

    async def _next_output(self) -> Any:
        # vLLM's `output_handler` calls this in a loop, and never yields by itself while outputs are queued.
        await asyncio.sleep(0)
        for sequences in [self._by_owner[owner] for owner in self._holding]:
            await self._send_held(sequences)
        outputs = await self._get_output()
        if outputs.engine_index < self._local_ranks:  # another node has another clock
            self._heartbeat.read_output_at = max(
                self._heartbeat.read_output_at, outputs.timestamp
            )  # ranks overtake each other
        return outputs

    async def _send_held(self, sequences: _Sequences) -> None:
        sequences.sent = {request_id for request_id in sequences.sent if request_id in self._unfinished}
        while sequences.held and len(sequences.sent) < sequences.max_sent:
            request = sequences.held.popleft()
            if request.request_id in self._unfinished:  # or else it was aborted
                await self._send(sequences, request)
