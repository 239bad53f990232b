"""Tool and reasoning parsers for known model families.

One architecture often carries several formats (Qwen3 and Qwen3-Coder, say), so a rule also names text that the chat
template must hold. The first rule that fits wins.
"""

from collections.abc import Sequence

Rule = tuple[tuple[str, ...], tuple[str, ...], str]  # starts of `model_type`, texts in the template, parser

TOOL_RULES: list[Rule] = [
    (("gpt_oss",), (), "openai"),
    (("granite",), ("<tool_call>", "<tools>", "arguments"), "granite4"),
    (("granite",), ("<|tool_call|>",), "granite"),
    (("lfm2",), ("<|tool_list_start|>",), "lfm2"),
    (("lfm2",), ("<|tool_call_start|>",), "lfm2"),
    (("glm4",), ("<arg_key>",), "glm45"),
    (("kimi",), ("<|tool_calls_section_begin|>",), "kimi_k2"),
    (("minimax",), ("<minimax:tool_call>",), "minimax_m2"),
    (("seed_oss",), ("<seed:tool_call>",), "seed_oss"),
    (("gemma4",), ("tool_call",), "gemma4"),
    (("olmo",), ("<function_calls>",), "olmo3"),
    (("mistral", "ministral", "mixtral"), ("[TOOL_CALLS]",), "mistral"),
    (("llama4",), ("ipython",), "llama4_pythonic"),
    (("llama",), ("ipython", '"parameters"'), "llama3_json"),
    # Two formats that many families share: Qwen3.5 and Nemotron 3, and then Qwen2.5, Qwen3, Qwen3-Next and Hermes.
    (("",), ("<tool_call>", "<function=", "<parameter="), "qwen3_coder"),
    (("",), ("<tool_call>", '"arguments'), "hermes"),
]
REASONING_RULES: list[Rule] = [
    (("gpt_oss",), (), "openai_gptoss"),
    (("qwen3",), ("<think>", "enable_thinking"), "qwen3"),
    (("nemotron_h",), ("<think>", "<function="), "nemotron_v3"),
    (("glm4",), ("<think>",), "glm45"),
    (("minimax",), ("<think>", "<minimax:tool_call>"), "minimax_m2"),
    (("seed_oss",), ("<seed:think>",), "seed_oss"),
    (("gemma4",), ("enable_thinking",), "gemma4"),
]


def find_parser(rules: Sequence[Rule], model_type: str, template: str) -> str | None:
    for families, texts, parser in rules:
        if model_type.startswith(families) and all(text in template for text in texts):
            return parser
    return None
