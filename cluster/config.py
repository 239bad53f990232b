"""A cluster's settings, from the command line or a YAML file."""

import argparse
import difflib
import ipaddress
import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from cluster.errors import WarmpodError

REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
# vLLM flags that warmpod cannot honour, and what to do instead.
REFUSED_FLAGS = {
    "--model": "give the model as MODEL, or as `model` in the config file",
    "--host": "pods choose their own address; give --host before the --",
    "--port": "pods choose their own port; give --port before the --",
    "--api-key": "the router checks keys; give --api-key before the --",
    "--config": "list vLLM's flags under `vllm_flags`",
}
# These change which tokens or keys a request has. The router renders once for all pods, so all must share them.
SHARED_FLAGS = (
    "--chat-template",
    "--default-chat-template-kwargs",
    "--convert",
    "--enable-auto-tool-choice",
    "--exclude-tools",
    "--lora-modules",
    "--reasoning-parser",
    "--revision",
    "--runner",
    "--served-model-name",
    "--tokenizer",
    "--tool-call-parser",
)


def _words(value: object) -> object:
    """Flags as people write them: one line, or a list whose items are a word, a number, or a flag with its value."""
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list):
        return [] if value is None else value
    words: list[object] = []
    for item in value:
        if isinstance(item, str) and item.startswith("-") and " " in item.partition("=")[0]:
            flag, _, rest = item.partition(" ")
            words += [flag, rest.strip()] if rest.lstrip().startswith(("{", "[")) else shlex.split(item)
        else:
            words.append(item)
    return words


Flags = Annotated[list[str], BeforeValidator(_words)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=40)]
Size = Annotated[ByteSize, Field(ge=1 << 20)]
Key = Annotated[str, Field(min_length=1)]


def flag_names(flags: list[str]) -> set[str]:
    """vLLM takes `_` for `-`, `--flag=value` and `--flag.key value`."""
    return {flag.partition("=")[0].partition(".")[0].replace("_", "-") for flag in flags if flag.startswith("-")}


def flag_value(flags: list[str], *spellings: str) -> str | None:
    """Reads one flag without loading vLLM's parser, which takes seconds."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*spellings, *(name.replace("-", "_").replace("__", "--") for name in spellings[:1]), nargs="?")
    [value] = vars(parser.parse_known_args(flags)[0]).values()
    return None if value is None else str(value)


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    pods: Annotated[int, Field(ge=1)] | None = None  # by default, as many as the devices allow
    vllm_flags: Flags = []

    @field_validator("vllm_flags")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        for name in flag_names(flags) & REFUSED_FLAGS.keys():
            raise ValueError(f"{name} cannot be passed to vLLM: {REFUSED_FLAGS[name]}")
        if flag_value(flags, "--data-parallel-size", "-dp") not in (None, "1"):
            raise ValueError("--data-parallel-size would hide several caches in one pod: raise `pods` instead")
        return flags


class PodGroup(_Settings):
    """Pods with the same flags, which follow the cluster's own."""

    name: Name

    @field_validator("vllm_flags")
    @classmethod
    def _check_shared_flags(cls, flags: list[str]) -> list[str]:
        for name in flag_names(flags):
            if name.startswith(SHARED_FLAGS):
                raise ValueError(f"{name} must be the same for all pods: move it to the top-level `vllm_flags`")
        return flags


class Config(_Settings):
    model: Annotated[str, Field(min_length=1)]
    name: Name = "default"
    pod_groups: list[PodGroup] = []
    routers: Annotated[int, Field(ge=1)] = 1
    device: Literal["cpu", "cuda"] | None = None  # by default, what is found
    pods_per_gpu: Annotated[int, Field(ge=1)] = 1
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    redis: str | None = None
    ray: str | None = None
    tier: str | None = None  # off, host, or a store; by default `serve` starts a store and a fleet has none
    host_memory: Size | None = None  # for each pod; by default a share of the node's
    store_size: Size | None = None
    enable_partial_hash_hits: bool | None = None
    api_key: Key | None = Field(default_factory=lambda: os.environ.get("WARMPOD_API_KEY") or None, repr=False)
    admin_key: Key | None = Field(default_factory=lambda: os.environ.get("WARMPOD_ADMIN_KEY") or None, repr=False)
    allow_no_key: bool = False
    log_dir: str = Field(default_factory=lambda: f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/warmpod/logs")

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: str) -> str:
        if not url.startswith(REDIS_SCHEMES):
            raise ValueError("must be a URL such as redis://127.0.0.1:6379")
        return url

    @field_validator("tier")
    @classmethod
    def _check_tier(cls, tier: str) -> str:
        tier = re.sub("^valkey(s?)://", r"redis\1://", tier)
        if tier in ("off", "host") or tier.startswith(REDIS_SCHEMES):
            return tier
        folder = unquote(tier.removeprefix("file://")) if tier.startswith("file://") else tier
        if "://" in folder or not (folder.startswith((".", "~")) or "/" in folder):
            raise ValueError("must be off, host, a Redis or Valkey URL, or a folder's path such as ./cache")
        return str(Path(folder).expanduser().absolute())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pod_groups and self.pods:
            raise ValueError("give `pods` in each of the `pod_groups`, not beside them")
        if len({group.name for group in self.pod_groups}) < len(self.pod_groups):
            raise ValueError("each of the `pod_groups` needs a name of its own")
        if self.store and self.store == self.redis:
            raise ValueError("`tier` needs a server apart from `redis`, or the cache would crowd the index out")
        if not (self.api_key or self.admin_key or self.allow_no_key or _is_loopback(self.host)):
            raise ValueError(f"{self.host} would serve the network with no key: set --api-key, or --allow-no-key")
        return self

    @property
    def store(self) -> str | None:
        """A Redis URL, or a folder's absolute path."""
        return None if self.tier in (None, "off", "host") else self.tier

    @property
    def groups(self) -> list[PodGroup]:
        return self.pod_groups or [PodGroup(name="pod", pods=self.pods)]

    @property
    def wanted_pods(self) -> int:
        return sum(group.pods or 1 for group in self.groups)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the settings to read: YAML's own guesses turn `off` into false, and 0123 into 83."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":bool", ":int", ":float", ":timestamp")) else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, whose first value YAML would drop without a word."""
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def load_config(path: Path | None, overrides: dict[str, Any]) -> Config:
    """The file's settings, with `overrides` on top. Overriding `vllm_flags` follow those of the file."""
    settings, where = (_read(path), f"{path}: ") if path else ({}, "")
    try:
        flags, more = _words(settings.get("vllm_flags")), _words(overrides.get("vllm_flags"))
    except ValueError as error:
        raise WarmpodError(f"{where}vllm_flags: {error}") from error
    settings |= {key: value for key, value in overrides.items() if value is not None}
    settings["vllm_flags"] = flags + more if isinstance(flags, list) and isinstance(more, list) else flags
    try:
        empty = {key for key in Config.model_fields if settings.get(key) is None}
        return Config.model_validate({key: value for key, value in settings.items() if key not in empty})
    except ValidationError as error:
        raise WarmpodError(where + "; ".join(_describe(fault) for fault in error.errors())) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader)
    except OSError as error:
        raise WarmpodError(f"Cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise WarmpodError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise WarmpodError(f"{path} must hold settings such as `model: NAME`")
    return settings


def _describe(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = (Config if len(fault["loc"]) == 1 else PodGroup).model_fields
        close = difflib.get_close_matches(str(fault["loc"][-1]).lower(), known, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(known)}"
        return f"unknown key `{place}` ({hint})"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else str(message)
