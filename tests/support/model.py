"""A stand-in for a model's workers, with the real connector. It writes pages that name the prefix they belong to, and
checks every page that a step reads, so a wrong or misplaced restore fails at once."""

from copy import copy
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from cluster.engine.connector import pool_connector


class Workers:
    def __init__(self, config, cache_config, groups, ranks):
        self._groups, self._aggregator = groups, KVOutputAggregator(ranks)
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

    def execute(self, scheduler, step):
        outputs = []
        for rank, (worker, pages) in enumerate(self._ranks):
            for source, target in step.kv_cache_block_copies or ():
                for group_pages in pages:
                    group_pages[target] = group_pages[source]
            for request_id, count in step.num_scheduled_tokens.items():
                request = scheduler.requests[request_id]
                tables = scheduler.kv_cache_manager.get_block_ids(request_id)
                self._forward(rank, pages, tables, request, request.num_computed_tokens - count, count)
            worker.bind_connector_metadata(step.kv_connector_metadata)
            worker.start_load_kv(None)
            results = worker.get_transfer_results(step.finished_req_ids)
            output = KVConnectorOutput(finished_recving=results.finished_recving, failed_recving=results.failed_recving)
            output.kv_connector_worker_meta = worker.build_connector_worker_meta()
            # A copy, as from another process: an empty output is a shared object, and the aggregator writes to it.
            outputs.append(copy(ModelRunnerOutput.with_kv_conn_output_only(output)))
        return self._aggregator.aggregate(outputs).kv_connector_output

    def _forward(self, rank, pages, tables, request, start, count):
        end = start + count
        tokens = [*request.all_token_ids, 7, 7][:end]  # with two steps in flight, the last is not yet known
        seed = hash((request.cache_salt, request.lora_request and request.lora_request.lora_name))
        prefixes = torch.tensor(list(accumulate(tokens, lambda a, b: hash((a, b)), initial=seed))[1:])
        for index, (kind, block, *span) in enumerate(self._groups):
            marks, table = prefixes ^ (100 * rank + index), torch.tensor(tables[index])
            if kind == "mamba":
                assert start == 0 or pages[index][table[(start - 1) // block], 0] == marks[start - 1], "wrong state"
                pages[index][table[(end - 1) // block]] = marks[end - 1]
                continue
            first = (
                {"window": lambda s: max(start - s + 1, 0), "chunked": lambda s: start - start % s}[kind](*span)
                if span
                else 0
            )
            read, written = torch.arange(first, start), torch.arange(start, end)
            assert torch.equal(pages[index][table[read // block], read % block], marks[read]), f"wrong {kind} page"
            pages[index][table[written // block], written % block] = marks[written]
