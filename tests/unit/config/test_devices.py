import json
import re

import pytest

from cluster.config.devices import SHARED_DEVICE_VARIABLE, actor_options, detect, host_tier_bytes, profile
from cluster.config.flags import flag_value
from cluster.config.settings import Config
from cluster.errors import WarmpodError


@pytest.mark.parametrize(
    ("files", "chip", "device"),
    [
        ([], "", "cpu"),
        (["nvidiactl", "nvidia0"], "", "cuda"),
        (["kfd"], "", "rocm"),
        (["davinci_manager", "davinci3"], "910B3", "910b"),
        (["davinci0"], "310P3", "310p"),
    ],
)
def test_the_device_is_found_from_the_node(tmp_path, monkeypatch, files, chip, device):
    for name in files:
        (tmp_path / name).touch()
    (tmp_path / "npu-smi").write_text(f"#!/bin/sh\necho '| 0   {chip}   | OK |'")
    (tmp_path / "npu-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detect(tmp_path) == device


def profile_of(device, flags="", model="m"):
    return profile(Config(model=str(model), device=device, vllm_flags=flags).groups[0])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dtype bfloat16", "computes in float16"),
        ("--mamba_ssm_cache_dtype=float32", "computes in float16"),
        ("--kv-transfer-config {}", "has no KV connectors"),
        ("--enable-sleep-mode", "has no sleep mode"),
        ("-pp 2", "has no pipeline parallelism"),
        ("-dp 2", "has no data parallelism"),
        ("-tp 2 -dcp 2", "has no context parallelism"),
        ("--enable-expert-parallel", "has no expert parallelism"),
        ("""--speculative-config '{"method": "eagle3"}'""", "no speculation but MTP, so not eagle3"),
        ("--speculative-config.method ngram", "no speculation but MTP, so not ngram"),
        ("--block-size 32", "--block-size cannot be 32"),
        ("-cc.cudagraph_mode=PIECEWISE", "only in the mode FULL_DECODE_ONLY"),
        ("""-tp 2 -cc '{"cudagraph_capture_sizes": [1, 2, 4]}'""", "at most two graph sizes"),
    ],
)
def test_a_setting_that_the_310p_refuses_is_rejected_with_the_reason(flags, reason):
    with pytest.raises(WarmpodError, match=re.escape(reason)):
        profile_of("310P", flags)
    assert profile_of("910b", flags).fine_unit


def test_a_data_parallel_pod_gets_the_devices_and_the_host_memory_of_all_its_ranks():
    def needs(flags):
        config = Config(model="m", device="cuda", vllm_flags=flags)
        [group] = config.groups
        return actor_options(config, group)["num_gpus"], host_tier_bytes(config, group, {"GPU": 8}, node_pods=1)

    assert needs("--data-parallel-size 4 -tp 2 --enable-expert-parallel") == needs("-tp 8")
    assert needs("-dp 4") == needs("-tp 4") != needs("-tp 8")
    with pytest.raises(WarmpodError, match="--data-parallel-size must be a positive whole number, not 0"):
        needs("-dp 0")


def test_a_model_with_mla_is_rejected_on_a_310p(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"kv_lora_rank": 512}}))
    with pytest.raises(WarmpodError, match="has no MLA"):
        profile_of("310p", model=tmp_path)


@pytest.mark.parametrize(
    ("asked", "caching", "note"),
    [("", False, "so prefix caching is off"), ("--enable-prefix-caching", True, "reported to lose accuracy.")],
)
def test_with_mtp_a_310p_caches_prefixes_only_if_asked(asked, caching, note):
    found = profile_of("310p", """--speculative-config '{"method": "qwen3_5_mtp"}' """ + asked)
    last_word = [flag for flag in found.flags if flag.endswith("enable-prefix-caching")][-1]
    assert (last_word == "--enable-prefix-caching") == caching and note in found.notes[0]


@pytest.mark.parametrize("device", ["cuda", "rocm", "910b", "310p"])
@pytest.mark.parametrize(
    ("pods", "flags", "share", "loads_alone"),
    [
        (1, "", None, False),
        (2, "", "0.45", True),
        (7, "", "0.129", True),
        (2, "--gpu_memory_utilization=0.3", "0.3", True),
        (2, "--device-memory-utilization 0.3", "0.3", True),
        (2, "--kv-cache-memory-bytes 4G", "0.45", False),  # vLLM still checks that its share is free
    ],
)
def test_pods_that_share_a_device_get_equal_shares_of_its_memory(device, pods, flags, share, loads_alone):
    pod = profile(Config(model="m", device=device, vllm_flags=flags).groups[0], pods_per_gpu=pods)
    assert flag_value(pod.flags, "--gpu-memory-utilization") == share
    assert (SHARED_DEVICE_VARIABLE in pod.environment) == loads_alone


def test_an_eager_cpu_pod_compiles_nothing_for_the_logprobs_of_its_self_test():
    for flags, disabled in (("", True), ("--enforce-eager", True), ("--no-enforce-eager", False)):
        assert ("TORCH_COMPILE_DISABLE" in profile_of("cpu", flags).environment) == disabled
