"""Tokens a minute for each tenant: reserved at admission, and settled when the use is known."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from admission.bounds.cost import Forecast
from admission.bounds.findings import Findings, show, violation
from admission.capacity.buckets import Buckets, LocalBuckets
from admission.capacity.shared_buckets import SharedBuckets, StoreDown
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")

BOUND = pb.BOUND_TOKENS_PER_MINUTE


class Charge(NamedTuple):
    """Tokens taken from one bucket."""

    buckets: Buckets
    key: str
    per_minute: float
    tokens: int


class Quotas:
    def __init__(self, local: LocalBuckets, shared: SharedBuckets | None = None) -> None:
        self._local = local
        self._shared = shared
        self._in_flight: set[asyncio.Task[Any]] = set()

    def applies_to(self, tenant: Tenant) -> bool:
        return BOUND in tenant.limits.enforced or BOUND in tenant.limits.audited

    async def might_afford(self, tenant: Tenant, forecast: Forecast, findings: Findings) -> bool:
        """False if the quota can't cover even the least that the request could cost."""
        limit = tenant.limits.enforced.get(BOUND)
        if limit is None:
            return True
        level, _ = await self._take(f"enforced:{tenant.name}", limit, 0)
        if level < min(forecast.least, limit):
            _refuse(limit, level, forecast.likely(), findings)
        return not findings.violations

    async def reserve(self, tenant: Tenant, tokens: int, findings: Findings) -> list[Charge]:
        """Take a request's whole cost, or record a violation and take nothing."""
        if not self.applies_to(tenant):
            return []
        # The store may take the tokens after the caller has left. They must still come back.
        reserving = self._spawn(self._reserve(tenant, tokens, findings))
        try:
            return await asyncio.shield(reserving)
        except asyncio.CancelledError:
            reserving.add_done_callback(lambda done: self.settle(done.result(), used=0))
            raise

    def settle(self, charges: list[Charge], used: int) -> None:
        for charge in charges:
            if charge.tokens > used:
                self._spawn(_give_back(charge, charge.tokens - used))

    async def flush(self) -> None:
        while self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _reserve(self, tenant: Tenant, tokens: int, findings: Findings) -> list[Charge]:
        charges = []
        for kind, limits in (
            ("enforced", tenant.limits.enforced),
            ("audited", tenant.limits.audited),
        ):
            limit = limits.get(BOUND)
            if limit is None:
                continue
            level, charge = await self._take(f"{kind}:{tenant.name}", limit, tokens)
            if kind == "enforced":
                findings.observed[BOUND] = limit - level + tokens
            if level >= min(tokens, limit):
                charges.append(charge)
            elif kind == "audited":
                findings.audited[BOUND] = _exhausted(limit, level, tokens)
            else:
                _refuse(limit, level, tokens, findings)
                break
        return charges

    async def _take(self, key: str, per_minute: float, tokens: int) -> tuple[float, Charge]:
        arguments = (key, per_minute, min(tokens, per_minute), tokens)
        if self._shared:
            with suppress(StoreDown):
                level = await self._shared.take(*arguments)
                return level, Charge(self._shared, key, per_minute, tokens)
        return await self._local.take(*arguments), Charge(self._local, key, per_minute, tokens)

    def _spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return task


async def _give_back(charge: Charge, tokens: int) -> None:
    # A store that is down refills by itself meanwhile.
    with suppress(StoreDown):
        await charge.buckets.take(charge.key, charge.per_minute, 0, -tokens)


def _refuse(limit: float, level: float, tokens: int, findings: Findings) -> None:
    findings.violations[BOUND] = _exhausted(limit, level, tokens)
    findings.retry_after = (min(tokens, limit) - level) * 60 / limit


def _exhausted(limit: float, level: float, tokens: int) -> pb.Violation:
    message = (
        f"The request needs about {tokens} tokens, but {max(0, math.floor(level))} of this "
        f"tenant's {show(limit)} a minute are left."
    )
    observed = math.ceil(limit - level + tokens)
    return violation(pb.REASON_QUOTA_EXHAUSTED, BOUND, "", message, limit, observed)
