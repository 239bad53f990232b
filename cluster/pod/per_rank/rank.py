"""One rank of a pod that serves, and the figures of all of them together."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import fmean

from cluster.index.counters import Counters
from cluster.index.publisher import Publisher
from cluster.pod.per_rank.core import RankCore
from cluster.pod.tracker import RequestTracker


@dataclass
class Rank:
    core: RankCore
    tracker: RequestTracker
    read_reports: Callable[[], None]  # applies those of its hook that are waiting now

    @property
    def publisher(self) -> Publisher:
        return self.tracker.publisher


def pod_gauges(trackers: Collection[RequestTracker]) -> dict[str, float]:
    """For the pod's actor, and for Ray's autoscaler and metrics. Demand is in pods, so it is the mean of the ranks'."""
    gauges = [tracker.gauges() for tracker in trackers]
    counters = sum((tracker.publisher.counters + tracker.publisher.served for tracker in trackers), Counters())
    return {
        "queued_s": fmean(each["queued_s"] for each in gauges),
        "fullness": fmean(each["fullness"] for each in gauges),
        "stalled_s": max(each["stalled_s"] for each in gauges),
        "hbm_hit_rate": counters.hbm_hit_tokens / max(counters.hbm_query_tokens, 1),
        "external_hit_rate": counters.external_hit_tokens / max(counters.external_query_tokens, 1),
    }
