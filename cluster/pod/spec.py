"""What a pod's server process is told when it starts."""

from msgspec import Struct, field

from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import PoolSettings

SPEC_VARIABLE = "WARMPOD_SPEC"  # the path of a file with a `PodSpec` in JSON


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
