"""An engine core built from a pod's flags by vLLM and the Ascend plugin themselves, on the stand-in for an NPU.

The plugin checks the config, and its worker loads the model, allocates the cache and registers it with our connector.
Steps are scheduled and never computed.
"""

import os
from itertools import accumulate
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from msgspec.structs import replace
from vllm.config import KVEventsConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import get_kv_transfer_group, kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm_ascend.compilation import acl_graph

from cluster.config.devices import profile
from cluster.config.settings import Config
from cluster.config.vllm_args import add_cache_defaults, parse_flags
from cluster.engine.connector.pool_connector import PoolConnector
from cluster.engine.hook import hooked
from cluster.pod.pool_args import add_pool
from tests.support.model import Workers
from tests.support.npu import InHostMemory
from tests.support.scheduler import Engine

CHIP = "310p" if "310P" in current_platform.get_device_name() else "910b"
ONE_RANK = {"rank": 0, "rank_in_group": 0, "world_size": 1, "ranks": [0], "is_first_rank": True, "is_last_rank": True}


def pod_args(model, flags="", pool=None):
    """As cluster/pod/configure.py makes them. Also returns the note on the pool."""
    chosen = profile(Config(model=model, device=CHIP, vllm_flags=flags).groups[0])
    args, model_config = parse_flags(model, chosen.flags)
    add_cache_defaults(args, model_config, chosen.fine_unit)
    note = add_pool(args, model_config, pool, f"{CHIP} {current_platform.get_device_name()}")
    args.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    return args, note


def checked_config(args):
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def start_core(config):
    for group in ("_WORLD", "_TP", "_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, group, mock.MagicMock(**ONE_RANK))
    # A process has one of each, and ours hold several engines.
    kv_transfer_state._KV_CONNECTOR_AGENT = acl_graph._graph_params = acl_graph._draft_graph_params = None
    config.load_config.device = "cpu"
    on_device = mock.patch.multiple(
        resolve_obj_by_qualname(config.parallel_config.worker_cls),
        _init_device=lambda worker: torch.device("cpu"),
        determine_available_memory=lambda worker: 1 << 28,
        compile_or_warm_up_model=lambda worker: mock.Mock(language_model=0, encoder=0),
    )
    # The core would freeze the heap and vLLM's view of the environment for the rest of the process.
    unfrozen = mock.patch.multiple("vllm.v1.engine.core", freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT)
    with on_device, unfrozen, InHostMemory():
        return EngineCore(config, UniProcExecutor, False)


class NpuEngine(Engine):
    def __init__(self, model, flags="", pool=None):
        self._folder = TemporaryDirectory(prefix="warmpod-test-")
        registered = mock.patch.object(
            PoolConnector, "register_kv_caches", autospec=True, side_effect=PoolConnector.register_kv_caches
        )
        with mock.patch.dict(os.environ), registered as register:
            args, self.note = pod_args(model, flags, pool and replace(pool, folder=self._folder.name))
            config = checked_config(args)
            self._open_books(config.scheduler_config.async_scheduling)
            scheduler_cls = hooked(config.scheduler_config.get_scheduler_cls(), lambda rank: self._receive)
            with mock.patch.object(type(config.scheduler_config), "get_scheduler_cls", return_value=scheduler_cls):
                core = start_core(config)
        self.scheduler, self._hasher = core.scheduler, core.request_block_hasher
        if register.called:
            self._workers = _NpuWorker(self.scheduler, kv_caches=register.call_args.args[1])


class _NpuWorker(Workers):
    """It marks and checks every byte of a token's keys and values, and of a state, in the plugin's own tensors."""

    def __init__(self, scheduler, kv_caches):
        cache_config, managers = scheduler.kv_cache_config, scheduler.kv_cache_manager.coordinator.single_type_managers
        self._aggregator, self._parts, pages = KVOutputAggregator(1), [], []
        for index, (group, manager) in enumerate(zip(cache_config.kv_cache_groups, managers, strict=True)):
            for tensor in (tensor for layer in group.layer_names for tensor in kv_caches[layer]):
                pages.append(tensor.view(torch.int16).unflatten(0, (cache_config.num_blocks, -1)))
                self._parts.append((index, manager.block_size, "Mamba" in type(manager).__name__))
        self._ranks = [(get_kv_transfer_group(), pages)]

    def _forward(self, rank, pages, tables, request, start, count):
        end = start + count
        tokens = [*request.all_token_ids, 7, 7][:end]  # with two steps in flight, the last is not yet known
        prefixes = torch.tensor(
            list(accumulate(tokens, lambda a, b: hash((a, b)), initial=hash(request.cache_salt)))[1:]
        )
        for part, (page, (group, block, is_state)) in enumerate(zip(pages, self._parts, strict=True)):
            marks, table = (prefixes + part).to(torch.int16), torch.tensor(tables[group])
            if is_state:
                assert start == 0 or (page[table[(start - 1) // block]] == marks[start - 1]).all(), "wrong state"
                page[table[(end - 1) // block]] = marks[end - 1]
                continue
            positions, kernel_block = torch.arange(end), page.shape[2]
            places = torch.stack(
                [table[positions // block], positions % block // kernel_block, positions % kernel_block]
            )
            assert (page[*places[:, :start]] == marks[:start, None, None]).all(), "wrong attention page"
            page[*places[:, start:]] = marks[start:, None, None]
