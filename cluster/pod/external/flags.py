"""Reads an operator's own `vllm serve`: what keeps it from being a pod, and how a router renders as it does."""

import sys
from argparse import Namespace

from vllm import envs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster.config.flags import BALANCING_FLAGS, RENDER_FLAGS, flag_names, flag_of_each_word, flag_value, usual_name
from cluster.config.vllm_args import load_chat_template

WRITTEN_ANEW = ("--chat-template", "--served-model-name")


def own_flags(args: Namespace) -> list[str]:
    """Those of its command, after those of its `--config` file."""
    flags = sys.argv[2:]
    if args.model_tag in flags:
        flags.remove(args.model_tag)
    file = flag_value(flags, "--config")
    return [*(FlexibleArgumentParser().load_config_file(file) if file else ()), *flags]


def why_no_pod(args: Namespace, flags: list[str]) -> str | None:
    for flag in sorted(flag_names(flags).intersection(BALANCING_FLAGS)):
        return f"{flag} gives it only some of its data-parallel ranks"
    if args.nnodes > 1 or args.data_parallel_size_local not in (None, args.data_parallel_size):
        return "--nnodes or --data-parallel-size-local spreads it over nodes, and an external pod must be on one"
    if (args.api_server_count or 1) > 1:
        return "--api-server-count gives it several API servers, and a pod has one"
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        return f"{'--grpc' if args.grpc else 'VLLM_USE_RUST_FRONTEND'} replaces the API server that runs our plugin"
    if args.enable_elastic_ep:
        return "--enable-elastic-ep changes its number of ranks"
    if args.weight_transfer_config:
        return "--weight-transfer-config changes its weights, which would leave the shared cache wrong"
    return None


def keeping_its_parsers(args: Namespace) -> list[str]:
    """Flags that stand for the parsers which it has. A pod would choose others, and change its old clients' answers."""
    reasoning_parser = args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    tools = "--enable-auto-tool-choice" if args.enable_auto_tool_choice else "--no-enable-auto-tool-choice"
    return [tools, "--reasoning-parser", reasoning_parser or ""]


def render_flags(args: Namespace, flags: list[str]) -> tuple[str, ...]:
    """A router has the model, and none of the server's files."""
    named = zip(map(usual_name, flag_of_each_word(flags)), flags, strict=True)
    kept = [word for name, word in named if name.startswith(RENDER_FLAGS) and name not in WRITTEN_ANEW]
    if args.chat_template:
        kept.append(f"--chat-template={load_chat_template(args.chat_template)}")
    return *kept, *keeping_its_parsers(args), "--served-model-name", *(args.served_model_name or [args.model])
