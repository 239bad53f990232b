"""Where a cluster's settings came from, so that `warmpod reload` can read them again."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.config import credentials
from cluster.config.config_file import load_config, with_fleets_tenants
from cluster.config.flags import flag_of_each_word, usual_name
from cluster.config.settings import Config
from cluster.router.runtime import Reread

RELOADED = {"api_key", "admin_key", "view_key", "tenants", "key_grace_s"}
VARIABLES = (credentials.FOLDER_VARIABLE, credentials.API_KEY, credentials.ADMIN_KEY, credentials.VIEW_KEY)


@dataclass
class Origin:
    settings: dict[str, Any]  # they win over the file's
    file: Path | None = None
    node: str | None = None  # where the file and the secrets are; by default, the head
    environment: dict[str, str] = field(default_factory=dict)  # that of the command, which a worker may lack
    folder: str | None = None  # the command's working folder
    fixed: dict[str, Any] = field(default_factory=dict)  # what a reload cannot change, as it was at first
    in_fleet: bool = False
    read_at: float = field(default_factory=time.time)


def load_with_origin(file: Path | None, settings: dict[str, Any]) -> tuple[Config, Origin]:
    config = load_config(file, settings)
    referred = credentials.REFERENCE.findall(f"{config.redis} {config.tier} {config.tenants}")
    environment = {name: os.environ[name] for name in (*VARIABLES, *referred) if name in os.environ}
    origin = Origin(settings, file, environment=environment, folder=os.getcwd(), fixed=_fixed(config))
    return config, origin


def read_again(origin: Origin) -> Reread:
    os.environ |= origin.environment
    if origin.folder:
        os.chdir(origin.folder)
    config = load_config(origin.file, with_fleets_tenants(origin.settings) if origin.in_fleet else origin.settings)
    ignored = [name for name, value in _fixed(config).items() if origin.fixed.get(name, value) != value]
    return Reread(config.with_secrets(), has_flags=origin.file is not None, ignored=ignored)


def _fixed(config: Config) -> dict[str, Any]:
    return dict(_without_adapters(config.model_dump(mode="json", exclude=RELOADED | {"log_dir", "state_dir"})))


def _without_adapters(settings: Any) -> Any:
    if isinstance(settings, list):
        return list(map(_without_adapters, settings))
    if not isinstance(settings, dict):
        return settings
    kept = {name: _without_adapters(value) for name, value in settings.items()}
    if flags := kept.get("vllm_flags"):
        named = zip(flag_of_each_word(flags), flags, strict=True)
        kept["vllm_flags"] = [word for name, word in named if usual_name(name) != "--lora-modules"]
    return kept
