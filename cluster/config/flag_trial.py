"""Gives flags to vLLM's own parser one at a time, so that a refusal is known to be about that flag.

As a program, it reads a list of flags' words as JSON from standard input, and writes a `FlagReport` to the file that
its argument names. vLLM logs to standard output, and may crash where it is installed badly.
"""

import difflib
import os
import sys
from argparse import ArgumentParser
from math import prod
from pathlib import Path
from typing import NoReturn

from msgspec import Struct, json

from cluster.config.devices import RANK_FLAGS
from cluster.config.flags import TOKEN_FLAGS, flag_of_each_word, usual_name, words_by_flag, written_name
from cluster.config.importing import importing_for_good
from cluster.errors import WarmpodError

# A model's config checks this against the device, and a router has none.
ENGINE_ONLY_FLAGS = ("--quantization", "-q", "--quantization-config")


class FlagResult(Struct):
    refusal: str = ""  # in vLLM's words
    ranks: int = 1  # of a pod with only these flags


class FlagReport(Struct):
    version: str
    results: list[FlagResult]


def try_flag(parser: ArgumentParser, words: list[str]) -> FlagResult:
    """From now on, this parser raises `ValueError` where it would print its usage and exit."""
    if words and not words[0].startswith("-"):
        return _stray(words[0])
    parser.error = _raise  # type: ignore[method-assign]
    try:
        args = parser.parse_args(words)
    except SystemExit:
        return FlagResult("it is no setting, and ends vLLM at once")
    except IndexError:  # vLLM takes the word after `--flag.key` without looking
        return FlagResult("expected a value")
    except Exception as error:  # the validators of vLLM's configs raise errors of any kind
        return FlagResult(_describe(parser, error))
    if args.model_tag:
        return _stray(args.model_tag)
    return FlagResult(ranks=prod(getattr(args, name[2:].replace("-", "_")) for name, _ in RANK_FLAGS))


def _stray(word: str) -> FlagResult:
    return FlagResult(f"`{word}` is neither a flag nor a value that one takes")


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _describe(parser: ArgumentParser, error: Exception) -> str:
    message = " ".join(str(error).split()) or type(error).__name__
    if message.startswith("unrecognized arguments: -"):  # the rest would quote the flag's value, which may be a token
        name = written_name(message.split()[2])
        close = difflib.get_close_matches(name, parser._option_string_actions, n=1)
        return f"vLLM has no {name}" + (f" (did you mean {close[0]}?)" if close else "")
    return message.partition(": ")[2] if message.startswith("argument ") else message


def try_flags(parser: ArgumentParser, version: str, flags: list[list[str]]) -> FlagReport:
    return FlagReport(version, [try_flag(parser, words) for words in flags])


def flags_for_rendering(parser: ArgumentParser, flags: list[str]) -> list[str]:
    """A pod's flags, less those that a router's vLLM refuses, as it does those of another release or device."""
    flags = list(map(_in_full, flags))
    left_out = set(ENGINE_ONLY_FLAGS)
    for name, words in words_by_flag(flags).items():
        if not try_flag(parser, words).refusal:
            continue
        if name.replace("--no-", "--", 1).startswith(TOKEN_FLAGS):
            raise WarmpodError(
                f"its vLLM does not take the pods' {name}, which changes a prompt's tokens. "
                "Give the routers' nodes the pods' release of vLLM, or remove the flag."
            )
        left_out.add(name)
    return [word for name, word in zip(flag_of_each_word(flags), flags, strict=True) if name not in left_out]


def _in_full(word: str) -> str:
    """What is short for one flag in the pod's release may be short for several in the router's."""
    name = written_name(word)
    if not word.startswith("-") or usual_name(name) == name:
        return word
    return usual_name(name) + word[len(name) :]


if __name__ == "__main__":
    with importing_for_good():
        from cluster.config.vllm_args import VLLM_VERSION, new_parser

    asked = json.decode(sys.stdin.buffer.read(), type=list[list[str]])
    report = try_flags(new_parser(), VLLM_VERSION, asked)
    Path(sys.argv[1]).write_bytes(json.encode(report))
    os._exit(0)  # Python's own exit would free each object of torch and vLLM
