"""The operator's vLLM flags with our defaults. Pods and routers both read them here, so they render alike."""

from argparse import ArgumentParser, Namespace
from typing import Any

from vllm import __version__, platforms
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster.config.chat_parsers import REASONING_RULES, TOOL_RULES, find_parser
from cluster.config.chat_templates import keeping_system_messages
from cluster.config.flags import DEFAULT_FLAGS, flag_names
from cluster.errors import WarmpodError

try:
    from vllm.entrypoints.common import cli_args
except ImportError:  # before vLLM 0.35
    from vllm.entrypoints.launchers import cli_args
try:
    from vllm.renderers.chat_utils import load_chat_template as load_chat_template
except ImportError:  # vLLM 0.30
    from vllm.entrypoints.chat_utils import load_chat_template as load_chat_template

MATCH_UNIT_TOKENS = 16
MAX_ADAPTERS = 1024  # in a pod's memory; vLLM reserves nothing for those that are not loaded
VLLM_VERSION: str = __version__


def new_parser() -> ArgumentParser:
    """The parser of `vllm serve`, with our own flag. Building it needs a platform, but no model."""
    parser: ArgumentParser = cli_args.make_arg_parser(
        FlexibleArgumentParser(prog="vLLM", usage="see vLLM's engine arguments")
    )
    parser.add_argument("--keep-system-messages", action="store_true")
    return parser


def platform_device() -> str:
    """Torch's name for the kind of device that vLLM has found. It is empty if vLLM has found none."""
    return str(platforms.current_platform.device_type or "")


def parse_flags(model: str, flags: list[str], parser: ArgumentParser | None = None) -> tuple[Namespace, Any]:
    """Returns the arguments for vLLM's API server, and the model's config."""
    parser = parser or new_parser()
    parser.set_defaults(model=model)
    args = parser.parse_args([*DEFAULT_FLAGS, *flags])
    if args.model_tag:
        parser.error(f"unrecognized arguments: {args.model_tag}")
    model_config = add_model_defaults(args, flags)
    cli_args.validate_parsed_serve_args(args)
    return args, model_config


def add_model_defaults(args: Namespace, flags: list[str]) -> Any:
    """Chooses the parsers and the template. `flags` are the operator's own. Returns the model's config."""
    given = flag_names(flags)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    if args.enable_lora:  # an adapter that is read again may have changed, while its cached blocks have not
        args.max_cpu_loras = max(args.max_cpu_loras or 0, args.max_loras, MAX_ADAPTERS + len(args.lora_modules or ()))
    model_config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    if model_config.runner_type == "generate":
        tokenizer = cached_tokenizer_from_config(model_config)
        template = load_chat_template(args.chat_template) or getattr(tokenizer, "chat_template", None)
        _add_parsers(args, model_config, str(template), given)
        if "--keep-system-messages" in given:
            if not isinstance(template, str):
                raise WarmpodError("--keep-system-messages needs a model with one Jinja template, or --chat-template")
            args.chat_template = keeping_system_messages(template)
    return model_config


def add_cache_defaults(args: Namespace, model_config: Any, fine_unit: bool) -> None:
    has_state = model_config.is_hybrid or model_config.is_attention_free
    if has_state and args.enable_prefix_caching is None and model_config.runner_type == "generate":
        args.enable_prefix_caching = True  # vLLM leaves it off for models with no attention at all
    # Window groups cannot be matched inside a block (v1/core/kv_cache_utils.py, `partial_hash_hits_enabled`).
    allowed = model_config.is_hybrid and model_config.get_sliding_window() is None
    if fine_unit and allowed and args.enable_prefix_caching and args.prefix_match_unit is None:
        args.prefix_match_unit = MATCH_UNIT_TOKENS


def _add_parsers(args: Namespace, model_config: Any, template: str, given: set[str]) -> None:
    model_type = model_config.hf_config.model_type
    if "--no-enable-auto-tool-choice" not in given:
        args.tool_call_parser = args.tool_call_parser or find_parser(TOOL_RULES, model_type, template)
        args.enable_auto_tool_choice |= bool(args.tool_call_parser)
    if "--reasoning-parser" not in given and not args.structured_outputs_config.reasoning_parser:
        args.reasoning_parser = find_parser(REASONING_RULES, model_type, template) or ""
    # The API app reads the name from here, and only building an engine copies it.
    args.structured_outputs_config.reasoning_parser = (
        args.reasoning_parser or args.structured_outputs_config.reasoning_parser
    )
