"""vLLM's real scheduler with no model behind it, of any tested release, feeding our hook's reports to our index."""

import atexit
import copy
import json
import os
import shutil
import sys
import time
from collections import Counter, deque
from dataclasses import fields
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, mkdtemp
from types import SimpleNamespace

import msgspec
import torch
import vllm
from msgspec import msgpack
from vllm.config import DeviceConfig, KVEventsConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256_cbor
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from cluster.admin.figures import POOL_FAULTS
from cluster.engine.hook import hooked
from cluster.index.schema import STORE_LAYOUT
from cluster.pod.contents import Contents
from cluster.pod.pool_args import add_pool
from cluster.pool.store.catalog import Catalog
from cluster.pool.store.names import namespace
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import DEVICE, TIERS, Holdings
from cluster.prefix.keys import prompt_keys
from cluster.protocol.hints import SCHEDULER_HINTS, SchedulerHints
from cluster.protocol.reports import POOL_VARIABLE, Hello, Report
from cluster.routing.matching import LayoutView, RestoreOptions, match_prompt
from cluster.routing.sources import choose_sources, find_copies
from tests.support.model import Workers

IS_030 = vllm.__version__.startswith("0.30")
IS_035 = hasattr(interface, "KVCacheGroup")
ON_ASCEND = "vllm_ascend" in sys.modules
CONTEXT = 1 << 19


@cache
def _base_config():
    folder = Path(mkdtemp(prefix="warmpod-test-"))
    atexit.register(shutil.rmtree, folder)
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 300}
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(model | sizes))
    config = VllmConfig(device_config=DeviceConfig(device="cpu"))
    config.model_config = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32")
    (folder / "model.safetensors").write_text("weights")
    return config


def _group(name, kind, block, span=0, export_alignment=None, draft=0):
    attention = {"block_size": block, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float32}
    state = {"block_size": block, "shapes": ((1,),), "dtypes": (torch.float32,)}
    checkpoints = {"num_speculative_blocks": draft}
    if export_alignment:
        checkpoints |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": export_alignment}
    if not IS_035:
        spec = {
            "full": lambda: interface.FullAttentionSpec(**attention),
            "mla": lambda: interface.MLAAttentionSpec(**attention),
            "window": lambda: interface.SlidingWindowSpec(**attention, sliding_window=span),
            "chunked": lambda: interface.ChunkedLocalAttentionSpec(**attention, attention_chunk_size=span),
            "mamba": lambda: interface.MambaSpec(**state, mamba_cache_mode="align", **checkpoints),
        }[kind]()
        return interface.KVCacheGroupSpec([name], spec)
    manager, params = {
        "full": (managers.FullAttentionManager, {}),
        "mla": (managers.FullAttentionManager, {}),
        "window": (managers.SlidingWindowManager, {"sliding_window": span}),
        "draft_window": (managers.DFlashSlidingWindowManager, {"sliding_window": span}),
        "chunked": (managers.ChunkedLocalAttentionManager, {"attention_chunk_size": span}),
        "mamba": (managers.MambaManager, {"enable_prefix_caching": True, **checkpoints}),
    }[kind]
    spec = interface.MambaSpec(**state) if kind == "mamba" else interface.AttentionSpec(**attention)
    return interface.KVCacheGroup.from_layers({name: manager.layer_config(spec, **params)})


def _image(item):
    position = PlaceholderRange(item.offset, item.length)
    return MultiModalFeatureSpec(data=None, modality="image", identifier=item.name, mm_position=position)


class Engine:
    """`groups` holds (kind, block) or (kind, block, span). `draft` is how many tokens speculation looks ahead.

    With `inside_pass`, a pass can write a checkpoint a multiple of `export_alignment` tokens after its start: 1 for
    Mamba2, and 64 for Gated DeltaNet. `data_parallel` is this scheduler's rank, and how many there are.
    `limits` are fields of the scheduler's config.
    """

    def __init__(
        self,
        groups,
        unit=None,
        blocks=4000,
        draft=0,
        overlap=False,
        inside_pass=False,
        hook=True,
        pool=None,
        ranks=1,
        step_tokens=256,
        data_parallel=(0, 1),
        export_alignment=1,
        workers=Workers,
        **limits,
    ):
        config = copy.deepcopy(_base_config())
        config.scheduler_config = SchedulerConfig(
            max_model_len=CONTEXT,
            is_encoder_decoder=False,
            max_num_batched_tokens=step_tokens,
            async_scheduling=overlap,
            **limits,
        )
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        config.parallel_config.data_parallel_index, data_parallel_size = data_parallel
        settings = config.cache_config
        settings.enable_prefix_caching, settings.prefix_caching_hash_algo = True, "sha256_cbor"
        settings.block_size, settings.num_gpu_blocks = min(group[1] for group in groups), blocks
        settings.prefix_match_unit = unit
        if not IS_035:
            settings.mamba_cache_mode = "align"
            managers.register_all_kvcache_specs(config)
            if draft:
                config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=draft)
                config.speculative_config.method = "eagle"
        mamba = {"export_alignment": export_alignment if inside_pass else None, "draft": draft}
        built = [_group(f"layer{index}", *group, **mamba) for index, group in enumerate(groups)]
        cache_config = interface.KVCacheConfig(blocks, [], built, prefix_cache_retention_interval=0)
        block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        self._open_books(overlap)
        if pool:
            unset = dict.fromkeys(["kv_transfer_config", "kv_offloading_size", "lora_modules", "default_mm_loras"])
            self._folder = TemporaryDirectory(prefix="warmpod-test-")
            pool = msgspec.structs.replace(pool, folder=pool.folder or self._folder.name)
            hardware = "Ascend910B3" if ON_ASCEND else "cpu"
            args = SimpleNamespace(enable_prefix_caching=True, data_parallel_size=data_parallel_size, **unset)
            add_pool(args, None, pool, hardware)
            config.kv_transfer_config = args.kv_transfer_config
            if ON_ASCEND:  # as the plugin's planner does (patch_kv_cache_utils.py)
                cache_config.kv_transfer_config = args.kv_transfer_config
            config.parallel_config.world_size = config.parallel_config.tensor_parallel_size = ranks
            self._workers = workers(config, cache_config, groups, ranks, **mamba)
        scheduler_cls = AsyncScheduler if overlap else Scheduler
        if hook:
            scheduler_cls = hooked(scheduler_cls, self._open_channel)
        config.num_hash_lookahead_tokens = draft  # read by 0.35 alone
        self.scheduler = scheduler_cls(config, cache_config, StructuredOutputManager(config), block, unit)
        if pool:
            self.scheduler.num_spec_tokens = 0  # the stand-in workers propose no drafts
        os.environ.pop(POOL_VARIABLE, None)
        kv_cache_utils.init_none_hash(sha256_cbor)
        self._hasher = kv_cache_utils.get_request_block_hasher(unit, sha256_cbor, *([draft] if IS_035 else []))

    def _open_books(self, overlap):
        self.messages, self.counts, self.store_news, self._workers = [], Counter(), [], None
        self._in_flight, self._depth = deque(), 2 if overlap else 1
        self._ids = count()
        self.hits, self.external, self.answers = {}, {}, {}
        self.prefill_steps = Counter()  # that computed a part of each request's prompt

    @property
    def faults(self):
        return {name: count for name, count in self.counts.items() if name in POOL_FAULTS}

    def take_images(self, encoder_tokens=1000):
        """The config is a text model's, which has no room for an encoder's output."""
        self.scheduler.max_num_encoder_input_tokens = encoder_tokens
        self.scheduler.encoder_cache_manager = EncoderCacheManager(encoder_tokens)
        return self

    def close(self):
        self.scheduler.connector.shutdown()
        self._workers.close()
        self._folder.cleanup()

    def _open_channel(self, rank):
        self.channel = rank
        return self._receive

    def _receive(self, message):
        message = msgpack.decode(msgpack.encode(message), type=Hello | Report)
        self.messages.append(message)
        if isinstance(message, Hello):
            self.hello = message
            self.holdings = [Holdings(message.layout, tier) for tier in TIERS] if message.layout else []
            self._contents = self.holdings and Contents(self.holdings)
        elif self.holdings:
            self.counts.update(message.counts)
            self.store_news.append(message.store_news)
            for event in message.events:
                self._contents.apply(event)

    def add(self, prompt, answer_tokens=1, hints=None, scheduler_hints=None, priority=0, **options):
        hints = {SCHEDULER_HINTS: msgspec.json.encode(scheduler_hints).decode()} if scheduler_hints else hints
        request = Request(
            str(next(self._ids)),
            list(prompt.tokens),
            SamplingParams(max_tokens=answer_tokens, ignore_eos=True, **options),
            None,
            cache_salt=prompt.salt,
            lora_request=prompt.lora and LoRARequest(prompt.lora[0], 1, prompt.lora[1]),
            block_hasher=self._hasher,
            trace_headers=hints,
            priority=priority,
            mm_features=[_image(item) for item in prompt.media],
        )
        self.answers[request.request_id] = []
        self.scheduler.add_request(request)
        return request.request_id

    def run(self, *args, **options):
        """Runs one prompt on an idle engine, and returns the scheduler's own hit."""
        request_id = self.add(*args, **options)
        self.finish()
        return self.hits[request_id]

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def finish(self):
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < deadline, "the scheduler does not finish"
            self.step()

    def step(self):
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            requests = [self.scheduler.requests[request_id] for request_id in step.num_scheduled_tokens]
            for request in requests:
                start = request.num_computed_tokens - step.num_scheduled_tokens[request.request_id]
                self.prefill_steps[request.request_id] += start < request.num_prompt_tokens
            sampled = [[] if request.is_prefill_chunk else [7] for request in requests]
            self._in_flight.append((step, sampled, self._workers and self._workers.execute(self.scheduler, step)))
            if self._workers and not requests:
                time.sleep(0.0005)  # as the engine does, for the connector's threads
            if len(self._in_flight) < self._depth and requests:
                return
        if not self._in_flight:
            return
        step, sampled, transfers = self._in_flight.popleft()
        ids = list(step.num_scheduled_tokens)
        result = {"req_ids": ids, "sampled_token_ids": sampled, "kv_connector_output": transfers and transfers()}
        if "req_id_to_index" in {field.name for field in fields(ModelRunnerOutput)}:
            result["req_id_to_index"] = {request_id: index for index, request_id in enumerate(ids)}
        for batch in self.scheduler.update_from_output(step, ModelRunnerOutput(**result)).values():
            for output in batch.outputs:
                self.answers[output.request_id] += output.new_token_ids
                if output.prefill_stats:
                    self.hits[output.request_id] = output.prefill_stats.num_cached_tokens
                    self.external[output.request_id] = output.prefill_stats.num_external_cached_tokens


class Index:
    """A router's view of engines that share a layout."""

    def __init__(self, *engines):
        self.engines = engines
        self.holders = Holders(engines[0].hello.layout)
        for place in range(len(engines)):
            self.holders.add_pod(str(place))
        self._stored, self._store = Holdings(STORE_LAYOUT), Holders(STORE_LAYOUT)
        self._catalog = Catalog(self._stored, server_of=lambda name: "store")
        self._store.add_pod("evictor")

    def keys(self, prompt):
        return prompt_keys(prompt, self.holders.layout.scheme, sha256_cbor)

    def evict_store(self, backend, budget_bytes):
        """The evictor's work."""
        for engine in self.engines:
            while engine.store_news:
                self._catalog.apply(engine.store_news.pop(0))
        backend.delete(self._catalog.evict({"store": budget_bytes}))
        self._store.apply("evictor", self._stored.take_changes())

    def _follow(self):
        for place, engine in enumerate(self.engines):
            for tier in engine.holdings:
                self.holders.apply(str(place), tier.take_changes())

    def route(self, prompt, place):
        """The hit that a router predicts for one of some peers with no store, and the pods that it names to it."""
        self._follow()
        pod, keys, peers = str(place), self.keys(prompt), self.holders.mask_of(self.holders.bit_of)
        view = LayoutView(
            self.holders, [pod], tiers={pod: RestoreOptions(self.engines[place].hello.pool.partial_hits, (), peers)}
        )
        match = match_prompt(view, keys, len(prompt.tokens))[pod].with_peers
        sources = choose_sources(view, pod, [((keys, len(prompt.tokens)), match)], Random(0))
        copies = find_copies(self.holders, keys, match.hit_tokens, pod, peers)

        def addresses(pods):
            return [self.engines[int(each)].hello.pool.peer_address for each in pods]

        scheduler_hints = SchedulerHints(
            sources=addresses(sources), holders=addresses(copies.holders), hot_tokens=copies.hot_tokens
        )
        return match.hit_tokens, scheduler_hints

    def predict(self, prompt, partial_hits=None):
        self._follow()
        keys, pool = self.keys(prompt), self.engines[0].hello.pool
        hits = self.holders.hits(keys, len(prompt.tokens))
        if pool or partial_hits is not None:
            groups = range(len(self.holders.layout.groups))
            namespaces = [namespace(pool.space, group) for group in groups] if pool and pool.space else ()
            arguments = pool.partial_hits if pool else partial_hits, self._store.masks[DEVICE][0], namespaces
            hits = self.holders.restored_hits(keys, len(prompt.tokens), hits, *arguments)
        return [hits[str(place)] for place in range(len(self.engines))]
