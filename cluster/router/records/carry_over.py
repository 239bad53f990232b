"""Brings into the ledger the usage that earlier releases kept in Redis, where it expires after a day."""

import asyncio
import time
from contextlib import suppress

from redis import RedisError

from cluster.index import leases
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.schema import Progress
from cluster.router.records.ledger import RunningSum
from cluster.router.records.usage import Usage, utc_day

SOURCE = "redis"  # the same for every router and every start, so the ledger counts it once
POLL_S = 5  # pods of that release add to it until they are replaced


async def carry_over(redis: leases.Client, cluster: str, usage: Usage) -> None:
    """Ends once Redis has answered that it holds none."""
    prefix = f"warmpod:v1:{cluster}:usage"
    carried = Counters()
    while leases.not_cancelled():
        with suppress(RedisError, OSError):  # the mirror reports it
            pods = await redis.hkeys(f"{prefix}:progress")
            if not pods:
                return
            total = await _read_total(redis, prefix, pods)
            if total != carried:
                carried = total
                for name, counts in total.usage.items():
                    tenant, _, model = name.partition(" ")
                    usage.put(RunningSum(SOURCE, utc_day(time.time()), tenant, model, tuple(counts)))
        await asyncio.sleep(POLL_S)


async def _read_total(redis: leases.Client, prefix: str, pods: list[bytes]) -> Counters:
    """One of the pods is `(gone)`, the sum of the folded ones. A pod that came back is in both, and has a receipt."""
    pipe = redis.pipeline().hgetall(f"{prefix}:progress")
    records, receipts = await pipe.mget([f"{prefix}:pods:{pod.decode()}:receipt" for pod in pods]).execute()
    if records.keys() - set(pods):  # its receipt was not read
        return Counters()
    doubled = {pod: receipt for pod, receipt in zip(pods, receipts, strict=True) if receipt and pod in records}
    return _add_up(records) - _add_up(doubled)


def _add_up(records: dict[bytes, bytes]) -> Counters:
    return sum((each.counters for each in decode_all(records, Progress).values()), Counters())
