"""A router's copy of the index. Requests read it from memory, and it stays usable while Redis is away.

It shares the event loop with the requests, so all work that grows with the number of keys is done in short steps.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

from msgspec import msgpack
from redis import RedisError

from cluster.index import leases
from cluster.index.schema import RENEW_S, STEP_BYTES, UNREADABLE, Names, Update, decode_update
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import TIERS
from cluster.prefix.key_log import Steps
from cluster.prefix.layout import Layout
from cluster.protocol.images import HeldImage
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import whole_id

T = TypeVar("T")
POLL_S = 0.25
# A pod whose lease is missing is kept this long: after Redis was emptied, it is about to write it again.
GRACE_S = 3 * RENEW_S
# A Redis at its limit takes a write now and then, as keys expire.
FAILED_WRITE_KEPT_S = 5 * RENEW_S


@dataclass
class MirroredPod:
    info: PodInfo
    latest: Update = field(default_factory=Update)
    synced: bool = False  # false until its snapshot is loaded, and again after a gap
    missing_since: float | None = None  # its lease
    answered_at: float = 0  # when it last gave its info itself
    heard_at: float = 0
    record: bytes = b""  # its info, as last read


class Mirror:
    def __init__(self, redis: leases.Client, names: Names, on_announced: Callable[[str], None]) -> None:
        self.pods: dict[str, MirroredPod] = {}
        self.holders: dict[Layout, Holders] = {}
        self.error: str | None = "no answer yet"  # why Redis is away
        self._write_error = ""
        self._write_failed_at = -inf
        self.unreadable_updates = 0
        self.on_images: Callable[[dict[str, HeldImage]], None] = lambda images: None
        self.on_lost: Callable[[PodInfo], None] = lambda info: None  # its lease ran out
        self.on_update: Callable[[], None] = lambda: None
        self.lag_s = 0.0
        self.version = 0  # grows with each change of a pod's info, and when a pod was hidden for a long change
        self._redis = redis
        self._names = names
        self._on_announced = on_announced
        self._polled_at = -inf
        self._watchers: list[asyncio.Event] = []
        self._chores: asyncio.Queue[Steps[None]] = asyncio.Queue()  # work that changes no pod's hits

    @property
    def problem(self) -> str | None:
        """Why the index is out of date. A Redis that only reads is as bad as none, since pods cannot write to it."""
        is_refusing = time.monotonic() - self._write_failed_at < FAILED_WRITE_KEPT_S
        return self._write_error if is_refusing else self.error

    @property
    def unleased(self) -> list[str]:
        """The pods that are kept only because they answer."""
        since = time.monotonic() - GRACE_S
        pods = self.pods.values()
        return [pod.info.id for pod in pods if pod.missing_since and pod.missing_since < since < pod.answered_at]

    def watch_infos(self) -> asyncio.Event:
        """An event of the caller's own, which is set when a pod comes, goes or changes its info."""
        self._watchers.append(asyncio.Event())
        return self._watchers[-1]

    def note_refused_write(self, error: Exception) -> None:
        self._write_error = leases.describe(error)
        self._write_failed_at = time.monotonic()

    def note_answer(self, url: str, info: PodInfo | None) -> None:
        """What an address gave when it was asked. None means that no pod of this cluster is there."""
        for pod in [pod for pod in self.pods.values() if pod.info.url == url]:
            if self.problem and (info is None or info.id != pod.info.id):  # or else the end of its lease will tell
                self.drop(pod.info.id)
        if info:
            self.adopt(info)
            pod = self.pods[info.id]
            pod.answered_at = time.monotonic()
            pod.record = b""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._do_chores())
            group.create_task(self._follow_index())

    async def _do_chores(self) -> None:
        while True:
            for _ in await self._chores.get():
                await asyncio.sleep(0)

    async def _follow_index(self) -> None:
        while leases.not_cancelled():
            try:
                if time.monotonic() - self._polled_at >= POLL_S:
                    await self._read_infos()
                    self._polled_at = time.monotonic()
                for pod in [pod for pod in self.pods.values() if not pod.synced]:
                    await self._load_snapshot(pod)
                self.error = None
                await self._follow_streams()
            except (RedisError, OSError) as error:
                self.error = leases.describe(error)
                for pod in self.pods.values():
                    pod.missing_since = None
                await asyncio.sleep(POLL_S)

    def ready_pods(self) -> list[MirroredPod]:
        return [pod for pod in self.pods.values() if pod.info.state == "ready"]

    def ready_infos(self) -> list[PodInfo]:
        return [pod.info for pod in self.ready_pods()]

    def find(self, pod_id: str) -> list[MirroredPod]:
        """The pod or the rank with this id, or all the ranks of a data-parallel pod with it."""
        return [pod for pod in self.pods.values() if pod_id in (pod.info.id, whole_id(pod.info))]

    def adopt(self, info: PodInfo) -> None:
        if info.state == "gone":
            self.drop(info.id)
        elif info.id not in self.pods or self.pods[info.id].info != info:
            self.pods.setdefault(info.id, MirroredPod(info)).info = info
            self._note_new_infos()

    def _note_new_infos(self) -> None:
        self.version += 1
        for watcher in self._watchers:
            watcher.set()

    async def _read_infos(self) -> None:
        records = await leases.read(self._redis, self._names, "pods")
        for pod_id, record in records.items():
            try:
                if pod_id not in self.pods or self.pods[pod_id].record != record:
                    self.adopt(msgpack.decode(record, type=PodInfo))
            except UNREADABLE:
                self.unreadable_updates += 1
            if pod := self.pods.get(pod_id):
                pod.record = record
                pod.missing_since = None
        for pod_id in self.pods.keys() - records.keys():
            pod = self.pods[pod_id]
            pod.missing_since = pod.missing_since or time.monotonic()
            if time.monotonic() - max(pod.missing_since, pod.answered_at) > GRACE_S and not self.problem:
                self.drop(pod_id)
                self.on_lost(pod.info)

    async def _load_snapshot(self, pod: MirroredPod) -> None:
        record = await self._redis.get(self._names.snapshot(pod.info.id))
        if not record:
            return
        snapshot = await self._work_on(pod, self._decode(pod, record))
        if not self._is_listed(pod):
            return
        if snapshot is None or snapshot.number <= pod.latest.number:
            # Nothing here leads past the entry that stopped us. A pod writes a new snapshot when its own is missing.
            await self._redis.delete(self._names.snapshot(pod.info.id))
            return
        await self._work_on(pod, self._load(pod, snapshot))

    async def _follow_streams(self) -> None:
        followed = {self._names.updates(pod_id).encode(): pod for pod_id, pod in self.pods.items() if pod.synced}
        if not followed:
            await asyncio.sleep(POLL_S)
            return
        positions = {stream: f"{pod.latest.number}-0" for stream, pod in followed.items()}
        unpaused_bytes = 0
        for stream, entries in await self._redis.xread(positions, count=256, block=int(POLL_S * 1000)):
            pod = followed[stream]
            for _, fields in entries:
                record = fields.get(b"update", b"")
                await self._work_on(pod, self._follow(pod, record))
                if not pod.synced:
                    break
                unpaused_bytes += len(record)
                if unpaused_bytes >= STEP_BYTES:
                    unpaused_bytes = 0
                    await asyncio.sleep(0)

    async def _work_on(self, pod: MirroredPod, steps: Steps[T]) -> T | None:
        """Lets requests run between the steps, and gives up if the pod is dropped meanwhile."""
        while self._is_listed(pod):
            try:
                next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            await asyncio.sleep(0)
        return None

    def _is_listed(self, pod: MirroredPod) -> bool:
        return self.pods.get(pod.info.id) is pod

    def _load(self, pod: MirroredPod, snapshot: Update) -> Steps[None]:
        layout = pod.info.layout
        self._forget_keys(pod.info.id, but_in=layout)
        if layout:
            holders = self.holders.setdefault(layout, Holders(layout))
            yield from holders.load(pod.info.id, snapshot.changes)
            self._queue_compactions(holders, pod)
        self._note_applied(pod, snapshot)
        self.version += 1
        pod.synced = True

    def _follow(self, pod: MirroredPod, record: bytes) -> Steps[None]:
        update = yield from self._decode(pod, record)
        if update is None or update.number != pod.latest.number + 1:
            pod.synced = False
            return
        yield from self._apply(pod, update)
        self.lag_s = max(time.time() - update.at, 0)

    def _decode(self, pod: MirroredPod, record: bytes) -> Steps[Update | None]:
        groups = len(pod.info.layout.groups) if pod.info.layout else 0
        try:
            update = yield from decode_update(record)
            if all(0 <= each.group < groups and each.tier in TIERS for each in update.changes):
                return update
        except UNREADABLE:
            pass
        self.unreadable_updates += 1
        return None

    def _apply(self, pod: MirroredPod, update: Update) -> Steps[None]:
        if pod.info.layout and update.changes:
            holders = self.holders[pod.info.layout]
            version = holders.version
            yield from holders.apply_in_steps(pod.info.id, update.changes)
            if holders.version != version:
                self.version += 1
            self._queue_compactions(holders, pod)
        self._note_applied(pod, update)

    def _queue_compactions(self, holders: Holders, pod: MirroredPod) -> None:
        for steps in holders.compactions(pod.info.id):
            self._chores.put_nowait(steps)

    def _note_applied(self, pod: MirroredPod, update: Update) -> None:
        for ticket in update.announced:
            self._on_announced(ticket)
        if update.images:
            self.on_images(update.images)
        pod.latest = Update(update.number, engine=update.engine, shares=update.shares)
        pod.heard_at = time.monotonic()
        if update.has_new_info:
            self._polled_at = -inf
        self.on_update()

    def drop(self, pod_id: str) -> None:
        if self.pods.pop(pod_id, None):
            self._note_new_infos()
            self._forget_keys(pod_id)

    def _forget_keys(self, pod_id: str, but_in: Layout | None = None) -> None:
        for layout, holders in list(self.holders.items()):
            if pod_id in holders.members and layout != but_in:
                self._chores.put_nowait(holders.remove_pod(pod_id))
                if not holders.members:
                    del self.holders[layout]
