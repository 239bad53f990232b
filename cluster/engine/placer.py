"""Makes the checkpoints that the router asks for, and moves them in the order of eviction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import Any

from cluster.config.patching import replace_name
from cluster.prefix.layout import Layout, floor_to
from cluster.routing.placement import (
    dropped_tokens,
    entries_of,
    own_checkpoints,
    resumes_after_answers,
    resumes_anywhere,
)


class Placer:
    """A request's positions are in its `warmpod_checkpoints`."""

    def __init__(self, manager: Any, layout: Layout, may_be_preempted: Callable[[Any], bool]) -> None:
        self._may_be_preempted = may_be_preempted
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
        self._has_own_rule = any(hasattr(each, "keep_decode_resume_state") for _, each in self._managers)
        self._keeps_answers = resumes_after_answers(layout) and self._stops and not self._has_own_rule
        self._keeps_answers &= not dropped_tokens(layout)
        self._smallest_block = min(group.block_tokens for group in layout.groups)
        self._cached_tokens: dict[str, int] = {}  # for each answer that may be preempted, at its last full block
        self._held: dict[str, list[Any]] = {}  # and the blocks of the checkpoint that it would go on from
        self._queue = self._pool.free_block_queue
        # vLLM keeps checkpoints only where it chooses, and a request cannot ask for one.
        self._cache_blocks = replace_name(coordinator, "cache_blocks", self._cache_with_checkpoints)

    def clip(self, request: Any, start: int, tokens: int) -> int:
        """A Mamba state exists only where a chunk ends, or where it is exported."""
        inside = (at for at in request.warmpod_checkpoints if start < at < start + tokens)
        stops = (at - start for at in inside if at != request.warmpod_exported)
        return int(min(stops, default=tokens)) if self._stops else tokens

    def reorder(self, request: Any, positions: Iterable[int], last: bool) -> None:
        self.requeue(self._blocks_at(request, positions), last)

    def requeue(self, blocks: Iterable[Any], last: bool) -> None:
        requeue = self._queue.append_n if last else self._queue.prepend_n
        for block in blocks:
            if not (block.ref_cnt or block.is_null):
                self._queue.remove(block)
                requeue([block])

    def single_use_blocks(self, request: Any) -> list[Any]:
        """Those of a batch job's request that its other requests do not share. Call it before they are freed."""
        reused_tokens = request.warmpod_reused_tokens
        if reused_tokens is None:
            return []
        own = own_checkpoints(self._layout, request.num_prompt_tokens)
        blocks = list(self._blocks_at(request, [at for at in own if at > reused_tokens and self._stops]))
        for kind, manager in self._managers:
            table = manager.req_to_blocks.get(request.request_id, [])
            # The page in which the shared part ends may be the only one with it.
            blocks += table[ceil(reused_tokens / manager.block_size) :] if kind != "mamba" else []
        return blocks

    def release(self, request: Any) -> None:
        """Call it when a request has ended, or has been preempted."""
        self._cached_tokens.pop(request.request_id, None)
        if blocks := self._held.pop(request.request_id, None):
            self._pool.free_blocks(blocks)

    def _blocks_at(self, request: Any, checkpoints: Iterable[int]) -> Iterator[Any]:
        unit = self._layout.scheme.unit_tokens
        for position in checkpoints:
            for group in self._layout.groups:
                for at in entries_of(group, position):
                    if 0 < at <= len(request.block_hashes) * unit:
                        block_hash = request.block_hashes[at // unit - 1]
                        yield from self._pool.get_cached_block(block_hash, group.engine_groups) or ()

    def _cache_with_checkpoints(self, request: Any, tokens: int) -> None:
        block = self._layout.block_tokens
        in_answer = tokens > request.num_prompt_tokens
        if in_answer and self._may_be_preempted(request) and not resumes_anywhere(self._layout):
            return self._cache_resumable_answer(request, tokens)
        decoding = request.num_computed_tokens >= request.num_prompt_tokens
        ends_answer_block = self._keeps_answers and in_answer and tokens % block == 0
        # A block that decoding fills loses the entries inside it, which are then made again.
        if not (request.warmpod_checkpoints or ends_answer_block) or (decoding and tokens % block):
            return self._cache_blocks(request, tokens)  # type: ignore[no-any-return]
        if ends_answer_block and tokens - block > request.num_prompt_tokens:
            self.reorder(request, [tokens - block], last=False)
        self._cache_at(request, tokens, answer_edges=[tokens] if ends_answer_block else [])

    def _cache_resumable_answer(self, request: Any, tokens: int) -> None:
        """Keeps a checkpoint at each block edge, and holds the last: vLLM would free it, and evict it when short."""
        name = request.request_id
        block = self._layout.block_tokens
        cached_tokens = floor_to(tokens, self._smallest_block)
        decoding = request.num_computed_tokens >= request.num_prompt_tokens
        if decoding and self._cached_tokens.get(name) == cached_tokens:
            return self._cache_blocks(request, tokens)  # type: ignore[no-any-return]
        self._cached_tokens[name] = cached_tokens
        edge = floor_to(tokens, block)
        # A window's blocks are cached as they fill, which is before the edges that need them.
        self._cache_at(request, tokens, answer_edges=[edge - block, edge, edge + block])
        # With speculation, a hit ends some way before the last edge.
        edges = [
            at for at in {floor_to(edge - dropped_tokens(self._layout), block), edge} if at > request.num_prompt_tokens
        ]
        earlier = self._held.get(name, [])
        self._held[name] = list(self._blocks_at(request, edges))
        self._pool.touch(self._held[name])
        self._pool.free_blocks(earlier)
        if edges and min(edges) - block > request.num_prompt_tokens and self._stops:
            self.reorder(request, [min(edges) - block], last=False)

    def _cache_at(self, request: Any, tokens: int, answer_edges: list[int]) -> None:
        placed = [at for at in request.warmpod_checkpoints if at % self._layout.block_tokens == 0]
        answer_edges = [at for at in answer_edges if at > request.num_prompt_tokens]
        for kind, manager in self._managers:
            edges = placed if kind == "mamba" and self._has_own_rule else placed + answer_edges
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
