"""Finds out whether the installed vLLM has the listed names, and patches only those that it has."""

import dis
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from types import CodeType, FunctionType

from cluster.compat.features import FEATURES
from cluster.compat.private_names import PRIVATE_NAMES, PrivateName
from cluster.config.vllm_releases import installed_version, nearest_tested
from cluster.errors import WarmpodError

MAX_NAMED = 3  # in one reason
_LISTED = {name.attribute for name in PRIVATE_NAMES}


def find_broken(features: Iterable[str]) -> dict[str, str]:
    """Those of the features that lack a name, each with the reason. It imports the modules that hold their names."""
    broken = {}
    for feature in features:
        missing = [name.label for name in expected_names(feature) if not exists(name)]
        if missing:
            more = f" and {len(missing) - MAX_NAMED} more" if len(missing) > MAX_NAMED else ""
            broken[feature] = f"this installation lacks {', '.join(missing[:MAX_NAMED])}{more}"
    return broken


def require(feature: str) -> None:
    if broken := find_broken([feature]):
        raise WarmpodError(f"warmpod {FEATURES[feature].loss}: {broken[feature]}")


def expected_names(feature: str) -> list[PrivateName]:
    """A release between two tested ones must have the names that both of those have."""
    releases = nearest_tested(installed_version())
    return [name for name in PRIVATE_NAMES if name.feature == feature and releases.issubset(name.releases)]


def exists(name: PrivateName) -> bool:
    try:
        module = import_module(name.module)
    except ModuleNotFoundError as error:
        if not f"{name.module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something of its own
        return False
    if not name.owner:
        return hasattr(module, name.attribute) or name.attribute in getattr(module, "__annotations__", ())
    owner = getattr(module, name.owner, None)
    if owner is None:
        return False
    return hasattr(owner, name.attribute) or any(_gives_instances(each, name.attribute) for each in owner.__mro__)


def _gives_instances(owner: type, attribute: str) -> bool:
    """Whether the class declares the attribute as a field, or one of its methods sets it on `self`."""
    if attribute in getattr(owner, "__annotations__", ()):
        return True
    methods = (each for each in vars(owner).values() if isinstance(each, FunctionType))
    codes = (getattr(method, "__wrapped__", method).__code__ for method in methods)
    return any(attribute in code.co_names and attribute in _set_on_self(code) for code in codes)


@lru_cache(maxsize=64)
def _set_on_self(code: CodeType) -> set[str]:
    stored, on_self = set(), False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR" and on_self:
            stored.add(instruction.argval)
        if instruction.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction may load two variables.
            loaded = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            on_self = loaded[-1:] == ("self",)
    return stored
