"""Config files as people write them, and flags as they paste them."""

import re
import shlex
from textwrap import indent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.config.config_file import load_config
from cluster.config.devices import devices_per_pod
from cluster.config.flag_text import flag_words
from cluster.config.flag_warnings import flag_warnings
from cluster.config.flags import Adapter, adapters_in
from cluster.errors import WarmpodError

TP = ["--tensor-parallel-size", "2"]
LENGTH = ["--max-model-len", "4096"]


@pytest.fixture
def load(tmp_path):
    def load(text, line_end="\n"):
        (tmp_path / "c.yaml").write_bytes(f"model: m\n{text}\n".replace("\n", line_end).encode())
        return load_config(tmp_path / "c.yaml", {})

    return load


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("style", ["|", "|-", ">", ">-", ""])
@pytest.mark.parametrize("ending", [" \\", " \\ ", "\\", ""])
def test_flags_go_on_after_a_backslash(load, style, ending, line_end):
    config = load(f"vllm_flags: {style}\n  --max-model-len 4096{ending}\n  --tensor-parallel-size 2", line_end)
    assert config.vllm_flags == LENGTH + TP and devices_per_pod(config.vllm_flags) == 2


@pytest.mark.parametrize("style", ["|", ">", ">-"])
@pytest.mark.parametrize("where", ["vllm_flags: {}", "pod_groups:\n- name: a\n  vllm_flags: {}"])
def test_a_comment_among_flags_ends_with_its_line(load, style, where):
    lines = ["--enforce-eager \\", "# --tensor-parallel-size 2 \\", "--max-model-len 4096  # it's enough", "--seed 1"]
    config = load(where.format(style) + "".join(f"\n    {line}" for line in lines))
    assert config.groups[0].flags == ["--enforce-eager", *LENGTH, "--seed", "1"]


def test_a_comment_whose_line_end_yaml_would_lose_is_refused(load):
    with pytest.raises(WarmpodError, match=r"after `vllm_flags: \|` in line 2"):
        load("vllm_flags: '--seed 1\n  # --tensor-parallel-size 2\n  --max-model-len 4096'")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            '--hf-overrides {"a": "b c", "d": [1, "#"]} --seed 1',
            ["--hf-overrides", '{"a": "b c", "d": [1, "#"]}', "--seed", "1"],
        ),
        ('--hf-overrides={"a":1}', ['--hf-overrides={"a":1}']),
        ("""--hf-overrides '{"a": 1}'""", ["--hf-overrides", '{"a": 1}']),
        ('--hf-overrides {\\"a\\":1}', ["--hf-overrides", '{"a":1}']),
        ('--allowed-origins ["*"]', ["--allowed-origins", '["*"]']),
        ("--served-model-name a#b '#c'", ["--served-model-name", "a#b", "#c"]),
        (["--max-model-len 4096 \\", "\\", '--hf-overrides {"a": 1} \\'], [*LENGTH, "--hf-overrides", '{"a": 1}']),
        (["--chat-template {{ messages }}"], ["--chat-template", "{{ messages }}"]),
    ],
)
def test_json_keeps_its_quotes(flags, words):
    assert flag_words(flags) == words


@pytest.mark.parametrize(("flags", "words"), [('--x {"a": }', "not valid JSON"), ("--x 'a", "No closing quotation")])
def test_what_cannot_be_read_is_refused(load, flags, words):
    with pytest.raises(WarmpodError, match=words):
        load(f"vllm_flags: |\n  {flags}")


@given(st.lists(st.text("ab-= #'\"{}[]:$")))
def test_what_a_shell_would_quote_comes_back_whole(words):
    assert flag_words(shlex.join(words)) == words


@pytest.mark.parametrize("size", ["32Gi", "32 GiB", "32gi", "32768Mi"])
def test_a_size_may_be_written_as_for_kubernetes(load, size):
    config = load(f"host_memory: {size}\nstore_size: {size}\nlimits: {{body: {size}}}")
    assert config.host_memory == config.store_size == config.limits.body == 32 << 30


@pytest.mark.parametrize(("text", "tier"), [("Off", "off"), ("OFF", "off"), ("false", "off"), ("Host", "host")])
def test_a_tier_may_have_any_case(load, text, tier):
    assert load(f"tier: {text}").tier == tier


def test_an_empty_key_at_any_depth_counts_as_left_out(load):
    empty = "env:\nlimits:\n  queue:\nfleet:\n  hosts:\n  kubernetes:\n    clients:\n"
    empty += "pod_groups:\n- name: a\n  env:\n  role:"
    assert load(empty).groups == load("pod_groups: [{name: a}]").groups
    assert load("env:\n  CUDA_VISIBLE_DEVICES:").env == {"CUDA_VISIBLE_DEVICES": ""}
    with pytest.raises(WarmpodError, match=r"unknown key `limits\.qeue`"):
        load("limits:\n  qeue:")


def test_a_hosts_name_may_have_an_underscore(load):
    assert load("fleet: {hosts: [gpu_02]}").fleet.hosts == ["gpu_02"]


def test_a_broken_line_is_named_by_its_number_and_not_quoted(load):
    with pytest.raises(WarmpodError, match="line 2") as refusal:
        load("api_key: hunter2: x")
    assert "hunter2" not in str(refusal.value)


def test_adapters_are_read_in_each_of_vllms_spellings():
    flags = ["--lora-modules", "old=/o", "--lora_modules", "a=/a", '{"name": "b", "path": "/b"}', "--seed", "1"]
    assert adapters_in(flags) == [Adapter("a", "/a"), Adapter("b", "/b")]
    assert adapters_in(["--lora-modules=a=/a"]) == [Adapter("a", "/a")]


@pytest.mark.parametrize("line", ["access_log: -", "access_log: -  # to the terminal", 'access_log: "-"'])
def test_a_dash_needs_no_quotes(load, line):
    config = load(f"{line}\npod_groups:\n-\n  name: a")
    assert (config.access_log, config.groups[0].name) == ("-", "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vllm_flags: --served-model-name $MODEL_NAME", "vllm_flags: warmpod does not expand $MODEL_NAME."),
        ("vllm_flags: --download-dir ${HF_HOME}/x", "expand ${HF_HOME}."),
        ("vllm_flags: --served-model-name \"it's $name's\"", "expand $name."),
        ("vllm_flags: --seed=${SEED:-1}", "expand ${SEED:-1}."),
        ("vllm_flags: -tp $(nproc)", "expand $(nproc)."),
        ("vllm_flags: -tp `nproc`", "expand `nproc`."),
        ('vllm_flags: -sc {"model":"$DRAFT"}', "expand $DRAFT."),
        ("vllm_flags: [--download-dir, $HF_HOME/x]", "vllm_flags.1: warmpod does not expand $HF_HOME."),
        ("vllm_flags: [--served-model-name=$(NAME)]", "expand $(NAME)."),
        ("vllm_flags:\n  download-dir: ${HF_HOME}", "vllm_flags.download-dir: warmpod does not expand"),
        ("pod_groups: [{name: a, vllm_flags: -tp $N}]", "pod_groups.0.vllm_flags: warmpod does not expand $N."),
        ("env:\n  LD_LIBRARY_PATH: /opt:$LD_LIBRARY_PATH", "env.LD_LIBRARY_PATH: warmpod does not expand"),
        ("log_dir: $HOME/logs", "log_dir: warmpod does not expand $HOME."),
        ("tier: ${SCRATCH}/cache", "expand ${SCRATCH}. Write its value."),
        ("vllm_flags: --hf-token $HF_TOKEN", "pods get HF_TOKEN from the environment"),
        ("api_key: ${KEY}", "set WARMPOD_API_KEY in the environment"),
        ("tenants: {one: $KEY}", "Write a variable as ${NAME} here."),
        ("redis: redis://:$PASSWORD@a", "Write a variable as ${NAME} here."),
    ],
)
def test_a_variable_that_nothing_would_fill_in_is_refused(load, text, message):
    with pytest.raises(WarmpodError, match=re.escape(message)):
        load(text)


def test_a_dollar_that_is_no_variable_is_kept(load):
    flags = r"""--a '$A' \$B 5$ {"$ref":"$"} '${{ price }}' # $D"""
    config = load(f"api_key: a-$BC\nenv: {{A: pa$Sword}}\nredis: redis://:p-$AB@a\nvllm_flags: |\n  {flags}")
    assert config.groups[0].flags == ["--a", "$A", "$B", "5$", '{"$ref":"$"}', "${{ price }}"]
    assert (config.api_key, config.env) == ("a-$BC", {"A": "pa$Sword"})
    assert load_config(None, config.model_dump(exclude_defaults=True)).groups == config.groups


VLLMS_YAML = """
max-num-batched-tokens: 8192
tensor_parallel_size: 2
enforce-eager: True
async-scheduling: false
disable-log-stats: false
quantization:
seed: 0123
compilation-config: {mode: 3, cudagraph_capture_sizes: [1, 2], backend: "1", debug: no}
"""


@pytest.mark.parametrize("where", ["vllm_flags:", "pod_groups:\n- name: a\n  vllm_flags:"])
def test_vllms_own_yaml_is_taken_under_vllm_flags(load, where):
    [group] = load(where + indent(VLLMS_YAML, "    ")).groups
    compilation = '{"mode": 3, "cudagraph_capture_sizes": [1, 2], "backend": "1", "debug": false}'
    assert group.flags == [
        *("--max-num-batched-tokens", "8192", *TP, "--enforce-eager", "--no-async-scheduling", "--seed", "0123"),
        *("--compilation-config", compilation),
    ]


def test_a_list_in_vllms_yaml_gives_a_flag_several_values(load):
    config = load("vllm_flags:\n  served-model-name: [chat, 3.10]\n  lora-modules: [a=/a, {name: b, path: /b}]")
    assert config.vllm_flags[:3] == ["--served-model-name", "chat", "3.10"]
    assert adapters_in(config.vllm_flags) == [Adapter("a", "/a"), Adapter("b", "/b")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-num-batched-tokens: 8192", "`max-num-batched-tokens` (vLLM's own settings go under `vllm_flags`)"),
        ("max_model_len: 8192", "(vLLM's own settings go under `vllm_flags`)"),
        ("api-key: a", "did you mean `api_key`?"),
        ("vllm_flags: {port: 8001}", "give the endpoint's as `port` in the config file"),
        ("vllm_flags: --config vllm.yaml", "put that file's settings under `vllm_flags`"),
    ],
)
def test_a_setting_in_the_wrong_place_is_told_its_place(load, text, message):
    with pytest.raises(WarmpodError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--no-enable-prefix-caching", "--no-enable-prefix-caching"),
        ("--enable-prefix-caching --disable-prefix-caching", "--no-enable-prefix-caching"),
        ("{enable_prefix_caching: false}", "--no-enable-prefix-caching"),
        ("--prefix-caching-hash xxhash", "--prefix-caching-hash-algo"),
        ("--no-enable-prefix-caching --enable-prefix-caching", None),
        ("--prefix-caching-hash-algo sha256_cbor", None),
    ],
)
def test_a_flag_that_turns_off_routing_by_prefix_gets_one_warning(load, flags, cause):
    warnings = flag_warnings(load(f"vllm_flags: {flags}\npod_groups: [{{name: a}}, {{name: b}}]").groups)
    named = [warning.partition(" turns off routing by prefix")[0] for warning in warnings]
    assert named == ([f"The pods `a`, `b`: {cause}"] if cause else [])
