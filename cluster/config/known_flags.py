"""The flags of each tested vLLM release, since one machine has at most one release, and a fleet's pods may run others.

`release_flags` has a file for each release, which scripts/list_flags.py writes from that release's own parser.
"""

from collections.abc import Collection
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

SECOND_NAMES = {"--device-memory-utilization": "--gpu-memory-utilization"}


class FlagShape(NamedTuple):
    kind: str  # switch, int, float, text, choice, json, or `any` for a flag that takes a varying number of values
    words: frozenset[str]  # its choices, or its object's keys


@cache
def flags_by_release() -> dict[str, dict[str, FlagShape]]:
    releases = {}
    for file in sorted(Path(__file__).with_name("release_flags").glob("*.txt")):
        rows = map(str.split, file.read_text().splitlines())
        releases[file.stem] = {name: FlagShape(kind, frozenset(words)) for name, kind, *words in rows}
    return releases


@cache
def all_flags() -> frozenset[str]:
    return frozenset().union(*flags_by_release().values())


def completions(name: str, flags: Collection[str]) -> list[str]:
    """The flags that argparse could take a name for. It accepts the name if there is exactly one."""
    return [name] if name in flags else sorted(flag for flag in flags if flag.startswith(name))


def shapes_of(name: str) -> dict[str, FlagShape]:
    """By each release that accepts the name, which may be abbreviated."""
    shapes = {}
    for release, flags in flags_by_release().items():
        meant = completions(name, flags)
        if len(meant) == 1:
            shapes[release] = flags[meant[0]]
    return shapes


@lru_cache(maxsize=1024)
def usual_name(name: str) -> str:
    """The flag in full, under the name that most releases have for it. An unknown name stays as it is."""
    if name not in all_flags():
        found = [completions(name, flags) for flags in flags_by_release().values()]
        meant = {flags[0] for flags in found if len(flags) == 1}
        if len(meant) != 1:
            return name
        name = meant.pop()
    # From 0.35, `--disable-x` is short for `--no-enable-x`, and the other way round (utils/argparse_utils.py).
    for prefix, negation in (("--disable-", "--no-enable-"), ("--enable-", "--no-disable-")):
        negated = negation + name.removeprefix(prefix)
        if name.startswith(prefix) and negated in all_flags():
            return negated
    return SECOND_NAMES.get(name, name)
