"""Makes the checkpoints that the router asks for, and moves them in the order of eviction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cluster.config.patching import replace_name
from cluster.prefix.layout import Layout
from cluster.routing.placement import dropped_tokens, entries_of, resumes_after_answers


class Placer:
    """A request's positions are in its `warmpod_checkpoints`."""

    def __init__(self, manager: Any, layout: Layout) -> None:
        self._layout = layout
        self._pool = manager.block_pool
        coordinator = manager.coordinator
        self._managers = [
            (group.kind, coordinator.single_type_managers[each])
            for group in layout.groups
            for each in group.engine_groups
        ]
        self._stops = any(group.kind == "mamba" for group in layout.groups)
        # From vLLM 0.35, a request that ends leaves the state at its answer's last block edge by itself.
        has_own_rule = any(hasattr(each, "keep_decode_resume_state") for _, each in self._managers)
        self._keeps_answers = resumes_after_answers(layout) and self._stops and not has_own_rule
        self._keeps_answers &= not dropped_tokens(layout)
        self._queue = self._pool.free_block_queue
        # vLLM keeps checkpoints only where it chooses, and a request cannot ask for one.
        self._cache_blocks = replace_name(coordinator, "cache_blocks", self._cache_with_checkpoints)

    def clip(self, request: Any, start: int, tokens: int) -> int:
        """A Mamba state exists only where a chunk ends, or where it is exported."""
        inside = (at for at in request.warmpod_checkpoints if start < at < start + tokens)
        stops = (at - start for at in inside if at != request.warmpod_exported)
        return int(min(stops, default=tokens)) if self._stops else tokens

    def reorder(self, request: Any, positions: Iterable[int], last: bool) -> None:
        unit = self._layout.scheme.unit_tokens
        requeue = self._queue.append_n if last else self._queue.prepend_n
        for position in positions:
            for group in self._layout.groups:
                for at in entries_of(group, position):
                    if 0 < at <= len(request.block_hashes) * unit:
                        found = self._pool.get_cached_block(request.block_hashes[at // unit - 1], group.engine_groups)
                        for block in (block for block in found or () if not block.ref_cnt):
                            self._queue.remove(block)
                            requeue([block])

    def _cache_with_checkpoints(self, request: Any, tokens: int) -> None:
        block = self._layout.block_tokens
        decoding = request.num_computed_tokens >= request.num_prompt_tokens
        ends_answer_block = self._keeps_answers and tokens > request.num_prompt_tokens and tokens % block == 0
        # A block that decoding fills loses the entries inside it, which are then made again.
        if not (request.warmpod_checkpoints or ends_answer_block) or (decoding and tokens % block):
            return self._cache_blocks(request, tokens)  # type: ignore[no-any-return]
        edges = [at for at in request.warmpod_checkpoints if at % block == 0]
        if ends_answer_block:
            edges.append(tokens)
        if ends_answer_block and tokens - block > request.num_prompt_tokens:
            self.reorder(request, [tokens - block], last=False)
        for kind, manager in self._managers:
            cache = partial(self._cache_group, manager.cache_blocks, kind, tokens, edges)
            replace_name(manager, "cache_blocks", cache)
        try:
            self._cache_blocks(request, tokens)
        finally:
            for _, manager in self._managers:
                del manager.cache_blocks

    def _cache_group(
        self,
        cache: Callable[..., None],
        kind: str,
        chunk_end: int,
        edges: list[int],
        request: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        positions = request.warmpod_checkpoints
        block = self._layout.block_tokens
        options["replay_boundaries"] = (*options["replay_boundaries"], *edges)
        if kind == "mamba" and chunk_end % block and chunk_end in positions:
            with self._ending_at(request, chunk_end):
                return cache(request, *args, **options)
        cache(request, *args, **options)
        if kind == "full":
            for position in reversed(positions):  # from the last: an entry inside a block removes those before it
                with self._ending_at(request, position):
                    cache(request, *args, **options)

    @contextmanager
    def _ending_at(self, request: Any, position: int) -> Iterator[None]:
        """vLLM keeps entries inside a block only where a prompt ends (`_cache_partial_tail_block`)."""
        tokens = request.num_prompt_tokens
        layout = self._layout
        request.num_prompt_tokens = position + dropped_tokens(layout) + (not layout.scheme.lookahead_tokens)
        try:
            yield
        finally:
            request.num_prompt_tokens = tokens
