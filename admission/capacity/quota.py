"""A tenant's tokens and requests a minute: reserved at admission, and settled on what was used."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, refusing, show, violation
from admission.bounds.table import RULES, Bound
from admission.capacity.buckets import Buckets, LocalBuckets
from admission.capacity.lease import Lease
from admission.capacity.shared_buckets import SharedBuckets, StoreDown
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")

TOKENS, REQUESTS = pb.BOUND_TOKENS_PER_MINUTE, pb.BOUND_REQUESTS_PER_MINUTE
KEY_PREFIXES = {REQUESTS: "requests:", TOKENS: ""}
# As a bucket's `need`: what was used is taken however deep the debt.
NO_NEED = -1e18


class Quota(NamedTuple):
    bound: Bound
    audited: bool
    per_minute: float
    key: str

    def amount(self, tokens: float) -> float:
        """A request that used no tokens never ran, or failed, and doesn't count as one."""
        return tokens if self.bound == TOKENS else min(tokens, 1)

    def allowance(self, level: float) -> pb.Allowance:
        left = pb.Allowance(
            bound=self.bound, limit=int(self.per_minute), remaining=int(max(0, level))
        )
        left.full_after.FromMilliseconds(math.ceil((1 - level / self.per_minute) * 60_000))
        return left

    def exhausted(self, level: float, amount: float) -> Findings:
        limit, unit = self.per_minute, RULES[self.bound].unit
        needs = f"needs about {show(amount)} tokens" if self.bound == TOKENS else "is one too many"
        message = (
            f"The request {needs}: {max(0, math.floor(level))} of this tenant's "
            f"{show(limit)} {unit} a minute are left."
        )
        observed = math.ceil(limit - level + amount)
        found = violation(pb.REASON_QUOTA_EXHAUSTED, self.bound, "", message, limit, observed)
        if self.audited:
            return Findings(audited={self.bound: found})
        refused = refusing(found, (min(amount, limit) - level) * 60 / limit)
        return refused._replace(allowances={self.bound: self.allowance(level)})


class Reservation(NamedTuple):
    quota: Quota
    buckets: Buckets
    amount: float


def quotas_of(tenant: Tenant) -> list[Quota]:
    return [
        Quota(bound, kind == "audited", limits[bound], f"{prefix}{kind}:{tenant.name}")
        for kind, limits in (
            ("enforced", tenant.limits.enforced),
            ("audited", tenant.limits.audited),
        )
        for bound, prefix in KEY_PREFIXES.items()
        if bound in limits
    ]


class Quotas:
    def __init__(self, local: LocalBuckets, shared: SharedBuckets | None = None) -> None:
        self._local = local
        self._shared = shared
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def look_ahead(
        self, tenant: Tenant, least: int, likely: Callable[[], Awaitable[int]]
    ) -> Findings:
        """Refuses if a quota can't cover even the least that the request could cost."""
        for quota in (each for each in quotas_of(tenant) if not each.audited):
            level, _ = await self._take(quota, 0, 0)
            if level < min(quota.amount(least), quota.per_minute):
                return quota.exhausted(level, quota.amount(await likely()))
        return NOTHING

    async def reserve(self, lease: Lease) -> Findings:
        """Take a request's cost from each quota, or refuse it and take nothing."""
        if not (quotas := quotas_of(lease.tenant)):
            return NOTHING
        # A task, since the store may take the tokens after the caller has left.
        reserving = self._spawn(self._reserve(quotas, lease.measured.cost))

        async def settle(used: int) -> None:
            await self._settle((await reserving)[1], used)

        lease.on_end.append(lambda used: self._spawn(settle(used)))
        return (await asyncio.shield(reserving))[0]

    def charge(self, tenant: Tenant, tokens: int) -> None:
        """For a request whose reservation another replica has given back."""
        for quota in quotas_of(tenant):
            self._spawn(self._take(quota, NO_NEED, quota.amount(tokens)))

    async def flush(self) -> None:
        while self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _reserve(self, quotas: list[Quota], cost: Cost) -> tuple[Findings, list[Reservation]]:
        findings, taken = NOTHING, []
        for quota in quotas:
            bound, limit = quota.bound, quota.per_minute
            amount = cost.reserved(limit) if bound == TOKENS else 1
            level, buckets = await self._take(quota, min(amount, limit), amount)
            if not quota.audited:
                observed = {bound: (limit - level + amount, limit)}
                left = {bound: quota.allowance(level - amount)}
                findings |= Findings(observed=observed, allowances=left)
            if level >= min(amount, limit):
                taken.append(Reservation(quota, buckets, amount))
            elif (findings := findings | quota.exhausted(level, amount)).violations:
                await self._settle(taken, used=0)
                return findings, []
        return findings, taken

    async def _settle(self, reservations: list[Reservation], used: int) -> None:
        for quota, buckets, amount in reservations:
            if more := quota.amount(used) - amount:
                # A store that is down refills by itself meanwhile.
                with suppress(StoreDown):
                    await buckets.take(quota.key, quota.per_minute, NO_NEED, more)

    async def _take(self, quota: Quota, need: float, amount: float) -> tuple[float, Buckets]:
        if self._shared:
            with suppress(StoreDown):
                level = await self._shared.take(quota.key, quota.per_minute, need, amount)
                return level, self._shared
        return await self._local.take(quota.key, quota.per_minute, need, amount), self._local

    def _spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return task
