"""Tokens a minute for each tenant: reserved at admission, and settled when the use is known."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, refusing, show, violation
from admission.bounds.review import Screened
from admission.capacity.buckets import Buckets, LocalBuckets
from admission.capacity.lease import Lease
from admission.capacity.shared_buckets import SharedBuckets, StoreDown
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")

BOUND = pb.BOUND_TOKENS_PER_MINUTE


class Reservation(NamedTuple):
    """Tokens taken from one bucket."""

    buckets: Buckets
    key: str
    per_minute: float
    tokens: float


class Quotas:
    def __init__(self, local: LocalBuckets, shared: SharedBuckets | None = None) -> None:
        self._local = local
        self._shared = shared
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def look_ahead(self, tenant: Tenant, screened: Screened) -> Findings:
        """Refuses if the quota can't cover even the least that the request could cost."""
        if limit := tenant.limits.enforced.get(BOUND):
            level, _ = await self._take(f"enforced:{tenant.name}", limit, 0)
            if level < min(screened.least_tokens(), limit):
                return _exhausted(limit, level, screened.likely_tokens())
        return NOTHING

    async def reserve(self, lease: Lease) -> Findings:
        """Take a request's whole cost, or refuse it and take nothing."""
        limits = lease.tenant.limits
        if BOUND not in limits.enforced and BOUND not in limits.audited:
            return NOTHING
        # A task, since the store may take the tokens after the caller has left.
        reserving = self._spawn(self._reserve(lease.tenant, lease.measured.cost))
        lease.on_end.append(lambda used: self._settle_later(reserving, used))
        return (await asyncio.shield(reserving))[0]

    async def flush(self) -> None:
        while self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _reserve(self, tenant: Tenant, cost: Cost) -> tuple[Findings, list[Reservation]]:
        findings, taken = NOTHING, []
        if limit := tenant.limits.enforced.get(BOUND):
            tokens = cost.reserved(limit)
            level, reservation = await self._take(f"enforced:{tenant.name}", limit, tokens)
            findings = Findings(observed={BOUND: (limit - level + tokens, limit)})
            if level < min(tokens, limit):
                return findings | _exhausted(limit, level, tokens), []
            taken.append(reservation)
        if limit := tenant.limits.audited.get(BOUND):
            tokens = cost.reserved(limit)
            level, reservation = await self._take(f"audited:{tenant.name}", limit, tokens)
            if level < min(tokens, limit):
                findings |= Findings(audited=_exhausted(limit, level, tokens).violations)
            else:
                taken.append(reservation)
        return findings, taken

    def _settle_later(
        self, reserving: asyncio.Task[tuple[Findings, list[Reservation]]], used: int
    ) -> None:
        async def settle() -> None:
            for buckets, key, per_minute, tokens in (await reserving)[1]:
                # A store that is down refills by itself meanwhile.
                with suppress(StoreDown):
                    await buckets.take(key, per_minute, 0, min(0, used - tokens))

        self._spawn(settle())

    async def _take(self, key: str, per_minute: float, tokens: float) -> tuple[float, Reservation]:
        arguments = (key, per_minute, min(tokens, per_minute), tokens)
        if self._shared:
            with suppress(StoreDown):
                level = await self._shared.take(*arguments)
                return level, Reservation(self._shared, key, per_minute, tokens)
        return await self._local.take(*arguments), Reservation(self._local, key, per_minute, tokens)

    def _spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return task


def _exhausted(limit: float, level: float, tokens: float) -> Findings:
    message = (
        f"The request needs about {show(tokens)} tokens, but {max(0, math.floor(level))} of this "
        f"tenant's {show(limit)} a minute are left."
    )
    observed = math.ceil(limit - level + tokens)
    found = violation(pb.REASON_QUOTA_EXHAUSTED, BOUND, "", message, limit, observed)
    return refusing(found, (min(tokens, limit) - level) * 60 / limit)
