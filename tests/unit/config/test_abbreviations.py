"""vLLM takes any start of a flag that fits no other flag, so every look-up of ours must take it too."""

import re

import pytest

from cluster.config.config_file import load_config
from cluster.config.devices import actor_options, devices_per_pod, profile
from cluster.config.flags import flag_names, flag_values, map_files, without_flag
from cluster.errors import WarmpodError
from cluster.launch.counts import count_pods
from cluster.launch.manifests.common import for_a_fleet


def config_of(flags, **settings):
    return load_config(None, {"model": "m", "vllm_flags": flags} | settings)


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ("--tensor-parallel 2", 2),
        ("--tensor_par=2 --pipeline 2", 4),
        ("-t 2", 2),
        ("--prefill-context-parallel-size 2", 2),
        ("-tp 2 -pcp 2 -pp 2", 8),
        ("-tp 4 --decode-context-parallel-size 2", 4),
        ("--tensor-parallel-size 4 --tensor 2", 2),
    ],
)
def test_a_pod_reserves_a_device_for_each_rank_however_its_flags_are_spelled(flags, devices):
    config = config_of(flags, device="cuda")
    [group] = config.groups
    assert devices_per_pod(group.flags) == actor_options(config, group)["num_gpus"] == devices
    assert count_pods(config, {"cuda": 8})[0].wanted_pods == 8 // devices
    assert profile(group).flags == ["--distributed-executor-backend", "mp", *flags.split()]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"flags": "--api-k s3cret"}, "--api-key cannot be passed to vLLM"),
        ({"flags": "--hos 0.0.0.0"}, "--host cannot be passed to vLLM"),
        ({"flags": "", "pod_groups": [{"name": "a", "vllm_flags": "--served x"}]}, "--served-model-name must be"),
        ({"flags": "--hf-tok s3cret"}, "--hf-token would be written into the launch file"),
        ({"flags": "--dty bfloat16", "device": "310p"}, "computes in float16"),
        ({"flags": "--prefill-context 2", "device": "310p"}, "has no context parallelism"),
        ({"flags": "--kv-transfer.kv_role kv_both", "device": "310p"}, "has no KV connectors"),
        ({"flags": "--compilation.cudagraph_mode=PIECEWISE", "device": "310p"}, "only in the mode"),
    ],
)
def test_an_abbreviation_does_not_get_a_flag_past_a_rule(settings, cause):
    with pytest.raises(WarmpodError, match=re.escape(cause)):
        for_a_fleet(config_of(**settings), nodes=1)


def test_a_file_is_sent_and_a_token_is_withheld_under_an_abbreviated_flag():
    assert map_files(["--lora-mod", "a=x", "--seed", "1"], lambda path: path.replace("x", "/sent"))[1] == "a=/sent"
    assert without_flag(["--hf-t", "s3cret", "--seed", "1"], "--hf-token") == ["--seed", "1"]


def test_the_served_names_are_known_before_the_engine_starts():
    flags = ["--served-model-name", "old", "--served_model=chat", "--seed", "1"]
    assert flag_values(flags, "--served-model-name") == ["chat"]
    assert flag_values(flags[2:], "--lora-modules") == []
    assert flag_values(["--served-model", "chat", "alias", "--seed", "1"], "--served-model-name") == ["chat", "alias"]


def test_a_flags_second_name_counts_as_the_flag():
    assert flag_names(["--disable-prefix-caching"]) == {"--no-enable-prefix-caching"}
    [group] = config_of("--device-memory-utilization 0.1", device="cpu").groups
    assert "--kv-cache-memory-bytes" not in profile(group).flags


def test_a_whole_flag_is_not_taken_for_a_longer_one():
    flags = ["--tokenizer", "--enable-lora", "--disable-log-stats", "-dp", "--max-num", "--novel"]
    assert flag_names(flags) == set(flags)
