"""Which pods share a space. test_other_release.py runs this on the other releases."""

import copy
import dataclasses
import importlib.metadata
import os
import shutil
import sys
import typing
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import vllm.config
import vllm.envs
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from cluster.config.vllm_args import FlexibleArgumentParser
from cluster.engine.connector import hash_exclusions as harmless
from cluster.engine.connector import identity, mover
from cluster.engine.connector.weights import UnknownWeights
from cluster.engine.connector.work import RankMemory
from cluster.protocol.reports import PoolSettings
from tests.scheduler.test_pool import FULL, PROMPT, pod  # noqa: F401
from tests.support.scheduler import _base_config

# Each can change what a cache's bytes are or where they lie, or is not known to be harmless.
DECIDING = {
    "VllmConfig": """
        model_config cache_config parallel_config device_config attention_config mamba_config kernel_config lora_config
        speculative_config diffusion_config weight_transfer_config num_hash_lookahead_tokens model_share_config""",
    "ModelConfig": """
        runner convert dtype code_revision quantization quantization_config disable_sliding_window
        model_class_overrides model_impl multimodal_config""",
    "QuantizationConfigArgs": "linear moe ignore targets",
    "QuantSpec": "weight activation hadamard_size",
    "CacheConfig": """
        effective_attention_block_size prefix_match_unit
        enable_prefix_caching prefix_caching_hash_algo kv_cache_layout cache_dtype kv_cache_dtype_skip_layers
        is_attention_free sliding_window sliding_window_cache_dtype swa_bounded_replay kv_sharing_fast_prefill
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode
        use_replayssm replayssm_buffer_len use_kda_recoverssm""",
    "ParallelConfig": """
        tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size
        cp_kv_cache_interleave_size dcp_kv_cache_interleave_size worker_cls sd_worker_cls worker_extension_cls""",
    "DeviceConfig": "device_type",
    "AttentionConfig": """
        backend backend_per_kind flash_attn_version use_trtllm_attention trtllm_ragged_backend mla_prefill_backend
        minimax_m3_msa_decode_backend minimax_m3_indexer_cp disable_flashinfer_q_quantization
        use_prefill_query_quantization indexer_kv_dtype indexer_logits_dtype indexer_sparse_logits hisparse_config
        use_non_causal sparse_mla_force_mqa flashinfer_paged_backend""",
    "HiSparseConfig": "device_buffer_size eager_host_mirror auto_total_host_mem_gib",
    "MambaConfig": "backend prefill_backend enable_stochastic_rounding stochastic_rounding_philox_rounds ssu_algorithm",
    "KernelConfig": """
        moe_backend linear_backend linear_backend_per_quant sparse_indexer_topk_backend monokernel
        step5_attention_backend flashinfer_sparse_mla_kernel rdna_hybrid_w4a16_prefill_dequant
        b12x_moe_uncompressed_scales amd_kernels""",
    "AmdKernelsConfig": "enabled disabled_routes indexer_max_ctx",
    "ModelShareConfig": "peers ranks_per_node fallback",
    "LoRAConfig": """
        lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora enable_mixed_moe_lora_format
        enable_moe_shared_loras""",
    "MultiModalConfig": """
        media_io_kwargs mm_processor_kwargs mm_device_do_normalize mm_hasher_algorithm mm_encoder_only
        mm_encoder_attn_dtype video_pruning_rate video_pruning_method allow_missing_mm_embeddings""",
    "SpeculativeConfig": """
        method custom_method speculator_options num_speculative_tokens parallel_drafting use_heterogeneous_vocab
        draft_model_config draft_parallel_config subfolder code_revision quantization kv_cache_dtype attention_backend
        moe_backend tensor_parallel_size draft_tensor_parallel_size draft_decode_context_parallel_size
        index_share_for_mtp_iteration disable_eagle_block_drop prefill_context_kv_only
        prefill_skip_draft_verification""",
    "DiffusionConfig": "canvas_length max_denoising_steps model_options",
    "DiffusionModelOptions": "",
    "WeightTransferConfig": "backend",
}
DECIDING_VARIABLES = """
    ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE B12X_MOE_FP4_FORCE_A16 BATCH_INVARIANT
    BLOCKSCALE_FP8_GEMM_FLASHINFER CPU_INT4_W4A8 DEEPEPLL_NVFP4_DISPATCH DISABLED_KERNELS
    ENABLE_FLA_PACKED_RECURRENT_DECODE ENABLE_HPC_OPS FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
    FLOAT32_MATMUL_PRECISION FP8_MOE_REQUANT FP8_MOE_REQUANT_ACT GDN_DECODE_KERNEL HUMMING_INPUT_QUANT_CONFIG
    HUMMING_MOE_GEMM_TYPE HUMMING_ONLINE_QUANT_CONFIG HUMMING_USE_F16_ACCUM KIMI_K3_AUX_ATTN_RES_STREAM
    KIMI_K3_HYBRID_EP_MOE KIMI_K3_LOW_LATENCY_DECODE ROCM_VIT_FP8_PAD_HEAD_DIM
    KV_CACHE_LAYOUT MARLIN_INPUT_DTYPE MEDIA_CONNECTOR MLA_DISABLE MOE_ROUTING_SIMULATION_STRATEGY MOE_USE_DEEP_GEMM
    MXFP4_EMULATION_DEQUANT_AT_LOAD MXFP8_EMULATION_DEQUANT_AT_LOAD PLUGINS PP_LAYER_PARTITION RELOAD_MODE
    ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS ROCM_AITER_MLA_ASM_PADDING
    ROCM_AITER_MLA_DCP_VERIFY ROCM_AITER_MOE_DISPATCH_POLICY ROCM_FP8_MFMA_PAGE_ATTN ROCM_FP8_PADDING
    ROCM_MONO_DECODE ROCM_MUSE_MOE_ONLINE_QUANT ROCM_MUSE_MOE_REDUCE_DTYPE ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16
    ROCM_QUICK_REDUCE_QUANTIZATION ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB ROCM_SHUFFLE_KV_CACHE_LAYOUT
    ROCM_USE_AITER ROCM_USE_AITER_CUSTOM_AR ROCM_USE_AITER_FLYDSL_SPARSE_MLA ROCM_USE_AITER_FP4BMM
    ROCM_USE_AITER_FP4_ASM_GEMM ROCM_USE_AITER_FP8BMM ROCM_USE_AITER_FUSION_SHARED_EXPERTS ROCM_USE_AITER_LINEAR
    ROCM_USE_AITER_LINEAR_HIPBMM ROCM_USE_AITER_MHA ROCM_USE_AITER_MLA ROCM_USE_AITER_MOE
    ROCM_USE_AITER_MOE_A4W4_DSV4 ROCM_USE_AITER_MOE_SITUV2 ROCM_USE_AITER_MOE_SITUV2_A8W4 ROCM_USE_AITER_RMSNORM
    ROCM_USE_AITER_TRITON_GEMM ROCM_USE_AITER_TRITON_ROPE ROCM_USE_AITER_TRITON_SPARSE_MLA
    ROCM_USE_AITER_UNIFIED_ATTENTION SSM_CONV_STATE_LAYOUT STRICT_QUANT_SCHEME TEST_FORCE_LOAD_FORMAT
    TPU_USING_PATHWAYS USE_DEEP_GEMM USE_DEEP_GEMM_E8M0 USE_FLASHINFER_MOE_INT4 USE_HW_AGNOSTIC USE_OINK_OPS
    USE_TRITON_AWQ USE_V2_MODEL_RUNNER VIDEO_LOADER_BACKEND XLA_USE_SPMD XPU_INC_WNA16_BACKEND XPU_SUPPORT_FP8_QUERY"""
COMMIT, NEWER_COMMIT = "1" * 40, "2" * 40


def configs_in(annotation):
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return [annotation] if annotation.__module__.startswith("vllm.config") else []
    return [config for part in typing.get_args(annotation) for config in configs_in(part)]


def reached_fields(config):
    """Each field that an identity would hold, as (class, name)."""
    left_out = {*harmless.HARMLESS_FIELDS.get(config.__name__, ())}
    left_out |= {*harmless.FIELDS_KNOWN_BY_CONTENT.get(config.__name__, ())}
    for field in dataclasses.fields(config):
        if field.name not in left_out:
            yield config.__name__, field.name
            for inner in configs_in(field.type):
                yield from reached_fields(inner)


def unclassed(config):
    return sorted({pair for pair in reached_fields(config) if pair[1] not in DECIDING.get(pair[0], "").split()})


def test_every_field_of_vllms_configs_is_classed_as_deciding_or_harmless():
    assert not unclassed(VllmConfig), "Read what each does. Add it to DECIDING, or to connector/harmless.py."
    reached = set(reached_fields(VllmConfig))
    assert {"QuantSpec", "MultiModalConfig", "SpeculativeConfig", "LoRAConfig"} <= {config for config, _ in reached}
    for config, names in DECIDING.items():
        left_out = [*harmless.HARMLESS_FIELDS.get(config, ()), *harmless.FIELDS_KNOWN_BY_CONTENT.get(config, ())]
        assert not set(names.split()).intersection(left_out)


def test_a_field_of_a_later_release_fails_that_test_and_keeps_pods_apart_meanwhile():
    later = dataclasses.make_dataclass("CacheConfig", ["num_gpu_blocks", "novel"])
    assert unclassed(later) == [("CacheConfig", "novel")]
    assert identity.deciding_fields(later(1, "a")) == identity.deciding_fields(later(2, "a"))
    assert identity.deciding_fields(later(1, "a")) != identity.deciding_fields(later(1, "b"))


def test_every_variable_of_vllm_is_classed_as_deciding_or_harmless():
    deciding = {f"VLLM_{name}" for name in DECIDING_VARIABLES.split()}
    declared = {name for name in vllm.envs.environment_variables if name.startswith("VLLM_")}
    unclassed_names = declared - deciding - harmless.HARMLESS_VARIABLES
    assert not unclassed_names, "Read what each does. Add it to DECIDING_VARIABLES, or to connector/harmless.py."
    assert not deciding & harmless.HARMLESS_VARIABLES


def test_a_variable_of_a_later_release_keeps_pods_apart(monkeypatch):
    before = space()
    monkeypatch.setitem(vllm.envs.environment_variables, "VLLM_NOVEL", lambda: None)
    assert space() == before
    monkeypatch.setenv("VLLM_NOVEL", "1")
    assert space() != before


def space(changes=None, adapters=()):
    config = copy.deepcopy(_base_config())
    for path, value in (changes or {}).items():
        owner, _, name = path.rpartition(".")
        target = getattr(config, owner) if owner else config
        assert hasattr(target, name), path
        setattr(target, name, value)
    return identity.space_of(config, [], None, PoolSettings(host_bytes=1, adapters=list(adapters)), [])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("attention_config.backend_per_kind", {"sliding_window": "TRITON_ATTN"}),
        ("attention_config.indexer_kv_dtype", "mxfp4"),
        ("model_config.quantization_config", {"linear": "fp8_per_block"}),
        ("model_config.model_impl", "transformers"),
        ("model_config.dtype", torch.float16),
        ("cache_config.kv_cache_dtype_skip_layers", ["0"]),
        ("cache_config.use_replayssm", True),
        ("kernel_config.moe_backend", "marlin"),
        ("parallel_config.cp_kv_cache_interleave_size", 16),
        ("additional_config", {"enable_kv_nz": True}),
        ("additional_config", {"a key of a later plugin": 1}),
    ],
)
def test_a_setting_that_decides_the_bytes_keeps_pods_apart(path, value):
    assert space({path: value}) != space()


def test_pods_share_whether_or_not_their_worker_has_written_to_the_schedulers_config():
    names = [
        "block_size",
        "mamba_block_size",
        "mamba_page_size_padded",
        "hash_block_size",
        "cache_hit_alignment_tokens",
    ]
    written = {f"cache_config.{name}": 384 for name in names if hasattr(_base_config().cache_config, name)}
    assert space(written) == space()


@pytest.mark.parametrize(
    ("name", "decides"),
    [
        ("VLLM_SSM_CONV_STATE_LAYOUT", True),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", True),
        ("VLLM_ROCM_USE_AITER", True),
        ("VLLM_PP_LAYER_PARTITION", True),
        ("VLLM_ASCEND_ENABLE_NZ", True),
        ("VLLM_CPU_KVCACHE_SPACE", False),
        ("VLLM_LOGGING_PREFIX", False),
        ("VLLM_SERVICE_HOST", False),
        ("VLLM_ASCEND_ENABLE_BATCH_MEMCPY", False),
        ("VLLM_RPC_BASE_PATH", False),
        ("VLLM_CPU_OMP_THREADS_BIND", False),
        ("ASCEND_RT_VISIBLE_DEVICES", False),
    ],
)
def test_which_variables_keep_pods_apart(monkeypatch, name, decides):
    before = space()
    monkeypatch.setenv(name, "7")
    assert (space() != before) == decides


def test_two_releases_of_a_platforms_plugin_do_not_share(tmp_path, monkeypatch):
    def with_plugin(version):
        folder = tmp_path / version / f"vllm_ascend-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: vllm_ascend\nVersion: {version}\n")
        (folder / "entry_points.txt").write_text("[vllm.platform_plugins]\nascend = vllm_ascend:register\n")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder.parent)
            assert importlib.metadata.version("vllm_ascend") == version
            return space()

    before = space()
    assert len({before, with_plugin("0.30.0rc2"), with_plugin("0.30.0.post2")}) == 3


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(_base_config().model_config.model, tmp_path / "model")


def space_from_flags(folder, flags):
    """Through vLLM's own parser and checks, which work many fields out from a few flags."""
    weights = (folder / "model.safetensors").rename(folder / "aside")  # they are a stand-in, which vLLM cannot read
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--model", str(folder), "--skip-tokenizer-init", "--dtype", "float32", *flags.split()])
    with mock.patch.dict(os.environ):
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        weights.rename(folder / "model.safetensors")
        # An object's address would differ in each process, so that no two pods ever shared.
        assert " at 0x" not in repr(identity.deciding_fields(config))
        return identity.space_of(config, [], None, PoolSettings(host_bytes=1), [])


@pytest.mark.skipif(not current_platform.is_cpu(), reason="this vLLM is not built for the CPU")
def test_pods_whose_flags_differ_in_names_sizes_ports_paths_and_logs_share(model, tmp_path):
    elsewhere = shutil.copytree(model, tmp_path / "elsewhere")
    flags = f"""
        --served-model-name another --max-model-len 512 --max-num-seqs 3 --max-num-batched-tokens 99 --seed 3
        --gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1000000 --num-gpu-blocks-override 77 --master-port 1234
        --enforce-eager --disable-log-stats --enable-log-requests --kv-cache-metrics --no-use-tqdm-on-load
        --download-dir {tmp_path} --load-format safetensors --trust-remote-code --max-logprobs 3
        --additional-config {{"ascend_log_path":"/logs"}}"""
    usual = space_from_flags(model, "")
    assert space_from_flags(elsewhere, flags) == usual
    assert space_from_flags(model, '--hf-overrides {"rms_norm_eps":0.5}') != usual


def test_a_models_own_code_keeps_pods_apart(model):
    def space_with(content):
        (model / "modeling.py").write_text(content)
        return space({"model_config.model": str(model), "model_config.trust_remote_code": True})

    assert space_with("one") == space_with("one") != space_with("two")


@pytest.mark.parametrize("file", ["model.safetensors", "model.safetensors.index.json", "quant_model_description.json"])
def test_a_file_that_the_loader_reads_keeps_pods_apart(model, file):
    (model / file).write_text("changed")
    assert space({"model_config.model": str(model)}) != space({"model_config.model": _base_config().model_config.model})


def test_the_weights_that_count_are_those_of_the_load_format(model):
    def space_with(content):
        (model / "model.pt").write_text(content)
        return space({"model_config.model": str(model), "load_config.load_format": "pt"})

    assert space_with("one") != space_with("two")


def test_an_images_resizing_keeps_pods_apart(model):
    def space_with(content):
        (model / "preprocessor_config.json").write_text(content)
        media = vllm.config.MultiModalConfig()
        return space({"model_config.model": str(model), "model_config.multimodal_config": media})

    assert space_with("one") == space_with("one") != space_with("two")


def test_an_adapter_is_known_by_its_files(model):
    def space_with(content):
        (model / "adapter_config.json").write_text(content)
        return space(adapters=[str(model)])

    assert space_with("one") == space_with("one") != space_with("two")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"load_config.load_format": "dummy"}, "random"),
        ({"load_config.load_format": "tensorizer"}, "the load format tensorizer does not read them"),
        ({"model_config.model_weights": "s3://bucket/model"}, "s3://bucket/model is not on its node's disk"),
        ({"model_config.model": "nobody/nothing"}, "nobody/nothing is not on its node's disk"),
    ],
)
def test_weights_that_cannot_be_seen_are_shared_with_nobody(changes, reason):
    with pytest.raises(UnknownWeights, match=reason):
        space(changes)


def test_weights_in_a_download_folder_are_found_at_the_commit_that_was_loaded(model, tmp_path):
    repository = tmp_path / "downloads" / "models--someone--model"
    shutil.copytree(model, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    hub = {"model_config.model": "someone/model", "load_config.download_dir": str(repository.parent)}
    by_path = space({"model_config.model": str(model)})
    assert space(hub) == by_path

    loaded = huggingface_hub.resolve_revision("someone/model", cache_dir=repository.parent, local_files_only=True)
    newer = shutil.copytree(model, repository / "snapshots" / NEWER_COMMIT)
    (newer / "model.safetensors").write_text("trained further")
    (repository / "refs" / "main").write_text(NEWER_COMMIT)  # by another pod, while this one loads
    assert space(hub | {"model_config.revision": loaded}) == by_path != space(hub)


def test_weights_from_modelscope_are_found_without_asking_it(model, monkeypatch):
    def snapshot_download(*, model_id, revision, local_files_only):
        assert (model_id, revision, local_files_only) == ("someone/model", "v2", True)
        return str(model)

    library = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", library)
    monkeypatch.setattr("vllm.envs.VLLM_USE_MODELSCOPE", True)
    named = space({"model_config.model": "someone/model", "model_config.revision": "v2"})
    assert named == space({"model_config.model": str(model)})


def test_pods_whose_kernels_cut_a_block_differently_do_not_restore_from_each_other(pod, monkeypatch):  # noqa: F811
    a, larger, start = pod([FULL]), pod([FULL], blocks=300, step_tokens=128), mover.Mover.__init__

    def start_with_smaller_kernel_blocks(self, settings, kv_caches, *args):
        start(self, settings, {name: each.view(2 * len(each), -1) for name, each in kv_caches.items()}, *args)

    monkeypatch.setattr(mover.Mover, "__init__", start_with_smaller_kernel_blocks)
    other = pod([FULL])
    assert [each.run(PROMPT) for each in (a, larger, other)] == [0, 256, 0]


def test_pods_whose_layers_got_different_back_ends_do_not_restore_from_each_other(pod, monkeypatch):  # noqa: F811
    def pod_with(backend):
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        monkeypatch.setitem(_base_config().compilation_config.static_forward_context, "layer0", layer)
        return pod([FULL])

    one, another = type("OneBackend", (), {}), type("AnotherBackend", (), {})
    assert [pod_with(backend).run(PROMPT) for backend in (one, one, another)] == [0, 256, 0]


def test_a_rank_reports_its_pages_layout_and_back_ends_but_not_their_number(tmp_path):
    def reported(blocks=4, dtype=torch.float16, heads_first=True, shared=False, backend="FLASH_ATTN"):
        def tensor():
            if heads_first:
                return torch.zeros(blocks, 2, 16, 8, dtype=dtype)
            return torch.zeros(blocks, 16, 2, 8, dtype=dtype).transpose(1, 2)

        caches = {"a": (first := tensor()), "b": first if shared else tensor()}
        config = SimpleNamespace(num_blocks=blocks, kv_cache_groups=[SimpleNamespace(layer_names=["a", "b"])])
        mover.Mover(PoolSettings(host_bytes=1, folder=str(tmp_path)), caches, config, 0, 1, {"a": backend}, True)
        return RankMemory.read(str(tmp_path), 0).pages

    others = [{"dtype": torch.bfloat16}, {"heads_first": False}, {"shared": True}, {"backend": "FLASHINFER"}]
    assert reported() == reported(blocks=9)
    assert len({reported(), *(reported(**other) for other in others)}) == 5
