"""What operators' commands have changed since the launch. It is one record, which routers, pods and the evictor follow.

Each of those says in its lease which number it has applied, so a command can wait until it holds everywhere.
"""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from msgspec import Struct, field, msgpack
from redis import RedisError, WatchError

from cluster.config.classes import RequestClass
from cluster.config.flags import Adapter
from cluster.index import leases
from cluster.index.schema import LEASE_S, RECORDS_KEPT_S, RENEW_S, Names

RETRY_S = 0.25
SIGNATURE_BYTES = 32


class Grant(Struct, frozen=True):
    """What one key opens."""

    role: Literal["client", "admin", "view"]
    tenant: str | None
    until: float | None = None  # set once the key has been taken away


class TenantPolicy(Struct, frozen=True):
    request_class: RequestClass = "standard"  # its highest, and its default
    max_requests: int | None = None
    tokens_per_minute: int | None = None


class Keyring(Struct):
    read_at: float  # when the keys were read from where they came; the later of two keyrings wins
    grants: dict[bytes, Grant]  # by a key's digest, which is keyed with the cluster's secret
    tenants: list[str]
    keyless_until: float = 0  # a cluster that was open serves inference with no key for a while
    policies: dict[str, TenantPolicy] = field(default_factory=dict)  # by tenant, while any key of it works


class Pin(Struct):
    """A prompt that pods keep on their devices. Its text is not here, since the index holds none."""

    tenant: str | None
    model: str | None
    path: str
    prompt_tokens: int
    pods: list[str] | None  # none stands for all of its model's
    passed_over: list[str] = field(default_factory=list)  # pods that were not chosen, and so replace no chosen one


class ControlState(Struct):
    number: int = 0
    keyring: Keyring | None = None
    former_tenants: set[str] = field(default_factory=set)  # they can still be purged
    purges: dict[str, int] = field(default_factory=dict)  # when each tenant was last purged, in milliseconds
    pins: dict[str, Pin] = field(default_factory=dict)
    cordoned: set[str] = field(default_factory=set)
    scaled: set[str] = field(default_factory=set)  # the groups whose number of pods may not be the config's
    reloads: int = 0
    adapters: dict[str, list[Adapter]] = field(default_factory=dict)  # by group, if a reload has read its flags

    def take_keys(self, keyring: Keyring) -> None:
        if self.keyring:
            self.former_tenants |= set(self.keyring.tenants) - set(keyring.tenants)
        self.keyring = keyring


class ControlCopy:
    """The record is signed with the cluster's secret, since it decides who gets in and what pods load."""

    def __init__(self, redis: leases.Client, names: Names, secret: str) -> None:
        self.current = ControlState()
        self.moved_on = asyncio.Event()  # set when `current` changes
        self._redis = redis
        self._secret = secret.encode()
        self.key = names.key("directives", self._sign(b"key").hex()[:16])  # another launch has another secret
        self._news = names.control_news
        self._heard = b"0"

    async def wait_for_news(self) -> None:
        """Returns when the record has changed, or after a while, since an emptied Redis tells no one."""
        try:
            for _, entries in await self._redis.xread({self._news: self._heard}, block=int(RENEW_S * 1000)):
                self._heard, _ = entries[-1]
        except (RedisError, OSError):
            await asyncio.sleep(RETRY_S)

    async def read(self) -> bool:
        """Returns whether Redis has what this copy has."""
        number = await self._redis.hget(self.key, "number")
        if number == b"%d" % self.current.number:
            return True
        return self.take(await self._redis.hget(self.key, "record"))

    async def keep(self) -> None:
        """For routers. It also writes back what an emptied Redis has lost."""
        if await self.read():
            await self._redis.expire(self.key, RECORDS_KEPT_S)
        else:
            await self.change(lambda control: None)

    async def change(self, edit: Callable[[ControlState], None]) -> int:
        """Returns the number of the record that has the change. `edit` runs again if another router came first."""
        while True:
            with suppress(WatchError):
                async with self._redis.pipeline() as pipe:
                    await pipe.watch(self.key)
                    self.take(await pipe.hget(self.key, "record"))
                    changed = msgpack.decode(msgpack.encode(self.current), type=ControlState)
                    edit(changed)
                    changed.number += 1
                    pipe.multi()
                    pipe.hset(self.key, mapping={"number": changed.number, "record": self.record_of(changed)})
                    pipe.expire(self.key, RECORDS_KEPT_S)
                    pipe.xadd(self._news, {"number": changed.number}, maxlen=1, approximate=False)
                    pipe.expire(self._news, LEASE_S)
                    await pipe.execute()
                self._move_on(changed)
                return changed.number

    def record_of(self, control: ControlState) -> bytes:
        content = msgpack.encode(control)
        return self._sign(content) + content

    def take(self, record: bytes | None) -> bool:
        """Moves on to this record if it is signed and later. Returns whether it has what this copy then has."""
        signature = (record or b"")[:SIGNATURE_BYTES]
        content = (record or b"")[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(content)):
            return self.current.number == 0
        stored = msgpack.decode(content, type=ControlState)
        self._move_on(stored)
        return stored.number == self.current.number

    def _move_on(self, control: ControlState) -> None:
        if control.number > self.current.number:
            self.current = control
            self.moved_on.set()

    def _sign(self, content: bytes) -> bytes:
        return hmac.digest(self._secret, b"directives " + content, "sha256")
