"""One budget: tokens or cost for a calendar day or month, of a tenant or of one of its users."""

import math
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from admission.accounts.totals import TRILLION, Payer, Spending, Totals
from admission.bounds.findings import show
from admission.bounds.table import BUDGETS, COST_BUDGETS, Bound
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb


class Budget(NamedTuple):
    """It counts in tokens, or in trillionths of a currency. `unit` of those make 1 of its limit."""

    payer: Payer
    bound: Bound
    limit: float
    audited: bool = False
    cached_token_price: float = 1

    @property
    def unit(self) -> int:
        return TRILLION if self.bound in COST_BUDGETS else 1

    def amount(self, totals: Totals) -> float:
        return totals.tokens_at(self.cached_token_price) if self.unit == 1 else totals.cost

    def spent(self, spending: Spending) -> float:
        return self.amount(spending.today if BUDGETS[self.bound] == "day" else spending.this_month)

    def left(self, spending: Spending) -> int:
        return max(0, math.floor(round(self.limit * self.unit) - self.spent(spending)))

    def resets_at(self, day: date) -> datetime:
        if BUDGETS[self.bound] == "month":
            return datetime.combine(month_after(day), time(), UTC)
        return datetime.combine(day + timedelta(1), time(), UTC)

    def allowance(self, spending: Spending) -> pb.Allowance:
        left = self.left(spending) / self.unit
        allowance = pb.Allowance(bound=self.bound, limit=int(self.limit), remaining=int(left))
        if self.unit > 1:
            allowance.cost_limit, allowance.cost_remaining = self.limit, left
        seconds = (self.resets_at(spending.day) - datetime.now(UTC)).total_seconds()
        allowance.full_after.FromSeconds(max(1, math.ceil(seconds)))
        return allowance

    def __str__(self) -> str:
        whose = "tenant" if self.payer.user is None else "user"
        amount = f"{show(self.limit)} tokens" if self.unit == 1 else f"{show(self.limit)} in cost"
        return f"this {whose}'s budget of {amount} a {BUDGETS[self.bound]}"


def month_after(day: date) -> date:
    return (day.replace(day=28) + timedelta(4)).replace(day=1)


def budgets_of(tenant: Tenant, user: str | None = None) -> Iterator[Budget]:
    """The user's come first. All requests reserve in this order, which rules out a deadlock."""
    owners = ([] if user is None else [(user, tenant.user_limits)]) + [(None, tenant.limits)]
    for owner, limits in owners if tenant.has_budgets else ():
        payer = Payer(tenant.name, owner)
        for audited, stated in ((False, limits.enforced), (True, limits.audited)):
            for bound in (each for each in BUDGETS if each in stated):
                yield Budget(payer, bound, stated[bound], audited, tenant.cached_token_price)
