"""Refuses the variables in a config file that nothing would fill in.

A file's settings go into launch files and on to other nodes. To expand a variable would write secrets there, and a
node's `$HOME` is not the operator's.
"""

import re
from typing import Any

from cluster.config import credentials

# Narrower than a shell's rule, so that a password such as `pa$Sword` and JSON's `$ref` stay text. $(NAME) is
# Kubernetes' form.
VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*[^{}]*\}|(?<![A-Za-z0-9$])\$(?:[A-Z_][A-Z0-9_]+\b|\([A-Z_][A-Z0-9_]*\))")
SECRETS = ("redis", "tier", "tenants")  # the nodes fill in each ${NAME} of these
KEY_VARIABLES = {"api_key": credentials.API_KEY, "admin_key": credentials.ADMIN_KEY, "view_key": credentials.VIEW_KEY}
IN_FLAGS = "Write its value. To keep a $, give the flags as one text, with that word in single quotes."

Place = tuple[str, ...]


def refuse_variables(value: Any, place: Place = ()) -> None:
    """Raises `ValueError`. Flags that come as one text are checked when they are split, since quotes count there."""
    if place == ("fleet", "kubernetes"):  # its pod templates hold variables for Kubernetes and for containers' shells
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            refuse_variables(inner, (*place, str(key)))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            refuse_variables(inner, (*place, str(index)))
    elif isinstance(value, str) and place[-1] != "vllm_flags" and (problem := _problem(value, place)):
        raise ValueError(f"{'.'.join(place)}: {problem}")


def not_expanded(variable: str, advice: str) -> str:
    if credentials.HF_TOKEN in variable:
        advice = f"Leave it out, since pods get {credentials.HF_TOKEN} from the environment."
    return f"warmpod does not expand {variable}. {advice}"


def _problem(text: str, place: Place) -> str | None:
    if place[0] in KEY_VARIABLES:  # a key can have any characters
        advice = f"Leave the setting out, and set {KEY_VARIABLES[place[0]]} in the environment."
        return not_expanded(text, advice) if VARIABLE.fullmatch(text) else None
    is_folder = place[0] == "tier" and "/" in text and "://" not in text
    if place[0] in SECRETS and not is_folder:
        return _problem_in_secret(text)
    if found := VARIABLE.search(text):
        return not_expanded(found[0], IN_FLAGS if "vllm_flags" in place else "Write its value.")
    return None


def _problem_in_secret(text: str) -> str | None:
    """Only a whole key, URL or password counts as a variable."""
    for part in (text, *re.findall(r":([^:@/]+)@", text)):
        if VARIABLE.fullmatch(part) and not credentials.REFERENCE.fullmatch(part):
            return not_expanded(part, "Write a variable as ${NAME} here.")
    return None
