"""Tokens for a calendar day or month, of a tenant or of each of its users."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from admission.bounds.findings import NOTHING, Findings, refusing, show, violation
from admission.bounds.table import BUDGETS, Bound
from admission.capacity.headcount import add_or_drop
from admission.capacity.lease import Lease
from admission.capacity.quota import REFUND_SECONDS
from admission.policy.policy import Tenant
from admission.usage.record import UsageRecord
from admission.usage.totals import Payer, Spending
from admission.v1 import verdict_pb2 as pb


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
        # What this process's running requests may yet use.
        self._reserved: Counter[Payer] = Counter()

    def check(self, tenant: Tenant, user: str, least: int) -> Findings:
        """A request passes while its prompt fits, so the last of a budget can be used too."""
        findings = NOTHING
        for budget in budgets_of(tenant, user):
            spending = self.record.spending(budget.payer)
            left = budget.limit - budget.spent(spending, tenant)
            reserved = self._reserved[budget.payer]
            allowance = budget.allowance(left, spending.day)
            if left - reserved < max(least, 1):
                findings |= _exhausted(budget, left, least, allowance, spending.day)
            if not budget.audited:
                observed = {budget.bound: (budget.limit - left + least, budget.limit)}
                findings |= Findings(observed=observed, allowances={budget.bound: allowance})
        return findings

    def reserve(self, lease: Lease) -> None:
        if any(budgets_of(lease.tenant, lease.user)):
            lease.budgeted = lease.measured.cost.tokens
            self._hold(lease, lease.budgeted)

    def give_back(self, lease: Lease) -> None:
        if lease.budgeted:
            self._hold(lease, -lease.budgeted)

    def allowances(self, tenant: Tenant, user: str) -> list[pb.Allowance]:
        return list(self.check(tenant, user, 0).allowances.values())

    def _hold(self, lease: Lease, tokens: int) -> None:
        for payer in (Payer(lease.tenant.name), Payer(lease.tenant.name, lease.user)):
            add_or_drop(self._reserved, payer, tokens)


def _exhausted(
    budget: Budget, left: float, least: int, allowance: pb.Allowance, day: date
) -> Findings:
    whose = "tenant" if budget.payer.user is None else "user"
    name = f"this {whose}'s budget of {show(budget.limit)} tokens a {BUDGETS[budget.bound]}"
    if left >= max(least, 1):
        reason, wait = pb.REASON_OVERLOADED, REFUND_SECONDS
        message = f"Requests that are under way may use all that is left of {name}."
    else:
        reason, wait = pb.REASON_QUOTA_EXHAUSTED, allowance.full_after.ToSeconds()
        message = (
            f"The request doesn't fit {name}, of which {allowance.remaining} are left. "
            f"It resets at {budget.resets_at(day):%Y-%m-%d %H:%M} UTC, "
            "and a retry before then is useless."
        )
    observed = math.ceil(budget.limit - left + least)
    found = violation(reason, budget.bound, "", message, budget.limit, observed)
    return Findings(audited={budget.bound: found}) if budget.audited else refusing(found, wait)
