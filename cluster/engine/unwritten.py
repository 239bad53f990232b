"""Keeps a hit inside a block from copying a page that is not yet written.

vLLM lets a request hit attention blocks that an earlier request computes in the same step. For a hit inside a block it
copies that page first, before the step's forward pass, and so gets no contents and a wrong answer. It takes a Mamba
checkpoint that has outlived its attention. Such a request waits one step here, as vLLM has it do for a new checkpoint.
"""

from typing import Any

from cluster.config.patching import replace_name
from cluster.engine.managers import is_mamba


class UnwrittenPages:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        groups = enumerate(manager.coordinator.single_type_managers)
        self._attention = [(index, each.block_size) for index, each in groups if not is_mamba(each)]
        self.prefills: list[tuple[str, int]] = []  # this step's requests, each with the position that it starts from
        self._allocate = replace_name(manager, "allocate_slots", self._allocate_unless_unwritten)

    def _allocate_unless_unwritten(self, request: Any, num_new_tokens: int, *args: Any, **options: Any) -> Any:
        if request.num_computed_tokens >= request.num_prompt_tokens:
            return self._allocate(request, num_new_tokens, *args, **options)
        hit_tokens = options.get("num_new_computed_tokens", 0)
        if hit_tokens and self._is_unwritten(options["new_computed_blocks"].blocks, hit_tokens):
            return None
        blocks = self._allocate(request, num_new_tokens, *args, **options)
        start = request.num_computed_tokens + hit_tokens
        if blocks is not None and num_new_tokens and start < request.num_tokens - 1:
            self.prefills.append((request.request_id, start))
        return blocks

    def _is_unwritten(self, hit_blocks: Any, hit_tokens: int) -> bool:
        for request_id, start in self.prefills:
            if start >= hit_tokens:
                continue
            tables = self._manager.get_blocks(request_id).blocks
            for group, block_tokens in self._attention:
                place, inside = divmod(hit_tokens, block_tokens)
                if inside and place < len(tables[group]) and tables[group][place] is hit_blocks[group][place]:
                    return True
        return False
