"""Tokens or cost for a calendar day or month, of a tenant or of each of its users.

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
from admission.accounts.totals import TRILLION, Payer, Spending
from admission.bounds.cost import Cost, Funds
from admission.bounds.findings import NOTHING, Findings, refusing, show, violation
from admission.bounds.limits import DEFAULT_MAX_TOKENS
from admission.bounds.table import BUDGETS, COST_BUDGETS, Bound
from admission.policy.policy import FREE, Price, Tenant
from admission.scheduler.headcount import add_or_drop
from admission.v1 import verdict_pb2 as pb

# Requests that run side by side may have so many times what is left as their max_tokens.
OVERBOOKING = 3
# One request may cost so many times what is left, since that can shrink after it was measured.
LEEWAY = 1.25


class Budget(NamedTuple):
    """It counts in tokens, or in trillionths of a currency. `unit` of those make 1 of its limit."""

    payer: Payer
    bound: Bound
    limit: float
    audited: bool

    @property
    def unit(self) -> int:
        return TRILLION if self.bound in COST_BUDGETS else 1

    def spent(self, spending: Spending, tenant: Tenant) -> float:
        totals = spending.today if BUDGETS[self.bound] == "day" else spending.this_month
        return totals.tokens_at(tenant.cached_token_price) if self.unit == 1 else totals.cost

    def funds(self, spending: Spending, tenant: Tenant, price: Price) -> Funds:
        left = round(self.limit * self.unit) - self.spent(spending, tenant)
        return Funds(left) if self.unit == 1 else Funds(left, price.prompt, price.output)

    def resets_at(self, day: date) -> datetime:
        if BUDGETS[self.bound] == "month":
            return datetime.combine(month_after(day), time(), UTC)
        return datetime.combine(day + timedelta(1), time(), UTC)

    def allowance(self, left: float, day: date) -> pb.Allowance:
        left = max(0, left) / self.unit
        allowance = pb.Allowance(bound=self.bound, limit=int(self.limit), remaining=int(left))
        if self.unit > 1:
            allowance.cost_limit, allowance.cost_remaining = self.limit, left
        seconds = (self.resets_at(day) - datetime.now(UTC)).total_seconds()
        allowance.full_after.FromSeconds(max(1, math.ceil(seconds)))
        return allowance

    def __str__(self) -> str:
        whose = "tenant" if self.payer.user is None else "user"
        amount = f"{show(self.limit)} tokens" if self.unit == 1 else f"{show(self.limit)} in cost"
        return f"this {whose}'s budget of {amount} a {BUDGETS[self.bound]}"


def month_after(day: date) -> date:
    return (day.replace(day=28) + timedelta(4)).replace(day=1)


def budgets_of(tenant: Tenant, user: str | None = None) -> Iterator[Budget]:
    owners = [(None, tenant.limits)] + ([] if user is None else [(user, tenant.user_limits)])
    for owner, limits in owners if tenant.has_budgets else ():
        for audited, stated in ((False, limits.enforced), (True, limits.audited)):
            payer = Payer(tenant.name, owner)
            yield from (Budget(payer, b, stated[b], audited) for b in BUDGETS if b in stated)


class Budgets:
    def __init__(self, record: UsageRecord) -> None:
        self.record = record
        # What is set aside for this process's requests, from each payer's budget of each bound.
        self._parts: dict[Lease, dict[tuple[Payer, Bound], int]] = {}
        self._reserved: Counter[tuple[Payer, Bound]] = Counter()
        # By tenant, and whether they are flex: those that wait for some of that, oldest first.
        self._waiting: defaultdict[tuple[str, bool], dict[Lease, asyncio.Event]] = defaultdict(dict)

    def funds(self, lease: Lease) -> dict[Budget, Funds]:
        """Of each enforced budget that the request draws on. A free model draws on none of cost."""
        found = {
            each: each.funds(self.record.spending(each.payer), lease.tenant, lease.price)
            for each in budgets_of(lease.tenant, lease.user)
            if not each.audited
        }
        return {budget: funds for budget, funds in found.items() if funds.of(1, 1)}

    def check(self, tenant: Tenant, user: str, cost: Cost, price: Price = FREE) -> Findings:
        findings = NOTHING
        for budget in budgets_of(tenant, user):
            spending = self.record.spending(budget.payer)
            funds = budget.funds(spending, tenant, price)
            allowance, least = budget.allowance(funds.left, spending.day), funds.of(cost.least, 0)
            used = budget.limit - (funds.left - least) / budget.unit
            # An audited budget has not lowered max_tokens, as an enforced one would have.
            fits = funds.left >= max(least, 1) and (budget.audited or _is_within(cost, funds))
            if not fits and funds.of(1, 1):
                findings |= _exhausted(budget, used, allowance, spending.day)
            if not budget.audited:
                observed = {budget.bound: (used, budget.limit)}
                findings |= Findings(observed=observed, allowances={budget.bound: allowance})
        return findings

    async def reserve(self, lease: Lease, patience: float) -> Findings:
        """Set the request's part aside, once that fits beside the others'."""
        tenant, cost = lease.tenant, lease.measured.cost
        if tenant.observes or not self.funds(lease):
            return NOTHING
        line = self._waiting[tenant.name, tenant.flex]
        if not self._take(lease) and len(line) < tenant.limits.of(pb.BOUND_QUEUED_REQUESTS):
            line[lease] = asyncio.Event()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(line[lease].wait(), patience)
            finally:
                del line[lease]
        funds = self.funds(lease)
        if lease in self._parts and all(_is_within(cost, each) for each in funds.values()):
            return NOTHING
        # Sent again, it gets a lower max_tokens. Only a budget that its prompt overflows is spent.
        spent = self.check(tenant, lease.user, Cost(least=cost.least), lease.price)
        if spent.violations:
            return spent
        budget = min(
            funds, key=lambda b: (funds[b].left - self._reserved[b[:2]]) / funds[b].of(1, 1)
        )
        message = f"Other requests have used, or may yet use, what was left of {budget}."
        found = violation(pb.REASON_OVERLOADED, budget.bound, "", message, budget.limit)
        return refusing(found, REFUND_SECONDS / 20 if lease in self._parts else REFUND_SECONDS)

    def give_back(self, lease: Lease) -> None:
        """Call it once the request's bill is in the record."""
        if lease not in self._parts:
            return
        for key, part in self._parts.pop(lease).items():
            add_or_drop(self._reserved, key, -part)
        for flex in (False, True):
            for other, woken in self._waiting[lease.tenant.name, flex].items():
                if other not in self._parts and self._take(other):
                    woken.set()

    def allowances(self, tenant: Tenant, user: str) -> list[pb.Allowance]:
        return list(self.check(tenant, user, Cost()).allowances.values())

    def _take(self, lease: Lease) -> bool:
        """A request that is its payer's only one has nothing to wait for.

        Flex requests may hold their parts for many minutes, so they leave half for the others.
        """
        parts = {}
        for budget, funds in self.funds(lease).items():
            part = parts[budget[:2]] = _part_of(lease.measured.cost, funds)
            if self._reserved[budget[:2]] > max(0, funds.left / (1 + lease.tenant.flex) - part):
                return False
        self._parts[lease] = parts
        self._reserved.update(parts)
        return True


def _part_of(cost: Cost, funds: Funds) -> int:
    """What is set aside for a request."""
    usual = cost.most_output if cost.output_is_sure else cost.sequences * DEFAULT_MAX_TOKENS
    output = max(min(cost.output_tokens, usual), cost.output_tokens // OVERBOOKING)
    return max(1, int(funds.of(cost.prompt_tokens, output)))


def _is_within(cost: Cost, funds: Funds) -> bool:
    """Of a prompt that is only estimated, half is taken to be certain."""
    most = funds.of(max(cost.least, cost.prompt_tokens / 2), cost.output_tokens)
    return most <= LEEWAY * funds.left + funds.output


def _exhausted(budget: Budget, used: float, allowance: pb.Allowance, day: date) -> Findings:
    left = show(allowance.cost_remaining or allowance.remaining)
    message = (
        f"The request doesn't fit {budget}, of which {left} are left. "
        f"It resets at {budget.resets_at(day):%Y-%m-%d %H:%M} UTC, "
        "and a retry before then is useless."
    )
    observed = math.ceil(used) if budget.unit == 1 else used
    found = violation(pb.REASON_QUOTA_EXHAUSTED, budget.bound, "", message, budget.limit, observed)
    if budget.audited:
        return Findings(audited={budget.bound: found})
    return refusing(found, allowance.full_after.ToSeconds())
