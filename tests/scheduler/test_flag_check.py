"""What `deploy render` and a router make of flags, with vLLM's real parser."""

import json
import os
import re
import shlex
import subprocess
import sys
from functools import cache, partial

import pytest
import yaml
from vllm.config import ParallelConfig

from cluster.config.config_file import load_config
from cluster.config.devices import devices_per_pod
from cluster.config.flag_check import check_flags
from cluster.config.flag_text import flag_words
from cluster.config.flag_trial import flags_for_rendering, try_flags
from cluster.config.settings import Config
from cluster.config.vllm_args import VLLM_VERSION, new_parser
from cluster.errors import WarmpodError
from cluster.launch.doctor import probe
from cluster.router.tokenize.dry_run import DryRun
from tests.support import releases
from tests.support.real import ROOT, WARMPOD

parser = cache(new_parser)


def check(flags, allowed=(), **settings):
    """Returns what it said."""
    said, config = [], Config(**{"model": "m", "device": "cuda", "vllm_flags": flags} | settings)
    check_flags(config.groups, allowed, said.append, partial(try_flags, parser(), VLLM_VERSION))
    return said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-paralel-size 4", "vLLM has no --tensor-paralel-size (did you mean --tensor-parallel-size?)"),
        ("--max-model-len banana", "--max-model-len is refused: invalid human_readable_int_or_auto value: 'banana'"),
        ("--max-model-len", "--max-model-len is refused: expected one argument"),
        ("--dtype bflaot16", "--dtype is refused: invalid choice: 'bflaot16' (choose from 'auto', 'bfloat16', "),
        ("-cc.cudagraph_mod FULL", "cudagraph_mod Unexpected keyword argument"),
        ("-cc.cudagraph_mode", "-cc is refused: expected a value"),
        ("""-cc '{"cudagraph_capture_sizes": "many"}'""", "-cc is refused: "),
        ("--max-num 4", "ambiguous option: --max-num could match --max-num-"),
        ("--enforce-eager true", "--enforce-eager is refused: `true` is neither a flag nor a value that one takes"),
        ("max-model-len 4", "`max-model-len` is neither a flag nor a value that one takes"),
        ("--help", "--help is refused: it is no setting"),
    ],
)
def test_a_mistake_is_named_with_its_likely_spelling(flags, message):
    with pytest.raises(WarmpodError, match=f"^The pods `pod`: .*{re.escape(message)}"):
        check(flags)


def test_all_mistakes_come_at_once_each_with_the_groups_that_make_it():
    groups = [{"name": "a"}, {"name": "b", "vllm_flags": "--hf-tokn s3cret"}]
    with pytest.raises(WarmpodError) as raised:
        check("--sed 1", pod_groups=groups)
    assert str(raised.value).splitlines() == [
        "The pods `a`, `b`: --sed is refused: vLLM has no --sed (did you mean --seed?).",
        "The pods `b`: --hf-tokn is refused: vLLM has no --hf-tokn (did you mean --hf-token?).",
        f"vLLM {VLLM_VERSION} checked this. If the pods' own vLLM takes it, add: --allow-flag sed --allow-flag hf-tokn",
    ]


def test_the_way_out_lets_one_flag_through_and_no_other():
    assert check("--of_a_plugin=3 -tp 2", allowed=["of-a-plugin"]) == []
    with pytest.raises(WarmpodError, match="vLLM has no --sed"):
        check("--of-a-plugin 3 --sed 1", allowed=["--of-a-plugin"])


def test_flags_that_vllm_takes_pass_in_silence():
    flags = "-tp 4 --tensor-parallel 2 --max_model_len=8k -O3 --seed -1 --keep-system-messages -cc.mode 3 -q ascend"
    assert check(f"{flags} --served-model-name a 'b c' --chat-template /only/on/the/nodes.jinja") == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("deploy/examples/*.yaml")), ids=lambda path: path.stem)
def test_the_examples_flags_suit_vllm(example):
    said = []
    check_flags(load_config(example, {}).groups, [], said.append, partial(try_flags, parser(), VLLM_VERSION))
    assert said == []


@pytest.mark.parametrize(
    "line", ["--tensor-parallel 2", "--prefill-context 2 -pp 3", "-t 4 --decode-context 2", "-dp 3 -tp 2"]
)
def test_the_devices_that_we_count_are_vllms_world_size(line):
    args = parser().parse_args(flags := line.split())
    kinds = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
    sizes = {f"{kind}_parallel_size": getattr(args, f"{kind}_parallel_size") for kind in kinds}
    assert devices_per_pod(flags) == ParallelConfig(**sizes, distributed_executor_backend="mp").world_size_across_dp > 1


@pytest.mark.parametrize("on", [True, False])
def test_a_mapping_of_flags_means_what_it_does_to_vllm(tmp_path, on):
    switches = [
        action.option_strings[0] for action in parser()._actions if action.nargs in (0, "?") and action.option_strings
    ]
    settings = {name[2:]: on for name in switches if name.startswith("--") and not name.startswith("--no-")}
    settings |= {"max-model-len": 4096, "served-model-name": ["a", "b"], "hf-overrides": {"a": [1, True, "2"]}}
    (tmp_path / "vllm.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    assert flag_words(settings) == parser().load_config_file(str(tmp_path / "vllm.yaml"))


def test_ranks_that_only_vllm_can_see_are_not_rendered_as_one_device():
    later = new_parser()
    later.add_argument("--shards", dest="tensor_parallel_size", type=int)
    groups = Config(model="m", vllm_flags="--shards 4").groups
    with pytest.raises(WarmpodError, match=r"would get 1 device\(s\), but vLLM reads 4 rank"):
        check_flags(groups, [], print, partial(try_flags, later, "0.99.0"))


def test_without_vllm_the_flags_pass_with_a_word_that_they_were_not_checked(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    said = []
    check_flags(Config(model="m", vllm_flags="--tensor-paralel-size 4").groups, [], said.append)
    assert said == ["The vLLM flags were not checked: vLLM is not installed here."]


def test_a_broken_vllm_is_named_and_does_not_stop_the_render(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcuda.so.1 is missing')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    said = []
    check_flags(Config(model="m", vllm_flags="-tp 2").groups, [], said.append)
    assert said == [
        "The vLLM flags were not checked: the installed vLLM does not load (ImportError: libcuda.so.1 is missing)."
    ]


async def test_a_router_renders_despite_flags_of_another_release_or_device(tiny_model):
    flags = "--async-scheduling-depth 2 --enable-mamba-fine-grained-prefix-cache --all2all-backend mori "
    flags += "--kv-cache-dtype int8 -q ascend --disable-auto-tool-choice --chat-template 'A{{ messages[0].content }}'"
    dry_run = await DryRun.load(tiny_model("attention"), shlex.split(flags), ("generate",), 1000)
    body = json.dumps({"messages": [{"role": "user", "content": "bc"}]}).encode()
    [call] = await dry_run.calls("/v1/chat/completions", body)
    assert len(call.prompt.tokens) == len("Abc")


def test_a_router_keeps_the_other_flags_in_their_order():
    flags = "--enable-lora --no-enable-lora --mamba-cache-mode all --enable-lora --served a --disable-auto-tool-choice"
    kept = "--enable-lora --no-enable-lora --enable-lora --served-model-name a --no-enable-auto-tool-choice"
    assert flags_for_rendering(parser(), flags.split()) == kept.split()


def test_a_router_does_not_guess_past_a_flag_that_changes_tokens():
    with pytest.raises(WarmpodError, match="does not take the pods' --chat-template-content-format, which changes"):
        flags_for_rendering(parser(), ["--chat-template-content-format", "novel"])


def test_the_doctor_holds_each_groups_flags_to_the_nodes_own_vllm(monkeypatch):
    flags = {"good": ["-tp", "2"], "bad": ["--max-model-len", "banana"], "other": ["--async-scheduling-depth", "2"]}
    flags["other"] += ["--mamba-cache-mode", "all"]  # no release takes both
    monkeypatch.setenv(probe.FLAGS_VARIABLE, json.dumps(flags))
    refusals = probe.STEPS["flags"]("cpu")
    assert refusals.keys() == {"bad", "other"} and "'banana'" in refusals["bad"]


@pytest.mark.long
def test_the_command_prints_only_the_file_or_only_the_mistake_whichever_release_is_installed(tmp_path):
    def render(flags, *options, path=ROOT):
        (tmp_path / "c.yaml").write_text(f"model: nobody/nothing\nvllm_flags: {flags}")
        command = [WARMPOD, "deploy", "render", "--config", "c.yaml", "--target", "serve", *options]
        environment = os.environ | {"PYTHONPATH": f"{path}{os.pathsep}{ROOT}", "HF_HUB_OFFLINE": "1"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    good = render("--tensor-parallel 2 --novel", "--allow-flag", "novel")
    assert (good.returncode, good.stderr) == (0, "Loading vLLM to check the flags\n")
    assert good.stdout.startswith("# Deploy it")
    bad = render("--tensor-paralel-size 4 --max-model-len banana", path=releases.FOLDERS["0.35.0"])
    assert (bad.returncode, bad.stdout) == (1, "")
    assert "did you mean --tensor-parallel-size?" in bad.stderr and "'banana'" in bad.stderr
    assert "vLLM 0.35" in bad.stderr
