"""Tokens for a calendar day or month, of a tenant or of each of its users.

Most replies end far below their max_tokens, so to set all of that aside would refuse calls that a
budget can well afford. Each request's max_tokens is instead lowered to what is left, and a part of
it is set aside. A request for which that leaves too little waits until others have ended.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from admission.accounts.lease import Lease
from admission.accounts.quota import REFUND_SECONDS
from admission.accounts.record import UsageRecord
from admission.accounts.totals import Payer, Spending
from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, refusing, show, violation
from admission.bounds.limits import DEFAULT_MAX_TOKENS
from admission.bounds.table import BUDGETS, Bound
from admission.policy.policy import Tenant
from admission.scheduler.headcount import add_or_drop
from admission.v1 import verdict_pb2 as pb

# Requests that run side by side may have so many times what is left as their max_tokens.
OVERBOOKING = 3
# One request may cost so many times what is left, since that can shrink after it was measured.
LEEWAY = 1.25


class Budget(NamedTuple):
    payer: Payer
    bound: Bound
    limit: float
    audited: bool

    def spent(self, spending: Spending, tenant: Tenant) -> float:
        totals = spending.today if BUDGETS[self.bound] == "day" else spending.this_month
        return totals.tokens_at(tenant.cached_token_price)

    def resets_at(self, day: date) -> datetime:
        if BUDGETS[self.bound] == "month":
            return datetime.combine(month_after(day), time(), UTC)
        return datetime.combine(day + timedelta(1), time(), UTC)

    def allowance(self, left: float, day: date) -> pb.Allowance:
        allowance = pb.Allowance(
            bound=self.bound, limit=int(self.limit), remaining=int(max(0, left))
        )
        seconds = (self.resets_at(day) - datetime.now(UTC)).total_seconds()
        allowance.full_after.FromSeconds(max(1, math.ceil(seconds)))
        return allowance

    def __str__(self) -> str:
        whose = "tenant" if self.payer.user is None else "user"
        return f"this {whose}'s budget of {show(self.limit)} tokens a {BUDGETS[self.bound]}"


def month_after(day: date) -> date:
    return (day.replace(day=28) + timedelta(4)).replace(day=1)


def budgets_of(tenant: Tenant, user: str | None = None) -> Iterator[Budget]:
    owners = [(Payer(tenant.name), tenant.limits)]
    owners += [] if user is None else [(Payer(tenant.name, user), tenant.user_limits)]
    for payer, limits in owners:
        for audited, stated in ((False, limits.enforced), (True, limits.audited)):
            yield from (Budget(payer, b, stated[b], audited) for b in BUDGETS if b in stated)


class Budgets:
    def __init__(self, record: UsageRecord) -> None:
        self.record = record
        # What is set aside for this process's requests.
        self._parts: dict[Lease, int] = {}
        self._reserved: Counter[Payer] = Counter()
        # Each tenant's requests that wait for some of that to come back, oldest first.
        self._waiting: defaultdict[str, dict[Lease, asyncio.Event]] = defaultdict(dict)

    def left(self, tenant: Tenant, user: str) -> float:
        """Of the tightest budget."""
        return min((left for _, left in self._enforced(tenant, user)), default=math.inf)

    def check(self, tenant: Tenant, user: str, cost: Cost) -> Findings:
        findings = NOTHING
        for budget in budgets_of(tenant, user):
            spending = self.record.spending(budget.payer)
            left = budget.limit - budget.spent(spending, tenant)
            allowance = budget.allowance(left, spending.day)
            # An audited budget has not lowered max_tokens, as an enforced one would have.
            if left < max(cost.least, 1) or not (budget.audited or _is_within(cost, left)):
                findings |= _exhausted(budget, left, cost.least, allowance, spending.day)
            if not budget.audited:
                observed = {budget.bound: (budget.limit - left + cost.least, budget.limit)}
                findings |= Findings(observed=observed, allowances={budget.bound: allowance})
        return findings

    async def reserve(self, lease: Lease, patience: float) -> Findings:
        """Set the request's part aside, once that fits beside the others'."""
        tenant, user, cost = lease.tenant, lease.user, lease.measured.cost
        if tenant.observes or not any(self._enforced(tenant, user)):
            return NOTHING
        line = self._waiting[tenant.name]
        if not self._take(lease) and len(line) < tenant.limits.of(pb.BOUND_QUEUED_REQUESTS):
            line[lease] = asyncio.Event()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(line[lease].wait(), patience)
            finally:
                del line[lease]
        budget, left = min(self._enforced(tenant, user), key=self._unreserved)
        if lease in self._parts and _is_within(cost, left):
            return NOTHING
        # Sent again, it gets a lower max_tokens. Only a budget that its prompt overflows is spent.
        if (spent := self.check(tenant, user, Cost(least=cost.least))).violations:
            return spent
        message = f"Other requests have used, or may yet use, what was left of {budget}."
        found = violation(pb.REASON_OVERLOADED, budget.bound, "", message, budget.limit)
        return refusing(found, REFUND_SECONDS / 20 if lease in self._parts else REFUND_SECONDS)

    def give_back(self, lease: Lease) -> None:
        """Call it once the request's bill is in the record."""
        if lease not in self._parts:
            return
        self._hold(lease, -self._parts.pop(lease))
        for other, woken in self._waiting[lease.tenant.name].items():
            if other not in self._parts and self._take(other):
                woken.set()

    def allowances(self, tenant: Tenant, user: str) -> list[pb.Allowance]:
        return list(self.check(tenant, user, Cost()).allowances.values())

    def _enforced(self, tenant: Tenant, user: str) -> Iterator[tuple[Budget, float]]:
        """Each with what is left of it."""
        for budget in (each for each in budgets_of(tenant, user) if not each.audited):
            yield budget, budget.limit - budget.spent(self.record.spending(budget.payer), tenant)

    def _unreserved(self, enforced: tuple[Budget, float]) -> float:
        return enforced[1] - self._reserved[enforced[0].payer]

    def _take(self, lease: Lease) -> bool:
        """A request that is its payer's only one has nothing to wait for."""
        part = _part_of(lease.measured.cost)
        for each in self._enforced(lease.tenant, lease.user):
            if self._reserved[each[0].payer] and part > self._unreserved(each):
                return False
        self._parts[lease] = part
        self._hold(lease, part)
        return True

    def _hold(self, lease: Lease, tokens: int) -> None:
        for payer in (Payer(lease.tenant.name), Payer(lease.tenant.name, lease.user)):
            add_or_drop(self._reserved, payer, tokens)


def _part_of(cost: Cost) -> int:
    """What is set aside for a request."""
    usual = cost.most_output if cost.output_is_sure else cost.sequences * DEFAULT_MAX_TOKENS
    output = max(min(cost.output_tokens, usual), cost.output_tokens // OVERBOOKING)
    return max(1, cost.prompt_tokens + output)


def _is_within(cost: Cost, left: float) -> bool:
    """Of a prompt that is only estimated, half is taken to be certain."""
    return max(cost.least, cost.prompt_tokens / 2) + cost.output_tokens <= LEEWAY * left + 1


def _exhausted(
    budget: Budget, left: float, least: int, allowance: pb.Allowance, day: date
) -> Findings:
    message = (
        f"The request doesn't fit {budget}, of which {allowance.remaining} are left. "
        f"It resets at {budget.resets_at(day):%Y-%m-%d %H:%M} UTC, "
        "and a retry before then is useless."
    )
    observed = math.ceil(budget.limit - left + least)
    found = violation(pb.REASON_QUOTA_EXHAUSTED, budget.bound, "", message, budget.limit, observed)
    if budget.audited:
        return Findings(audited={budget.bound: found})
    return refusing(found, allowance.full_after.ToSeconds())
