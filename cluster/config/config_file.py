"""Reads settings from a YAML file and the command line, and says what is wrong with them."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from yaml.resolver import Resolver

from cluster.config import credentials
from cluster.config.flag_text import flag_words
from cluster.config.flags import LOOKED_UP
from cluster.config.settings import (
    Autoscaling,
    Aws,
    Config,
    FleetSettings,
    Kubernetes,
    Limits,
    Model,
    PodGroup,
    PodTemplates,
    Tenant,
)
from cluster.config.text_files import decode_text
from cluster.config.variables import refuse_variables
from cluster.errors import WarmpodError

LONE_DASH = re.compile(r"-(?:[ \t]+#|[ \t]*[\r\n\0])")
SECTIONS: dict[str, type[BaseModel]] = {
    "models": Model,
    "pod_groups": PodGroup,
    "autoscaling": Autoscaling,
    "fleet": FleetSettings,
    "limits": Limits,
    "aws": Aws,
    "kubernetes": Kubernetes,
    "pod_templates": PodTemplates,
}


class _YamlLoader(yaml.SafeLoader):
    """Leaves values as text for the settings to read: YAML's own guesses turn `off` into false, and 0123 into 83."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":bool", ":int", ":float", ":timestamp")) else tag

    def check_block_entry(self) -> bool:
        return not self._is_at_lone_dash() and bool(super().check_block_entry())

    def check_plain(self) -> bool:
        return self._is_at_lone_dash() or bool(super().check_plain())

    def _is_at_lone_dash(self) -> bool:
        """As in `access_log: -`, where YAML sees a list that cannot begin."""
        return not self.allow_simple_key and bool(LONE_DASH.match(self.buffer, self.pointer))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, whose first value YAML would drop without a word."""
        seen = []
        for key, value in node.value:
            if key.value == "vllm_flags" and isinstance(value, yaml.ScalarNode):
                _keep_line_ends(value)
            if key.value == "vllm_flags" and isinstance(value, yaml.MappingNode):
                for _, setting in value.value:
                    _guess_types(setting, kinds=(":bool",))
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _keep_line_ends(flags: yaml.ScalarNode) -> None:
    """A comment among flags ends with its line, and most of YAML's styles join the lines."""
    start = flags.start_mark
    end = flags.end_mark
    if flags.style == "|" or start.line == end.line or not re.search(r"(^|\s)#", flags.value):
        return
    if flags.style != ">":
        raise yaml.MarkedYAMLError(problem="write flags with comments after `vllm_flags: |`", problem_mark=start)
    flags.value = str(start.buffer)[start.pointer : end.pointer].partition("\n")[2]


def _guess_types(node: yaml.Node, kinds: tuple[str, ...]) -> None:
    """In vLLM's own YAML, true and false make a switch. A mapping becomes JSON, so its numbers count too."""
    if isinstance(node, yaml.MappingNode):
        for _, inner in node.value:
            _guess_types(inner, kinds=(":bool", ":int", ":float"))
    elif isinstance(node, yaml.SequenceNode):
        for inner in node.value:
            _guess_types(inner, kinds)
    elif isinstance(node, yaml.ScalarNode) and node.style is None:
        tag = Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
        if tag.endswith(kinds):
            node.tag = tag


def _without_empty_keys(settings: Any, section: type[BaseModel]) -> Any:
    """A key with nothing after it counts as left out, and such a variable as empty."""
    if isinstance(settings, list):
        return [_without_empty_keys(each, section) for each in settings]
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        if key in SECTIONS:
            value = _without_empty_keys(value, SECTIONS[key])
        elif key == "env" and isinstance(value, dict):
            value = {name: "" if text is None else text for name, text in value.items()}
        if value is not None or key not in section.model_fields:
            kept[key] = value
    return kept


def load_config(path: Path | None, overrides: dict[str, Any]) -> Config:
    """The file's settings, with `overrides` on top. Overriding `vllm_flags` follow those of the file."""
    settings, where = (_refuse_variables(path, _read(path)), f"{path}: ") if path else ({}, "")
    try:
        flags = flag_words(settings.get("vllm_flags"))
        more = flag_words(overrides.get("vllm_flags"))
    except ValueError as error:
        raise WarmpodError(f"{where}vllm_flags: {error}") from error
    settings |= {key: value for key, value in overrides.items() if value is not None}
    settings["vllm_flags"] = flags + more if isinstance(flags, list) and isinstance(more, list) else flags
    try:
        return Config.model_validate(_without_empty_keys(settings, Config))
    except ValidationError as error:
        raise WarmpodError(where + "; ".join(_describe(fault) for fault in error.errors())) from error


def with_fleets_tenants(settings: dict[str, Any]) -> dict[str, Any]:
    """A fleet's head may have the tenants in a file among its secrets, where a reload finds each change."""
    path = credentials.file_of(credentials.TENANTS)
    if path is None:
        return settings
    tenants = _refuse_variables(path, {"tenants": _read(path, example="`NAME: KEY`, or `{}` for no tenants")})
    try:
        Config.model_validate({"model": "any"} | tenants)
    except ValidationError as error:
        raise WarmpodError(f"{path}: " + "; ".join(map(_describe, error.errors()))) from None
    return settings | tenants


def _read(path: Path, example: str = "`model: NAME`") -> dict[str, Any]:
    try:
        settings = yaml.load(decode_text(str(path), path.read_bytes()), _YamlLoader)
    except OSError as error:
        raise WarmpodError(f"Cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        mark = error.problem_mark or error.context_mark
        where = f" in line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = " ".join(filter(None, [error.context, error.problem]))
        raise WarmpodError(f"{path} is not valid YAML: {cause}{where}") from None
    except yaml.YAMLError as error:
        raise WarmpodError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise WarmpodError(f"{path} must hold settings such as {example}")
    return settings


def _refuse_variables(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        refuse_variables(settings)
    except ValueError as error:
        raise WarmpodError(f"{path}: {error}") from error
    return settings


def _describe(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        section = next((SECTIONS[step] for step in fault["loc"][-2::-1] if step in SECTIONS), Config)
        if fault["loc"][0] == "tenants":
            section = Tenant
        known = [field.alias or name for name, field in section.model_fields.items()]
        return f"unknown key `{place}` ({_hint(str(fault['loc'][-1]), known)})"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else str(message)


def _hint(unknown: str, known: Collection[str]) -> str:
    key = unknown.lower().lstrip("-").replace("-", "_")
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(known)}"
    if key in known or "vllm_flags" not in known:
        return hint
    for_vllm = "vLLM's own settings go under `vllm_flags`"
    if "-" in unknown or f"--{key.replace('_', '-')}" in LOOKED_UP:
        return for_vllm
    return hint if close else f"{for_vllm}; {hint}"
