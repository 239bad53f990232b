"""Every private name that warmpod patches, overrides, calls or reads, under the part that needs it.

A name is private unless vLLM documents it as a flag, a config field or a route. Tests hold the list to the code and to
each release, so a new release shows at once which names it has lost.
"""

import dis
from functools import lru_cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import NamedTuple

from cluster.config.vllm_releases import TESTED, V30, V32, V35, V36, Release


class PrivateName(NamedTuple):
    part: str
    module: str
    owner: str  # a class, or nothing for a name of the module itself
    attribute: str
    releases: tuple[Release, ...]  # the tested ones that have it

    @property
    def label(self) -> str:
        return ".".join(filter(None, [self.owner or self.module, self.attribute]))


ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
CORE_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
CORE_REQUEST = "vllm.v1.engine:EngineCoreRequest"
OUTPUT_PROCESSOR = "vllm.v1.engine.output_processor:OutputProcessor"
REQUEST_STATE = "vllm.v1.engine.output_processor:RequestState"
SERVED_MODELS = "vllm.entrypoints.openai.models.serving:OpenAIServingModels"
RENDERER = "vllm.renderers.base:BaseRenderer"
TOKENIZE_PARAMS = "vllm.renderers.params:TokenizeParams"
PROCESSING = "vllm.multimodal.processing.processor"
MEDIA_PROCESSOR = f"{PROCESSING}:BaseMultiModalProcessor"
PROCESSOR_INPUTS = "vllm.multimodal.processing.inputs:ProcessorInputs"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
STEP = "vllm.v1.core.sched.output:SchedulerOutput"
REQUEST = "vllm.v1.request:Request"
CACHE_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
CACHE_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheBlocks"
COORDINATORS = "vllm.v1.core.kv_cache_coordinator"
COORDINATOR = f"{COORDINATORS}:KVCacheCoordinator"
GROUP_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
GROUP_MANAGER = f"{GROUP_MANAGERS}:SingleTypeKVCacheManager"
BLOCK_POOL = "vllm.v1.core.block_pool:BlockPool"
CACHE_UTILS = "vllm.v1.core.kv_cache_utils"
BLOCK = f"{CACHE_UTILS}:KVCacheBlock"
SPECS = "vllm.v1.kv_cache_interface"
EVENTS = "vllm.distributed.kv_events"
CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1.base"
CONNECTOR = f"{CONNECTORS}:KVConnectorBase_V1"
CPU_COMMUNICATOR = "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator"
CPU_RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"
MAMBA = "vllm.model_executor.layers.mamba"

# A row is a module or `module:Class`, its names, and the releases that have them unless all do.
Row = tuple[str, str] | tuple[str, str, tuple[Release, ...]]
_TABLE: dict[str, list[Row]] = {
    "serving": [
        ("pydantic_core.core_schema", "list_schema dict_schema"),
        ("multiprocessing.process:BaseProcess", "_config"),
        ("torch.distributed.rendezvous", "TCPStore"),
        ("vllm.distributed.utils", "TCPStore"),
        ("vllm.utils.network_utils", "aiter_requires_tcp_store", (V30, V32, V35)),
        ("uvicorn:Server", "startup"),
        ("uvicorn:Config", "http_protocol_class"),
        ("vllm.entrypoints.launchers.api_server.app_state", "init_app_state"),
        ("vllm.entrypoints.cli.serve:ServeSubcommand", "validate"),
        ("vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat", "system_fingerprint"),
        ("vllm.entrypoints.launchers.cli_args", "make_arg_parser validate_parsed_serve_args", (V30, V32)),
        ("vllm.entrypoints.common.cli_args", "make_arg_parser validate_parsed_serve_args", (V35, V36)),
        ("vllm.entrypoints.chat_utils", "load_chat_template", (V30,)),
        ("vllm.renderers.chat_utils", "load_chat_template", (V32, V35, V36)),
        ("vllm.engine.arg_utils:AsyncEngineArgs", "from_cli_args create_model_config"),
        ("vllm.config:ModelConfig", "runner_type is_hybrid is_attention_free get_sliding_window get_vocab_size"),
        ("vllm.config:ModelConfig", "is_prefix_caching_supported get_pooling_task is_multimodal_model"),
        ("vllm.platforms", "current_platform"),
        ("vllm.platforms.interface:Platform", "is_cpu get_device_name device_type"),
        ("vllm.reasoning:ReasoningParserManager", "import_reasoning_parser"),
        ("vllm.tokenizers", "cached_tokenizer_from_config"),
        ("vllm.tool_parsers:ToolParserManager", "import_tool_parser"),
        ("vllm.utils.argparse_utils", "FlexibleArgumentParser"),
        (ENGINE, "vllm_config model_config get_supported_tasks errored dead_error reset_prefix_cache"),
    ],
    "external": [
        ("vllm.envs", "VLLM_USE_RUST_FRONTEND"),
        ("vllm.utils.argparse_utils:FlexibleArgumentParser", "load_config_file"),
        (ENGINE, "shutdown"),
        ("uvicorn:Server", "capture_signals"),
    ],
    "isolation": [
        (ENGINE, "engine_core generate encode"),
        ("vllm.config:VllmConfig", "_resolve_mm_embedding_inputs"),
        (CORE_CLIENT, "add_request_async"),
        (CORE_REQUEST, "cache_salt params trace_headers request_id external_req_id"),
        ("vllm.sampling_params:SamplingParams", "skip_reading_prefix_cache extra_args"),
        ("vllm.pooling_params:PoolingParams", "skip_reading_prefix_cache"),
        ("vllm.outputs:RequestOutput", "num_cached_tokens prompt_token_ids outputs"),
        ("vllm.outputs:CompletionOutput", "token_ids logprobs"),
        ("vllm.logprobs:Logprob", "logprob"),
        ("vllm.outputs:PoolingRequestOutput", "num_cached_tokens prompt_token_ids outputs"),
        ("vllm.outputs:PoolingOutput", "data"),
    ],
    "media_isolation": [
        (ENGINE, "renderer"),
        (RENDERER, "mm_processor _mm_executor _executor"),
        ("concurrent.futures:Executor", "submit"),
        (PROCESSOR_INPUTS, "get_mm_hashes mm_data_items mm_uuid_items hf_processor_mm_kwargs media_io_kwargs"),
        ("vllm.multimodal.parse:ModalityDataItems", "get_all_items_for_hash"),
        ("vllm.multimodal.media.base:MediaWithBytes", "original_bytes"),
    ],
    "adapters": [
        (ENGINE, "add_lora remove_lora output_processor"),
        (OUTPUT_PROCESSOR, "request_states"),
        (CORE_REQUEST, "lora_request"),
        ("vllm.lora.request:LoRARequest", "lora_int_id base_model_name is_3d_lora_weight"),
        (SERVED_MODELS, "lora_requests is_base_model"),
        ("vllm.entrypoints.openai.models.api_router", "models"),
    ],
    "cpu_fixes": [
        ("torch.cpu", "_init_amx"),
        ("vllm._custom_ops", "causal_conv1d_fwd_cpu", (V30, V32)),
        ("vllm._cpu_ops", "causal_conv1d_fwd_cpu", (V35, V36)),
        (f"{MAMBA}.abstract:MambaBase", "get_kv_cache_spec", (V30, V32, V36)),
        (f"{MAMBA}.abstract:MambaBase", "get_cache_checkpoint_alignment", (V35, V36)),
        (f"{MAMBA}.mamba_mixer2", "MambaMixer2"),
    ],
    "cpu_pipeline": [
        (CPU_RUNNER, "sync_and_gather_intermediate_tensors intermediate_tensors max_num_tokens", (V30, V32)),
        ("vllm.model_executor.models.interfaces:SupportsPP", "make_empty_intermediate_tensors"),
    ],
    "cpu_experts": [
        (CPU_COMMUNICATOR, "all_gatherv reduce_scatterv all_gather all_reduce world_size rank_in_group"),
        ("vllm.model_executor.layers.fused_moe.experts.cpu_moe:CPUUnquantizedExperts", "apply"),
    ],
    "ranks": [
        (CORE_CLIENT, "core_engines _call_utility_async"),
        (CORE_REQUEST, "data_parallel_rank"),
        ("vllm.v1.engine.core:EngineCore", "reset_prefix_cache"),
    ],
    "hook": [
        (SCHEDULER, "parallel_config"),
        ("vllm.config:ParallelConfig", "data_parallel_index"),
        ("vllm.config:SchedulerConfig", "get_scheduler_cls"),
        ("vllm.v1.engine.core:EngineCore", "scheduler"),
        (CORE_CLIENT, "call_utility_async"),
        (SCHEDULER, "add_request schedule update_from_output reset_prefix_cache get_num_unfinished_requests"),
        (SCHEDULER, "vllm_config _mamba_block_aligned_split _request_remaining_blocks"),
        ("vllm.config:KVTransferConfig", "is_kv_consumer"),
        (REQUEST, "num_computed_tokens num_tokens"),
        (STEP, "total_num_scheduled_tokens num_scheduled_tokens"),
        ("vllm.v1.engine:EngineCoreOutputs", "outputs"),
        ("vllm.v1.engine:EngineCoreOutput", "request_id prefill_stats"),
        ("vllm.v1.metrics.stats:PrefillStats", "num_prompt_tokens num_local_cached_tokens num_external_cached_tokens"),
    ],
    "guards": [
        (SCHEDULER, "kv_cache_manager cache_config need_mamba_block_aligned_split"),
        (SCHEDULER, "mamba_partial_cache_hit mamba_has_prefill_checkpoint_blocks"),
        (SCHEDULER, "_mamba_block_aligned_split hash_block_size"),
        (SCHEDULER, "_reserve_prefill_lookahead", (V30, V32, V35)),
        (SCHEDULER, "mamba_prefill_checkpoint_alignment"),
        (f"{GROUP_MANAGERS}:MambaManager", "num_speculative_blocks"),
        (f"{GROUP_MANAGERS}:MambaManager", "keep_decode_resume_state", (V35, V36)),
        (f"{GROUP_MANAGERS}:MambaManager", "_select_prefill_checkpoint", (V36,)),
        ("vllm.v1.request:RequestStatus", "RUNNING"),
        (REQUEST, "status"),
        (CACHE_MANAGER, "coordinator allocate_slots get_blocks"),
        (CACHE_BLOCKS, "blocks"),
        (COORDINATOR, "single_type_managers"),
        (GROUP_MANAGERS, "MambaManager"),
        (GROUP_MANAGER, "block_size"),
        (REQUEST, "request_id num_computed_tokens num_prompt_tokens num_tokens"),
    ],
    "load": [
        (SCHEDULER, "kv_cache_manager running"),
        (CACHE_MANAGER, "coordinator block_pool"),
        (COORDINATOR, "single_type_managers"),
        (GROUP_MANAGER, "block_size"),
        (BLOCK_POOL, "get_num_free_blocks get_usage cached_block_hash_to_block num_gpu_blocks"),
        (REQUEST, "num_computed_tokens prefill_stats num_preemptions"),
        ("vllm.v1.metrics.stats:PrefillStats", "num_cached_tokens"),
    ],
    "prediction": [
        (SCHEDULER, "kv_cache_manager cache_config block_size hash_block_size kv_event_publisher connector"),
        (SCHEDULER, "num_hash_lookahead_tokens", (V35, V36)),
        (STEP, "scheduled_cached_reqs"),
        ("vllm.v1.core.sched.output:CachedRequestData", "req_ids num_computed_tokens"),
        (SCHEDULER, "prefix_replay_tokens", (V32, V35, V36)),
        (CACHE_MANAGER, "coordinator block_pool enable_caching kv_cache_config take_events"),
        (COORDINATORS, "eagle_proof_margin", (V32,)),
        (COORDINATOR, "single_type_managers find_longest_cache_hit"),
        (f"{COORDINATORS}:UnitaryKVCacheCoordinator", "block_size"),
        (f"{COORDINATORS}:HybridKVCacheCoordinator", "_cache_hit_alignment_tokens attention_groups"),
        (f"{COORDINATORS}:SpecGroup", "group_ids", (V30, V32)),
        (f"{SPECS}:PrefixLookupGroup", "group_ids", (V35, V36)),
        (GROUP_MANAGERS, "FullAttentionManager MambaManager SlidingWindowManager ChunkedLocalAttentionManager"),
        (GROUP_MANAGERS, "DFlashSlidingWindowManager", (V35, V36)),
        (GROUP_MANAGER, "block_size find_longest_cache_hit"),
        (GROUP_MANAGER, "kv_cache_spec use_eagle", (V30, V32)),
        (GROUP_MANAGER, "manager_config sliding_window_reach", (V35, V36)),
        (f"{SPECS}:ManagerConfig", "params", (V35, V36)),
        (f"{SPECS}:SlidingWindowSpec", "sliding_window", (V30, V32)),
        (f"{SPECS}:ChunkedLocalAttentionSpec", "attention_chunk_size", (V30, V32)),
        (f"{SPECS}:KVCacheConfig", "kv_cache_groups"),
        (BLOCK_POOL, "blocks cached_block_hashes_by_block enable_kv_cache_events"),
        (BLOCK, "block_hash block_id"),
        (CACHE_UTILS, "init_none_hash NONE_HASH get_request_block_hasher get_group_id get_block_hash"),
        (EVENTS, "KVEventBatch AllBlocksCleared"),
        (f"{EVENTS}:EventBatch", "events"),
        (f"{EVENTS}:EventPublisher", "publish"),
        (f"{EVENTS}:BlockStored", "block_hashes medium group_idx"),
        (f"{EVENTS}:BlockRemoved", "block_hashes medium group_idx"),
        (REQUEST, "block_hashes sampling_params kv_cache_report_mode"),
        ("vllm.lora.request", "LoRARequest"),
        ("vllm.utils.hashing", "sha256_cbor"),
    ],
    "steering": [
        (SCHEDULER, "_reserve_prefill_lookahead", (V30, V32, V35)),
        (SCHEDULER, "_clip_prefill_chunk_end", (V36,)),
        (SCHEDULER, "_free_blocks finished_recving_kv_req_ids"),
        (SCHEDULER, "async_kv_waiting", (V35, V36)),
        (SCHEDULER, "policy requests waiting max_num_scheduled_tokens scheduler_config"),
        ("vllm.v1.core.sched.request_queue:RequestQueue", "add_request remove_requests"),
        (COORDINATOR, "cache_blocks"),
        (GROUP_MANAGER, "cache_blocks req_to_blocks"),
        (BLOCK_POOL, "free_block_queue get_cached_block"),
        (f"{CACHE_UTILS}:FreeKVCacheBlockQueue", "remove prepend_n append_n"),
        (BLOCK, "ref_cnt"),
        ("vllm.v1.request:RequestStatus", "WAITING RUNNING PREEMPTED"),
        (REQUEST, "request_id status trace_headers num_computed_tokens num_prompt_tokens"),
        (REQUEST, "mm_features sampling_params pooling_params"),
        ("vllm.multimodal.inputs:MultiModalFeatureSpec", "mm_position"),
        ("vllm.multimodal.inputs:PlaceholderRange", "offset length"),
    ],
    "classes": [
        (SCHEDULER, "_preempt_request _free_blocks running waiting reset_preempted_req_ids requires_kv_delivery"),
        (SCHEDULER, "max_num_running_reqs num_waiting_for_streaming_input"),
        (SCHEDULER, "max_num_active_reqs kv_holding_waiting", (V32, V35, V36)),
        (SCHEDULER, "skipped_waiting", (V30,)),
        ("vllm.v1.core.sched.request_queue:RequestQueue", "prepend_request"),
        ("vllm.v1.request:RequestStatus", "WAITING_FOR_REMOTE_KVS WAITING_FOR_STREAMING_REQ"),
        (REQUEST, "priority is_prefill_chunk num_preemptions"),
        (CACHE_MANAGER, "watermark_blocks"),
        (COORDINATOR, "get_num_blocks_to_allocate"),
        (BLOCK_POOL, "free_blocks touch"),
        (BLOCK, "block_hash is_null"),
        ("vllm.v1.metrics.stats:RequestStateStats", "num_preemptions num_generation_tokens"),
    ],
    "owners": [
        (SCHEDULER, "_free_blocks requests"),
        ("vllm.v1.core.kv_cache_manager:KVCacheManager", "allocate_slots"),
        (BLOCK_POOL, "get_new_blocks evict_blocks get_cached_block free_block_queue num_gpu_blocks"),
        ("vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue", "popleft_n prepend_n append_n remove num_free_blocks"),
        (BLOCK, "block_id ref_cnt"),
        (REQUEST, "request_id trace_headers num_computed_tokens num_prompt_tokens"),
    ],
    "pool": [
        (SCHEDULER, "recompute_kv_load_failures defer_block_free"),
        ("vllm.config:VllmConfig", "max_concurrent_batches"),
        ("vllm.config:ParallelConfig", "node_rank_within_dp nnodes_within_dp"),
        ("vllm.config:KVTransferConfig", "is_kv_producer"),
        (CONNECTORS, "KVConnectorMetadata KVConnectorTransferResults"),
        (f"{CONNECTORS}:KVConnectorWorkerMetadata", "aggregate"),
        (f"{CONNECTORS}:SupportsHMA", "request_finished_all_groups"),
        (CONNECTOR, "_vllm_config _kv_cache_config _kv_cache_manager _get_connector_metadata requires_kv_delivery"),
        (CONNECTOR, "on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta"),
        (CONNECTOR, "update_connector_output has_pending_push_work has_pending_block_frees shutdown"),
        (CONNECTOR, "register_kv_caches start_load_kv get_transfer_results build_connector_worker_meta"),
        (CONNECTOR, "wait_for_layer_load save_kv_layer wait_for_save"),
        (CONNECTOR, "bind_connector_metadata"),
        (CONNECTOR, "supports_transfer_polling may_load_async", (V35, V36)),
        (CACHE_MANAGER, "get_num_cached_tokens", (V35, V36)),
        ("vllm.model_executor.layers.attention_layer_base:AttentionLayerBase", "get_attn_backend"),
        ("vllm.envs", "environment_variables VLLM_USE_MODELSCOPE"),
        ("vllm.distributed.parallel_state", "get_world_group"),
        ("vllm.distributed.parallel_state:GroupCoordinator", "rank"),
        ("vllm.v1.outputs:KVConnectorOutput", "kv_connector_worker_meta failed_recving"),
        (STEP, "scheduled_new_reqs kv_connector_block_state"),
        ("vllm.v1.core.sched.output:NewRequestData", "req_id num_computed_tokens"),
        ("vllm.v1.core.sched.output:KVConnectorBlockState", "boundary_state_offloads"),
        (CACHE_MANAGER, "get_blocks"),
        (CACHE_BLOCKS, "blocks"),
        (BLOCK_POOL, "touch free_blocks"),
        (BLOCK, "is_null block_hash_num_tokens"),
        (f"{SPECS}:KVCacheConfig", "num_blocks"),
        (f"{SPECS}:KVCacheGroupSpec", "layer_names kv_cache_spec", (V30, V32)),
        (f"{SPECS}:KVCacheGroup", "layer_names kv_cache_specs", (V35, V36)),
        (REQUEST, "request_id trace_headers num_computed_tokens num_prompt_tokens num_tokens shared_prefix_boundary"),
        (REQUEST, "skip_reading_prefix_cache", (V30, V32)),
        (REQUEST, "skip_reading_external_kv", (V35, V36)),
        ("vllm.v1.metrics.stats:PrefillStats", "num_cached_tokens num_cache_creation_tokens"),
        ("vllm.sampling_params:SamplingParams", "max_tokens min_tokens"),
    ],
    "flow": [
        (ENGINE, "output_processor"),
        (CORE_CLIENT, "get_output_async"),
        (CORE_REQUEST, "sampling_params"),
        (OUTPUT_PROCESSOR, "request_states"),
        ("vllm.sampling_params:SamplingParams", "max_tokens"),
        ("vllm.v1.engine:EngineCoreOutputs", "timestamp engine_index"),
    ],
    "metering": [
        (ENGINE, "output_processor"),
        (OUTPUT_PROCESSOR, "request_states"),
        (CORE_REQUEST, "lora_request"),
        (REQUEST_STATE, "prompt_len num_cached_tokens num_cache_creation_tokens is_prefilling detokenizer stats"),
        ("vllm.v1.engine.detokenizer:IncrementalDetokenizer", "num_output_tokens"),
        ("vllm.v1.metrics.stats:RequestStateStats", "queued_ts scheduled_ts first_token_ts last_token_ts"),
    ],
    "handed_ids": [
        (ENGINE, "renderer"),
        (RENDERER, "tokenizer _tokenize_singleton_prompt_async"),
        ("vllm.renderers.hf", "HfRenderer"),
        (TOKENIZE_PARAMS, "truncate_prompt_tokens pad_prompt_tokens add_special_tokens apply_pre_tokenization"),
        (TOKENIZE_PARAMS, "return_token_offsets"),
    ],
    "images": [
        (RENDERER, "_process_multimodal _process_multimodal_async"),
        (MEDIA_PROCESSOR, "_cached_apply_hf_processor _apply_prompt_updates _recompute_cached_prompt_update"),
        (MEDIA_PROCESSOR, "_postprocess_prompt info"),
        (f"{PROCESSING}:MultiModalProcessingInfo", "hashes prompt_updates", (V30,)),
        (f"{PROCESSING}:MultiModalProcessingResult", "hashes prompt_updates", (V32, V35, V36)),
        (f"{PROCESSING}:ResolvedPromptUpdate", "mode target content"),
        (f"{PROCESSING}:PromptUpdateDetails", "full"),
        (f"{PROCESSING}:PlaceholderFeaturesInfo", "item_idx start_idx length"),
        (PROCESSING, "UpdateMode"),
        ("vllm.multimodal.processing.context", "TimingContext"),
        ("vllm.multimodal.processing.context:BaseProcessingInfo", "parse_mm_data"),
        ("vllm.multimodal.media.connector:MediaConnector", "load_from_url load_from_url_async allowed_media_domains"),
        ("vllm.utils.torch_utils", "set_default_torch_num_threads"),
    ],
    "resume": [
        (ENGINE, "output_processor"),
        (CORE_REQUEST, "sampling_params prompt_token_ids"),
        (OUTPUT_PROCESSOR, "process_outputs"),
        ("vllm.sampling_params:SamplingParams", "clone max_tokens min_tokens num_logprobs"),
        ("vllm.v1.engine:EngineCoreOutput", "new_token_ids"),
        ("vllm.v1.engine:EngineCoreOutput", "new_logprobs", (V30, V32, V35)),
        ("vllm.v1.engine:EngineCoreOutputs", "packed_logprobs", (V36,)),
        ("vllm.v1.outputs", "LogprobsLists"),
    ],
    "stored_responses": [
        ("vllm.entrypoints.openai.responses.api_router", "responses"),
        (
            "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses",
            "response_store msg_store event_store background_tasks",
        ),
    ],
    "suspects": [
        (CORE_CLIENT, "resources"),
        ("vllm.v1.engine.core_client:BackgroundResources", "validate_alive engine_dead"),
    ],
    "clean_metrics": [
        (ENGINE, "logger_manager"),
        ("vllm.v1.metrics.loggers:StatLoggerManager", "record"),
    ],
    "dry_run": [
        ("vllm.entrypoints.launchers.api_server.routers", "register_api_routers"),
        ("vllm.engine.protocol:EngineClient", "errored input_processor check_admission is_tracing_enabled"),
        ("vllm.engine.protocol:EngineClient", "add_lora generate encode"),
        ("vllm.lora.request:LoRARequest", "lora_name lora_path"),
        (SERVED_MODELS, "lora_requests"),
        ("vllm.entrypoints.openai.models.api_router", "models"),
        ("vllm.platforms.cpu", "CpuPlatform"),
        ("vllm.platforms.interface:Platform", "is_unspecified check_and_update_config"),
        ("vllm.pooling_params:PoolingParams", "clone verify"),
        ("vllm.renderers.hf", "HfRenderer safe_apply_chat_template"),
        (RENDERER, "tokenizer"),
        ("vllm.renderers.hf:HfRenderer", "_apply_chat_template_async render_messages_async"),
        ("vllm.entrypoints.openai.chat_completion.protocol", "ChatCompletionRequest"),
        ("vllm.entrypoints.anthropic.protocol", "AnthropicCountTokensRequest"),
        ("vllm.entrypoints.anthropic.serving:AnthropicServingMessages", "to_chat_completion_request"),
        ("vllm.entrypoints.anthropic.serving:AnthropicServingMessages", "_merge_inline_system"),
        ("vllm.entrypoints.anthropic.api_router", "messages"),
        ("vllm.entrypoints.openai.responses.protocol", "ResponsesRequest"),
        ("vllm.entrypoints.openai.responses.protocol:ResponsesRequest", "input instructions"),
        ("vllm.entrypoints.openai.responses.utils", "construct_input_messages should_continue_final_message"),
        ("vllm.renderers.registry", "renderer_from_config"),
    ],
}

# Without one of these classes a pod is routed by load, and without the attribute the rule is vLLM's.
ASCEND_PATCHES = "vllm_ascend.patch.platform"
_ASCEND_TABLE: list[Row] = [
    (f"{ASCEND_PATCHES}.patch_kv_cache_coordinator", "AscendHybridKVCacheCoordinator", (V30, V35)),
    (f"{ASCEND_PATCHES}.patch_kv_cache_coordinator:AscendHybridKVCacheCoordinator", "skips_eagle_block_drop", (V30,)),
    (f"{ASCEND_PATCHES}.patch_mamba_manager", "AscendMambaManager", (V30, V35)),
]


def _names_in(part: str, place: str, attributes: str, releases: tuple[Release, ...] = TESTED) -> list[PrivateName]:
    module, _, owner = place.partition(":")
    return [PrivateName(part, module, owner, attribute, releases) for attribute in attributes.split()]


PRIVATE_NAMES = [name for part, rows in _TABLE.items() for row in rows for name in _names_in(part, *row)]
ASCEND_NAMES = [name for row in _ASCEND_TABLE for name in _names_in("prediction", *row)]


def exists(name: PrivateName) -> bool:
    try:
        module = import_module(name.module)
    except ModuleNotFoundError as error:
        if not f"{name.module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something of its own
        return False
    if not name.owner:
        return hasattr(module, name.attribute) or name.attribute in getattr(module, "__annotations__", ())
    owner = getattr(module, name.owner, None)
    if owner is None:
        return False
    return hasattr(owner, name.attribute) or any(_gives_instances(each, name.attribute) for each in owner.__mro__)


def _gives_instances(owner: type, attribute: str) -> bool:
    """Whether the class declares the attribute as a field, or one of its methods sets it on `self`."""
    if attribute in getattr(owner, "__annotations__", ()):
        return True
    methods = (each for each in vars(owner).values() if isinstance(each, FunctionType))
    codes = (getattr(method, "__wrapped__", method).__code__ for method in methods)
    return any(attribute in code.co_names and attribute in _set_on_self(code) for code in codes)


@lru_cache(maxsize=64)
def _set_on_self(code: CodeType) -> set[str]:
    stored, on_self = set(), False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR" and on_self:
            stored.add(instruction.argval)
        if instruction.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction may load two variables.
            loaded = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            on_self = loaded[-1:] == ("self",)
    return stored
