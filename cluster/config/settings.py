"""A cluster's settings."""

import ipaddress
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, field_validator, model_validator

from cluster.config import credentials
from cluster.config.classes import RequestClass
from cluster.config.flag_text import flag_words
from cluster.config.flags import REFUSED_FLAGS, SHARED_FLAGS, flag_names
from cluster.config.store_urls import REDIS_SCHEMES, check_servers, store_urls
from cluster.errors import WarmpodError

MAX_ROUTERS = 8  # unless the operator says otherwise
DISK_RATIO = 8
EXTERNAL_KEYS = ("external", "pods", "vllm_flags", "host_memory", "disk_cache", "disk_size")
SPLIT_TOKENS = 1024  # on an accelerator, a shorter prefill holds the running answers up for about one step


def _with_unit(size: Any) -> Any:
    """Kubernetes writes 32GiB as 32Gi."""
    return re.sub(r"(?i)(?<=[kmgtp]i)\s*$", "B", size) if isinstance(size, str) else size


DeviceName = Literal["cpu", "cuda", "rocm", "910b", "310p"]
Role = Literal["prefill", "decode"]
Flags = Annotated[list[str], BeforeValidator(flag_words)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=40)]
Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
Size = Annotated[ByteSize, Field(ge=1 << 20), BeforeValidator(_with_unit)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Namespace = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=63)]
Keys = Annotated[
    list[Text], BeforeValidator(lambda keys: keys if isinstance(keys, list) else [keys]), Field(min_length=1)
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Pods(_Section):
    """Keys for the cluster, a model or a group. The innermost wins; flags and variables add up."""

    pods: Count | None = None  # by default, as many as the devices allow
    max_pods: Count | None = None
    device: Annotated[DeviceName, BeforeValidator(lambda name: str(name).lower())] | None = None
    vllm_flags: Flags = []
    env: dict[str, str] = {}
    resources: dict[str, float] = {}  # Ray's custom ones, for each pod
    host_memory: Size | None = None  # for each pod; by default a share of the node's
    disk_cache: Text | None = None  # a folder on each node
    disk_size: Size | None = None  # for each pod; by default, `DISK_RATIO` times its host memory
    image: Text | None = None
    instance_type: Text | None = None
    revision: str | None = None  # changing it replaces the pods
    spare_pod: bool | None = None  # in a rollout, a new pod starts before an old one stops
    external: bool | None = None  # the operator starts these servers, and they join

    @field_validator("vllm_flags")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        for name in flag_names(flags) & REFUSED_FLAGS.keys():
            raise ValueError(f"{name} cannot be passed to vLLM: {REFUSED_FLAGS[name]}")
        return flags

    @field_validator("disk_cache")
    @classmethod
    def _check_disk_cache(cls, folder: str | None) -> str | None:
        if folder and folder.lower() in ("true", "false", "on", "off", "yes", "no"):
            raise ValueError("must be a folder's path, such as /mnt/nvme/cache")
        return folder and _from_anywhere(folder)

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.max_pods and self.max_pods < (self.pods or 1):
            raise ValueError("`max_pods` is below `pods`, which is the least")
        for section in ("pod_groups", "models"):
            if getattr(self, section, None) and (self.pods or self.max_pods):
                raise ValueError(f"give `pods` and `max_pods` in each of the `{section}`, not beside them")
        return self


class PodGroup(_Pods):
    """Pods with the same device and flags."""

    name: Name
    role: Annotated[Role, BeforeValidator(lambda name: str(name).lower())] | None = None  # without one it does both

    @field_validator("vllm_flags")
    @classmethod
    def _check_shared_flags(cls, flags: list[str]) -> list[str]:
        for name in flag_names(flags):
            if name.startswith(SHARED_FLAGS):
                raise ValueError(f"{name} must be the same for all pods of a model: move it to the model's flags")
        return flags


class Model(_Pods):
    model: Text
    name: Name | None = None  # of its pods, when it has no groups
    pod_groups: list[PodGroup] = []


class Group(PodGroup):
    """A group with all that it inherits."""

    model: str
    model_flags: list[str]

    @property
    def flags(self) -> list[str]:
        return self.model_flags + self.vllm_flags

    @property
    def min_pods(self) -> int:
        return self.pods or 1

    @property
    def pod_limit(self) -> int:
        return self.max_pods or self.min_pods


class Tenant(_Section):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    keys: Keys
    request_class: Annotated[RequestClass, BeforeValidator(lambda name: str(name).lower())] = Field(
        default="standard", alias="class"
    )  # its highest, and its default
    max_requests: Count | None = None  # at once
    tokens_per_minute: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_bare_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"keys": given}
        return {name: value for name, value in given.items() if value is not None}  # a key with nothing after it

    def with_keys(self, keys: Iterable[str]) -> Self:
        return self.model_copy(update={"keys": list(keys)})


class Autoscaling(_Section):
    queue_s: Annotated[float, Field(gt=0)] = 2  # the prefill that may wait at each pod
    up_after_s: Annotated[float, Field(ge=0)] = 15
    down_after_s: Annotated[float, Field(ge=0)] = 300


class Limits(_Section):
    """For each router."""

    body: Size = ByteSize(64 << 20)
    nesting: Annotated[int, Field(ge=8, le=400)] = 128
    batch: Count = 4096  # prompts times choices
    values: Count = 400_000  # strings, lists and objects in a body
    messages: Count = 20_000
    tools: Count = 4096
    tokens: Count = 1 << 21  # in all of a request's prompts
    logprobs: Count = 1 << 22  # in an answer with several sequences
    queue: Annotated[int, Field(ge=0)] = 256
    queue_s: Annotated[float, Field(gt=0)] = 60


class Aws(_Section):
    region: Text
    head_type: str = "m6i.2xlarge"
    ami: str | None = None  # by default, a current one for each instance type
    disk_gb: Count = 300
    allow_cidr: str | None = None  # who may reach the endpoint


class PodTemplates(_Section):
    """Parts of Kubernetes pod templates, which are merged into the rendered ones."""

    all: dict[str, Any] = {}
    head: dict[str, Any] = {}
    routers: dict[str, Any] = {}
    redis: dict[str, Any] = {}
    engines: dict[str, Any] = {}  # the workers of every group of pods
    groups: dict[Name, dict[str, Any]] = {}


class Kubernetes(_Section):
    namespace: Namespace | None = None  # by default, kubectl's
    devices: dict[DeviceName, Count] = {}  # the most that the fleet can have; by default, no more than its pods need
    pod_templates: PodTemplates = PodTemplates()
    mount_ascend_driver: bool = True
    redis_image: Text = "redis:7.4"
    # True adds a Redis server for the head's state, and a URL names one.
    head_fault_tolerance: Annotated[bool | str, Field(union_mode="left_to_right", repr=False)] = False
    # True, or the labels by which a Prometheus selects it.
    service_monitor: bool | dict[str, str] = False
    network_policy: bool = True
    clients: list[Text] = []  # the namespaces and address ranges that may reach the endpoint; by default, all
    operator_namespace: Namespace | None = None  # by default, any


class FleetSettings(_Section):
    """Where `warmpod deploy render` launches the cluster."""

    hosts: list[Host] = []  # the first is the head
    aws: Aws | None = None
    ssh_user: Text = "ubuntu"
    ssh_key: Text | None = None
    python: Text | None = None  # an interpreter that has vLLM, used on the hosts where it exists
    index_url: Text | None = None
    bundle: Text | None = None
    send_files: bool = True
    join_s: Count = 900
    head_image: Text | None = None  # by default, one with the pods' vLLM
    volume_claim: Text | None = None
    kubernetes: Kubernetes = Field(default=Kubernetes(), exclude=True)  # only rendering reads it, so no node gets it


class Config(_Pods):
    model: Text | None = None
    pod_groups: list[PodGroup] = []
    models: list[Model] = []
    name: Name = "default"
    routers: Count | None = None
    max_routers: Count | None = None
    pods_per_gpu: Count = 1
    autoscaling: Autoscaling = Autoscaling()
    fleet: FleetSettings = FleetSettings()
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    redis: str | None = None
    ray: str | None = None
    tier: str | None = None  # off, host, or a store; by default `serve` starts a store and a fleet has none
    store_size: Size | None = None  # for each of its servers
    peer_restore: bool = True
    enable_partial_hash_hits: bool | None = None
    placement: bool = True
    short_first: bool = True
    split_tokens: Count = SPLIT_TOKENS  # a prompt with fewer to compute uses no prefill pod
    record: Text | None = None
    access_log: Text | None = None  # a file, or - for standard output
    api_key: Text | None = Field(default_factory=lambda: credentials.find(credentials.API_KEY), repr=False)
    admin_key: Text | None = Field(default_factory=lambda: credentials.find(credentials.ADMIN_KEY), repr=False)
    view_key: Text | None = Field(default_factory=lambda: credentials.find(credentials.VIEW_KEY), repr=False)
    tenants: dict[Name, Tenant] = Field(default={}, repr=False)
    key_grace_s: Annotated[float, Field(ge=0)] = 600  # a key that was taken away still works for this long
    pin_share: Annotated[float, Field(ge=0, le=0.9)] = 0.2  # of each pod's device cache
    limits: Limits = Limits()
    resume_streams: bool = False
    stored_responses: Annotated[int, Field(ge=0)] = 0  # for each pod
    allow_no_key: bool = False
    allow_untested_vllm: bool = False
    log_dir: str = Field(default_factory=lambda: default_log_dir())
    state_dir: Text = Field(default_factory=lambda: f"{_state_home()}/state")  # on the head

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: str) -> str:
        url = as_redis_url(url)
        if not (url.startswith(REDIS_SCHEMES) or credentials.REFERENCE.fullmatch(url)):
            raise ValueError("must be a URL such as redis://127.0.0.1:6379")
        return url

    @field_validator("tier", mode="before")
    @classmethod
    def _join_servers(cls, tier: Any) -> Any:
        if not isinstance(tier, list):
            return tier
        if not (tier and all(isinstance(url, str) and store_urls(url) for url in tier)):
            raise ValueError("a list must hold the URLs of Redis or Valkey servers")
        return ",".join(tier)

    @field_validator("tier")
    @classmethod
    def _check_tier(cls, tier: str) -> str:
        if tier.lower() in ("off", "false", "no"):  # a tool that rewrites YAML turns `off` into `false`
            return "off"
        if tier.lower() == "host":
            return "host"
        urls = [as_redis_url(url) for url in store_urls(tier)]
        if urls and all(url.startswith(REDIS_SCHEMES) or credentials.REFERENCE.fullmatch(url) for url in urls):
            return ",".join(urls)
        folder = unquote(tier.removeprefix("file://")) if tier.startswith("file://") else tier
        if "://" in folder or not (folder.startswith((".", "~")) or "/" in folder):
            raise ValueError("must be off, host, Redis or Valkey URLs, or a folder's path such as ./cache")
        return str(Path(folder).expanduser().absolute())

    @field_validator("record", "state_dir")
    @classmethod
    def _check_path(cls, path: str) -> str:
        return _from_anywhere(path)

    @field_validator("access_log")
    @classmethod
    def _check_access_log(cls, path: str) -> str:
        return path if path == "-" else _from_anywhere(path)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.model or self.models):
            raise ValueError("model: Field required")
        if self.models and (self.model or self.pod_groups):
            raise ValueError("give `model` and `pod_groups` in each of the `models`, not beside them")
        if len({group.name for group in self.all_groups}) < len(self.all_groups):
            raise ValueError("each of the `pod_groups` and `models` needs a name of its own")
        keys = [key for tenant in self.tenants.values() for key in set(tenant.keys)]
        keys += filter(None, {self.api_key, self.admin_key})
        if len(set(keys)) < len(keys):
            raise ValueError("tenants: a key can belong to only one tenant, and cannot be the API or admin key as well")
        if self.view_key in keys:
            raise ValueError("view_key: it must differ from every other key")
        if self.router_limit < self.min_routers:
            raise ValueError("`max_routers` is below `routers`, which is the least")
        for group in self.all_groups:
            if group.external and (group.vllm_flags or group.max_pods):
                raise ValueError(
                    f"the group `{group.name}` is external, so its servers have their own flags and you set their "
                    "number: remove its `vllm_flags` and `max_pods`"
                )
            if group.disk_size and not group.disk_cache:
                raise ValueError("`disk_size` needs `disk_cache`, a folder on each node")
            if group.disk_cache and self.tier == "off":
                raise ValueError("`disk_cache` is written from host memory, which `tier: off` leaves out")
        check_servers(self.store_urls)
        if self.redis in self.store_urls:
            raise ValueError("`tier` needs a server apart from `redis`, or the cache would crowd the index out")
        return self

    def check_exposure(self) -> None:
        if not (self.has_keys or self.allow_no_key or is_loopback(self.host)):
            raise WarmpodError(f"{self.host} would serve the network with no key: set --api-key, or --allow-no-key")

    def with_secrets(self) -> Self:
        tenants = {
            name: each.with_keys(map(credentials.expand_whole, each.keys)) for name, each in self.tenants.items()
        }
        redis = self.redis and as_redis_url(credentials.expand(self.redis))
        tier = self.tier and ",".join(map(credentials.expand, self.store_urls or [self.tier]))
        if urls := store_urls(tier):  # one variable may hold several
            tier = ",".join(map(as_redis_url, urls))
        config = self.model_copy(update={"redis": redis, "tier": tier, "tenants": tenants})
        try:
            return config._check()  # type: ignore[operator, no-any-return]
        except ValueError as error:
            raise WarmpodError(str(error)) from error

    @property
    def min_routers(self) -> int:
        return self.routers or 1

    @property
    def router_limit(self) -> int:
        """`routers` alone fixes their number."""
        return self.max_routers or self.routers or MAX_ROUTERS

    def with_usual_routers(self, least: int, most: int) -> Self:
        """For what the operator has left open."""
        if self.routers:
            return self
        most = self.max_routers or min(most, MAX_ROUTERS)
        return self.model_copy(update={"routers": min(least, most), "max_routers": most})

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.admin_key or self.view_key or self.tenants)

    @property
    def store(self) -> str | None:
        """Redis URLs with commas between them, or a folder's absolute path."""
        return None if self.tier in (None, "off", "host") else self.tier

    @property
    def store_urls(self) -> list[str]:
        return store_urls(self.store)

    @property
    def all_groups(self) -> list[Group]:
        models = self.models or [Model(model=self.model or "", name="pod", pod_groups=self.pod_groups)]
        return [
            _inherit(self, model, group)
            for model in models
            for group in model.pod_groups or [PodGroup(name=model.name or _short_name(model.model))]
        ]

    @property
    def groups(self) -> list[Group]:
        """Those whose pods warmpod starts."""
        return [group for group in self.all_groups if not group.external]

    @property
    def external_groups(self) -> list[Group]:
        return [group for group in self.all_groups if group.external]

    def with_groups(self, groups: Iterable[Group]) -> Self:
        """The same cluster with these in place of its `groups`. Its first model stays the first."""
        first, *_ = self.all_groups
        if first.external:
            return self.with_only([*self.external_groups, *groups])
        return self.with_only([*groups, *self.external_groups])

    def with_only(self, groups: Iterable[Group]) -> Self:
        """The same cluster with these in place of `all_groups`."""
        models = [
            Model(
                model=group.model,
                vllm_flags=group.model_flags,
                pod_groups=[PodGroup(**group.model_dump(exclude={"model", "model_flags"}))],
            )
            for group in groups
        ]
        return self.model_copy(update=dict(_Pods()) | {"model": None, "pod_groups": [], "models": models})

    @property
    def wanted_pods(self) -> int:
        return sum(group.min_pods for group in self.groups)


def _inherit(cluster: Config, model: Model, group: PodGroup) -> Group:
    keys: dict[str, Any] = {}
    for level in (cluster, model, group):
        for key in _Pods.model_fields:
            if (value := getattr(level, key)) is not None:
                keys[key] = keys.get(key, {}) | value if isinstance(value, dict) else value
    model_flags = cluster.vllm_flags + model.vllm_flags
    if keys.get("external"):  # it inherits nothing that says how a server is started
        keys = {key: keys[key] for key in EXTERNAL_KEYS if key in keys}
        keys["max_pods"] = group.max_pods
        model_flags = []
    return Group(**keys, name=group.name, role=group.role, model=model.model, model_flags=model_flags)


def _from_anywhere(path: str) -> str:
    return path if path.startswith("~") else str(Path(path).absolute())


def _short_name(model: str) -> str:
    return re.sub("[^a-z0-9]+", "-", Path(model).name.lower()).strip("-")[:30] or "model"


def as_redis_url(url: str) -> str:
    """Redis's clients speak to Valkey too, but do not know its schemes."""
    return re.sub("^valkey(s?)://", r"redis\1://", url)


def default_log_dir() -> str:
    return f"{_state_home()}/logs"


def _state_home() -> str:
    return f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/warmpod"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
