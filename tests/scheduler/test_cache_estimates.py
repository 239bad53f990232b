"""The estimates of `simulate --model`, against vLLM's own model, which is built here with no memory behind it."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.core.kv_cache_utils import get_kv_cache_groups
from vllm.v1.kv_cache_interface import MambaSpec, SlidingWindowSpec

from cluster.config.vllm_args import new_parser
from cluster.sim.estimate.architecture import architecture_of
from cluster.sim.estimate.cache_spec import cache_spec
from cluster.sim.estimate.gpus import GPUS
from cluster.sim.estimate.model_config import load_model_config
from cluster.sim.estimate.options import options_of
from tests.support import published

ONLY_A_CONFIG = ["--skip-tokenizer-init", "--language-model-only", "--enforce-eager", "--enable-prefix-caching"]


@pytest.fixture
def vllms_own(monkeypatch):
    """Gives the first rank's model and cache groups. Its blocks are sized as for FlashAttention on a GPU."""
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    monkeypatch.setattr(Platform, "_find_non_ssm_backends", lambda *_: [FlashAttentionBackend])
    sizes = FlashAttentionBackend.get_supported_kernel_block_sizes
    monkeypatch.setattr(CPUAttentionBackend, "get_supported_kernel_block_sizes", sizes)  # a window asks its own

    def build(folder, flags):
        args = new_parser().parse_args(["--model", folder, *ONLY_A_CONFIG, *flags])
        args.distributed_executor_backend = "mp"
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        ranks = config.parallel_config.tensor_parallel_size
        for name, size in {"_TP": ranks, "_EP": ranks, "_PP": 1, "_DP": 1, "_PCP": 1, "_DCP": 1}.items():
            monkeypatch.setattr(parallel_state, name, first_rank_of(size))
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = initialize_model(config)
            Platform.update_block_size_for_backend(config)
            layers = config.compilation_config.static_forward_context
            specs = {
                name: layer.get_kv_cache_spec(config)
                for name, layer in layers.items()
                if hasattr(layer, "get_kv_cache_spec")
            }
            config.cache_config.kv_cache_layout = "LBNHC"
            return model, get_kv_cache_groups(config, specs), ranks

    return build


def first_rank_of(size):
    devices = SimpleNamespace(size=lambda: size, rank=lambda: 0)
    return SimpleNamespace(
        world_size=size, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True, device_group=devices
    )


def assert_alike(vllms_own, folder, flags):
    model, groups, ranks = vllms_own(folder, flags)
    config = load_model_config(folder)
    architecture = architecture_of(config)
    ours = cache_spec(architecture, GPUS["h100"], options_of(flags, config))
    specs = [group.kv_cache_spec for group in groups]
    assert {spec.block_size for spec in specs} == {ours.block_tokens}
    group_layers = max(len(group.layer_names) for group in groups)
    assert {spec.page_size_bytes * group_layers * ranks for spec in specs} == {ours.page_bytes}
    states, windows = (sum(isinstance(spec, kind) for spec in specs) for kind in (MambaSpec, SlidingWindowSpec))
    assert (ours.state_groups, ours.window_groups, ours.full_groups) == (states, windows, len(specs) - states - windows)
    if ranks == 1:
        parameters = sum(each.numel() for each in model.parameters())
        assert architecture.parameters == pytest.approx(parameters, rel=0.02)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (published.GATED_DELTA_NET, ""),
        (published.GATED_DELTA_NET, "--mamba-ssm-cache-dtype bfloat16 --block-size 64"),
        (published.GATED_DELTA_NET_MOE, ""),
        (published.GATED_DELTA_NET_MOE, "-tp 4 --kv-cache-dtype fp8"),
        (published.MAMBA2, ""),
        (published.MAMBA2, "-tp 4"),
        (published.WINDOW, ""),
        (published.WINDOW, "-tp 2"),
        (published.MLA, ""),
        (published.MLA, "-tp 8"),
        (published.DENSE, ""),
        (published.DENSE, "-tp 16 --kv-cache-dtype fp8"),
    ],
)
def test_blocks_and_pages_equal_those_of_vllms_own_cache_spec(vllms_own, tmp_path, name, flags):
    """A CPU cannot build the layers of quantized weights, whose format does not bear on these caches."""
    assert_alike(vllms_own, published.model_folder(tmp_path, name, quantization_config=None), flags.split())


@pytest.mark.parametrize("kind", ["mamba2", "window"])
def test_granites_and_gemmas_configs_are_read_as_vllm_reads_them(vllms_own, tiny_model, kind):
    assert_alike(vllms_own, tiny_model(kind), [])


@pytest.mark.parametrize("family", ["Qwen3Next", "Qwen3", "Qwen2", "Mixtral", "Phi3", "Granite", "Gemma2"])
def test_other_families_usual_configs_are_read_as_vllm_reads_them(vllms_own, tmp_path, family):
    config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    assert_alike(vllms_own, str(tmp_path), [])
