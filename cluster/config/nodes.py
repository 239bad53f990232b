"""The rules for a pod across nodes, which vLLM's `--nnodes` asks for."""

from collections.abc import Iterator

from cluster.config.flags import flag_names, flag_value
from cluster.config.settings import Group
from cluster.errors import WarmpodError

NODES_FLAG = ("--nnodes", "-n")
MEETING_FLAGS = {"--node-rank", "-r", "--master-addr", "--master-port", "--headless"}
ADDRESS_VARIABLES = {"VLLM_HOST_IP", "HCCL_IF_IP"}


def nodes_per_pod(flags: list[str]) -> int:
    value = flag_value(flags, *NODES_FLAG) or "1"
    if not value.isdecimal() or int(value) < 1:
        raise WarmpodError(f"--nnodes must be a positive whole number, not {value}")
    return int(value)


def check_nodes(group: Group, ranks: int, data_parallel: int) -> None:
    nodes = nodes_per_pod(group.flags)
    if nodes > 1:
        for reason in _refusals(group, ranks, data_parallel, nodes):
            raise WarmpodError(f"The pods `{group.name}` cannot span {nodes} nodes: {reason}")


def _refusals(group: Group, ranks: int, data_parallel: int, nodes: int) -> Iterator[str]:
    if data_parallel > 1 and data_parallel % nodes:
        yield "each node must hold whole data-parallel ranks. Make --data-parallel-size a multiple of --nnodes"
    if ranks % nodes:
        yield f"their {ranks} rank(s) cannot be shared out evenly. Change --nnodes or the parallel sizes"
    for flag in sorted(flag_names(group.flags) & MEETING_FLAGS):
        yield f"warmpod starts each node's part itself. Remove {flag}"
    if flag_value(group.flags, "--distributed-executor-backend") not in (None, "mp"):
        yield "that needs vLLM's `mp` executor. Remove --distributed-executor-backend"
    for name in sorted(group.env.keys() & ADDRESS_VARIABLES):
        yield f"`env` would give them all one {name}. Remove it, or set it in each node's own environment"
