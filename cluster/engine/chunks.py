"""Where a hybrid's prefill chunks end.

A Mamba state is kept where a chunk ends. A back end on an accelerator can also export one state from inside a pass.
"""

from bisect import insort
from copy import copy
from math import lcm
from typing import Any

from vllm.v1.request import RequestStatus

from cluster.config.patching import replace_name
from cluster.config.vllm_releases import V35, installed_version, release_of
from cluster.engine.managers import is_mamba
from cluster.prefix.layout import floor_to


def guard_chunks(scheduler: Any) -> None:
    if not scheduler.need_mamba_block_aligned_split:
        return
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    mamba = [each for each in managers if is_mamba(each)]
    _split_at_true_block_edges(scheduler, mamba)
    if not scheduler.mamba_has_prefill_checkpoint_blocks:
        return
    if hasattr(mamba[0], "_select_prefill_checkpoint"):  # from vLLM 0.36, the scheduler tells the worker what to export
        _stop_at_each_checkpoint(scheduler)
        ChunkEnds(scheduler, exporting=mamba)
        return
    if any(each.num_speculative_blocks == 1 for each in mamba):
        _keep_exports_from_the_live_state(scheduler)
    if scheduler.mamba_partial_cache_hit:
        _stop_at_each_checkpoint(scheduler)
        if release_of(installed_version()) == V35:  # older ones cache a state under the first edge that it runs past
            ChunkEnds(scheduler, exporting=[])


def _split_at_true_block_edges(scheduler: Any, mamba: list[Any]) -> None:
    """The scheduler ends a hybrid's chunks by `cache_config.block_size`, which on a CPU can be the platform's default.

    Chunks that end between the true edges leave no state at a prompt's last edge, or leave an earlier one there.
    """
    replace_name(scheduler, "cache_config", copy(scheduler.cache_config))
    scheduler.cache_config.block_size = min(each.block_size for each in mamba)


def _stop_at_each_checkpoint(scheduler: Any) -> None:
    """With exports, vLLM keeps one state of a prompt: with a fine unit, the one at its end.

    Prompts that share the blocks but not the end need the state at the last block edge. The scheduler ends a chunk at
    both places when it believes that the back end cannot export (`_mamba_block_aligned_split`).
    """
    replace_name(scheduler, "mamba_has_prefill_checkpoint_blocks", False)


def _keep_exports_from_the_live_state(scheduler: Any) -> None:
    """Up to vLLM 0.35, a worker exports in any chunk that allows it, to the column before the last in its own table.

    When a chunk that is not a prompt's last ends in its second new block, a lone speculative block moves from that
    column to the last (`MambaManager.allocate_new_blocks`). The worker's table only grows, and so has it in both. The
    export would overwrite the request's own state. Such a chunk ends after its first new block here.
    """
    block: int = scheduler.cache_config.block_size

    def clip(request: Any, start: int, tokens: int) -> int:
        tokens = int(reserve(request, start, tokens))
        end = start + tokens
        first_end = floor_to(start - 1, block) + 2 * block
        if request.status == RequestStatus.RUNNING and first_end < end <= first_end + block:
            return first_end - start if end < _prefill_end(request) else tokens
        return tokens

    reserve = replace_name(scheduler, "_reserve_prefill_lookahead", clip)


class ChunkEnds:
    """Keeps a prompt's checkpoints in fewer steps than a scheduler that stops at each.

    A chunk that starts inside a block runs past that block's edge. With `exporting` managers, it also runs past its
    first checkpoint, which is exported, and ends at its second. That position is the request's `warmpod_exported`.

    Gated DeltaNet exports only a multiple of 64 tokens after a chunk's start. The checkpoint at a request's
    `warmpod_movable_tail` moves down to such a place if it would take a third step, which costs the chat's next turn
    fewer than 64 tokens.
    """

    def __init__(self, scheduler: Any, exporting: list[Any]) -> None:
        self._block = scheduler.cache_config.block_size
        self._unit = scheduler.hash_block_size
        self._alignment = scheduler.mamba_prefill_checkpoint_alignment if exporting else 0
        self._export = 0, 0  # the start of the chunk that is allocated next, and the position that it exports
        self._split = replace_name(scheduler, "_mamba_block_aligned_split", self._chunk_tokens)
        for manager in exporting:
            self._select_for(manager)

    def _chunk_tokens(self, request: Any, tokens: int, local_tokens: int = 0, external_tokens: int = 0) -> int:
        start: int = request.num_computed_tokens + local_tokens + external_tokens
        self._export = (0, 0)
        request.warmpod_exported = 0
        if start >= _prefill_end(request):
            return tokens
        limit = start + tokens
        tail = self._movable_tail(request, start)
        if tail:
            self._ask_for_export_below(tail, request, start)
        end = self._next_stop(request, start, limit)
        is_checkpoint = end < limit and end == self._next_stop(request, start, request.num_tokens)
        # With speculation, a block edge among a prompt's last tokens has no hash yet to cache a state under.
        has_hash = end <= len(request.block_hashes) * self._unit
        if is_checkpoint and has_hash and self._can_export(start, end):
            self._export = (start, end)
            request.warmpod_exported = end
            end = self._next_stop(request, end, limit)
        if end == tail and tail - (request.warmpod_exported or start) < self._alignment:
            end = self._next_stop(request, tail, limit)
        return end - start

    def _movable_tail(self, request: Any, start: int) -> int | None:
        """There is none in a request's first chunk, or after a chunk that had no room to reach a checkpoint."""
        after_checkpoint = start % self._block == 0 or start in request.warmpod_checkpoints
        if self._alignment and request.status == RequestStatus.RUNNING and after_checkpoint:
            return request.warmpod_movable_tail  # type: ignore[no-any-return]
        return None

    def _ask_for_export_below(self, tail: int, request: Any, start: int) -> None:
        """As a placed checkpoint, it also gets its entry in the attention page."""
        position = start + floor_to(tail - start, lcm(self._alignment, self._unit))
        if start < position < tail == self._next_stop(request, start, request.num_tokens):
            insort(request.warmpod_checkpoints, position)

    def _next_stop(self, request: Any, start: int, limit: int) -> int:
        """The first checkpoint after `start`, or else where a chunk may end that must not pass `limit`."""
        stop = self._vllms_stop(request, floor_to(start, self._block), limit)  # as from an edge, to pass the next one
        if stop <= start:
            stop = self._vllms_stop(request, start, limit)
        return min((at for at in request.warmpod_checkpoints if start < at < stop), default=stop)

    def _vllms_stop(self, request: Any, start: int, limit: int) -> int:
        return start + int(self._split(request, limit - start, start - request.num_computed_tokens))

    def _can_export(self, start: int, position: int) -> bool:
        """As `is_mamba_prefill_checkpoint_valid` says (v1/kv_cache_interface.py)."""
        if not self._alignment or position <= start:
            return False
        return start % self._unit == 0 and position % self._unit == 0 and (position - start) % self._alignment == 0

    def _select_for(self, manager: Any) -> None:
        def select(chunk_start: int, chunk_end: int, *args: Any) -> int:
            start, position = self._export
            if chunk_start == start < position < chunk_end:
                return position
            return int(vllms_choice(chunk_start, chunk_end, *args))

        vllms_choice = replace_name(manager, "_select_prefill_checkpoint", select)


def _prefill_end(request: Any) -> int:
    """A request that was preempted computes its answer again too."""
    return int(max(request.num_prompt_tokens, request.num_tokens - 1))
