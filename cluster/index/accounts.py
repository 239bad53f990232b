"""What each router has let a tenant with limits use. Each writes its own account whole, and reads the others'.

So a write can be repeated, an emptied Redis fills again, and a dead router's requests stop counting by themselves.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from msgspec import Struct, field, msgpack
from redis import RedisError

from cluster.index import leases
from cluster.index.history import decode_all
from cluster.index.schema import RECORDS_KEPT_S, RENEW_S, Names
from cluster.index.waking import wait_at_most

SILENT_S = 5 * RENEW_S  # after this, a router's running requests no longer count
MAX_EXCHANGE_S = 0.25  # that a request waits for Redis, before it goes by the accounts that were last read


class Account(Struct):
    at: float = 0  # when it was written
    requests: int = 0
    reserved_tokens: int = 0  # a guess, for the requests that have not been tokenized
    spent_tokens: dict[int, float] = field(default_factory=dict)  # by the second at which they stop counting

    def expire(self, now: float) -> None:
        self.spent_tokens = {second: tokens for second, tokens in self.spent_tokens.items() if second > now}


class Accounts:
    def __init__(self, redis: leases.Client, names: Names, router_id: str) -> None:
        self.own: defaultdict[str, Account] = defaultdict(Account)  # by tenant
        self._redis = redis
        self._names = names
        self._router_id = router_id
        self._others: dict[str, dict[str, Account]] = {}  # by tenant and router
        self._due: set[str] = set()
        self._has_due = asyncio.Event()
        self._exchanged = asyncio.Event()  # for the tenants that are due now

    def total(self, tenant: str, now: float, own: Account | None = None) -> Account:
        """With `own` in place of this router's account."""
        total = Account()
        own = own or self.own[tenant]
        for account in (own, *self._others.get(tenant, {}).values()):
            if account is own or account.at > now - SILENT_S:
                total.requests += account.requests
                total.reserved_tokens += account.reserved_tokens
            for second, tokens in account.spent_tokens.items():
                total.spent_tokens[second] = total.spent_tokens.get(second, 0) + tokens
        total.expire(now)
        return total

    def publish(self, tenant: str) -> None:
        self._due.add(tenant)
        self._has_due.set()

    async def exchange(self, tenant: str) -> None:
        """Returns once our account has been written, and the others have been read after that."""
        self.publish(tenant)
        await wait_at_most(self._exchanged, MAX_EXCHANGE_S)

    async def run(self) -> None:
        while leases.not_cancelled():
            await wait_at_most(self._has_due, RENEW_S)
            self._has_due.clear()
            renew_before = time.time() - RENEW_S
            tenants = self._due | {name for name, own in self.own.items() if own.requests and own.at < renew_before}
            exchanged = self._exchanged
            self._due = set()
            self._exchanged = asyncio.Event()
            if tenants:
                with suppress(RedisError, OSError):  # the mirror reports it
                    await self._exchange(list(tenants))
            exchanged.set()

    async def _exchange(self, tenants: list[str]) -> None:
        now = time.time()
        pipe = self._redis.pipeline()
        for tenant in tenants:
            own = self.own[tenant]
            own.at = now
            own.expire(now)
            key = self._names.key("accounts", tenant)
            pipe.hset(key, self._router_id, msgpack.encode(own)).expire(key, RECORDS_KEPT_S)
            if gone := [name for name, each in self._others.get(tenant, {}).items() if _is_void(each, now)]:
                pipe.hdel(key, *gone)
        for tenant in tenants:
            pipe.hgetall(self._names.key("accounts", tenant))
        replies = await pipe.execute()
        for tenant, records in zip(tenants, replies[-len(tenants) :], strict=True):
            self._others[tenant] = decode_all({name.decode(): record for name, record in records.items()}, Account)
            self._others[tenant].pop(self._router_id, None)


def _is_void(account: Account, now: float) -> bool:
    return max([account.at, *account.spent_tokens]) < now - RECORDS_KEPT_S
