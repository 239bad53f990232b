"""A tenant's limits over all routers: its requests at once, and its tokens in any minute.

A request gets in while its tenant is below the limit, whatever its size. What it takes beyond the limit counts for
longer than a minute, so the tenant pays it back.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from math import ceil, inf

from msgspec.structs import replace

from cluster.index.accounts import Account, Accounts
from cluster.index.control_state import TenantPolicy
from cluster.router.refusal import Refusal
from cluster.routing.cost import USUAL_ANSWER_TOKENS
from cluster.routing.request import RoutedRequest

MINUTE_S = 60
CACHED_TOKEN_COST = 0.1
# A client may send its next request before the router of its last one has said that it has ended.
PATIENCE_S = 0.25
RETRY_S = 0.05
DURATION_WEIGHT = 0.2  # of each request, in its tenant's usual duration


def cost_of(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> float:
    return prompt_tokens - cached_tokens + CACHED_TOKEN_COST * cached_tokens + output_tokens


class TenantLimits:
    """Call `planned` and `settle` for each request. They do nothing for a tenant without limits."""

    def __init__(self, accounts: Accounts, policy_of: Callable[[str | None], TenantPolicy | None]) -> None:
        self.accounts = accounts
        self._policy_of = policy_of
        self._usual_s: dict[str, float] = {}  # by tenant

    @asynccontextmanager
    async def admission(self, request: RoutedRequest) -> AsyncIterator[None]:
        tenant = request.tenant
        if not (tenant and request.billed and (policy := self._limits_of(tenant))):
            yield
            return
        await self._enter(request, tenant, policy)
        began_at = time.monotonic()
        try:
            yield
        finally:
            self._leave(request, tenant)
            took_s = time.monotonic() - began_at
            usual_s = self._usual_s.get(tenant, took_s)
            self._usual_s[tenant] = usual_s + DURATION_WEIGHT * (took_s - usual_s)

    def planned(self, request: RoutedRequest, hit_tokens: int) -> None:
        """Books what the request is expected to cost."""
        if request.tenant and request.reserved_tokens is not None:
            self._unreserve(request, request.tenant)
            expected = cost_of(request.prompt_tokens, hit_tokens, _expected_output_tokens(request))
            request.booked_tokens = self._book(request.tenant, expected)

    def settle(self, tenant: str | None, booked: dict[int, float], tokens: float) -> None:
        """Makes a booking equal to what its request has cost."""
        if not (tenant and self._limits_of(tenant)):
            return
        excess = sum(booked.values()) - tokens
        if excess < 0:
            self._book(tenant, -excess)
            return
        spent = self.accounts.own[tenant].spent_tokens
        for second in sorted(booked.keys() & spent.keys(), reverse=True):
            refund = min(excess, booked[second])
            spent[second] -= refund
            excess -= refund
        self.accounts.publish(tenant)

    def headers(self, tenant: str | None, path: str) -> dict[str, str]:
        """OpenAI's, and on its own routes Anthropic's too."""
        if not (tenant and (policy := self._limits_of(tenant))):
            return {}
        now = time.time()
        total = self.accounts.total(tenant, now)
        figures: dict[str, tuple[int, float, float]] = {}  # the limit, what is used, and the seconds until a reset
        if policy.max_requests:
            figures["requests"] = policy.max_requests, total.requests, self._place_s(tenant, policy)
        if policy.tokens_per_minute:
            reset_s = max(total.spent_tokens, default=now) - now
            figures["tokens"] = policy.tokens_per_minute, sum(total.spent_tokens.values()), reset_s
        headers = {}
        for kind, (limit, used, reset_s) in figures.items():
            remaining = str(max(limit - round(used), 0))
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = remaining
            headers[f"x-ratelimit-reset-{kind}"] = f"{ceil(reset_s)}s"
            if path.startswith("/v1/messages"):
                reset = datetime.fromtimestamp(ceil(now + reset_s), UTC)
                headers[f"anthropic-ratelimit-{kind}-limit"] = str(limit)
                headers[f"anthropic-ratelimit-{kind}-remaining"] = remaining
                headers[f"anthropic-ratelimit-{kind}-reset"] = reset.strftime("%Y-%m-%dT%H:%M:%SZ")
        return headers

    def _limits_of(self, tenant: str) -> TenantPolicy | None:
        policy = self._policy_of(tenant)
        return policy if policy and (policy.max_requests or policy.tokens_per_minute) else None

    async def _enter(self, request: RoutedRequest, tenant: str, policy: TenantPolicy) -> None:
        max_tokens = policy.tokens_per_minute or inf
        deadline = time.monotonic() + PATIENCE_S
        while True:
            await self.accounts.exchange(tenant)
            now = time.time()
            total = self.accounts.total(tenant, now)
            if sum(total.spent_tokens.values()) >= max_tokens:
                raise _out_of_tokens(tenant, policy, _seconds_until_below(total, max_tokens, now))
            if _has_room(total, policy):
                if await self._take_place(request, tenant, policy):
                    return
            elif time.monotonic() > deadline:
                if total.requests < (policy.max_requests or inf):  # its requests that are not yet tokenized decide it
                    raise _out_of_tokens(tenant, policy, 1)
                message = f"The tenant {tenant} is at its limit of {policy.max_requests:,} requests at once."
                raise Refusal(429, message, retry_after_s=self._place_s(tenant, policy))
            await asyncio.sleep(random.uniform(0, 2 * RETRY_S))

    async def _take_place(self, request: RoutedRequest, tenant: str, policy: TenantPolicy) -> bool:
        """Two routers may take the last place at once. At least one of them then sees the other, and gives it up."""
        own = self.accounts.own[tenant]
        own_before = replace(own, spent_tokens=dict(own.spent_tokens))
        request.reserved_tokens = request.prompt_tokens + _expected_output_tokens(request)
        own.reserved_tokens += request.reserved_tokens
        own.requests += 1
        has_place = False
        try:
            await self.accounts.exchange(tenant)
            has_place = _has_room(self.accounts.total(tenant, time.time(), own_before), policy)
        finally:
            if not has_place:
                self._leave(request, tenant)
        return has_place

    def _leave(self, request: RoutedRequest, tenant: str) -> None:
        self.accounts.own[tenant].requests -= 1
        self._unreserve(request, tenant)

    def _unreserve(self, request: RoutedRequest, tenant: str) -> None:
        self.accounts.own[tenant].reserved_tokens -= request.reserved_tokens or 0
        request.reserved_tokens = None
        self.accounts.publish(tenant)

    def _book(self, tenant: str, tokens: float) -> dict[int, float]:
        policy = self._policy_of(tenant)
        if not (policy and (limit := policy.tokens_per_minute)):
            return {}
        now = time.time()
        debt = sum(self.accounts.total(tenant, now).spent_tokens.values()) + tokens - limit
        beyond = min(max(debt, 0), tokens)
        booked = {ceil(now + MINUTE_S): tokens - beyond}
        if beyond:
            second = ceil(now + MINUTE_S * (1 + debt / limit))
            booked[second] = booked.get(second, 0) + beyond
        spent = self.accounts.own[tenant].spent_tokens
        for second, part in booked.items():
            spent[second] = spent.get(second, 0) + part
        self.accounts.publish(tenant)
        return booked

    def _place_s(self, tenant: str, policy: TenantPolicy) -> float:
        """The usual time from one of its requests' end to the next, while it is at its limit."""
        return max(self._usual_s.get(tenant, 0) / (policy.max_requests or 1), 1)


def _has_room(total: Account, policy: TenantPolicy) -> bool:
    tokens = sum(total.spent_tokens.values()) + total.reserved_tokens
    return total.requests < (policy.max_requests or inf) and tokens < (policy.tokens_per_minute or inf)


def _expected_output_tokens(request: RoutedRequest) -> int:
    if not request.generates:
        return 0
    return request.weight * min(request.answer_limit or USUAL_ANSWER_TOKENS, USUAL_ANSWER_TOKENS)


def _seconds_until_below(total: Account, limit: float, now: float) -> float:
    tokens = 0.0
    for second in sorted(total.spent_tokens, reverse=True):
        tokens += total.spent_tokens[second]
        if tokens >= limit:
            return second - now
    return 0


def _out_of_tokens(tenant: str, policy: TenantPolicy, wait_s: float) -> Refusal:
    message = f"The tenant {tenant} is at its limit of {policy.tokens_per_minute:,} tokens a minute."
    return Refusal(429, message, retry_after_s=wait_s)
