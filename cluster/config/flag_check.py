"""Finds mistakes in each group's vLLM flags before a launch, with the installed vLLM's parser.

The pods may run another release, so what that parser refuses still passes if a tested release is known to take it.
"""

import difflib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import json

from cluster.config.devices import devices_per_pod
from cluster.config.flag_trial import FlagResult, TrialReport
from cluster.config.flags import flag_json, flag_value, words_by_flag, written_name
from cluster.config.known_flags import FlagShape, all_flags, completions, flags_by_release, shapes_of, usual_name
from cluster.config.settings import Group
from cluster.errors import WarmpodError

TRIAL_TIMEOUT_S = 300
# An accelerator's build of vLLM cannot make its parser on a machine with no accelerator, unless told to use the CPU.
WITHOUT_DEVICE = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}
# What vllm-ascend adds: choices (core/kv_cache_dtype_handlers.py), and keys with values of its own (patch/platform).
ASCEND_CHOICES = {"--kv-cache-dtype": {"int8", "mxfp8", "mxfp4", "hif8"}}
ASCEND_KEYS = {
    "--attention-config": {"indexer_kv_dtype"},
    "-ac": {"indexer_kv_dtype"},
    "--eplb-config": {"policy", "communicator"},
}
ASCEND_DEVICES = (None, "910b", "310p")  # a group that names no device may land on one


class NoParser(Exception):
    """Its message says why vLLM's parser cannot be asked."""


class _Mistake(NamedTuple):
    group: str
    flag: str  # empty for a word before the first flag
    description: str


def run_trial(flags: list[list[str]]) -> TrialReport:
    """In a process of its own. The flags go through a pipe, since one may hold a token."""
    if importlib.util.find_spec("vllm") is None:
        raise NoParser("vLLM is not installed here")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-P", "-m", "cluster.config.flag_trial", str(report)]
        environment = os.environ | WITHOUT_DEVICE
        try:
            run = subprocess.run(
                command, input=json.encode(flags), capture_output=True, env=environment, timeout=TRIAL_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise NoParser(f"the installed vLLM did not load within {TRIAL_TIMEOUT_S} s") from None
        if not report.exists():
            last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise NoParser(f"the installed vLLM does not load ({last_line or f'exit code {run.returncode}'})")
        return json.decode(report.read_bytes(), type=TrialReport)


def check_flags(
    groups: Sequence[Group],
    allowed: Collection[str],
    say: Callable[[str], None],
    trial: Callable[[list[list[str]]], TrialReport] = run_trial,
) -> None:
    """Raises one error for all mistakes. The `allowed` flags are not checked, and may be named without their dashes."""
    unchecked = {written_name(name).lstrip("-") for name in allowed}
    given = [
        (group, name, words)
        for group in groups
        for name, words in words_by_flag(group.flags).items()
        if not unchecked & {name.lstrip("-"), usual_name(name).lstrip("-")}
    ]
    if not given:
        return
    try:
        report = trial([*(words for _, _, words in given), *(group.flags for group in groups)])
    except NoParser as reason:
        say(f"Only the names of the vLLM flags were checked: {reason}.")
        unknown = [(group, name) for group, name, _ in given if name.startswith("--") and not shapes_of(name)]
        mistakes = [_Mistake(group.name, name, _unknown(name, all_flags())) for group, name in unknown]
        _refuse(mistakes, f"The flags of vLLM {', '.join(flags_by_release())} were searched")
        return
    mistakes, notes = [], []
    for (group, name, words), result in zip(given, report.results[: len(given)], strict=True):
        releases = _releases_that_take(name, words, result, report)
        if result.refusal and not releases and not _is_ascends(group, name, words):
            mistakes.append(_Mistake(group.name, name, _describe(name, words, result, report)))
        elif releases and len(releases) < len(flags_by_release()):
            notes.append(f"The pods `{group.name}` need vLLM {' or '.join(releases)} for their {name}.")
    _refuse(mistakes, f"vLLM {report.version} checked this")
    for group, result in zip(groups, report.results[len(given) :], strict=True):
        _check_count(group, result)
    for note in notes:
        say(note)


def _refuse(mistakes: list[_Mistake], checked_by: str) -> None:
    """Groups inherit flags, so each mistake is told once, with all the groups that make it."""
    if not mistakes:
        return
    groups: dict[str, list[str]] = {}
    for mistake in mistakes:
        groups.setdefault(mistake.description, []).append(f"`{mistake.group}`")
    lines = [f"The pods {', '.join(names)}: {description}." for description, names in groups.items()]
    ways_out = dict.fromkeys(f"--allow-flag {mistake.flag.lstrip('-')}" for mistake in mistakes if mistake.flag)
    if ways_out:
        lines.append(f"{checked_by}. If the pods' own vLLM takes it, add: {' '.join(ways_out)}")
    raise WarmpodError("\n".join(lines))


def _check_count(group: Group, all_together: FlagResult) -> None:
    """Nodes count a pod's devices without vLLM, so that count must be the one that vLLM has read."""
    counted = devices_per_pod(group.flags)
    if not all_together.refusal and all_together.ranks != counted:
        raise WarmpodError(
            f"The pods `{group.name}` would get {counted} device(s), but vLLM reads {all_together.ranks} rank(s) "
            "from their flags. Give each parallel size under its full name."
        )


def _releases_that_take(name: str, words: list[str], result: FlagResult, report: TrialReport) -> list[str]:
    shapes = shapes_of(name) if name else {}
    fitting = [release for release, shape in shapes.items() if _fits(shape, name, words)]
    if not result.refusal or len(completions(name, report.flags)) != 1:
        return fitting
    # The installed parser has the flag and refuses its value. Only a choice or a key that it lacks excuses that.
    differs = len(fitting) < len(shapes)
    return [release for release in fitting if differs and shapes[release].kind in ("choice", "json")]


def _fits(shape: FlagShape, name: str, words: list[str]) -> bool:
    if shape.kind == "switch":
        return all(word.replace("_", "-") == name for word in words)
    if shape.kind == "json":
        keys = _keys(name, words)
        return bool(keys) and keys <= shape.words
    value = _value(name, words)
    if shape.kind == "choice":
        return value in shape.words
    if shape.kind in ("int", "float"):
        try:
            {"int": int, "float": float}[shape.kind](value or "")
        except ValueError:
            return False
    return shape.kind == "any" or value is not None or bool(_keys(name, words))


def _is_ascends(group: Group, name: str, words: list[str]) -> bool:
    if group.device not in ASCEND_DEVICES:
        return False
    has_choice = _value(name, words) in ASCEND_CHOICES.get(usual_name(name), ())
    return has_choice or bool(_keys(name, words) & ASCEND_KEYS.get(usual_name(name), set()))


def _value(name: str, words: list[str]) -> str | None:
    return flag_value(words, usual_name(name))


def _keys(name: str, words: list[str]) -> set[str]:
    return set(flag_json(words, usual_name(name)))


def _describe(name: str, words: list[str], result: FlagResult, report: TrialReport) -> str:
    if not name:
        return f"`{words[0]}` is neither a flag nor a value that one takes"
    shapes = shapes_of(name)
    if len(completions(name, report.flags)) == 1:
        reason = result.refusal.partition(": ")[2] if result.refusal.startswith("argument ") else result.refusal
    elif shapes:
        reason = f"vLLM {' and '.join(shapes)} would take it {_wanted(next(iter(shapes.values())))}"
    else:
        return _unknown(name, all_flags().union(report.flags))
    known_words = frozenset().union(*(shape.words for shape in shapes.values()))
    for word in sorted((_keys(name, words) or {_value(name, words) or ""}) - known_words):
        if close := difflib.get_close_matches(word, known_words, n=1):
            return f"{name} has no `{word}` (did you mean `{close[0]}`?)"
    return f"{name} is refused: {reason.rstrip('.')}"


def _wanted(shape: FlagShape) -> str:
    words = ", ".join(sorted(shape.words))
    by_kind = {"switch": "with no value", "int": "with a whole number", "float": "with a number"}
    by_kind |= {"choice": f"with one of {words}", "json": f"with the keys {words}"}
    return by_kind.get(shape.kind, "with a value")


def _unknown(name: str, flags: Collection[str]) -> str:
    if meant := completions(name, flags):
        return f"{name} could be short for {', '.join(meant[:4])}{' and more' if meant[4:] else ''}"
    close = difflib.get_close_matches(name, flags, n=1)
    return f"{name} is not a flag of vLLM" + (f" (did you mean {close[0]}?)" if close else "")
