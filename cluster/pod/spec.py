"""What a pod's server process is told when it starts."""

from base64 import urlsafe_b64decode, urlsafe_b64encode

from msgspec import Struct, field, json

from cluster.config.settings import DISK_RATIO, Config, Group
from cluster.pool.peers import peer_key
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import PoolSettings

SPEC_VARIABLE = "WARMPOD_SPEC"  # the path of a file with a `PodSpec` in JSON
JOIN_VARIABLE = "WARMPOD_JOIN"  # for an external pod, a `PodSpec` that lacks what only its server knows
DRAIN_S = 300


class PodSpec(Struct, kw_only=True):
    info: PodInfo
    cluster: str
    flags: list[str]
    redis_url: str
    secret: str
    pool: PoolSettings | None
    stored_responses: int = 0
    node_rank: int = 0  # above 0, the process runs only engines or workers, for the server on the pod's first node
    hook_ports: list[int] = field(default_factory=list)  # on the first node, for each data-parallel rank of the others
    fine_unit: bool = True  # give a hybrid our default `prefix_match_unit`
    allow_untested_vllm: bool = False
    has_hook: bool = True
    left_out: str = ""  # why an external server starts as plain vLLM


def as_variable(spec: PodSpec) -> str:
    """It needs no quotes in a shell, a unit file or a file of variables."""
    return urlsafe_b64encode(json.encode(spec)).decode().rstrip("=")


def from_variable(text: str) -> PodSpec:
    """Raises `ValueError` if it is damaged."""
    return json.decode(urlsafe_b64decode(text.strip() + "=="), type=PodSpec)


def pool_settings(config: Config, group: Group, host_bytes: int, node: str, secret: str) -> PoolSettings | None:
    if config.tier == "off":
        return None
    return PoolSettings(
        host_bytes=host_bytes,
        disk_folder=f"{group.disk_cache}/warmpod-{config.name}" if group.disk_cache else "",
        disk_bytes=int(group.disk_size or DISK_RATIO * host_bytes),
        store=config.store,
        partial_hits=config.enable_partial_hash_hits,
        peer_host=node if config.peer_restore else "",
        peer_key=peer_key(secret),
    )
