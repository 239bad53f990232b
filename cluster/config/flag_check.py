"""Finds mistakes in each group's vLLM flags before a launch, with the installed vLLM's parser."""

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
from cluster.config.flag_trial import FlagReport, FlagResult
from cluster.config.flags import usual_name, words_by_flag, written_name
from cluster.config.settings import Group
from cluster.errors import WarmpodError

TRIAL_TIMEOUT_S = 300
# An accelerator's build of vLLM cannot make its parser on a machine with no accelerator, unless told to use the CPU.
WITHOUT_DEVICE = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}


class NoParser(Exception):
    """Its message says why vLLM's parser cannot be asked."""


class _Mistake(NamedTuple):
    group: str
    flag: str  # empty for a word before the first flag
    description: str


def run_trial(flags: list[list[str]]) -> FlagReport:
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
        return json.decode(report.read_bytes(), type=FlagReport)


def check_flags(
    groups: Sequence[Group],
    allowed: Collection[str],
    say: Callable[[str], None],
    trial: Callable[[list[list[str]]], FlagReport] = run_trial,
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
        say(f"The vLLM flags were not checked: {reason}.")
        return
    mistakes = [
        _Mistake(group.name, name, f"{name} is refused: {result.refusal}" if name else result.refusal)
        for (group, name, _), result in zip(given, report.results[: len(given)], strict=True)
        if result.refusal
    ]
    if mistakes:
        raise WarmpodError(_describe(mistakes, report.version))
    for group, result in zip(groups, report.results[len(given) :], strict=True):
        _check_count(group, result)


def _describe(mistakes: list[_Mistake], version: str) -> str:
    """Groups inherit flags, so each mistake is told once, with all the groups that make it."""
    groups: dict[str, list[str]] = {}
    for mistake in mistakes:
        groups.setdefault(mistake.description, []).append(f"`{mistake.group}`")
    lines = [f"The pods {', '.join(names)}: {description.rstrip('.')}." for description, names in groups.items()]
    ways_out = dict.fromkeys(f"--allow-flag {mistake.flag.lstrip('-')}" for mistake in mistakes if mistake.flag)
    if ways_out:
        lines.append(f"vLLM {version} checked this. If the pods' own vLLM takes it, add: {' '.join(ways_out)}")
    return "\n".join(lines)


def _check_count(group: Group, all_together: FlagResult) -> None:
    """Nodes count a pod's devices without vLLM, so that count must be the one that vLLM has read."""
    counted = devices_per_pod(group.flags)
    if not all_together.refusal and all_together.ranks != counted:
        raise WarmpodError(
            f"The pods `{group.name}` would get {counted} device(s), but vLLM reads {all_together.ranks} rank(s) "
            "from their flags. Give each parallel size under its full name."
        )
