"""A stand-in for a model's workers, with the real connector. It writes pages that name the prefix they belong to, and
checks every page that a step reads, so a wrong or misplaced restore fails at once.

Like vLLM's runner, it knows only the blocks that the steps have named, and its tables only grow."""

from copy import copy
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from cluster.engine.connector import pool_connector


def _prefixes(request, end):
    tokens = [*request.all_token_ids, 7, 7][:end]  # with two steps in flight, the last is not yet known
    seed = hash((request.cache_salt, request.lora_request and request.lora_request.lora_name))
    return torch.tensor(list(accumulate(tokens, lambda a, b: hash((a, b)), initial=seed))[1:])


class Workers:
    _export_alignment = None

    def __init__(self, config, cache_config, groups, ranks, export_alignment, draft):
        self._groups, self._aggregator = groups, KVOutputAggregator(ranks)
        self._export_alignment, self._draft = export_alignment, draft
        self._ranks = []
        for rank in range(ranks):
            pages = [torch.zeros(cache_config.num_blocks, group[1], dtype=torch.int64) for group in groups]
            worker = pool_connector.PoolConnector(config, KVConnectorRole.WORKER, cache_config)
            # As in a mixture of experts, the workers of earlier data-parallel ranks come first.
            world = SimpleNamespace(rank=config.parallel_config.data_parallel_index * ranks + rank)
            with mock.patch.object(pool_connector, "get_world_group", return_value=world):
                # As a kernel with half the block size would see them.
                worker.register_kv_caches({f"layer{i}": each.view(2 * len(each), -1) for i, each in enumerate(pages)})
            self._ranks.append((worker, pages))

    def close(self):
        for worker, _ in self._ranks:
            worker.shutdown()

    @cached_property
    def _tables(self):
        return {}

    def _update_tables(self, step):
        """As `add_requests` and `update_requests` do (v1/worker/gpu/model_runner.py)."""
        for request_id in step.finished_req_ids:
            self._tables.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._tables[new.req_id] = [list(table) for table in new.block_ids]
        running = step.scheduled_cached_reqs
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if request_id in getattr(running, "resumed_req_ids", ()):  # up to vLLM 0.32
                self._tables[request_id] = [[] for _ in added]
            for table, block_ids in zip(self._tables[request_id], added or (), strict=False):
                table += block_ids

    def execute(self, scheduler, step):
        """Launches a step. What it returns gives the connector's output, and is called when the step has ended."""
        self._update_tables(step)
        outputs = []
        for rank, (worker, pages) in enumerate(self._ranks):
            worker.bind_connector_metadata(step.kv_connector_metadata)
            self._run_pass(rank, pages, scheduler, step)
            worker.start_load_kv(None)
            results = worker.get_transfer_results(step.finished_req_ids)
            output = KVConnectorOutput(finished_recving=results.finished_recving, failed_recving=results.failed_recving)
            output.kv_connector_worker_meta = worker.build_connector_worker_meta()
            # A copy, as from another process: an empty output is a shared object, and the aggregator writes to it.
            outputs.append(copy(ModelRunnerOutput.with_kv_conn_output_only(output)))
        return lambda: self._aggregator.aggregate(outputs).kv_connector_output

    def _run_pass(self, rank, pages, scheduler, step):
        for source, target in step.kv_cache_block_copies or ():
            for group_pages in pages:
                group_pages[target] = group_pages[source]
        for request_id, count in step.num_scheduled_tokens.items():
            request = scheduler.requests[request_id]
            start = request.num_computed_tokens - count
            self._forward(rank, pages, self._tables[request_id], request, start, count)
            if self._export_alignment:
                self._export(rank, pages, scheduler, step, request, start)

    def _export(self, rank, pages, scheduler, step, request, start):
        """Writes the checkpoints of a pass, after its last state as the kernels do."""
        end = request.num_computed_tokens
        for index, (kind, block, *_) in enumerate(self._groups):
            if kind != "mamba":
                continue
            table = self._tables[request.request_id][index]
            if hasattr(step, "mamba_prefill_checkpoints"):  # from vLLM 0.36, the scheduler names them
                named = (step.mamba_prefill_checkpoints or {}).get(index, {})
                offset, block_id = named.get(request.request_id, (0, 0))
            else:
                offset, column = self._derive_export(scheduler, index, start, end)
                block_id = offset and table[column]
            if block_id:
                assert offset % self._export_alignment == 0 and 0 < offset < end - start, "impossible checkpoint"
                assert block_id != table[(end - 1) // block], "a checkpoint is written to a live block"
                pages[index][block_id] = _prefixes(request, start + offset)[-1] ^ (100 * rank + index)

    def _derive_export(self, scheduler, group, start, end):
        """By the rule of vLLM's own worker. That of 0.30 is inside one model, and is left out."""
        if vllm.__version__.startswith("0.30"):
            return 0, 0
        from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

        manager = scheduler.kv_cache_manager.coordinator.single_type_managers[group]
        if hasattr(scheduler, "num_hash_lookahead_tokens"):
            speculation = {"num_hash_lookahead_tokens": scheduler.num_hash_lookahead_tokens}
        else:
            speculation = {"drop_eagle_block": scheduler.use_eagle_block_drop}
        [offset], [column] = compute_mamba_prefill_checkpoints(
            [end],
            [end - start],
            hash_block_size=scheduler.hash_block_size,
            mamba_block_size=manager.block_size,
            checkpoint_alignment=self._export_alignment,
            cache_hit_alignment_tokens=manager.cache_hit_alignment_tokens,
            **speculation,
        )
        return offset, column

    def _forward(self, rank, pages, tables, request, start, count):
        end = start + count
        prefixes = _prefixes(request, end)
        for index, (kind, block, *span) in enumerate(self._groups):
            marks, table = prefixes ^ (100 * rank + index), torch.tensor(tables[index])
            if kind == "mamba":
                assert start == 0 or pages[index][table[(start - 1) // block], 0] == marks[start - 1], "wrong state"
                last = (end - 1) // block
                pages[index][table[last]] = marks[end - 1]
                if start >= request.num_prompt_tokens:  # the states after its drafts, which are all rejected
                    pages[index][table[last + 1 : last + 1 + self._draft]] = -1
                continue
            first = (
                {"window": lambda s: max(start - s + 1, 0), "chunked": lambda s: start - start % s}[kind](*span)
                if span
                else 0
            )
            read, written = torch.arange(first, start), torch.arange(start, end)
            assert torch.equal(pages[index][table[read // block], read % block], marks[read]), f"wrong {kind} page"
            pages[index][table[written // block], written % block] = marks[written]
