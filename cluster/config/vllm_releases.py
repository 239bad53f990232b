"""The vLLM releases that warmpod is tested with."""

import re
import sys
from importlib import import_module

from cluster.errors import WarmpodError

Release = tuple[int, int]

V30 = (0, 30)
V32 = (0, 32)
V35 = (0, 35)
V36 = (0, 36)
TESTED: tuple[Release, ...] = (V30, V32, V35, V36)


def installed_version() -> str:
    return str(import_module("vllm").__version__)


def has_ascend_030() -> bool:
    """Whether this process runs under the Ascend plugin of vLLM 0.30, which patches more than later ones do."""
    return "vllm_ascend" in sys.modules and release_of(installed_version()) == V30


def release_of(version: str) -> Release | None:
    """A patch number, and any suffix such as `rc1`, `.post2`, `.dev7` or `+cpu`, stays within its release."""
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


def check_release(version: str, allow_untested: bool) -> str | None:
    """Refuses a release outside the tested range. If the operator allows it, this returns a note for them instead."""
    release = release_of(version)
    if release and TESTED[0] <= release <= TESTED[-1]:
        return None
    oldest, newest = (f"{major}.{minor}" for major, minor in (TESTED[0], TESTED[-1]))
    fact = f"vLLM {version} is outside the releases that warmpod is tested with, {oldest} to {newest}."
    if allow_untested:
        return f"{fact} Pods run it because `allow_untested_vllm` is set."
    raise WarmpodError(f"{fact} Install one of those, or set `allow_untested_vllm: true` to try this one.")
