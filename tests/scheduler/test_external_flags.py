"""An operator's own `vllm serve` command, read by vLLM's parser."""

import sys

import pytest

from cluster.config.vllm_args import new_parser, parse_flags
from cluster.pod.external.flags import own_flags, render_flags, why_no_pod


@pytest.fixture
def parse(monkeypatch):
    def parse(*flags):
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "/models/a", *map(str, flags)])
        args = new_parser().parse_args(sys.argv[2:])
        args.model = args.model_tag
        return args, own_flags(args)

    return parse


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--api-server-count", 2], "--api-server-count"),
        (["-dp", 2, "--data-parallel-rank", 1], "--data-parallel-rank"),
        (["-dp", 2, "--data-parallel-size-local", 1], "--data-parallel-size-local"),
        (["--nnodes", 2], "--nnodes"),
        (["--grpc"], "--grpc"),
        (["--weight-transfer-config", '{"backend": "nccl"}'], "--weight-transfer-config"),
    ],
)
def test_a_flag_that_keeps_a_server_from_being_a_pod_is_named(parse, flags, named):
    assert named in why_no_pod(*parse(*flags))


def test_usual_flags_keep_no_server_from_being_a_pod(parse):
    assert why_no_pod(*parse("-dp", 2, "-tp", 2, "--api-key", "k", "--ssl-keyfile", "f", "--root-path", "/a")) is None


def test_a_router_renders_with_the_servers_template_and_parsers_and_learns_no_secret(parse, tmp_path, tiny_model):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} <tool_call> <think>")
    (tmp_path / "vllm.yaml").write_text(f"chat-template: {tmp_path / 'chat.jinja'}\napi-key: secret\nmax-logprobs: 7")
    flags = render_flags(*parse("--config", tmp_path / "vllm.yaml", "--hf-token=secret", "--port", 9, "-tp", 2))
    assert not {"secret", "9", "2"} & set(flags) and "secret" not in " ".join(flags)
    (tmp_path / "chat.jinja").unlink()
    args, _ = parse_flags(tiny_model("gdn"), list(flags))
    assert (args.chat_template, args.max_logprobs) == ("{{ messages[0].content }} <tool_call> <think>", 7)
    assert (args.served_model_name, args.tool_call_parser, args.reasoning_parser) == (["/models/a"], None, "")
