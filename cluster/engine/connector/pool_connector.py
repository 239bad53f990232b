"""vLLM's connector interface (distributed/kv_transfer/kv_connector/v1/base.py) over `Tiers` and `Mover`."""

import os
from typing import Any

from msgspec import json
from msgspec.structs import replace
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_world_group

from cluster.engine.connector.mover import Mover
from cluster.engine.connector.tiers import Tiers
from cluster.engine.connector.work import Outcome, Work
from cluster.prefix.layout import Layout
from cluster.protocol.reports import POOL_VARIABLE, PoolSettings


class PoolConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """It reads nothing from a request's `kv_transfer_params`, which any client can set."""

    requires_kv_delivery = False
    supports_transfer_polling = True  # a restore that ends during a step is then reported with that step's output

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = json.decode(os.environ[POOL_VARIABLE], type=PoolSettings)
        folder = f"{settings.folder}/pool{vllm_config.parallel_config.data_parallel_index}"
        os.makedirs(folder, exist_ok=True)
        self._settings = replace(settings, folder=folder)
        self._tiers: Tiers | None = None  # until the hook has read the layout, the connector does nothing
        self._mover: Mover | None = None

    def shutdown(self) -> None:
        for side in (self._tiers, self._mover):
            if side:
                side.close()

    # In the scheduler.

    def open_tiers(self, layout: Layout) -> Tiers:
        self._tiers = Tiers(self._settings, self._vllm_config, self._kv_cache_manager, layout)
        return self._tiers

    def open_scratch_tiers(self, layout: Layout) -> Tiers:
        """For the self-test: host memory alone, under a table that no store and no other pod hears of."""
        alone = replace(self._settings, store=None, peer_host="", disk_folder="")
        return Tiers(alone, self._vllm_config, self._kv_cache_manager, layout)

    def use_tiers(self, tiers: Tiers) -> None:
        self._tiers = tiers

    def on_new_request(self, request: Any) -> None:
        if self._tiers:
            self._tiers.add(request)

    def may_load_async(self, request: Any) -> bool:
        """With `--max-num-inflight-kv-loads`, such a request's restore starts while the batch is full."""
        if self._tiers is None:
            return False
        expected_tokens = request.warmpod_scheduler_hints.hit_tokens
        return bool(expected_tokens > self._kv_cache_manager.get_num_cached_tokens(request))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._tiers.restorer.match(request, num_computed_tokens) if self._tiers else 0
        return tokens, bool(tokens)  # always asynchronous: Mamba layers do not wait for a load

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._tiers:
            self._tiers.restorer.admit(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Work:
        return self._tiers.build_work(scheduler_output) if self._tiers else Work(0)

    def update_connector_output(self, connector_output: Any) -> None:
        if self._tiers:
            self._tiers.receive(connector_output.kv_connector_worker_meta, connector_output.failed_recving)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        if self._tiers:
            self._tiers.end(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return bool(self._tiers and self._tiers.busy)

    def has_pending_block_frees(self) -> bool:
        return bool(self._tiers and self._tiers.saver.pins_blocks)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """These views outlast a sleep, since vLLM keeps the cache's addresses (v1/worker/gpu_worker.py)."""
        # The world of a mixture of experts has the workers of all data-parallel ranks (distributed/parallel_state.py).
        ranks = self._vllm_config.parallel_config.world_size
        rank = get_world_group().rank % ranks
        layers = self._vllm_config.compilation_config.static_forward_context
        backends = {name: repr(layers[name].get_attn_backend()) for name in kv_caches.keys() & layers.keys()}
        on_scheduler_node = self._vllm_config.parallel_config.node_rank_within_dp == 0
        self._mover = Mover(self._settings, kv_caches, self._kv_cache_config, rank, ranks, backends, on_scheduler_node)

    def bind_connector_metadata(self, connector_metadata: Work) -> None:
        """A runner calls this before it queues a step's pass, and `start_load_kv` after (v1/worker/gpu/)."""
        super().bind_connector_metadata(connector_metadata)
        if self._mover:
            self._mover.start_loads(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._mover:
            self._mover.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._mover.take_restored() if self._mover else {}
        failed = {request_id for request_id, succeeded in loads.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> Outcome | None:
        return self._mover.take_outcome() if self._mover else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
