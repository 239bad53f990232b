"""A router's copy of the index. Requests read it from memory, and it stays usable while Redis is away."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack
from redis import RedisError

from cluster.index import leases
from cluster.index.schema import RENEW_S, UNREADABLE, Card, Names, Update
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import TIERS
from cluster.prefix.layout import Layout

POLL_S = 0.25
# A pod whose lease is missing is kept this long: after Redis was emptied, it is about to write it again.
GRACE_S = 3 * RENEW_S


@dataclass
class Pod:
    card: Card
    latest: Update = field(default_factory=Update)
    synced: bool = False  # false until its snapshot is loaded, and again after a gap
    missing_since: float | None = None
    heard_at: float = 0
    record: bytes = b""  # its card, as last read


class Mirror:
    def __init__(self, redis: leases.Client, names: Names, on_announced: Callable[[str], None]) -> None:
        self.pods: dict[str, Pod] = {}
        self.holders: dict[Layout, Holders] = {}
        self.error: str | None = "no answer yet"  # why Redis is away
        self.unreadable_updates = 0
        self.lag_s = 0.0
        self.version = 0  # grows with each change of a card
        self._redis, self._names, self._on_announced = redis, names, on_announced
        self._polled_at = 0.0

    async def run(self) -> None:
        while leases.not_cancelled():
            try:
                if time.monotonic() - self._polled_at >= POLL_S:
                    await self._read_cards()
                    self._polled_at = time.monotonic()
                for pod in [pod for pod in self.pods.values() if not pod.synced]:
                    await self._load_snapshot(pod)
                self.error = None
                await self._follow_streams()
            except (RedisError, OSError) as error:
                self.error = str(error) or type(error).__name__
                for pod in self.pods.values():
                    pod.missing_since = None
                await asyncio.sleep(POLL_S)

    def adopt(self, card: Card) -> None:
        if card.state == "gone":
            self.drop(card.id)
        elif card.id not in self.pods or self.pods[card.id].card != card:
            self.pods.setdefault(card.id, Pod(card)).card = card
            self.version += 1

    async def _read_cards(self) -> None:
        records = await leases.read(self._redis, self._names, "pods")
        for pod_id, record in records.items():
            try:
                if pod_id not in self.pods or self.pods[pod_id].record != record:
                    self.adopt(msgpack.decode(record, type=Card))
            except UNREADABLE:
                self.unreadable_updates += 1
            if pod := self.pods.get(pod_id):
                pod.record, pod.missing_since = record, None
        for pod_id in self.pods.keys() - records.keys():
            pod = self.pods[pod_id]
            pod.missing_since = pod.missing_since or time.monotonic()
            if time.monotonic() - pod.missing_since > GRACE_S:
                self.drop(pod_id)

    async def _load_snapshot(self, pod: Pod) -> None:
        record = await self._redis.get(self._names.snapshot(pod.card.id))
        snapshot = self._decode(pod, record) if record and pod.card.id in self.pods else None
        if snapshot is None or snapshot.number <= pod.latest.number:
            # Nothing here leads past the entry that stopped us. A pod writes a new snapshot when its own is missing.
            if record:
                await self._redis.delete(self._names.snapshot(pod.card.id))
            return
        self._forget_keys(pod.card.id)
        if layout := pod.card.layout:
            self.holders.setdefault(layout, Holders(layout)).add_pod(pod.card.id)
        self._apply(pod, snapshot)
        pod.synced = True

    async def _follow_streams(self) -> None:
        followed = {self._names.updates(pod_id).encode(): pod for pod_id, pod in self.pods.items() if pod.synced}
        if not followed:
            await asyncio.sleep(POLL_S)
            return
        positions = {stream: f"{pod.latest.number}-0" for stream, pod in followed.items()}
        for stream, entries in await self._redis.xread(positions, count=256, block=int(POLL_S * 1000)):
            pod = followed[stream]
            for _, fields in entries if pod.card.id in self.pods else ():
                update = self._decode(pod, fields.get(b"update", b""))
                if update is None or update.number != pod.latest.number + 1:
                    pod.synced = False
                    break
                self._apply(pod, update)
                self.lag_s = max(time.time() - update.at, 0)

    def _decode(self, pod: Pod, record: bytes) -> Update | None:
        groups = len(pod.card.layout.groups) if pod.card.layout else 0
        try:
            update = msgpack.decode(record, type=Update)
        except UNREADABLE:
            update = None
        if update is not None and all(0 <= each.group < groups and each.tier in TIERS for each in update.changes):
            return update
        self.unreadable_updates += 1
        return None

    def _apply(self, pod: Pod, update: Update) -> None:
        if pod.card.layout:
            self.holders[pod.card.layout].apply(pod.card.id, update.changes)
        for ticket in update.announced:
            self._on_announced(ticket)
        pod.latest = Update(update.number, engine=update.engine, shares=update.shares)
        pod.heard_at = time.monotonic()

    def drop(self, pod_id: str) -> None:
        if self.pods.pop(pod_id, None):
            self.version += 1
            self._forget_keys(pod_id)

    def _forget_keys(self, pod_id: str) -> None:
        for layout, holders in list(self.holders.items()):
            if pod_id in holders.bit_of:
                holders.remove_pod(pod_id)
                if not holders.bit_of:
                    del self.holders[layout]
