"""The settings in which two pods may differ and still restore from each other.

A setting is harmless if it changes a cache's bytes by no more than rounding, as the size of a batch does. Every one
that is not listed here is part of a pod's identity, so a new one can keep pods apart, but cannot mix them up.
"""

# By vLLM's config class, for every tested release. A config that is named here is harmless as a whole.
_FIELDS = {
    "VllmConfig": """
        scheduler_config offload_config engram_config compilation_config optimization_level performance_mode
        watermark_config structured_outputs_config reasoning_config aux_output_config
        observability_config profiler_config logging_config watchdog_config instance_id shutdown_timeout
        kv_transfer_config kv_events_config ec_transfer_config ec_manager_config ec_events_config""",
    "ModelConfig": """
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init renderer_num_workers io_processor_plugin
        served_model_name hf_token trust_remote_code allowed_local_media_path allowed_media_domains enable_prompt_embeds
        seed generation_config override_generation_config logits_processors masked_token_ids pooler_config
        max_logprobs logprobs_mode use_fp64_gumbel return_sampling_mask enable_return_routed_experts enable_trace_replay
        enforce_eager disable_cascade_attn allow_deprecated_quantization spec_target_max_model_len is_submodel_config
        enable_sleep_mode sleep_mode_backend sleep_preserve_parameter_names sleep_mode_offload_cudagraph
        enable_nccl_comm_suspend enable_cumem_allocator checkpoint_prepare_on_startup""",
    "CacheConfig": """
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override num_gpu_blocks num_cpu_blocks
        kv_cache_size_tokens kv_cache_max_concurrency enable_extensible_kv_cache _extensible_kv_cache_resolved
        kv_offloading_size kv_offloading_backend
        user_specified_block_size user_specified_mamba_block_size _block_size_resolved prefix_cache_retention_interval
        enable_mamba_fine_grained_prefix_cache enable_mamba_shared_prefix_checkpoint""",
    "ParallelConfig": """
        data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local data_parallel_index
        data_parallel_master_ip data_parallel_master_port data_parallel_rpc_port _data_parallel_master_port_list
        data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb dp_sync_interval _coord_store_port
        data_parallel_coordinator_startup_timeout_seconds disable_nccl_for_dp_synchronization
        is_moe_model enable_expert_parallel enable_ep_weight_filter enable_eplb eplb_config expert_placement_strategy
        all2all_backend _all2all_backend_auto_one_sided mori_ep_v2 enable_elastic_ep elastic_ep_max_dp_size
        enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule enable_hc_sp
        enable_batch_sharded_sampling max_parallel_loading_workers disable_custom_all_reduce enable_shm_tensor_arena
        ray_workers_use_nsight ray_runtime_env placement_group distributed_executor_backend
        master_addr master_port node_rank nnodes world_size rank assigned_physical_gpu_ids
        numa_bind numa_bind_nodes numa_bind_cpus _numa_bind_auto distributed_timeout_seconds
        all2all_timeout_seconds
        cpu_distributed_timeout_seconds dcp_comm_backend dcp_q_replicate _allow_auto_resolve_cp_interleave_size
        _api_process_count _api_process_rank enable_fault_tolerance fault_tolerance_config""",
    "DeviceConfig": "device",
    "AttentionConfig": """
        flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph tokenspeed_mla_min_split_kv
        flex_attn_block_m flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size
        sparse_mla_prefill_workspace_factor sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens
        indexer_decode_cp""",
    "KernelConfig": """
        ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_cutedsl_warmup
        enable_jit_warmup enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup
        deepep_v2_do_cpu_sync deepep_v2_do_expand""",
    "AmdKernelsConfig": "serving_transient_gib prefill_warmup",
    "ModelShareConfig": "export port token token_file",
    "QuantSpec": "fields_set",
    "LoRAConfig": """
        max_lora_rank max_expert_lora_rank max_loras max_cpu_loras max_lora_cls_labels fully_sharded_loras
        specialize_active_lora split_k_reduction""",
    "MultiModalConfig": """
        language_model_only limit_per_prompt enable_mm_embeds interleave_mm_strings skip_mm_profiling
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
        mm_tensor_ipc mm_ipc_gpu_memory_gb mm_encoder_tp_mode mm_encoder_attn_backend
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap""",
    "SpeculativeConfig": """
        enforce_eager max_model_len num_speculative_tokens_per_batch_size prompt_lookup_max prompt_lookup_min
        disable_padded_drafter_batch use_local_argmax_reduction draft_enable_eplb resolved_draft_num_redundant_experts
        suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
        suffix_decoding_min_token_prob suffix_decoding_corpus_tokens
        rejection_sample_method synthetic_acceptance_rates synthetic_acceptance_length enable_adaptive_verification
        draft_sample_method draft_temperature_scale dspark_draft_topk draft_lm_head_quantization xpress_topc
        fly_window_size fly_entropy_threshold fly_entropy_top_k""",
}
HARMLESS_FIELDS = {config: frozenset(names.split()) for config, names in _FIELDS.items()}

# These name files, or what vLLM makes of files and of other fields. The identity has that content in their place.
_BY_CONTENT = {
    "VllmConfig": "load_config quant_config additional_config",
    "ModelConfig": """
        model model_weights revision config_format hf_config hf_config_path hf_text_config hf_overrides
        word_embeddings_untied_by_checkpoint max_model_len""",
    # A worker sets these, so the scheduler sees them only if that worker is in its own process, which it is not in a
    # data-parallel pod (`update_block_size_for_backend`, v1/worker/gpu_worker.py). The specs and the layout have them.
    "CacheConfig": """
        block_size mamba_block_size mamba_page_size_padded skip_page_size_padded
        hash_block_size cache_hit_alignment_tokens""",
    "LoRAConfig": "default_mm_loras",
    "MultiModalConfig": "mm_encoder_fp8_scale_path",
    "SpeculativeConfig": "model revision draft_load_config target_model_config target_parallel_config",
}
FIELDS_KNOWN_BY_CONTENT = {config: frozenset(names.split()) for config, names in _BY_CONTENT.items()}

# Keys of `--additional-config`, from Ascend's plugin (vllm_ascend/ascend_config.py). Its other keys decide, such as
# `enable_kv_nz`, which reorders a page's bytes and leaves its shape alone.
_ADDITIONAL_KEYS = """
    refresh enable_cpu_binding npu_op_timeout_seconds ascend_log_path dump_config dump_config_path kv_pool_range_debug
    msmonitor_use_daemon torch_npu_profiler_with_stack
    runtime_config runtime_config_path runtime_config_hot_reload runtime_report_dir runtime_dump_dir
    ascend_compilation_config ascend_warmup_config pa_shape_list mega_moe_max_tokens
    multistream_dsv4_dsa_overlap multistream_engram_overlap multistream_overlap_shared_expert
    scheduler_config enable_balance_scheduling eplb_config rejection_sampler_config dynamic_spec_config"""
HARMLESS_ADDITIONAL_KEYS = frozenset(_ADDITIONAL_KEYS.split())

# From vLLM's envs.py and Ascend's, without the prefix `VLLM_`. They say where, how much, how fast and what to log.
_VARIABLES = """
    ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN ALLOW_INSECURE_SERIALIZATION ALLOW_LONG_MAX_MODEL_LEN
    ALLOW_RUNTIME_LORA_UPDATING ALLREDUCE_USE_FLASHINFER ALLREDUCE_USE_FLASHINFER_PCIE_IPC ALLREDUCE_USE_SYMM_MEM
    API_KEY ASCEND_ENABLE_BATCH_MEMCPY ASCEND_KVPOOL_RANGE_DEBUG ASSETS_CACHE ASSETS_CACHE_MODEL_CLEAN
    AUDIO_FETCH_TIMEOUT BEAM_ALWAYS_CONSTRAIN_OUTPUT BUILD_COMMIT BUILD_PIPELINE BUILD_URL CACHE_ROOT
    CHAT_TEMPLATE_FUEL CHAT_TEMPLATE_RENDER_TIMEOUT COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD
    COMPILE_CACHE_SAVE_FORMAT COMPILE_ON_ONE_RANK COMPUTE_NANS_IN_LOGITS CONFIDENTIAL_COMPUTE CONFIGURE_LOGGING
    CONFIG_ROOT CPU_ATTN_SPLIT_KV CPU_CI_ENV CPU_KVCACHE_SPACE CPU_NUM_OF_RESERVED_CPU CPU_OMP_THREADS_BIND
    CUDAGRAPH_WARMUP_ONCE_PER_REGIME DSV41_EXPERT_COUNTS
    CUDART_SO_PATH CUDA_COMPATIBILITY_PATH CUSTOM_SCOPES_FOR_PROFILING DBO_COMM_SMS DCP_Q_REPLICATE DEBUG_DUMP_PATH
    DEBUG_LOG_API_SERVER_RESPONSE DEBUG_MFU_METRICS DEBUG_WORKSPACE DEEPEP_BUFFER_SIZE_MB
    DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE DEEPEP_LOW_LATENCY_USE_MNNVL DEEPEP_V2_ALLOW_HYBRID_MODE
    DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION DEEPEP_V2_PREFER_OVERLAP DEEP_GEMM_WARMUP DISABLE_COMPILE_CACHE
    DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION DISABLE_LOG_LOGO DISABLE_PYNCCL DISABLE_REQUEST_ID_RANDOMIZATION
    DISABLE_SHARED_EXPERTS_STREAM DISTRIBUTED_USE_SPLIT_GROUP DOCKER_BUILD_CONTEXT DO_NOT_TRACK DP_MASTER_IP
    DP_MASTER_PORT DP_RANK DP_RANK_LOCAL DP_SIZE EC_SIDE_CHANNEL_HOST EC_SIDE_CHANNEL_PORT ELASTIC_EP_DRAIN_REQUESTS
    ELASTIC_EP_SCALE_UP_LAUNCH ENABLE_COHERE_API ENABLE_CUDAGRAPH_GC ENABLE_CUDA_COMPATIBILITY ENABLE_GEMM_RS
    ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING ENABLE_INDUCTOR_MAX_AUTOTUNE ENABLE_PREGRAD_PASSES
    ENABLE_RESPONSES_API_STORE ENABLE_STARTUP_PLAN ENABLE_V1_MULTIPROCESSING ENFORCE_STRICT_TOOL_CALLING
    ENGINE_ITERATION_TIMEOUT_S ENGINE_READY_TIMEOUT_S EXECUTE_MODEL_TIMEOUT_SECONDS FASTSAFETENSORS_QUEUE_SIZE
    FLASHINFER_ALLREDUCE_BACKEND FLASHINFER_AUTOTUNE_CACHE_DIR FLASHINFER_AUTOTUNE_SKIP_OPS
    FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP
    FLASHINFER_WORKSPACE_BUFFER_SIZE FORCE_AOT_LOAD GC_DEBUG GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
    GPT_OSS_SYSTEM_TOOL_MCP_LABELS GPU_NIC_PCIE_MAPPING GPU_SYNC_CHECK HAS_FLASHINFER_CUBIN HOST_IP
    HTTP_MAX_REQUEST_BODY_SIZE HTTP_TIMEOUT_KEEP_ALIVE IMAGE_FETCH_TIMEOUT IMAGE_TAG KEEP_ALIVE_ON_ENGINE_DEATH
    KIMI_K3_GEMM_AR KIMI_K3_GEMM_RS KIMI_K3_SHARD_SP_SHARED_EXPERT KV_EVENTS_USE_INT_BLOCK_HASHES
    KV_OFFLOAD_MAX_BATCH_DESCRIPTORS LOGGING_COLOR LOGGING_CONFIG_PATH LOGGING_LEVEL LOGGING_PREFIX LOGGING_STREAM
    LOG_BATCHSIZE_INTERVAL LOG_MODEL_INSPECTION LOG_STATS_INTERVAL LOOPBACK_IP LORA_DISABLE_PDL
    LORA_ENABLE_DUAL_STREAM LORA_RESOLVER_CACHE_DIR LORA_RESOLVER_HF_REPO_LIST MAIN_CUDA_VERSION
    MARLIN_USE_ATOMIC_ADD MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_DECODE_BYTES MAX_AUDIO_DECODE_DURATION_S
    MAX_AUDIO_PREPROCESS_WORKERS MAX_BAD_WORDS_TOTAL_TOKENS MAX_COMPLETION_PROMPTS MAX_EMBED_DECODE_BYTES
    MAX_IMAGE_PIXELS MAX_MEDIA_DOWNLOAD_SIZE_MB MAX_MEDIA_PREPROCESSING_BYTES MAX_MEDIA_REQUEST_DECODE_BYTES
    MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB MAX_NUM_BAD_WORDS MAX_N_SEQUENCES MAX_STOP_STRINGS MAX_STOP_TOKEN_IDS
    MAX_TOKENIZE_TOKENS MAX_TOKENS_PER_EXPERT_FP4_MOE MEDIA_CACHE MEDIA_CACHE_MAX_SIZE_MB MEDIA_CACHE_TTL_HOURS
    MEDIA_FETCH_MAX_RETRIES MEDIA_LOADING_THREAD_COUNT MEDIA_URL_ALLOW_REDIRECTS MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    MODEL_REDIRECT_PATH MOE_LOCALIZE_BACKFILL MOE_SKIP_PADDING MOONCAKE_ABORT_REQUEST_TIMEOUT MOONCAKE_BOOTSTRAP_PORT
    MOONCAKE_CONNECTOR_TIMEOUT MOONCAKE_DISK_STAGING_USABLE_RATIO MOONCAKE_LOAD_RECV_THREADS
    MOONCAKE_STORE_SELECTIVE_LEASE MOONCAKE_STORE_TIER_LOG MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD MORI_EP_V2
    MQ_MAX_CHUNK_BYTES_MB MSGPACK_ZERO_COPY_THRESHOLD MULTI_STREAM_GEMM_TOKEN_THRESHOLD NCCL_INCLUDE_PATH
    NCCL_SO_PATH NIC_SELECTION_VARS NIXL_SIDE_CHANNEL_HOST NIXL_SIDE_CHANNEL_PORT NO_USAGE_STATS
    NVTX_SCOPES_FOR_PROFILING OBJECT_STORAGE_SHM_BUFFER_NAME P2P_HANDSHAKE_TIMEOUT_S P2P_IDLE_TIMEOUT_S P2P_MAX_PEERS
    P2P_SIDE_CHANNEL_HOST P2P_SIDE_CHANNEL_PORT P2P_TRANSFER_STALL_TIMEOUT_S PATTERN_MATCH_DEBUG PLE_CPU_OFFLOAD PORT
    PP_TRANSPORT PROCESS_NAME_PREFIX RAISE_ON_LOGIT_NANS RANDOMIZE_DP_DUMMY_INPUTS RAY_BUNDLE_INDICES
    RAY_DP_PACK_STRATEGY RAY_DP_PLACEMENT_NODE_IPS RAY_EXTRA_ENV_VARS_TO_COPY RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY
    RAY_PER_WORKER_GPUS REGEX_COMPILATION_TIMEOUT_S REPLICATE_EMBED REQUEST_BODY_LOG_LEVEL RESIDUAL_SP_MIN_TOKENS
    RINGBUFFER_WARNING_INTERVAL ROCM_ENGRAM_HIP_VMM ROCM_MOE_PADDING ROCM_MUSE_SP_MIN_TOKENS ROCM_PARALLEL_INDEX_TOPK
    ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB ROCM_SLEEP_MEM_CHUNK_SIZE
    ROCM_USE_SKINNY_GEMM RPC_BASE_PATH RUST_FRONTEND_PATH SERVER_DEV_MODE SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
    SKINNY_GEMM_MAX_WEIGHT_BYTES SKIP_MODEL_NAME_VALIDATION SKIP_P2P_CHECK SKIP_PRECOMPILED_VERSION_SUFFIX
    SKIP_VERSION_SUFFIX SPARSE_INDEXER_MAX_DECODE_LOGITS_MB SPARSE_INDEXER_MAX_LOGITS_MB STEP5_SHARD_SP_SHARED_EXPERT
    SYSTEM_START_DATE TARGET_DEVICE TOOL_JSON_ERROR_AUTOMATIC_RETRY TOOL_PARSE_REGEX_TIMEOUT_SECONDS TRACE_FUNCTION
    TRITON_FORCE_FIRST_CONFIG TRITON_JIT_WARMUP_NUM_THREADS TRITON_USE_TD TUNED_CONFIG_FOLDER USAGE_SOURCE
    USAGE_STATS_SERVER USE_AOT_COMPILE USE_BREAKABLE_CUDAGRAPH USE_BYTECODE_HOOK USE_DEEP_GEMM_TMA_ALIGNED_SCALES
    USE_DIRECT_DCP_A2A USE_DIRECT_DCP_KV_GATHER USE_DIRECT_DCP_Q_GATHER USE_EXPERIMENTAL_PARSER_CONTEXT USE_FASTOKENS
    USE_FLASHINFER_SAMPLER USE_FUSED_MOE_GROUPED_TOPK USE_FUSED_MQA_TOPK USE_LAYERNAME USE_LOCALITY_DOMAINS
    USE_MEGA_AOT_ARTIFACT USE_MODELSCOPE USE_NCCL_SYMM_MEM USE_PRECOMPILED USE_PRECOMPILED_RUST
    USE_RAY_COMPILED_DAG_CHANNEL_TYPE USE_RAY_COMPILED_DAG_OVERLAP_COMM USE_RAY_V2_EXECUTOR_BACKEND
    USE_RAY_WRAPPED_PP_COMM USE_RUST_BENCH USE_RUST_FRONTEND USE_SIMPLE_KV_OFFLOAD USE_SPINLOOP_EXT
    USE_STANDALONE_COMPILE V1_OUTPUT_PROC_CHUNK_SIZE V1_USE_OUTLINES_CACHE VIDEO_FETCH_TIMEOUT
    WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY WEIGHT_OFFLOADING_DISABLE_UVA WORKER_MULTIPROC_METHOD
    WORKER_SHUTDOWN_TIMEOUT_SECONDS WSL2_ENABLE_PIN_MEMORY XGRAMMAR_CACHE_MB XLA_CACHE_PATH XLA_CHECK_RECOMPILATION
    XPU_ENABLE_XPU_GRAPH XPU_FORCE_N_CONTIG_WEIGHT XPU_PP_MICROBATCH XPU_USE_SAMPLER_KERNEL ZENTORCH_WEIGHT_PREPACK"""
HARMLESS_VARIABLES = frozenset(f"VLLM_{name}" for name in _VARIABLES.split())
