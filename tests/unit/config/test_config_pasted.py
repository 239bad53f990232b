"""Config files as people write them, and flags as they paste them."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.config.config_file import load_config
from cluster.config.devices import devices_per_pod
from cluster.config.flag_text import flag_words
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
