"""Makes Jinja's sandbox quick at reading attributes, which is most of the time that a long chat's template takes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from cluster.config.patching import replace_name

DICT_ATTRIBUTES = frozenset(dir(dict))


@cache
def speed_up_sandbox() -> None:
    """The sandbox allows and refuses what it did.

    Jinja finds `message.role` only after an `AttributeError`, and judges an attribute's safety anew at each use,
    though the verdict depends only on the object's type and the name (jinja2/sandbox.py).
    """
    verdicts: dict[tuple[type, str], bool] = {}  # only attributes that exist are judged, so these are few

    def read(sandbox: Any, holder: Any, name: str) -> Any:
        if type(holder) is not dict or name in DICT_ATTRIBUTES:
            return read_slowly(sandbox, holder, name)
        return holder[name] if name in holder else sandbox.undefined(obj=holder, name=name)

    def is_safe(sandbox: Any, holder: Any, name: str, value: Any) -> bool:
        if (verdict := verdicts.get((type(holder), name))) is None:
            verdict = verdicts[type(holder), name] = judge(sandbox, holder, name, value)
        return verdict

    read_slowly: Callable[..., Any] = replace_name(ImmutableSandboxedEnvironment, "getattr", read)
    judge: Callable[..., bool] = replace_name(ImmutableSandboxedEnvironment, "is_safe_attribute", is_safe)
