import re

import pytest

from cluster.config.config_file import load_config
from cluster.config.devices import actor_options, devices_per_pod, profile
from cluster.errors import WarmpodError

CLEAN = "# café\nmodel: org/name\npods: 2\ntier: off\nvllm_flags: [--max-model-len, 4096]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN.replace("\n", "  \n\n") + "redis:\n",
        CLEAN.replace("pods: 2", 'pods: "2"').replace("off", '"off"'),
        CLEAN.replace("[--max-model-len, 4096]", "--max-model-len 4096"),
        CLEAN.replace("[--max-model-len, 4096]", "--max-model-len\xa04096"),
        CLEAN.replace("[--max-model-len, 4096]", "\n  - --max-model-len 4096"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    config = load(saved)
    assert (config.model, config.pods, config.tier) == ("org/name", 2, "off")
    assert config.vllm_flags == ["--max-model-len", "4096"]


def test_a_flags_json_value_stays_one_word(load):
    flags = """vllm_flags: [--a, '{"x": 1}', '--b={"x": 1}', '--c {"x": 1}', "--d '{\\"x\\": 1}'"]"""
    value = '{"x": 1}'
    assert load(f"model: m\n{flags}").vllm_flags == ["--a", value, f"--b={value}", "--c", value, "--d", value]


def test_a_value_that_looks_like_a_number_keeps_its_spelling(load):
    config = load("model: 1.10\nadmin_key: 0123\napi_key: no\nvllm_flags: [--revision, 1e10, --x, 0.50, --y, true]")
    assert (config.model, config.admin_key, config.api_key) == ("1.10", "0123", "no")
    assert config.vllm_flags == ["--revision", "1e10", "--x", "0.50", "--y", "true"]


def test_the_command_line_wins_and_its_vllm_flags_come_last(load):
    config = load(CLEAN, pods=3, port=None, vllm_flags=["--max-model-len", "99"])
    assert (config.pods, config.port, config.vllm_flags[1::2]) == (3, 8000, ["4096", "99"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold settings"),
        ("pods: 2", "model: Field required"),
        ("model: m\npods: many", "pods: Input should be a valid integer"),
        ("model: m\nmodel: n", "`model` is given twice"),
        ("model: m\n\tpods: 2", "line 2"),
        ("model: m\nPods: 2", "unknown key `Pods` (did you mean `pods`?)"),
        ("model: m\nprots:", "unknown key `prots`"),
        ("model: m\nvllm_flags: --x 'open", "No closing quotation"),
        ("model: m\nvllm_flags: [-dp, 2, --data-parallel-hybrid-lb]", "routers choose each request's rank"),
        ("model: m\nvllm_flags: [-dp, 2, -dpe]", "routers choose each request's rank"),
        ("model: m\nvllm_flags: [--data_parallel_rank=1]", "routers choose each request's rank"),
        ("model: m\nvllm_flags: [-dp, 2, -dpb, ray]", "a pod places its ranks itself"),
        ("model: m\nvllm_flags: [-dp, 2, --enable-elastic-ep]", "a pod keeps its number of ranks"),
        ("model: m\npod_groups: [{name: a, flags: x}]", "unknown key `pod_groups.0.flags`"),
        ("model: m\npod_groups: [{name: a}, {name: a}]", "a name of its own"),
        ("model: m\npods: 2\npod_groups: [{name: a}]", "not beside them"),
        ("model: m\npod_groups: [{name: a, vllm_flags: --chat_template=x}]", "must be the same for all pods"),
        ("model: m\ntier: of", "tier: must be off, host"),
        ("model: m\ntier: s3://bucket", "tier: must be off, host"),
        ("model: m\ntier: redis://a\nredis: redis://a", "a server apart from `redis`"),
        ("model: m\nhost_memory: 16", "host_memory: Input should be greater"),
        ("model: é".encode("cp1252"), "Save the file with the encoding UTF-8"),
    ],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(WarmpodError, match=re.escape(cause)):
        load(text)


def test_keys_come_from_the_environment_and_are_not_printed(load, monkeypatch):
    monkeypatch.setenv("WARMPOD_API_KEY", "s3cret")
    config = load("model: m\nhost: 0.0.0.0")
    assert config.api_key == "s3cret" and "s3cret" not in repr(config)


@pytest.mark.parametrize("flags", ["-tp 4", "--tensor_parallel_size=4", "-tp 1 --tensor-parallel-size 2 -pp 2"])
def test_a_pod_gets_a_device_for_each_worker(load, flags):
    config = load(f"model: m\ndevice: cuda\nvllm_flags: {flags}")
    assert devices_per_pod(config.vllm_flags) == actor_options(config, config.groups[0])["num_gpus"] == 4


def test_the_operators_memory_setting_replaces_our_cpu_default(load):
    default, given = (
        load(f"model: m\ndevice: cpu\nvllm_flags: {flags}") for flags in ("", "--gpu-memory-utilization .1")
    )
    assert "--kv-cache-memory-bytes" in profile(default.groups[0]).flags
    assert "--kv-cache-memory-bytes" not in profile(given.groups[0]).flags


@pytest.mark.parametrize(
    ("tier", "store"),
    [("host", None), ("valkeys://a:1", "rediss://a:1"), ("/a b", "/a b"), ("file:///a%20b", "/a b")],
)
def test_a_tier_names_its_store(load, tier, store):
    assert load(f"model: m\ntier: {tier}").store == store


@pytest.mark.parametrize("tier", ["redis://:a,b@one, valkey://two:1", "['redis://:a,b@one', 'redis://two:1']"])
def test_a_store_can_be_several_servers(load, tier):
    assert load(f"model: m\ntier: {tier}").store_urls == ["redis://:a,b@one", "redis://two:1"]


@pytest.mark.parametrize(("redis", "tier"), [("valkeys://a", "valkey://b,valkeys://c"), ("${INDEX}", "${STORE}")])
def test_a_valkey_url_is_taken_from_the_file_or_from_a_secret(load, monkeypatch, redis, tier):
    monkeypatch.setenv("INDEX", "valkeys://a")
    monkeypatch.setenv("STORE", "valkey://b,valkeys://c")
    config = load(f"model: m\nredis: {redis}\ntier: {tier}").with_secrets()
    assert (config.redis, config.store_urls) == ("rediss://a", ["redis://b", "rediss://c"])


def test_each_of_a_stores_servers_can_be_a_secret(load, monkeypatch):
    monkeypatch.setenv("FIRST", "redis://one,redis://two")
    monkeypatch.setenv("PASSWORD", "a,redis://b")
    config = load("model: m\ntier: ${FIRST},redis://:${PASSWORD}@three").with_secrets()
    assert config.store_urls == ["redis://one", "redis://two", "redis://:a%2Credis%3A%2F%2Fb@three"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tier: redis://:s3cret@a,redis://a:6379/0", "the server a:6379 is given twice"),
        ("tier: redis://:s3cret@a:1,b:2", "whole URL"),
        ("tier: redis://:s3cret@a,http://b", "Redis or Valkey URLs"),
        ("tier: ['redis://:s3cret@a', ./folder]", "a list must hold the URLs"),
        ("tier: redis://:s3cret@a,redis://b\nredis: redis://b", "apart from `redis`"),
    ],
)
def test_a_wrong_list_of_servers_is_explained_without_its_passwords(load, text, cause):
    with pytest.raises(WarmpodError, match=cause) as raised:
        load(f"model: m\n{text}")
    assert "s3cret" not in str(raised.value)
