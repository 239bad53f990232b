"""A data-parallel pod has one address, and a cache for each rank.

Each rank has a lease of its own, whose URL is a path under that address. So routers index a rank and send to it as
they do a pod.
"""

import re
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from cluster.protocol.pod_info import PodInfo

_RANK_PATH = re.compile(r"/ranks/([0-9]{1,5})(/.*)", re.DOTALL)


def rank_infos(pod: PodInfo) -> list[PodInfo]:
    """The pod's leases. A pod of one rank has one, which is its own info."""
    return [as_rank(pod, rank) for rank in range(pod.ranks)]


def as_rank(pod: PodInfo, rank: int) -> PodInfo:
    if pod.ranks == 1:
        return pod
    return replace(pod, id=_rank_id(pod.id, rank), rank=rank, url=pod.url + rank_path(rank))


def ranks_per_node(pod: PodInfo) -> int:
    """The first node has the first of them. A single rank has its scheduler there, whatever nodes its workers take."""
    return max(pod.ranks // max(len(pod.nodes), 1), 1)


def whole_id(info: PodInfo) -> str:
    """The id of the pod that this rank is a part of."""
    return info.id if info.rank is None else info.id.removesuffix(_rank_id("", info.rank))


def rank_ids(info: PodInfo) -> list[str]:
    """Those of all the ranks of its pod. They start, drain and die together."""
    if info.ranks == 1:
        return [info.id]
    return [_rank_id(whole_id(info), rank) for rank in range(info.ranks)]


def count_whole(infos: Iterable[PodInfo]) -> int:
    """The pods that have all of their ranks among these."""
    found = Counter((whole_id(info), info.ranks) for info in infos)
    return sum(count == ranks for (_, ranks), count in found.items())


def rank_path(rank: int) -> str:
    return f"/ranks/{rank}"


def split_path(path: str) -> tuple[int, str]:
    """The rank that a path names, which is the first unless it says so, and the rest of the path."""
    parts = _RANK_PATH.fullmatch(path)
    return (int(parts[1]), parts[2]) if parts else (0, path)


def _rank_id(pod: str, rank: int) -> str:
    return f"{pod}-r{rank}"
