"""Finds the models whose pods have loaded different weights from one path or repository."""

from collections import defaultdict

from cluster.admin.shortages import Shortage
from cluster.protocol.pod_info import MIXED_WEIGHTS, PodInfo
from cluster.protocol.ranks import whole_id

MAX_NAMED_PODS = 8  # on each side


def mixed_weights(infos: list[PodInfo], shortages: list[Shortage]) -> list[str]:
    """A mix is no fault while pods are being replaced on purpose, since it ends by itself or shows afterwards."""
    if shortages and all(shortage.planned for shortage in shortages):
        return []
    rolling_out = _models_in_rollout(infos)
    sides: defaultdict[tuple[str, str], defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for info in infos:
        if info.state == "ready" and info.weights and info.model not in rolling_out:
            sides[info.model, info.weights.load_format][info.weights.digest].add(whole_id(info))
    return [_describe(model, pods) for (model, _), pods in sorted(sides.items()) if len(pods) > 1]


def _models_in_rollout(infos: list[PodInfo]) -> set[str]:
    launches: defaultdict[str, set[str]] = defaultdict(set)
    for info in infos:
        launches[info.group].add(info.launch)
    return {info.model for info in infos if len(launches[info.group]) > 1}


def _describe(model: str, pods_by_digest: dict[str, set[str]]) -> str:
    sides = "; ".join(f"{digest} on {_names(pods)}" for digest, pods in sorted(pods_by_digest.items()))
    return (
        f"{MIXED_WEIGHTS} for the model {model}: {sides}. Give every node the files that you want. Then replace the "
        "pods that have the others with `warmpod drain POD`, or change `revision` and launch again."
    )


def _names(pods: set[str]) -> str:
    names = ", ".join(sorted(pods)[:MAX_NAMED_PODS])
    return f"{names} and {len(pods) - MAX_NAMED_PODS} more" if len(pods) > MAX_NAMED_PODS else names
