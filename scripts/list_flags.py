"""Prints the installed vLLM's flags, as a file of cluster/config/release_flags holds them.

VLLM_TARGET_DEVICE=cpu VLLM_LOGGING_STREAM=ext://sys.stderr python -m scripts.list_flags
"""

import dataclasses

from cluster.config.vllm_args import new_parser


def describe(action):
    """The kind of value that a flag takes, and then its choices or keys."""
    if action.nargs == 0:
        return ["switch"]
    if action.nargs is not None:
        return ["any"]
    # Where a plugin can add choices, vLLM gives its own only for the help text (engine/arg_utils.py).
    shown = action.metavar.strip("{}").split(",") if str(action.metavar).startswith("{") else action.metavar
    if choices := action.choices or (isinstance(shown, list) and shown):
        return ["choice", *sorted(map(str, choices))]
    if dataclasses.is_dataclass(action.default):
        return ["json", *sorted(field.name for field in dataclasses.fields(action.default))]
    return [{int: "int", float: "float"}.get(action.type, "text")]


def list_flags(parser):
    actions = parser._option_string_actions
    return "".join(" ".join([name, *describe(actions[name])]) + "\n" for name in sorted(actions))


if __name__ == "__main__":
    print(list_flags(new_parser()), end="")
