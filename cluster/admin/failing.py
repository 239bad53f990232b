"""Says when requests fail though every part of the cluster is up."""

from collections import Counter

from cluster.index.schema import FAILED_OUTCOMES, RequestRecord

LATEST_REQUESTS = 100
LATEST_S = 300
MIN_FAILURES = 5
MIN_SHARE = 0.1


def failing_requests(latest: list[RequestRecord]) -> list[str]:
    causes = Counter(record.error for record in latest if _is_alarming(record))
    failures = causes.total()
    if failures < max(MIN_FAILURES, MIN_SHARE * len(latest)):
        return []
    [(cause, count)] = causes.most_common(1)
    return [f"{failures} of the last {len(latest)} requests failed, {count} of them with: {cause}"]


def _is_alarming(record: RequestRecord) -> bool:
    """Batch work is meant to be turned away while the fleet is full."""
    if record.request_class == "batch" and record.outcome == "refused":
        return False
    return record.outcome in FAILED_OUTCOMES
